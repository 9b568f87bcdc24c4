//! Work that must come right after the current callback, not inside it.
//!
//! Envoy offers one way back in without a timer: a message on a shared queue. The messages only
//! wake the VM. The errands stay here, where a tick finds any whose message was lost.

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

#[derive(Default)]
struct Errands {
    due: VecDeque<(SharedPlugin, u32, Errand)>,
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

/// Called from a stream whose root context is `root`.
pub fn post(root: u32, plugin: SharedPlugin, stream: u32, errand: Errand) {
    with(|errands| {
        errands.due.push_back((plugin, stream, errand));
        if errands.queue.is_none() {
            let name = errands.name.get_or_insert_with(unused_name);
            errands.queue = Some((hostcalls::register_shared_queue(name).ok()?, root));
        }
        hostcalls::enqueue_shared_queue(errands.queue?.0, Some(b"!")).ok()
    });
}

fn unused_name() -> String {
    let number = Space::new(Rc::new(Envoy), "").next_number("queues");
    format!("tokenclock/{number}")
}

/// Runs one errand: the next may depend on what Envoy does when this callback returns.
pub fn run_next() {
    let next = with(|errands| {
        errands.queue.map(|(queue, _)| hostcalls::dequeue_shared_queue(queue));
        errands.due.pop_front()
    });
    if let Some((plugin, stream, errand)) = next {
        plugin.with(|plugin| plugin.run_errand(stream, errand));
    }
}

pub fn any_due() -> bool {
    with(|errands| errands.due.front().map(drop)).is_some()
}

/// A root context is gone. If the queue was its, the next errand moves the queue to a live one.
pub fn forget_root(root: u32) {
    with(|errands| errands.queue.take_if(|(_, owner)| *owner == root));
}
