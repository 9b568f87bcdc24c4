//! Ranks backends for an attempt. Health alone refuses nothing: some backend always serves.

use core::cmp::{Ordering, Reverse};
use core::time::Duration;

use super::replicas;
use crate::config::BackendId;
use crate::names::{Choice, Signal};
use crate::sorting::sort_by;
use crate::store::calls::CallRecord;
use crate::store::keys::BackendKey;
use crate::time::{Instant, from_ms};

/// The wait before spilling is longest once the fallbacks have this share of the pool's slots.
const LONGEST_WAIT_MS: f64 = 3000.0;
const CROWDED_SHARE: f64 = 0.25;
const FEWEST_IN_CROWD: f64 = 8.0;

/// A backend, or one of its replicas, as one request sees it now.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub id: BackendId,
    pub key: BackendKey,
    pub preferred: bool,
    /// Why it should not get this request. `None` is healthy.
    pub trouble: Option<Signal>,
    /// The share of its traffic that it gets.
    pub share: f64,
    /// No first token has come since their absence made it loaded.
    pub is_silent: bool,
    /// It has failed since its last success. For a pool: all its healthy replicas have.
    pub has_open_failure: bool,
    pub last_served: Option<Instant>,
    /// The calls that a troubled replica may have while its healthy siblings are overworked.
    pub trial_slots: u32,
    pub probe_is_due: bool,
    /// Its last probe was good, or the next is long overdue.
    pub probe_is_pressing: bool,
    pub paused_for: Duration,
    /// Its pause is over, but it has had another call too lately to take one that can wait.
    pub is_paced: bool,
    /// It has been loading for longer than `model_load`.
    pub load_expired: bool,
    /// It is loading, and a request with nowhere else to go may ask again.
    pub poll_is_due: bool,
    /// The largest ratio of a timing signal to its limit.
    pub excess: f64,
    /// Recent figures: how long a short answer takes, and the first token.
    pub typical_answer_ms: Option<f64>,
    pub first_token_ms: Option<f64>,
    /// How many slots may be in use for this request to get one: with the replicas that it would
    /// choose, and with the slow ones too.
    pub slots: u32,
    pub spare_slots: u32,
    /// Its slots follow its number of hosts, which its first attempt is about to show.
    pub awaits_size: bool,
    /// It is a pool, and has replicas that the request has not tried.
    pub has_siblings: bool,
    pub is_steered: bool,
    /// The request can be sent to a replica that is known, and healthy.
    pub names_healthy_replica: bool,
    /// Its trouble is that of its replicas.
    pub by_replicas: bool,
}

/// Healthy, and with no limit on slots.
impl Default for View {
    fn default() -> Self {
        Self {
            id: 0,
            key: BackendKey::default(),
            preferred: false,
            trouble: None,
            share: 1.0,
            is_silent: false,
            has_open_failure: false,
            last_served: None,
            trial_slots: 0,
            probe_is_due: false,
            probe_is_pressing: false,
            paused_for: Duration::ZERO,
            is_paced: false,
            load_expired: false,
            poll_is_due: false,
            excess: 0.0,
            typical_answer_ms: None,
            first_token_ms: None,
            slots: u32::MAX,
            spare_slots: u32::MAX,
            awaits_size: false,
            has_siblings: false,
            is_steered: false,
            names_healthy_replica: false,
            by_replicas: false,
        }
    }
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Healthy,
    /// It answers, though badly.
    Slow,
    Throttled,
    /// It is worth waiting for, unlike one that fails.
    Loading,
    /// It fails, or says nothing.
    Dead,
}

impl View {
    pub fn rank(&self) -> Rank {
        match self.trouble {
            None => Rank::Healthy,
            Some(Signal::Throttled) => Rank::Throttled,
            Some(Signal::Loading) if !self.load_expired => Rank::Loading,
            Some(Signal::Cv | Signal::MeanGap | Signal::FirstToken) if !self.is_silent => {
                Rank::Slow
            }
            Some(_) => Rank::Dead,
        }
    }

    pub fn is_slow(&self) -> bool {
        self.rank() == Rank::Slow
    }

    /// The better of two comes first. Of the dead, that is the one that served last.
    pub fn compare(&self, other: &Self) -> Ordering {
        let order = |view: &Self| {
            let last_served = view.last_served.filter(|_| view.rank() == Rank::Dead);
            (view.rank(), view.paused_for, Reverse(last_served))
        };
        order(self).cmp(&order(other)).then(self.excess.total_cmp(&other.excess))
    }

