//! Finds the parts of one whole event that a seam reads or rewrites.

use core::ops::Range;

use super::Form;
use crate::names::NotContinued;
use crate::wire::json::Scanner;
use crate::wire::shape::{Json, Shape, Sink, Value, ignored, leaf, object};
use crate::wire::units::Unit;

pub const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Plain,
    /// It has no data.
    Blank,
    /// Its data is no JSON object.
    Unreadable,
    MessageStart,
    BlockStart,
    BlockStop,
    /// The stream's end marker.
    End,
}

#[derive(Clone)]
pub struct Number {
    pub value: u64,
    pub place: Range<usize>,
}

/// The counts of an event's usage.
#[derive(Default)]
pub struct Counts {
    /// These add up to the input: plain, written to a cache, and read from one.
    pub input: [Option<Number>; 3],
    /// The part of the plain input that came from a cache.
    pub cached: Option<Number>,
    pub output: Option<Number>,
    pub total: Option<Number>,
}

impl Counts {
    /// Nothing for zero, which some servers send until they know.
    pub fn whole_input(&self) -> Option<u64> {
        let sum = self.input.iter().flatten().map(|part| part.value).fold(0, u64::saturating_add);
        (sum > 0).then_some(sum)
    }
}

/// Places count from the start of the event's framing.
#[derive(Default)]
pub struct Parts {
    pub kind: Kind,
    /// It is a line of JSON, and no server-sent event.
    pub is_line: bool,
    /// The answer's id, its time and its model.
    pub names: [Option<Range<usize>>; 3],
    pub role: Option<Range<usize>>,
    pub has_choice: bool,
    /// That of an Anthropic content block.
    pub index: Option<Number>,
    pub text: String,
    pub text_place: Option<Range<usize>>,
    /// It says why the answer is over.
    pub finishes: bool,
    pub counts: Counts,
    /// It has output of a kind that cannot be continued.
    pub obstacle: Option<NotContinued>,
}

impl Sink for Parts {
    /// Only a delta reports its unknown keys. One that is not empty may be output.
    fn unnamed(&mut self, bytes: &[u8]) {
        let is_empty = bytes.iter().all(|byte| b"\"[]{} \n".contains(byte));
        self.refuse_if(!is_empty, NotContinued::OtherOutput);
    }
}

impl Parts {
    pub fn read(form: Form, event: &[u8], unit: &Unit) -> Self {
        let mut parts = Self::default();
        let mut scanner = Scanner::new(match form {
            Form::Chat => &CHAT,
            Form::Completions => &COMPLETIONS,
            Form::Anthropic => &ANTHROPIC,
            Form::OllamaChat | Form::OllamaGenerate => &OLLAMA,
        });
        let mut rest = event.strip_prefix(BYTE_ORDER_MARK).unwrap_or(event).trim_ascii_start();
        parts.is_line = rest.starts_with(b"{");
        let mut data: &[u8] = &[];
        while !rest.is_empty() {
            let line;
            let len = memchr::memchr2(b'\r', b'\n', rest).map_or(rest.len(), |end| end + 1);
            (line, rest) = rest.split_at_checked(len).unwrap_or((rest, &[]));
            if let Some(piece) =
                if parts.is_line { Some(line) } else { line.strip_prefix(b"data:") }
            {
                scanner.push(piece, event.len() - rest.len() - piece.len(), &mut parts);
                if data.is_empty() {
                    data = piece.trim_ascii();
                }
            }
        }
        if !scanner.is_done() {
            let kind = match data {
                b"" => Kind::Blank,
                b"[DONE]" => Kind::End,
                _ => Kind::Unreadable,
            };
            return Self { kind, ..Self::default() };
        }
        if let Some(quoted) = parts.text_place.clone().and_then(|place| event.get(place)) {
            match serde_json::from_slice(quoted) {
                Ok(text) => parts.text = text,
                // Half a character, as a lone surrogate or as bytes.
                Err(_) => parts.refuse_if(true, NotContinued::OtherOutput),
            }
        }
        // The stream's reader knows of more places for output than are named here.
        let is_output = matches!(unit, Unit::Output | Unit::Repeat { .. });
        parts.refuse_if(is_output && parts.text.is_empty(), NotContinued::OtherOutput);
        parts
    }

    fn refuse_if(&mut self, holds: bool, why: NotContinued) {
        if holds {
            self.obstacle.get_or_insert(why);
        }
    }
}

fn number(value: &Value<'_>) -> Option<Number> {
    Some(Number { value: value.count()?, place: value.span.clone() })
}

/// Azure's first event has an empty id and model, and 0 for its time.
fn name<const N: usize>(parts: &mut Parts, value: &Value<'_>) {
    if let (Some(name), true) =
        (parts.names.get_mut(N), value.has_content() || value.count() > Some(0))
    {
        *name = value.scalar_span();
    }
}

fn input<const N: usize>(parts: &mut Parts, value: &Value<'_>) {
    if let Some(count) = parts.counts.input.get_mut(N) {
        *count = number(value);
    }
}

static OUTPUT: Shape<Parts> = leaf(|parts, value| parts.counts.output = number(value));

