//! Joins a broken answer and its continuation, so that the client reads one answer.
//!
//! A wrong answer is worse than an error, so whatever is in doubt is refused.
//!
//! - `parts` finds the text, the names and the counts in one event.
//! - `delivered` is what the client has been given so far.
//! - `splice` rewrites the events of a later attempt, with `overlap` for their text and `recount`
//!   for their usage.
//! - `ending` writes the last events of an answer that needs no further attempt.

mod delivered;
mod ending;
mod overlap;
mod parts;
mod recount;
mod splice;

use self::delivered::Delivered;
use self::overlap::Overlap;
use self::parts::Parts;
use self::recount::Recount;
use self::splice::Splice;
use super::dialects::Api;
use super::request::{Edit, Input, Prefill, RequestFacts};
use super::units::Unit;
use crate::names::{Continuation, NotContinued};

/// What a message, two flags and a cap add to a body, beside the text.
const PREFILL_FRAME: usize = 160;

/// A continuation does not fit the answer so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Diverged;

/// The kinds of stream that can be continued.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Chat,
    Completions,
    Anthropic,
    OllamaChat,
    OllamaGenerate,
}

/// Follows one answer through all of its attempts.
///
/// Give every unit to [`pass`](Self::pass). When an attempt breaks, ask [`ending`](Self::ending)
/// and then [`obstacle`](Self::obstacle). If neither gives anything, choose a backend whose
/// [`method`](Self::method) is allowed, and call [`resume`](Self::resume).
pub struct Seam {
    form: Form,
    /// The request has a place for the text so far.
    takes_prefill: bool,
    is_sampled: bool,
    stops: Vec<Box<[u8]>>,
    default_cap: Option<u64>,
    delivered: Delivered,
    /// Set from the second attempt on.
    splice: Option<Box<Splice>>,
}

impl Seam {
    /// Fails if no answer to this request could be continued. `facts` must still allow edits.
    pub fn new(facts: &RequestFacts) -> Result<Self, NotContinued> {
        let input = facts.terms().and_then(|terms| terms.input());
        let has_messages = matches!(input, Some(Input::Messages { .. }));
        let (form, takes_prefill) = match facts.dialect() {
            Api::Chat => (Form::Chat, has_messages),
            Api::Completions => (Form::Completions, input.is_some() && !has_messages),
            Api::Anthropic => (Form::Anthropic, has_messages),
            Api::Ollama if has_messages => (Form::OllamaChat, true),
            // Ollama puts a template around the prompt, so added text would be the user's.
            Api::Ollama => (Form::OllamaGenerate, false),
            _ => return Err(NotContinued::Dialect),
        };
        let terms = facts.terms().ok_or(NotContinued::Request)?;
        if let Some(obstacle) = terms.obstacle() {
            return Err(obstacle);
        }
        Ok(Self {
            form,
            takes_prefill,
            is_sampled: terms.is_sampled(),
            stops: terms.stops.clone(),
            default_cap: facts.default_cap(),
            delivered: Delivered::default(),
            splice: None,
        })
    }

    /// Takes one whole unit of the attempt that now has the answer, but never an error, and appends
    /// to `out` what the client is to get. For the first attempt that is always `event` itself.
    /// After a failure, nothing wrong has been appended, and the attempt is of no further use.
    #[inline]
    pub fn pass(&mut self, event: &[u8], unit: &Unit, out: &mut Vec<u8>) -> Result<(), Diverged> {
        if let Some(splice) = &mut self.splice {
            return splice.pass(event, unit, &mut self.delivered, out);
        }
        out.extend_from_slice(event);
        match unit {
            Unit::Repeat { text } => {
                self.delivered.add_repeat(event.get(text.clone()).unwrap_or_default());
            }
            Unit::Filler => {}
            Unit::Output | Unit::Event => {
                self.delivered.add(event, &Parts::read(self.form, event, unit))
            }
            Unit::Error | Unit::Unread => self.delivered.lose_track(),
        }
        Ok(())
    }

