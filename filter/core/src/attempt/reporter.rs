//! What a dispatched attempt tells the fleet, and of which server.

use core::time::Duration;

use super::Context;
use super::placement::Placement;
use crate::config::BackendId;
use crate::fleet::report::{ProbeCost, Report, SampleSource};
use crate::fleet::{Place, Upstream};
use crate::names::ReplicaChoice;
use crate::time::Instant;

/// Envoy names the host once its router has the request, which no callback marks. So the attempt
/// looks: soon if other calls depend on the answer, and in a pool before its first token is judged.
const FIRST_LOOK: Duration = Duration::from_millis(2);
const LEISURELY_LOOK: Duration = Duration::from_millis(50);
const LAST_LOOK: Duration = Duration::from_secs(1);

/// A shorter prompt is read within one gap.
const SHORTEST_PROMPT: u64 = 64;

pub struct Reporter {
    placement: Placement,
    has_slot: bool,
    is_located: bool,
    /// How long after dispatch it next looks where it is.
    look_after: Option<Duration>,
    /// The server that it has taken the turn to test, until it has said what came of that.
    probe: Option<Place>,
    /// Its outcome is decided, so whatever else it sees is not reported.
    muted: bool,
}

impl Reporter {
    pub fn new(cx: &Context<'_>, placement: Placement, probe: Option<Place>) -> Self {
        let pool = cx.fleet.backend(placement.backend).map(|backend| backend.pool());
        let look_after = match pool {
            Some(pool) if pool.hosts().is_none() => Some(FIRST_LOOK),
            _ if placement.seat.choice == ReplicaChoice::Discovery => Some(FIRST_LOOK),
            Some(pool) if pool.is_pool() => Some(LEISURELY_LOOK),
            _ => None,
        };
        Self { placement, has_slot: true, is_located: false, look_after, probe, muted: false }
    }

    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// Envoy has matched the route again, and the request is with this backend. The slot stays.
    pub fn correct_backend(&mut self, id: BackendId) {
        self.placement.backend = id;
    }

    pub fn has_slot(&self) -> bool {
        self.has_slot
    }

    pub fn release_slot(&mut self, cx: &mut Context<'_>, attempt: u32) {
        if core::mem::take(&mut self.has_slot) {
            cx.fleet.release(cx.now, attempt, Some(self.placement.slot));
        }
    }

    pub fn take_slot_back(&mut self, cx: &mut Context<'_>) {
        if !core::mem::replace(&mut self.has_slot, true) {
            cx.fleet.take_back(cx.now, self.placement.slot);
        }
    }

    pub fn is_located(&self) -> bool {
        self.is_located
    }

    pub fn next_look(&self) -> Option<Instant> {
        Some(self.placement.dispatched + self.look_after?)
    }

    pub fn look_later(&mut self, now: Instant) {
        let waited = (now - self.placement.dispatched).max(FIRST_LOOK);
        self.look_after = Some(waited * 2).filter(|_| waited < LAST_LOOK);
    }

    /// Envoy has said which host has the request, or that none has. Only that is believed.
    pub fn locate(&mut self, cx: &mut Context<'_>, upstream: Option<Upstream<'_>>) {
        if core::mem::replace(&mut self.is_located, true) {
            return;
        }
        self.look_after = None;
        let placement = &mut self.placement;
        let seat = cx.fleet.locate(cx.now, cx.request, placement.backend, placement.seat, upstream);
        placement.address = upstream.map(|upstream| upstream.address.into());
        if core::mem::replace(&mut placement.seat, seat).replica == seat.replica {
            return;
        }
        placement.slot = match self.has_slot {
            true => cx.fleet.move_slot(cx.now, placement.slot, seat.replica),
            false => placement.slot.on(seat.replica.map(Into::into)),
        };
        let backend = cx.fleet.backend(placement.backend);
        placement.cold |= backend.is_some_and(|it| it.is_cold(cx.now, seat.replica));
        self.announce(cx);
    }

    /// Tells the server's health that the attempt has begun.
    pub fn announce(&self, cx: &mut Context<'_>) {
        self.report(cx, Report::Sent);
        self.announce_prompt(cx);
    }

    pub fn announce_prompt(&self, cx: &mut Context<'_>) {
        let tokens = cx.request.estimated_input();
        if tokens >= SHORTEST_PROMPT && !cx.request.is_uploading() {
            self.report(cx, Report::Prompt { tokens });
        }
    }

    /// The first token has come.
    pub fn note_read(&mut self, cx: &mut Context<'_>) {
        if self.has_slot && self.placement.slot.unread() > 0 {
            self.placement.slot = cx.fleet.note_read(cx.now, self.placement.slot);
        }
    }

    pub fn mute(&mut self) {
        self.muted = true;
    }

    pub fn report(&self, cx: &mut Context<'_>, report: Report) {
        if !self.muted {
            let (by, rule) = (self.source(cx), &self.placement.rule);
            cx.fleet.report(cx.now, self.placement.place(), rule, by, report);
        }
    }

    pub fn is_probing(&self) -> bool {
        self.probe.is_some()
    }

    /// Lets the next probe be planned, if this is one.
    pub fn end_probe(&mut self, cx: &mut Context<'_>, cost: ProbeCost) {
        if let Some(tested) = self.probe.take() {
            let (by, rule) = (self.source(cx), &self.placement.rule);
            let cost = if tested == self.placement.place() { cost } else { ProbeCost::Nothing };
            cx.fleet.report(cx.now, tested, rule, by, Report::Probed(cost));
        }
    }

    fn source(&self, cx: &Context<'_>) -> SampleSource {
        SampleSource::of(cx.request, self.placement.dispatched)
    }
}
