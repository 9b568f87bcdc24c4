//! Which attempts of a relayed call are alive, and the history that the next one starts from.

use core::time::Duration;
use std::collections::VecDeque;

use super::Order;
use crate::client::cors::CorsHeaders;
use crate::names::Kind;
use crate::store::calls::CallRecord;
use crate::time::Instant;

/// Why an attempt is no longer wanted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dismissal {
    ClientGone,
    /// Another has won, with its first token this long after its dispatch.
    Superseded(Duration),
}

struct Alive {
    number: u32,
    kind: Kind,
    /// The history that it starts from, until its pass has taken it.
    past: Option<CallRecord>,
}

pub struct Attempts {
    started: u32,
    /// At most two.
    alive: Vec<Alive>,
    orders: VecDeque<Order>,
    record: CallRecord,
    cors: CorsHeaders,
    has_hedged: bool,
    /// Of those that were alive when the client went, the one that stands for the call.
    abandoned: Option<u32>,
    /// What became of those that are not alive, and have not ended by themselves.
    dismissal: Dismissal,
}

impl Attempts {
    pub fn new(arrived: Instant) -> Self {
        let mut attempts = Self {
            started: 0,
            alive: Vec::with_capacity(1),
            orders: VecDeque::new(),
            record: CallRecord { arrived, ..CallRecord::default() },
            cors: CorsHeaders::new(),
            has_hedged: false,
            abandoned: None,
            dismissal: Dismissal::ClientGone,
        };
        attempts.start(Kind::First, attempts.record.clone());
        attempts
    }

    pub fn start(&mut self, kind: Kind, past: CallRecord) {
        self.started += 1;
        self.has_hedged |= kind == Kind::Hedge;
        self.alive.push(Alive { number: self.started, kind, past: Some(past) });
        self.orders.push_back(Order::Start(self.started));
    }

    /// The pass of this attempt has come. `None` if it is not wanted, or has come before.
    pub fn join(&mut self, number: u32) -> Option<(Kind, CallRecord)> {
        let alive = self.alive.iter_mut().find(|it| it.number == number)?;
        Some((alive.kind, alive.past.take()?))
    }

    /// Says whether this attempt was still expected.
    pub fn lose(&mut self, number: u32) -> bool {
        self.join(number).is_some() && self.leave(number)
    }

    /// An attempt whose pass has not come.
    pub fn expected(&self) -> Option<u32> {
        self.alive.iter().find(|it| it.past.is_some()).map(|it| it.number)
    }

    /// Says whether it was alive.
    pub fn leave(&mut self, number: u32) -> bool {
        let before = self.alive.len();
        self.alive.retain(|it| it.number != number);
        self.alive.len() < before
    }

    pub fn win(&mut self, number: u32, waited: Duration) {
        self.dismiss_all_but(Some(number), Dismissal::Superseded(waited));
    }

    pub fn abandon(&mut self) {
        self.abandoned = self.alive.first().map(|it| it.number);
        self.dismiss_all_but(None, Dismissal::ClientGone);
    }

    fn dismiss_all_but(&mut self, kept: Option<u32>, why: Dismissal) {
        for Alive { number, .. } in self.alive.extract_if(.., |it| Some(it.number) != kept) {
            self.orders.retain(|order| *order != Order::Start(number));
            self.orders.push_back(Order::Cancel(number));
            self.dismissal = why;
        }
    }

    pub fn dismissal(&self, number: u32) -> Option<Dismissal> {
        self.alive.iter().all(|it| it.number != number).then_some(self.dismissal)
    }

    pub fn has_any(&self) -> bool {
        !self.alive.is_empty()
    }

    pub fn has_other_than(&self, number: u32) -> bool {
        self.alive.iter().any(|it| it.number != number)
    }

    pub fn abandoned(&self) -> Option<u32> {
        self.abandoned
    }

    pub fn has_hedged(&self) -> bool {
        self.has_hedged
    }

    pub fn history(&self) -> (CallRecord, CorsHeaders) {
        (self.record.clone(), self.cors.clone())
    }

    pub fn set_history(&mut self, record: &CallRecord, cors: &CorsHeaders) {
        (self.record, self.cors) = (record.clone(), cors.clone());
    }

    pub fn has_orders(&self) -> bool {
        !self.orders.is_empty()
    }

    pub fn next_order(&mut self) -> Option<Order> {
        self.orders.pop_front()
    }
}
