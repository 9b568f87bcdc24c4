//! What a request body says, and the changes that a backend's settings make to it.

mod edits;
mod fields;
mod prefill;
mod prompt;
mod terms;

pub use edits::{Edit, apply_edits, sort_edits};
pub use fields::{PLAIN_PROMPT, REQUEST, RequestFields, THINKING};
pub use prefill::Prefill;
pub use terms::{CONTINUABLE, Input, SAMPLING, Terms};

use self::edits::{Editor, Places};
use self::prompt::PromptKeys;
use super::dialects::Api;
use super::json::Scanner;
use super::operation::Operation;
use super::state::{StateId, StateIds};

/// Reads a request body as it arrives, without keeping it.
pub struct RequestScanner {
    operation: Operation,
    scanner: Scanner<RequestFields>,
    fields: RequestFields,
    len: usize,
}

impl RequestScanner {
    pub fn new(operation: impl Into<Operation>) -> Self {
        let operation = operation.into();
        let scanner = Scanner::new(operation.dialect.spec().request);
        Self { operation, scanner, fields: RequestFields::default(), len: 0 }
    }

    /// Before any of the body: hash enough of the prompt for [`RequestFacts::prefixes`].
    pub fn read_prefixes(&mut self) {
        self.fields.read_whole_prompt();
    }

    /// The bytes that it has read.
    pub(crate) fn bytes(&self) -> usize {
        self.len
    }

    /// How far into the body its model stands, once that has come.
    pub(crate) fn model_end(&self) -> Option<usize> {
        self.fields.places().model.as_ref().map(|place| place.end)
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.scanner.push(chunk, self.len, &mut self.fields);
        self.len = self.len.saturating_add(chunk.len());
    }

    /// What the bytes so far say. A body that is cut short or not JSON gives what came before that.
    pub fn finish(&self) -> RequestFacts {
        let (operation, fields) = (&self.operation, &self.fields);
        let spec = operation.dialect.spec();
        let is_llm_call = self.is_llm_call();
        let may_edit = self.scanner.is_done() && is_llm_call == Some(true);
        let model = operation.model.as_deref().or(fields.model_name());
        RequestFacts {
            model: model.map(Into::into),
            streams: operation.streams.or(fields.streams()).unwrap_or(spec.streams_by_default),
            input_tokens: fields.estimate_tokens(self.len),
            output_cap: fields.places().output_cap(&spec.cap),
            dialect: operation.dialect,
            needs_model: spec.model_in_body && operation.model.is_none(),
            is_llm_call,
            offers_tools: fields.offers_tools(),
            may_reason_unseen: fields.may_reason(model),
            is_background: fields.is_background(),
            cache_key: fields.cache_key(),
            prompt: fields.prompt_reader().keys(),
            // Other APIs have encrypted content too, but any server of the model can read that.
            refers_to: if spec.keeps_state { fields.refers_to() } else { StateIds::default() },
            editable: may_edit.then(|| {
                let model = fields.model_name().map(Into::into);
                Box::new(Editable {
                    model,
                    places: fields.places().clone(),
                    terms: fields.terms().clone(),
                })
            }),
        }
    }