static TEXT: Shape<Parts> = leaf(|parts, value| match value.json {
    Json::Null => {}
    Json::Text { .. } if parts.text_place.is_none() => parts.text_place = value.scalar_span(),
    _ => parts.refuse_if(true, NotContinued::OtherOutput),
});

static FINISH: Shape<Parts> = leaf(|parts, value| parts.finishes |= value.has_content());

static REASONING: Shape<Parts> =
    leaf(|parts: &mut Parts, value| parts.refuse_if(value.has_content(), NotContinued::Reasoning))
        .only();

static TOOL_CALL: Shape<Parts> =
    leaf(|parts: &mut Parts, value| parts.refuse_if(value.has_content(), NotContinued::ToolCall))
        .only();

static CHAT: Shape<Parts> =
    object(&[("choices", &object(&[("delta", &DELTA)]).and(&CHOICE).only().on(choice))])
        .and(&OPENAI)
        .only();

static COMPLETIONS: Shape<Parts> =
    object(&[("choices", &object(&[("text", &TEXT)]).and(&CHOICE).only().on(choice))])
        .and(&OPENAI)
        .only();

static OPENAI: Shape<Parts> = object(&[
    ("id", &leaf(name::<0>)),
    ("created", &leaf(name::<1>)),
    ("model", &leaf(name::<2>)),
    ("usage", &USAGE),
    ("x_groq", &object(&[("usage", &USAGE)]).only()),
]);

static CHOICE: Shape<Parts> = object(&[
    (
        "index",
        &leaf(|parts, value| {
            parts.refuse_if(value.count() > Some(0), NotContinued::SeveralChoices)
        }),
    ),
    ("finish_reason", &FINISH),
]);

fn choice(parts: &mut Parts, value: &Value<'_>) {
    if value.closes() {
        parts.refuse_if(parts.has_choice, NotContinued::SeveralChoices);
        parts.has_choice = true;
    }
}

/// Also Ollama's message.
static DELTA: Shape<Parts> = object(&[
    ("content", &TEXT),
    ("role", &leaf(role)),
    ("reasoning_content", &REASONING),
    ("reasoning", &REASONING),
    ("reasoning_details", &REASONING),
    ("thinking", &REASONING),
    ("thinking_blocks", &REASONING),
    ("tool_calls", &TOOL_CALL),
    ("function_call", &TOOL_CALL),
    ("token_id", &ignored()),
]);

fn role(parts: &mut Parts, value: &Value<'_>) {
    if value.has_content() {
        parts.role = value.scalar_span();
    }
}

static USAGE: Shape<Parts> = object(&[
    ("prompt_tokens", &leaf(input::<0>)),
    ("completion_tokens", &OUTPUT),
    ("total_tokens", &leaf(|parts, value| parts.counts.total = number(value))),
    ("cached_tokens", &leaf(|parts, value| parts.counts.cached = number(value))),
    ("prompt_tokens_details", &USAGE),
])
.only();

static ANTHROPIC: Shape<Parts> = object(&[
    ("type", &leaf(event_type)),
    ("index", &leaf(|parts, value| parts.index = number(value))),
    ("delta", &BLOCK),
    ("content_block", &BLOCK),
    // The output count of `message_start` is a placeholder.
    ("message", &object(&[("usage", &INPUT_USAGE)]).only()),
    ("usage", &object(&[("output_tokens", &OUTPUT)]).and(&INPUT_USAGE).only()),
])
.only();

static BLOCK: Shape<Parts> =
    object(&[("type", &leaf(block_type)), ("text", &TEXT), ("stop_reason", &FINISH)]).only();

static INPUT_USAGE: Shape<Parts> = object(&[
    ("input_tokens", &leaf(input::<0>)),
    ("cache_creation_input_tokens", &leaf(input::<1>)),
    ("cache_read_input_tokens", &leaf(input::<2>)),
])
.only();

fn event_type(parts: &mut Parts, value: &Value<'_>) {
    match value.word() {
        b"content_block_delta" | b"message_delta" => {}
        b"message_start" => parts.kind = Kind::MessageStart,
        b"content_block_start" => parts.kind = Kind::BlockStart,
        b"content_block_stop" => parts.kind = Kind::BlockStop,
        b"message_stop" => parts.kind = Kind::End,
        _ => parts.refuse_if(true, NotContinued::OtherOutput),
    }
}

fn block_type(parts: &mut Parts, value: &Value<'_>) {
    let name = value.word();
    parts.refuse_if(name.ends_with(b"thinking"), NotContinued::Reasoning);
    parts.refuse_if(name.ends_with(b"tool_use"), NotContinued::ToolCall);
    parts.refuse_if(!matches!(name, b"" | b"text" | b"text_delta"), NotContinued::OtherOutput);
}

static OLLAMA: Shape<Parts> = object(&[
    ("created_at", &leaf(name::<1>)),
    ("model", &leaf(name::<2>)),
    ("message", &DELTA),
    ("response", &TEXT),
    ("thinking", &REASONING),
    ("tool_calls", &TOOL_CALL),
    ("done", &leaf(done)),
    ("prompt_eval_count", &leaf(input::<0>)),
    ("eval_count", &OUTPUT),
])
.only();

fn done(parts: &mut Parts, value: &Value<'_>) {
    if value.is_true() {
        (parts.kind, parts.finishes) = (Kind::End, true);
    }
}
