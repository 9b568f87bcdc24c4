//! The relay on Envoy. The module is listed three times, in one VM:
//!
//! ```text
//! client ─> front [writer] ─> inner [holder, filter]              the carrier: it reaches no backend
//!                    ^                       │ HTTP callouts
//!                    │ each event            v
//!                    └─────── inner [holder, filter] ─> backend   an attempt
//! ```
//!
//! A filter cannot start a response of its own and keep it open. So the client's request becomes a
//! *carrier*: it gets a local reply of one byte, whose end the *holder* keeps back. The *writer* drops
//! that byte and pauses, which leaves a buffer in the client's stream that can be written to and sent
//! on at any time. A [`Line`] ties these streams together.

mod line;
mod ticket;

pub use line::Line;
pub use ticket::Ticket;

use core::cell::Cell;
use std::rc::Rc;

use tokenclock_core::client::Change;
use tokenclock_core::names::header;

use self::line::Index;
use crate::host::{Host, Side};

/// A VM's lines. Clones share them.
#[derive(Clone, Default)]
pub struct Lines {
    /// Tells this VM from one that has had its place before, or has another module.
    vm: Rc<Cell<Option<u64>>>,
    /// By the id of the client's stream.
    by_id: Index,
    by_token: Index,
}

impl Lines {
    /// For the writer: gives the current request a line, and a ticket to find it by.
    pub fn open(&self, host: &impl Host, root: u32, id: u32, longest_silence: Option<u64>) -> Line {
        let vm = self.vm.get().unwrap_or_else(|| host.now().as_micros());
        self.vm.set(Some(vm));
        let ticket = Ticket { vm, line: id, attempt: None };
        let line = Line::new(root, ticket, self.by_token.clone());
        self.by_id.insert(id, &line);
        host.change_header(
            Side::Request,
            &Change::Set(header::RELAY, ticket.write(longest_silence)),
        );
        line
    }

    /// For the holder: the line of the current request, unless that is an attempt.
    pub fn hold(&self, host: &impl Host, id: u32) -> Option<Line> {
        let ticket = Ticket::read(&host.request_header(header::RELAY))?;
        self.find(ticket).filter(|_| ticket.attempt.is_none()).inspect(|line| line.set_holder(id))
    }

    /// Gives the line whose callout has ended, if that is still open.
    pub fn end_callout(&self, token: u32) -> Option<Line> {
        self.by_token.remove(token).inspect(|line| line.end_callout(token))
    }

    pub fn close(&self, line: &Line) {
        line.shut();
        self.by_id.remove(line.id());
    }

    pub fn get(&self, id: u32) -> Option<Line> {
        self.by_id.get(id)
    }

    pub fn find(&self, ticket: Ticket) -> Option<Line> {
        self.get(ticket.line).filter(|_| self.vm.get() == Some(ticket.vm))
    }
}