    fn is_llm_call(&self) -> Option<bool> {
        // One key such as `model` or `prompt` could be any service's.
        let signs = self.fields.count_signs() + u32::from(self.operation.model.is_some());
        if self.operation.is_certain() || signs >= 2 {
            Some(true)
        } else if self.scanner.is_done() {
            Some(self.fields.is_bare_call())
        } else {
            self.scanner.is_broken().then_some(false)
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RequestFacts {
    /// The model that the path names, or else the body.
    pub model: Option<String>,
    pub streams: bool,
    /// An estimate from the size of the body, with a flat rate for each inline attachment.
    pub input_tokens: u64,
    /// The request's own limit on output tokens.
    pub output_cap: Option<u64>,
    dialect: Api,
    needs_model: bool,
    is_llm_call: Option<bool>,
    offers_tools: bool,
    may_reason_unseen: bool,
    is_background: bool,
    cache_key: Option<u64>,
    prompt: PromptKeys,
    refers_to: StateIds,
    /// Set if the body is a whole JSON object and an LLM call.
    editable: Option<Box<Editable>>,
}

#[derive(Clone, Debug, PartialEq)]
struct Editable {
    model: Option<String>,
    places: Places,
    terms: Terms,
}

impl RequestFacts {
    /// `Some(true)` once the path or the body shows an LLM call, and `Some(false)` once the body
    /// has closed, or has proved not to be JSON, without that. `None` until then: a body that ends
    /// while this is `None`, such as an empty one, is no LLM call.
    pub fn is_llm_call(&self) -> Option<bool> {
        self.is_llm_call
    }

    /// Whether the model may call a tool. Many servers send nothing while they make such a call.
    pub fn offers_tools(&self) -> bool {
        self.offers_tools
    }

    /// Whether the request or its model calls for reasoning, which the backend may not show.
    pub fn may_reason_unseen(&self) -> bool {
        self.may_reason_unseen
    }

    /// Whether the backend goes on with the call when its client has left.
    pub fn is_background(&self) -> bool {
        self.is_background
    }

    /// A hash of the body's `prompt_cache_key`.
    pub fn cache_key(&self) -> Option<u64> {
        self.cache_key
    }

    /// Hashes of ever longer beginnings of the prompt, after [`RequestScanner::read_prefixes`].
    pub fn prefixes(&self) -> &[u64] {
        &self.prompt.prefixes
    }

    /// A hash of what came before the model's first reply. A conversation's turns have the same.
    pub fn opening(&self) -> u64 {
        self.prompt.opening
    }

    /// What the call refers to, of the things that one backend has made.
    pub(crate) fn refers_to(&self) -> impl Iterator<Item = StateId> + use<> {
        self.refers_to.all()
    }

    pub(crate) fn conversation(&self) -> Option<StateId> {
        self.refers_to.conversation
    }

    /// The edits, in order, that put `model` in the body and keep its output within
    /// `max_output_tokens`. Only an LLM call whose body is a whole JSON object gets any.
    pub fn edits(&self, model: Option<&str>, max_output_tokens: Option<u64>) -> Vec<Edit> {
        self.edits_with(model, max_output_tokens, None)
    }

    /// The same for a server that takes a chat call's cap under the name `cap_field`.
    pub fn edits_with(
        &self,
        model: Option<&str>,
        max_output_tokens: Option<u64>,
        cap_field: Option<&str>,
    ) -> Vec<Edit> {
        let Some(body) = &self.editable else { return Vec::new() };
        self.editor(body, model, max_output_tokens, cap_field).into_edits()
    }

    /// The same for a request that takes up a broken answer. It also gets the text so far, and
    /// its limits are lowered by that text's tokens.
    pub(super) fn edits_to_continue(
        &self,
        model: Option<&str>,
        rule_cap: Option<u64>,
        cap_field: Option<&str>,
        prefill: &Prefill<'_>,
    ) -> Vec<Edit> {
        let Some(body) = &self.editable else { return Vec::new() };
        let caps = [self.output_cap, rule_cap, prefill.default_cap];
        let cap = caps.into_iter().flatten().min();
        let left = cap.map(|cap| cap.saturating_sub(prefill.tokens).max(1));
        let mut editor = self.editor(body, model, left, rule_cap.and(cap_field));
        editor.lower_min_tokens(prefill.tokens, left);
        prefill.add_to(&mut editor, &body.terms);
        editor.into_edits()
    }

    pub(super) fn dialect(&self) -> Api {
        self.dialect
    }

    /// Nothing for a body that cannot be edited.
    pub(super) fn terms(&self) -> Option<&Terms> {
        self.editable.as_ref().map(|body| &body.terms)
    }

    /// The cap that servers apply because the body does not mention one.
    pub(super) fn default_cap(&self) -> Option<u64> {
        let mentions_cap = self.editable.as_ref()?.places.caps.iter().any(Option::is_some);
        if mentions_cap { None } else { self.dialect.spec().cap.default }
    }

    fn editor<'a>(
        &self,
        body: &'a Editable,
        model: Option<&str>,
        max_output_tokens: Option<u64>,
        cap_field: Option<&str>,
    ) -> Editor<'a> {
        let mut editor = body.places.editor();
        if let Some(model) = model.filter(|model| body.model.as_deref() != Some(model)) {
            editor.set_model(model, self.needs_model);
        }
        if let Some(max) = max_output_tokens {
            editor.cap_output(
                &self.dialect.spec().cap,
                max,
                cap_field.filter(|_| self.dialect == Api::Chat),
            );
        }
        editor
    }

    /// Whether [`edits`](Self::edits) would put `cap` on a request that has no limit of its own.
    /// Most servers refuse a cap that does not fit the context beside the prompt, where they would
    /// have served the call without it. Lowering a cap never has that effect.
    pub fn adds_cap(&self, cap: u64) -> bool {
        self.output_cap.is_none() && !self.edits(None, Some(cap)).is_empty()
    }

    /// Frees what only [`edits`](Self::edits) needs. It gives none from then on, and
    /// [`adds_cap`](Self::adds_cap) is false.
    pub fn forgo_edits(&mut self) {
        self.editable = None;
    }
}
