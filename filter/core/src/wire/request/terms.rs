//! What a request says about whether, and how, a broken answer to it can be continued.

use core::ops::Range;

use super::fields::{OPEN_MESSAGES, OPEN_PROMPT, REQUEST, RequestFields};
use crate::names::NotContinued;
use crate::wire::shape::{Json, Shape, Value, leaf, object};

/// More than any API takes. A request with more is not continued.
const MOST_STOPS: usize = 32;

/// The place in the body where an answer's text can be added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Input {
    /// Just after the last message.
    Messages { end: usize },
    /// At the prompt's closing quote.
    Prompt { end: usize },
}

/// An obstacle stays even if its key is repeated with a harmless value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    obstacle: Option<NotContinued>,
    pub stops: Vec<Box<[u8]>>,
    has_temperature: bool,
    has_seed: bool,
    message_lists: u8,
    messages_end: Option<usize>,
    ends_with_reply: bool,
    prompt_lists: u8,
    prompts: u8,
    prompt_end: Option<usize>,
    /// The values of vLLM's two flags, where the body has them.
    pub continue_final_message: Option<Range<usize>>,
    pub add_generation_prompt: Option<Range<usize>>,
}

impl Terms {
    pub fn obstacle(&self) -> Option<NotContinued> {
        if self.ends_with_reply {
            Some(NotContinued::OwnPrefill)
        } else if self.prompts > 1 || self.prompt_lists > 2 {
            Some(NotContinued::SeveralChoices)
        } else {
            self.obstacle
        }
    }

    /// Whether the same request would most likely get another answer.
    pub fn is_sampled(&self) -> bool {
        self.has_temperature && !self.has_seed
    }

    pub fn input(&self) -> Option<Input> {
        match (self.messages_end, self.prompt_end) {
            (Some(end), None) if self.message_lists == 1 => Some(Input::Messages { end }),
            (None, Some(end)) => Some(Input::Prompt { end }),
            _ => None,
        }
    }

    pub fn message(&mut self, value: &Value<'_>, is_reply: bool) {
        match value.json {
            Json::List => self.message_lists = self.message_lists.saturating_add(1),
            Json::Close { .. } => {
                (self.messages_end, self.ends_with_reply) = (Some(value.span.end), is_reply);
            }
            _ => self.messages_end = None,
        }
    }

    /// A prompt is a string or a list of token ids, and a list of prompts is a batch.
    pub fn prompt(&mut self, value: &Value<'_>) {
        self.prompt_end = None;
        match value.json {
            Json::List => self.prompt_lists = self.prompt_lists.saturating_add(1),
            Json::TextEnd => {
                self.prompts = self.prompts.saturating_add(1);
                self.prompt_end = value.span.end.checked_sub(1);
            }
            _ => {}
        }
    }

    fn refuse_if(&mut self, holds: bool, why: NotContinued) {
        if holds {
            self.obstacle.get_or_insert(why);
        }
    }

    fn stop(&mut self, value: &Value<'_>) {
        let Json::Text { head, len: len @ 1.. } = value.json else { return };
        let fits = head.len() == len && self.stops.len() < MOST_STOPS;
        self.refuse_if(!fits, NotContinued::Request);
        if fits {
            self.stops.push(head.into());
        }
    }
}

/// Whether an option is switched on or filled in.
fn is_set(value: &Value<'_>) -> bool {
    value.is_true() || value.has_content()
}

