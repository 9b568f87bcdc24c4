//! Work that must come right after the current callback, not inside it.
//!
//! Envoy offers one way back in without a timer: a message on a shared queue. The errands stay
//! here, and each has one message that wakes the VM for it.

use core::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use proxy_wasm::hostcalls;
use tokenclock_core::shared::Space;

use crate::host::Envoy;
use crate::plugin::SharedPlugin;

#[derive(Clone, Copy, Debug)]
pub enum Errand {
    /// Send on the whole events that are held.
    Flush,
    /// Put back the unfinished event that the flush took out.
    Restore,
}

/// A stream, and its root context.
pub struct Address {
    pub root: u32,
    pub plugin: SharedPlugin,
    pub stream: u32,
}

#[derive(Default)]
struct Errands {
    due: VecDeque<(Address, Errand)>,
    /// Queues cannot be deleted, so a VM has one, whatever the number of reloads.
    name: Option<String>,
    /// The queue's id, and the root context that its messages wake.
    queue: Option<(u32, u32)>,
}

thread_local! {
    static ERRANDS: RefCell<Errands> = RefCell::default();
}

fn with<R>(work: impl FnOnce(&mut Errands) -> Option<R>) -> Option<R> {
    ERRANDS.with(|errands| work(&mut *errands.try_borrow_mut().ok()?))
}

impl Errands {
    /// Envoy's current context must be `root` or one of its streams.
    fn wake(&mut self, root: u32) -> Option<()> {
        if self.queue.is_none() {
            let unused =
                || format!("tokenclock/{}", Space::new(Rc::new(Envoy), "").next_number("queues"));
            let queue =
                hostcalls::register_shared_queue(self.name.get_or_insert_with(unused)).ok()?;
            while let Ok(Some(_)) = hostcalls::dequeue_shared_queue(queue) {}
            self.queue = Some((queue, root));
        }
        hostcalls::enqueue_shared_queue(self.queue?.0, Some(b"!")).ok()
    }
}

/// Called from the stream at that address.
pub fn post(to: Address, errand: Errand) {
    with(|errands| {
        let root = to.root;
        errands.due.push_back((to, errand));
        errands.wake(root)
    });
}

/// Runs one errand: the next may depend on what Envoy does when this callback returns.
pub fn run_next(queue: u32) {
    _ = hostcalls::dequeue_shared_queue(queue);
    if let Some((to, errand)) = with(|errands| errands.due.pop_front()) {
        to.plugin.with(|plugin| plugin.run_errand(to.stream, errand));
    }
}

/// A root context is gone, and its streams before it. If the queue was its, the messages on their
/// way are lost, and are sent again to a root that lives.
pub fn forget_root(gone: u32) {
    with(|errands| {
        errands.due.retain(|(to, _)| to.root != gone);
        errands.queue.take_if(|(_, owner)| *owner == gone)?;
        let root = errands.due.front()?.0.root;
        hostcalls::set_effective_context(root).ok()?;
        (0..errands.due.len()).try_for_each(|_| errands.wake(root))
    });
}
