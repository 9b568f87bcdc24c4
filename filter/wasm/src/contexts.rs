//! Envoy's two kinds of context, one for a configuration and one for a stream. They sort callbacks,
//! so that a stream that is no LLM call costs the worker next to nothing.

use core::cell::RefCell;
use std::rc::Rc;

use tokenclock_core::config::Config;
use tokenclock_core::names::root_id;

use crate::host::{Flow, Host, Piece, Property};
use crate::relay::Line;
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
    /// It says if this is one of the relay's two other parts, which have no worker.
    root_id: String,
    worker: WorkerHandle<H>,
}

impl<H: Host> Root<H> {
    /// All root contexts of a VM must be given the same `jobs`.
    pub fn new(host: H, id: u32, jobs: Jobs<H>) -> Self {
        Self { host, id, jobs, root_id: String::new(), worker: WorkerHandle(None) }
    }

    /// Says whether the configuration is accepted.
    pub fn configure(&mut self) -> bool {
        self.root_id = self.host.text_property(Property::RootId);
        if [root_id::WRITER, root_id::HOLDER].contains(&self.root_id.as_str()) {
            return true;
        }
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
        self.jobs.take_message(self.id, queue);
    }

    #[cfg_attr(test, allow(dead_code, reason = "the model makes no callouts"))]
    pub fn end_callout(&self, token: u32) {
        self.jobs.end_callout(self.id, token);
    }

    pub fn new_stream(&self, id: u32) -> Http<H> {
        let part = match self.root_id.as_str() {
            root_id::WRITER => Part::Writer(self.jobs.clone(), self.id, None),
            root_id::HOLDER => Part::Holder(self.jobs.clone(), None),
            _ => Part::Filter(self.worker.clone(), Role::Passing),
        };
        Http { id, part }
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
    part: Part<H>,
}

enum Part<H: Host> {
    Filter(WorkerHandle<H>, Role),
    /// With its root context, and its line once it has one.
    Writer(Jobs<H>, u32, Option<Line>),
    Holder(Jobs<H>, Option<Line>),
}

impl<H: Host> Http<H> {
    pub fn request_headers(&mut self, end: bool) -> Flow {
        match &mut self.part {
            Part::Filter(worker, role) => {
                let opened = worker.with(|worker| worker.open(self.id, end));
                let flow;
                (*role, flow) = opened.unwrap_or((Role::Passing, Flow::Continue));
                return flow;
            }
            Part::Writer(jobs, root, line) => *line = jobs.open_line(*root, self.id),
            Part::Holder(jobs, line) => *line = jobs.lines().hold(jobs.host(), self.id),
        }
        Flow::Continue
    }

    pub fn request_body(&self, piece: Piece) -> Flow {
        self.if_guarded(|worker| worker.request_body(self.id, piece))
    }

    pub fn response_headers(&self, end: bool) -> Flow {
        if let Part::Filter(worker, Role::Passing) = &self.part {
            worker.with(|worker| worker.strip_retry_mark());
        }
        self.if_guarded(|worker| worker.response_headers(self.id, end))
    }

    pub fn response_body(&self, piece: Piece) -> Flow {
        match &self.part {
            Part::Writer(jobs, root, Some(line)) => {
                let flow = line.writer_body(jobs.host(), piece);
                jobs.tend(*root, line);
                flow
            }
            Part::Holder(_, Some(line)) if piece == Piece::Trailers => line.holder_trailers(),
            _ => self.if_guarded(|worker| worker.response_body(self.id, piece)),
        }
    }

    #[cfg_attr(test, allow(dead_code, reason = "the model makes no callouts"))]
    pub fn end_callout(&self, token: u32) {
        if let Part::Filter(worker, Role::Guarded) = &self.part {
            worker.with(|worker| worker.end_callout(token));
        }
    }

    pub fn close(&mut self) {
        match &mut self.part {
            Part::Filter(worker, role) => {
                if core::mem::replace(role, Role::Passing) == Role::Guarded {
                    worker.with(|worker| worker.close(self.id));
                }
            }
            Part::Writer(jobs, _, line) => _ = line.take().inspect(|line| jobs.lines().close(line)),
            Part::Holder(..) => {}
        }
    }

    fn if_guarded(&self, callback: impl FnOnce(&mut Worker<H>) -> Flow) -> Flow {
        match &self.part {
            Part::Filter(worker, Role::Guarded) => worker.with(callback).unwrap_or(Flow::Continue),
            _ => Flow::Continue,
        }
    }
}

/// Should Envoy ever drop a stream without logging it, its slot still comes back.
impl<H: Host> Drop for Http<H> {
    fn drop(&mut self) {
        self.close();
    }
}