/// The keys of a request in a dialect that can be continued.
pub static CONTINUABLE: Shape<RequestFields> = object(&[
    ("messages", &OPEN_MESSAGES),
    ("prompt", &OPEN_PROMPT),
    ("stop_sequences", &STOP),
    ("n", &CHOICES),
    ("n_cmpl", &CHOICES),
    ("best_of", &CHOICES),
    ("logprobs", &leaf(logprobs)),
    ("prompt_logprobs", &leaf(logprobs)),
    ("return_token_ids", &leaf(logprobs)),
    ("n_probs", &leaf(more_logprobs)),
    ("top_logprobs", &leaf(more_logprobs)),
    ("echo", &UNFIT),
    ("suffix", &UNFIT),
    ("tool_choice", &TOOL_CHOICE),
    ("function_call", &TOOL_CHOICE),
    ("response_format", &RESPONSE_FORMAT),
    ("format", &CONSTRAINT),
    ("output_config", &CONSTRAINT),
    ("output_format", &CONSTRAINT),
    ("structured_outputs", &CONSTRAINT),
    ("structural_tag", &CONSTRAINT),
    ("guided_json", &CONSTRAINT),
    ("guided_regex", &CONSTRAINT),
    ("guided_choice", &CONSTRAINT),
    ("guided_grammar", &CONSTRAINT),
    ("json_schema", &CONSTRAINT),
    ("grammar", &CONSTRAINT),
    ("regex", &CONSTRAINT),
    ("ebnf", &CONSTRAINT),
    ("continue_final_message", &leaf(continue_final_message)),
    ("add_generation_prompt", &leaf(add_generation_prompt)),
    ("temperature", &leaf(temperature)),
    ("seed", &leaf(seed)),
    // Mistral's name.
    ("random_seed", &leaf(seed)),
    ("stop", &STOP),
])
.and(&REQUEST);

/// Ollama has these in its `options`.
pub static SAMPLING: Shape<RequestFields> =
    object(&[("temperature", &leaf(temperature)), ("seed", &leaf(seed)), ("stop", &STOP)]);

static STOP: Shape<RequestFields> = leaf(|fields, value| fields.term(value).stop(value));

static CHOICES: Shape<RequestFields> = leaf(|fields, value| {
    let is_one = value.json == Json::Null || value.count().is_some_and(|count| count <= 1);
    fields.term(value).refuse_if(!is_one, NotContinued::SeveralChoices);
});

static UNFIT: Shape<RequestFields> =
    leaf(|fields, value| fields.term(value).refuse_if(is_set(value), NotContinued::Request));

static TOOL_CHOICE: Shape<RequestFields> =
    object(&[("type", &TOOL_CHOICE), ("name", &TOOL_CHOICE), ("function", &TOOL_CHOICE)]).on(
        |fields, value| {
            let is_free = matches!(value.word(), b"" | b"auto" | b"none");
            fields.term(value).refuse_if(!is_free, NotContinued::ToolCall);
        },
    );

static RESPONSE_FORMAT: Shape<RequestFields> =
    object(&[("type", &RESPONSE_FORMAT), ("schema", &CONSTRAINT), ("json_schema", &CONSTRAINT)])
        .on(|fields, value| {
            let is_text = matches!(value.word(), b"" | b"text");
            fields.term(value).refuse_if(!is_text, NotContinued::StructuredOutput);
        });

/// An empty schema counts: it still asks for JSON.
static CONSTRAINT: Shape<RequestFields> = leaf(|fields, value| {
    let is_free = value.json == Json::Null || value.is_empty_text();
    fields.term(value).refuse_if(!is_free, NotContinued::StructuredOutput);
});

/// As a number it counts the alternatives, so 0 still asks for those of the chosen tokens.
fn logprobs(fields: &mut RequestFields, value: &Value<'_>) {
    fields.term(value).refuse_if(is_set(value) || value.count().is_some(), NotContinued::Logprobs);
}

fn more_logprobs(fields: &mut RequestFields, value: &Value<'_>) {
    fields.term(value).refuse_if(value.count() > Some(0), NotContinued::Logprobs);
}

fn temperature(fields: &mut RequestFields, value: &Value<'_>) {
    fields.term(value).has_temperature = value.number() > Some(0.0);
}

/// A negative seed asks for a random one.
fn seed(fields: &mut RequestFields, value: &Value<'_>) {
    fields.term(value).has_seed = value.number().is_some();
}

fn continue_final_message(fields: &mut RequestFields, value: &Value<'_>) {
    let terms = fields.term(value);
    terms.continue_final_message = value.scalar_span();
    let is_off = matches!(value.json, Json::Null | Json::Bool(false));
    terms.refuse_if(!is_off, NotContinued::OwnPrefill);
}

/// Without that prompt the answer is no assistant's turn, so it cannot be sent back as one.
fn add_generation_prompt(fields: &mut RequestFields, value: &Value<'_>) {
    let terms = fields.term(value);
    terms.add_generation_prompt = value.scalar_span();
    let is_on = matches!(value.json, Json::Null | Json::Bool(true));
    terms.refuse_if(!is_on, NotContinued::Request);
}
