//! What the client has asked for, and the rule that applies to it.
//!
//! It is learnt bit by bit. The headers come first, and in the drop-in set-up the body, with the
//! model that may choose another rule, shows only after dispatch.

mod destinations;
pub mod head;
mod rules;
mod signature;
pub mod stamp;

pub use destinations::Destinations;

use core::time::Duration;
use std::sync::Arc;

use self::head::Head;
use self::rules::PossibleRules;
use crate::config::{Affinity, BackendId, Config, Rule};
use crate::headers::Headers;
use crate::store::makers::Maker;
use crate::wire::{RequestFacts, RequestScanner, StateId};

/// An answer that is capped below this has too few gaps to measure.
const FEWEST_TOKENS: u64 = 8;

pub struct Request {
    head: Head,
    possible_rules: PossibleRules,
    rule: Arc<Rule>,
    /// Gone once the body has ended.
    scanner: Option<Box<RequestScanner>>,
    facts: Option<RequestFacts>,
    /// A hash of what the affinity header says, and of that or else of `prompt_cache_key`.
    named_by_header: Option<u64>,
    conversation_name: Option<u64>,
    route: Option<BackendId>,
    destinations: Destinations,
    start_unix_ms: u64,
    share_draw: f64,
}

impl Request {
    /// `share_draw` is random, from 0 to 1.
    pub fn new(
        config: &Config,
        headers: &Headers,
        head: Head,
        start_unix_ms: u64,
        share_draw: f64,
    ) -> Option<Self> {
        let possible_rules = PossibleRules::new(config, headers, head.class);
        let routings = || possible_rules.iter().map(|rule| &rule.routing);
        let name = routings().find_map(|routing| headers.get(routing.affinity_header.as_ref()?));
        let named_by_header = name.and_then(StateId::of).map(StateId::hash);
        let mut scanner = Box::new(RequestScanner::new(&head.endpoint));
        if name.is_none()
            && routings().any(|it| it.steer_replicas && it.affinity == Affinity::Prefix)
        {
            scanner.read_prefixes();
        }
        Some(Self {
            rule: possible_rules.first_for(head.endpoint.model.as_deref())?.clone(),
            possible_rules,
            scanner: Some(scanner),
            named_by_header,
            conversation_name: named_by_header,
            head,
            facts: None,
            route: None,
            destinations: Destinations::default(),
            start_unix_ms,
            share_draw,
        })
    }

    pub fn push_body(&mut self, chunk: &[u8]) {
        if let Some(scanner) = &mut self.scanner {
            scanner.push(chunk);
        }
    }

    /// Brings the facts and the rule up to date with what has come of the body.
    pub fn read_facts(&mut self) {
        let Some(scanner) = &self.scanner else { return };
        let facts = scanner.finish();
        if let Some(rule) = self.possible_rules.first_for(facts.model.as_deref()) {
            self.rule = rule.clone();
        }
        self.conversation_name = self.named_by_header.or(facts.cache_key());
        self.facts = Some(facts);
    }

    pub fn end_body(&mut self) {
        self.scanner = None;
    }

    /// Frees what was kept for changing the body.
    pub fn forgo_edits(&mut self) {
        self.facts.iter_mut().for_each(RequestFacts::forgo_edits);
    }

    /// Fixes the destinations under the current rule. The error says which of the filter's own
    /// headers is malformed, and how.
    pub fn fix_destinations(&mut self, config: &Config) -> Result<(), String> {
        let directive = self.head.directive.take();
        self.destinations = Destinations::new(config, &self.rule, directive.as_deref())?;
        self.head.complaint.take().map_or(Ok(()), Err)
    }

    /// After [`Self::fix_destinations`]: it can only go to this maker of what it refers to.
    pub fn pin(&mut self, config: &Config, maker: Option<Maker>) {
        self.destinations.pin(config, maker);
    }

    pub fn set_route(&mut self, backend: BackendId) {
        self.route = Some(backend);
    }

    /// The backend behind the route that Envoy has matched.
    pub fn route(&self) -> Option<BackendId> {
        self.route
    }

    /// The wall clock at its arrival.
    pub fn start_unix_ms(&self) -> u64 {
        self.start_unix_ms
    }

    pub fn head(&self) -> &Head {
        &self.head
    }

    pub fn facts(&self) -> Option<&RequestFacts> {
        self.facts.as_ref()
    }

