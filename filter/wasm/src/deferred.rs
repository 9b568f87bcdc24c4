//! Work that must come right after the current callback, not inside it.
//!
//! Envoy offers one way back in without a timer: a message on a shared queue. The work stays here,
//! and each piece has one message that wakes the VM for it. Other workers ring the VM by the same
//! queue, with a message that has no work.

use core::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use tokenclock_core::store::Namespace;

use crate::host::Host;

/// A VM's deferred work. Clones share it.
pub struct Deferred<H, T>(Rc<RefCell<Pending<H, T>>>);

impl<H, T> Clone for Deferred<H, T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<H: Host, T> Deferred<H, T> {
    pub fn new(host: H) -> Self {
        let pending = Pending { host, work: VecDeque::new(), name: None, queue: None };
        Self(Rc::new(RefCell::new(pending)))
    }

    /// Envoy's current context must be `root` or one of its streams.
    /// The work is dropped if the root context `owner` goes first.
    pub fn post(&self, root: u32, owner: u32, work: T) {
        self.with(|pending| {
            pending.work.push_back((owner, work));
            pending.send_message(root)
        });
    }

    /// The number by which other workers ring this VM. The current context must be as for `post`.
    pub fn bell(&self, root: u32) -> Option<u32> {
        self.with(|pending| pending.open_queue(root))
    }

    /// For a message that has come. It gives one piece of work only, since the next may depend on
    /// what Envoy does when this callback returns.
    pub fn take_next(&self, queue: u32) -> Option<T> {
        self.with(|pending| {
            pending.host.dequeue(queue);
            pending.work.pop_front().map(|(_, work)| work)
        })
    }

    /// A root context is gone, and its streams before it. If the queue was its, the messages on
    /// their way are lost, and are sent again to a root that lives.
    pub fn forget_root(&self, gone: u32) {
        self.with(|pending| {
            pending.work.retain(|(root, _)| *root != gone);
            pending.queue.take_if(|queue| queue.root == gone)?;
            let (root, _) = *pending.work.front()?;
            if !pending.host.enter(root) {
                return None;
            }
            (0..pending.work.len()).try_for_each(|_| pending.send_message(root))
        });
    }

    fn with<R>(&self, change: impl FnOnce(&mut Pending<H, T>) -> Option<R>) -> Option<R> {
        change(&mut *self.0.try_borrow_mut().ok()?)
    }
}

struct Pending<H, T> {
    host: H,
    /// Each piece with the root context that owns it.
    work: VecDeque<(u32, T)>,
    /// Queues cannot be deleted, so a VM has one, whatever the number of reloads.
    name: Option<String>,
    queue: Option<Queue>,
}

#[derive(Clone, Copy)]
struct Queue {
    id: u32,
    /// The root context that its messages wake.
    root: u32,
}

impl<H: Host, T> Pending<H, T> {
    fn send_message(&mut self, root: u32) -> Option<()> {
        let queue = self.open_queue(root)?;
        self.host.enqueue(queue).then_some(())
    }

    fn open_queue(&mut self, root: u32) -> Option<u32> {
        let host = &self.host;
        if self.queue.is_none() {
            let number = || Namespace::new(Rc::new(host.clone()), "").next_number("queues");
            let name = self.name.get_or_insert_with(|| format!("tokenclock/{}", number()));
            let id = host.register_queue(name)?;
            while host.dequeue(id) {}
            self.queue = Some(Queue { id, root });
        }
        Some(self.queue?.id)
    }
}
