//! Envoy's two kinds of context, one for a configuration and one for a stream. They sort callbacks,
//! so that a stream that is no LLM call costs the worker next to nothing.

use core::cell::RefCell;
use std::rc::Rc;

use tokenclock_core::config::Config;

use crate::host::{Flow, Host, Piece};
use crate::worker::{Jobs, Role, Worker};

/// Empty until a configuration is accepted.
#[derive(Clone)]
struct WorkerHandle<H: Host>(Option<Rc<RefCell<Worker<H>>>>);

impl<H: Host> WorkerHandle<H> {
    fn with<R>(&self, work: impl FnOnce(&mut Worker<H>) -> R) -> Option<R> {
        Some(work(&mut *self.0.as_ref()?.try_borrow_mut().ok()?))
    }
}

/// One worker's instance of one configuration. A reload makes a new one, and the old one lives
/// until its last stream ends.
pub struct Root<H: Host> {
    host: H,
    id: u32,
    jobs: Jobs<H>,
    worker: WorkerHandle<H>,
}

impl<H: Host> Root<H> {
    /// All root contexts of a VM must be given the same `jobs`.
    pub fn new(host: H, id: u32, jobs: Jobs<H>) -> Self {
        Self { host, id, jobs, worker: WorkerHandle(None) }
    }

    /// Says whether the configuration is accepted.
    pub fn configure(&mut self) -> bool {
        match Config::parse(&self.host.configuration()) {
            Ok(config) => {
                let worker = Worker::start(self.host.clone(), self.id, config, self.jobs.clone());
                self.worker = WorkerHandle(Some(worker));
                true
            }
            Err(error) => {
                log::error!("tokenclock: configuration rejected: {error}");
                false
            }
        }
    }

    pub fn tick(&self) {
        self.worker.with(Worker::tick);
    }

    pub fn queue_ready(&self, queue: u32) {
        self.jobs.take_message(queue);
    }

    pub fn new_stream(&self, id: u32) -> Http<H> {
        Http { id, worker: self.worker.clone(), role: Role::Passing }
    }

    pub fn retire(&self) {
        self.worker.with(Worker::retire);
    }
}

impl<H: Host> Drop for Root<H> {
    fn drop(&mut self) {
        self.jobs.forget_root(self.id);
    }
}

pub struct Http<H: Host> {
    id: u32,
    worker: WorkerHandle<H>,
    role: Role,
}

impl<H: Host> Http<H> {
    pub fn request_headers(&mut self, end: bool) -> Flow {
        let opened = self.worker.with(|worker| worker.open(self.id, end));
        let (role, flow) = opened.unwrap_or((Role::Passing, Flow::Continue));
        self.role = role;
        flow
    }

    pub fn request_body(&self, piece: Piece) -> Flow {
        self.if_guarded(|worker| worker.request_body(self.id, piece))
    }

    pub fn response_headers(&self, end: bool) -> Flow {
        if self.role == Role::Passing {
            self.worker.with(|worker| worker.strip_retry_mark());
        }
        self.if_guarded(|worker| worker.response_headers(self.id, end))
    }

    pub fn response_body(&self, piece: Piece) -> Flow {
        self.if_guarded(|worker| worker.response_body(self.id, piece))
    }

    pub fn close(&mut self) {
        if core::mem::replace(&mut self.role, Role::Passing) == Role::Guarded {
            self.worker.with(|worker| worker.close(self.id));
        }
    }

    fn if_guarded(&self, callback: impl FnOnce(&mut Worker<H>) -> Flow) -> Flow {
        match self.role {
            Role::Guarded => self.worker.with(callback).unwrap_or(Flow::Continue),
            Role::Passing | Role::Answered | Role::Claimed => Flow::Continue,
        }
    }
}

/// Should Envoy ever drop a stream without logging it, its slot still comes back.
impl<H: Host> Drop for Http<H> {
    fn drop(&mut self) {
        self.close();
    }
}