    pub fn rule(&self) -> &Arc<Rule> {
        &self.rule
    }

    /// The rules that may yet turn out to apply, the current one included.
    pub fn possible_rules(&self) -> impl Iterator<Item = &Rule> {
        self.possible_rules.iter()
    }

    pub fn destinations(&self) -> &Destinations {
        &self.destinations
    }

    /// Decides whether the request is part of the share that a recovering backend gets.
    pub fn share_draw(&self) -> f64 {
        self.share_draw
    }

    pub fn is_uploading(&self) -> bool {
        self.scanner.is_some()
    }

    pub fn streams(&self) -> bool {
        match self.head.is_compressed {
            true => self.head.endpoint.streams.unwrap_or(self.head.accepts_stream),
            false => self.facts.as_ref().is_some_and(|facts| facts.streams),
        }
    }

    /// `None` while the path may only look like an LLM's, and the body has not told yet.
    pub fn is_llm_call(&self) -> Option<bool> {
        let head = &self.head;
        if head.endpoint.is_certain() || head.names_llm_api {
            Some(true)
        } else if head.length == Some(0) {
            Some(false)
        } else if head.is_compressed {
            Some(self.streams())
        } else {
            let by_body = self.facts.as_ref().and_then(RequestFacts::is_llm_call);
            if self.is_uploading() { by_body } else { by_body.or(Some(false)) }
        }
    }

    pub fn may_be_llm_call(&self) -> bool {
        self.is_llm_call() != Some(false)
    }

    /// Many servers send nothing while the model writes a tool call.
    pub fn offers_tools(&self) -> bool {
        self.facts.as_ref().is_some_and(RequestFacts::offers_tools)
    }

    pub fn may_reason_unseen(&self) -> bool {
        self.facts.as_ref().is_some_and(RequestFacts::may_reason_unseen)
    }

    /// Whether its answer will have gaps to measure, as far as is known.
    pub fn may_show_gaps(&self) -> bool {
        let cap = self.facts.as_ref().and_then(|facts| facts.output_cap);
        self.is_uploading() || (self.streams() && cap.is_none_or(|cap| cap >= FEWEST_TOKENS))
    }

    pub fn is_background(&self) -> bool {
        self.facts.as_ref().is_some_and(RequestFacts::is_background)
    }

    /// Whether later calls may refer to what it makes, and must then be kept from other targets.
    pub fn leaves_state(&self) -> bool {
        let routing = &self.rule.routing;
        let has_choice = || routing.steer_replicas || !routing.prefer.is_empty();
        self.head.endpoint.dialect.keeps_state() && has_choice() && !routing.shared_state
    }

    /// What it refers to, of the things that one backend has made.
    pub fn refers_to(&self) -> impl Iterator<Item = StateId> + use<> {
        self.head
            .resumes
            .into_iter()
            .chain(self.facts.as_ref().map(RequestFacts::refers_to).into_iter().flatten())
    }

    /// The name that its caller has given its conversation, if that is to keep it in one place.
    pub fn conversation_name(&self) -> Option<u64> {
        self.conversation_name.filter(|_| self.rule.routing.affinity == Affinity::Prefix)
    }

    /// What the turns of its conversation have in common.
    pub fn conversation(&self) -> u64 {
        self.conversation_name.or(self.facts.as_ref().map(RequestFacts::opening)).unwrap_or(0)
    }

    /// Hashes of ever longer beginnings of its prompt; or, with `true`, the one of its conversation's name.
    pub fn prefixes(&self) -> (&[u64], bool) {
        match (&self.conversation_name, &self.facts) {
            (Some(name), _) => (core::slice::from_ref(name), true),
            (None, facts) => (facts.as_ref().map_or(&[], RequestFacts::prefixes), false),
        }
    }

    pub fn model(&self) -> Option<&str> {
        self.facts.as_ref()?.model.as_deref()
    }

    /// The input tokens by the size of the body, before any backend's correction.
    pub fn estimated_input(&self) -> u64 {
        self.facts.as_ref().map_or(0, |facts| facts.input_tokens)
    }

    /// The time that the whole call has: the rule's `total`, or the caller's budget if that is less.
    pub fn total(&self) -> Duration {
        self.rule.deadlines.total.min(self.head.budget.unwrap_or(Duration::MAX))
    }
}