    pub fn is(&self, signal: Signal) -> bool {
        self.trouble == Some(signal)
    }

    /// It counts as failing, but its last call went well.
    pub fn is_mending(&self) -> bool {
        self.is(Signal::Failures) && !self.has_open_failure
    }

    /// Whether the call has not been there, or can be sent to a healthy replica where it has not.
    pub fn is_new_to(&self, past: &CallRecord) -> bool {
        !past.has_tried(self.key) || (self.has_siblings && self.names_healthy_replica)
    }

    fn is_worse_than(&self, other: &Self) -> bool {
        self.typical_answer_ms.zip(other.typical_answer_ms).is_some_and(|(own, other)| own > other)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub id: BackendId,
    /// The lowest tier with a free slot serves.
    pub tier: u16,
    pub choice: Choice,
    /// It stands for a healthy pool's slow replicas.
    pub is_spare: bool,
}

impl Candidate {
    fn new(id: BackendId, tier: u16, choice: Choice) -> Self {
        Self { id, tier, choice, is_spare: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// A backend to test with this request, if no other request takes the turn first.
    pub probe: Option<BackendId>,
    pub candidates: Vec<Candidate>,
    /// With no candidates: the backend whose model is awaited.
    pub awaits: Option<BackendId>,
}

impl Plan {
    /// The filter does not route, so there is one way to go.
    pub fn envoy_route(id: BackendId) -> Self {
        let only = Candidate::new(id, 1, Choice::EnvoyRoute);
        Self { candidates: vec![only], ..Self::default() }
    }

    /// Puts a backend before all others, wherever it stood.
    pub fn put_first(&mut self, id: BackendId, choice: Choice) {
        self.candidates.retain(|candidate| candidate.id != id || candidate.is_spare);
        self.candidates.insert(0, Candidate::new(id, 0, choice));
    }

    fn then(&mut self, id: BackendId, choice: Choice) {
        let tier = self.candidates.last().map_or(1, |last| last.tier + 1);
        self.candidates.push(Candidate::new(id, tier, choice));
    }

    /// A pool's slow replicas take what has no room anywhere else.
    pub fn add_spares(&mut self, views: &[View]) {
        for view in views.iter().filter(|view| view.spare_slots > view.slots) {
            if let Some(own) = self.candidates.iter().find(|it| it.id == view.id).copied() {
                let last =
                    self.candidates.iter().map(|it| it.tier).filter(|it| *it < u16::MAX).max();
                self.candidates.push(Candidate {
                    tier: last.unwrap_or(0) + 1,
                    is_spare: true,
                    ..own
                });
            }
        }
    }

    /// Keeps a conversation on one of the healthy preferred backends, while that is not overworked.
    pub fn follow_conversation(&mut self, key: u64, views: &[View], load: impl Fn(&View) -> u32) {
        let is_first =
            |view: &&View| self.candidates.iter().any(|it| it.id == view.id && it.tier == 1);
        let equals: Vec<_> = views
            .iter()
            .filter(|it| it.preferred && it.trouble.is_none())
            .filter(is_first)
            .collect();
        let bound =
            replicas::load_bound(equals.iter().map(|it| load(it)).sum::<u32>() + 1, equals.len());
        let found =
            replicas::first_with_room(&equals, key, |it| it.key.into(), |it| load(it) < bound);
        let home = found.and_then(|(view, _)| self.candidates.iter().find(|it| it.id == view.id));
        if let Some(&Candidate { id, choice, .. }) = home {
            self.put_first(id, choice);
        }
    }
}

/// Puts the fallbacks that have a recent first token in its order. The rest keep their places.
pub fn rank_fallbacks(views: &mut [View]) {
    let is_measured = |view: &View| !view.preferred && view.first_token_ms.is_some();
    let first_token_ms = |view: &View| view.first_token_ms.unwrap_or(0.0);
    let mut ranked: Vec<View> = views.iter().copied().filter(is_measured).collect();
    sort_by(&mut ranked, |one, other| first_token_ms(one).total_cmp(&first_token_ms(other)));
    let places = views.iter_mut().filter(|view| is_measured(view));
    places.zip(ranked).for_each(|(place, view)| *place = view);
}

/// How long a call waits for a slot in its pool before it may spill to a fallback that has `spilled`
/// calls already. The first few go at once, and the queue takes the rest of a short peak.
pub fn wait_before_spilling(pool: &View, spilled: u32) -> Duration {
    let crowding =
        f64::from(spilled) / (f64::from(pool.slots) * CROWDED_SHARE).max(FEWEST_IN_CROWD);
    from_ms(LONGEST_WAIT_MS * (crowding * crowding).min(1.0))
}

/// The plan for a call that may have failed before. `views` is ordered as for [`plan`].
pub fn plan_after(past: &CallRecord, views: &mut Vec<View>) -> Plan {
    let allowed = |view: &View| !past.bars(view.key);
    if views.iter().any(|view| allowed(view) && !view.is(Signal::Drained)) {
        views.retain(allowed);
    }
    let mut plan = plan(views);
    if past.failed == 0 || plan.awaits.is_some() {
        return plan;
    }
    let serves = |view: &&View| !view.is(Signal::Drained) && !view.is(Signal::Loading);
    if let Some(next) = views.iter().filter(serves).find(|view| past.goes_next_to(view.key)) {
        // A retry goes where its verdict said. If that backend is full, it may go to one that the
        // call has not tried, but never back to one that it has.
        let untried = |id| views.iter().any(|view| view.id == id && view.is_new_to(past));
        plan.candidates.retain(|candidate| untried(candidate.id));
        plan.put_first(next.id, Choice::Retry);
    } else if let (None, [first, _, ..]) = (past.verdict, &mut *plan.candidates) {
        // The call's record was lost. The backend that looks best has most likely just failed it.
        first.tier = u16::MAX;
    }
    plan.candidates.iter_mut().for_each(|candidate| candidate.choice = Choice::Retry);
    // A call that has lost time already is not used to test a backend.
    Plan { probe: None, ..plan }
}

/// `views` has the preferred backends first, then the fallbacks in their rank.
pub fn plan(views: &[View]) -> Plan {
    let in_service = || views.iter().filter(|view| !view.is(Signal::Drained));
    let healthy_choice =
        |view: &View, usual| if view.share < 1.0 { Choice::Returning } else { usual };
    let mut plan = Plan::default();
    for view in in_service().filter(|view| view.preferred && view.trouble.is_none()) {
        let choice = healthy_choice(view, Choice::Preferred);
        plan.candidates.push(Candidate::new(view.id, 1, choice));
    }
    let at_home = !plan.candidates.is_empty();

    // The backend that traffic would leave. A fallback that is known to be worse comes after it.
    let home = in_service().find(|view| !at_home && view.preferred && view.is_slow());
    let is_worse =
        |view: &View| !view.preferred && home.is_some_and(|home| view.is_worse_than(home));
    let mut rest = Vec::new();
    for view in in_service().filter(|view| !view.is(Signal::Loading)) {
        if view.trouble.is_some() || is_worse(view) {
            rest.push(view);
        } else if !view.preferred {
            plan.then(view.id, healthy_choice(view, Choice::Fallback));
        }
    }
    let order = |view: &View| (view.rank().max(Rank::Slow), view.paused_for, is_worse(view));
    sort_by(&mut rest, |one, other| order(one).cmp(&order(other)).then(one.compare(other)));
    // A slow backend takes what has no room elsewhere. One that fails or throttles does not.
    for view in rest.iter().filter(|view| view.trouble.is_none() || view.is_slow()) {
        plan.then(
            view.id,
            if view.trouble.is_none() { Choice::Fallback } else { Choice::LeastBad },
        );
    }

    // A fallback that has answered again does, unless there is nothing better to wait for.
    for view in rest.iter().filter(|view| at_home && !view.preferred && view.is_mending()) {
        plan.then(view.id, Choice::LeastBad);
    }

    if plan.candidates.is_empty() {
        let loading = || in_service().filter(|view| view.is(Signal::Loading));
        let awaited = loading().find(|view| !view.load_expired);
        match (awaited, rest.first()) {
            (None, Some(least_bad)) => plan.then(least_bad.id, Choice::LeastBad),
            _ => {
                plan.awaits = awaited.or_else(|| loading().next()).map(|view| view.id);
                plan.probe = loading().find(|view| view.poll_is_due).map(|view| view.id);
            }
        }
    }
    // A fallback is only tested while it is needed, and a backend that serves anyway needs no test.
    let first = plan.candidates.first().map(|candidate| candidate.id);
    let mut due = in_service().filter(|view| view.probe_is_due && view.paused_for.is_zero());
    let tested = due.find(|view| (view.preferred || !at_home) && Some(view.id) != first);
    plan.probe = plan.probe.or(tested.map(|view| view.id));
    plan
}
