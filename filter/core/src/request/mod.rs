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
use crate::config::{Affinity, Backend, BackendId, Config, EMBEDDINGS, RERANK, Rule};
use crate::headers::Headers;
use crate::names::Task;
use crate::store::keys::ModelKey;
use crate::store::makers::Maker;
use crate::wire::{RequestFacts, RequestScanner, StateId};

/// An answer that is capped below this has too few gaps to measure.
const FEWEST_TOKENS: u64 = 8;

/// A request that is too large to hold is routed by a model that stands within this many bytes.
pub const BODY_START: usize = 16 << 10;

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
    /// The bytes of its body that have come, and whether its model is among the first of them.
    bytes: usize,
    has_early_model: bool,
    /// Its model as known at admission. That may be none.
    model_key: ModelKey,
    is_admitted: bool,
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
        if needs_own_rule(head.endpoint.task) && !possible_rules.iter().any(Rule::names_its_calls) {
            return None;
        }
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
            bytes: 0,
            has_early_model: false,
            model_key: ModelKey::default(),
            is_admitted: false,
            route: None,
            destinations: Destinations::default(),
            start_unix_ms,
            share_draw,
        })
    }

    pub fn push_body(&mut self, chunk: &[u8]) {
        if let Some(scanner) = &mut self.scanner {
            scanner.push(chunk);
            self.bytes = scanner.bytes();
            self.has_early_model |= scanner.model_end().is_some_and(|end| end <= BODY_START);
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
        let directed = Destinations::new(config, &self.rule, self.head.directive.take().as_deref());
        let complaint = directed.as_ref().err().cloned().or(self.head.complaint.take());
        self.destinations = directed.or_else(|_| Destinations::new(config, &self.rule, None))?;
        let (api, class) = (self.api(), self.head.class);
        self.destinations.keep(config, |backend| backend.takes(api, class));
        self.model_key = self.model().map(ModelKey::of).unwrap_or_default();
        self.is_admitted = true;
        complaint.map_or(Ok(()), Err)
    }

    /// After [`Self::fix_destinations`], for a body that is too large to hold: keeps the backends
    /// that need no change to it. Says whether it can be routed at all.
    pub fn forgo_body(&mut self, config: &Config) -> bool {
        let has_model = self.head.endpoint.model.is_some();
        let model = self.model().map(String::from);
        self.destinations.keep(config, |it| has_model || it.model.is_none() || it.model == model);
        let is_known = has_model || self.has_early_model || !self.possible_rules.route_by_model();
        is_known && !self.destinations.are_none(config)
    }

    /// After [`Self::fix_destinations`]: it can only go to these backends.
    pub fn keep_backends(&mut self, config: &Config, keeps: impl Fn(&Backend) -> bool) {
        self.destinations.keep(config, keeps);
    }

    /// Its word in a backend's `apis`.
    pub fn api(&self) -> &'static str {
        match self.head.endpoint.task {
            Task::Embeddings => EMBEDDINGS,
            Task::Rerank => RERANK,
            _ => self.head.endpoint.dialect.as_str(),
        }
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
        if head.endpoint.task != Task::Generation {
            self.is_other_task()
        } else if head.endpoint.is_certain() || head.names_llm_api {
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

    /// A call that asks for no answer is guarded only for the sake of its model.
    fn is_other_task(&self) -> Option<bool> {
        let is_known = match needs_own_rule(self.head.endpoint.task) {
            true => self.rule.names_its_calls(),
            false => self.head.endpoint.model.is_some() || self.model().is_some(),
        };
        let is_settled =
            !self.is_uploading() || (self.is_admitted && needs_own_rule(self.head.endpoint.task));
        (is_known || is_settled).then_some(is_known)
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

    /// Whether its first token may come long after its prompt has been read.
    pub fn may_start_late(&self) -> bool {
        self.may_reason_unseen() || self.is_background()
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

    pub fn model_key(&self) -> ModelKey {
        self.model_key
    }

    /// The size of its body, as far as is known.
    pub fn size(&self) -> u64 {
        self.head.length.unwrap_or(self.bytes as u64)
    }

    /// The rule's cap on its output, if it asks for any.
    pub fn rule_cap(&self) -> Option<u64> {
        self.rule
            .max_output_tokens
            .filter(|_| self.head.endpoint.task == Task::Generation)
            .map(u64::from)
    }

    /// The lower of its own cap and the rule's.
    pub fn output_cap(&self) -> Option<u64> {
        self.facts
            .as_ref()
            .and_then(|facts| facts.output_cap)
            .into_iter()
            .chain(self.rule_cap())
            .min()
    }

    /// How long an attempt may take if the answer comes in one piece.
    pub fn response_limit(&self) -> Option<Duration> {
        self.rule.deadlines.response_for(self.output_cap().unwrap_or(0))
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

/// A rule that is meant for chat would send these to a chat model, or to a fallback whose vectors
/// do not match those that the caller has stored.
fn needs_own_rule(task: Task) -> bool {
    matches!(task, Task::Embeddings | Task::Rerank)
}
