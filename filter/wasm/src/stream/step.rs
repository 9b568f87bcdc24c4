//! What a stream asks of Envoy and of its worker after an event.

use crate::host::Flow;

/// How one of a stream's own callbacks ends.
#[derive(Clone, Copy)]
pub struct Step {
    pub flow: Flow,
    pub followup: Followup,
}

impl From<Flow> for Step {
    fn from(flow: Flow) -> Self {
        Self { flow, followup: Followup::None }
    }
}

/// When the worker is to come back to a stream.
#[derive(Clone, Copy, PartialEq)]
#[must_use]
pub enum Followup {
    None,
    /// At the next tick, with `Stream::watch_upload`.
    WatchUpload,
    /// A little later, with `Stream::look_again`.
    LookAgain,
    /// Right after this callback, with `Stream::run_task`.
    Defer(Tasks),
    /// Never: it has become the carrier of its line.
    Carry,
}

#[derive(Clone, Copy)]
pub enum Task {
    /// Send on the whole events that are buffered.
    Flush,
    /// Put back the unfinished event that the flush set aside.
    Restore,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tasks {
    Flush,
    Restore,
    FlushAndRestore,
}

impl Tasks {
    pub fn in_order(self) -> &'static [Task] {
        match self {
            Self::Flush => &[Task::Flush],
            Self::Restore => &[Task::Restore],
            Self::FlushAndRestore => &[Task::Flush, Task::Restore],
        }
    }
}