    /// Why the answer so far cannot be continued, if it cannot.
    pub fn obstacle(&self) -> Option<NotContinued> {
        let text = match self.delivered.text() {
            Ok(text) => text,
            Err(obstacle) => return Some(obstacle),
        };
        // A server looks for stop strings only in what it has written itself.
        let ends_with_start_of = |stop: &[u8]| {
            (1..=stop.len())
                .filter_map(|len| stop.get(..len))
                .any(|it| text.as_bytes().ends_with(it))
        };
        // Chat templates rewrite a message that has these tags. Some open the first in the prompt.
        let is_think_tag = |at: usize| {
            let name = text.get(at + 1..).unwrap_or_default();
            name.strip_prefix('/').unwrap_or(name).starts_with("think>")
        };
        if memchr::memchr_iter(b'<', text.as_bytes()).any(is_think_tag) {
            Some(NotContinued::Reasoning)
        } else if self.stops.iter().any(|stop| ends_with_start_of(stop)) {
            Some(NotContinued::StopSequence)
        } else {
            None
        }
    }

    /// How a backend that declares `declared` would continue this answer.
    pub fn method(&self, declared: Continuation) -> Result<Continuation, NotContinued> {
        let method = self.usable(declared);
        if method == Continuation::Replay && self.is_sampled && self.delivered.has_words() {
            return Err(NotContinued::Sampled);
        }
        Ok(method)
    }

    /// The bytes that end an answer which needs no further attempt: it lacks at most its end
    /// marker, or it has used up `cap` and so ends with `length`.
    pub fn ending(&self, cap: Option<u64>) -> Option<Vec<u8>> {
        let cap = [cap, self.default_cap()].into_iter().flatten().min();
        ending::write(self.form, &self.delivered, cap).map(String::into_bytes)
    }

    /// Starts the next attempt, and gives the edits to the original body, of which `facts` is a
    /// scan. They include those of [`RequestFacts::edits_with`].
    pub fn resume(
        &mut self,
        method: Continuation,
        facts: &RequestFacts,
        model: Option<&str>,
        rule_cap: Option<u64>,
        cap_field: Option<&str>,
    ) -> Vec<Edit> {
        let method = self.usable(method);
        let whole = self.delivered.text().unwrap_or_default();
        // Templates trim a message, Anthropic refuses one that ends in white space, and a lone
        // space derails a model. So the backend is left to write that part again.
        let text = whole.trim_end();
        let tokens = self.delivered.tokens_of_words();
        let (overlap, recount, edits) = if text.is_empty() || method == Continuation::Replay {
            let overlap =
                if text.is_empty() { Overlap::Space { at: 0 } } else { Overlap::Replay { at: 0 } };
            (overlap, None, facts.edits_with(model, rule_cap, cap_field))
        } else {
            let overlap = match self.form {
                // No template is involved, and `echo` has been refused.
                Form::Completions => Overlap::Space { at: text.len() },
                _ => Overlap::echo(text, method),
            };
            let prefill = Prefill { method, text, tokens, default_cap: self.default_cap() };
            let edits = facts.edits_to_continue(model, rule_cap, cap_field, &prefill);
            (overlap, Some(Recount::new(tokens, self.delivered.input_tokens())), edits)
        };
        self.splice = Some(Box::new(Splice::new(self.form, overlap, recount)));
        edits
    }

    /// About how many bytes [`resume`](Self::resume) adds to the body.
    pub fn added_bytes(&self) -> usize {
        self.delivered.text_len() + PREFILL_FRAME
    }

    /// The marks and flags belong to the chat API. A server that needs them there is not known to
    /// go on from a bare message in another.
    fn usable(&self, declared: Continuation) -> Continuation {
        let is_known = matches!(self.form, Form::Chat | Form::Completions)
            || declared == Continuation::AssistantMessage;
        if self.takes_prefill && is_known { declared } else { Continuation::Replay }
    }

    /// An answer that has run past the dialect's default comes from a server that has none.
    fn default_cap(&self) -> Option<u64> {
        self.default_cap.filter(|cap| self.delivered.tokens() <= *cap)
    }
}
