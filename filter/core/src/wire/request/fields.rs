//! The keys of a request body that matter, and what is kept of each.

use super::edits::{Limit, Places};
use super::prompt::PromptReader;
use super::terms::Terms;
use crate::wire::shape::{Json, Shape, Sink, Value, ignored, leaf, object};
use crate::wire::state::{self, StateId, StateIds};

const BYTES_PER_TOKEN: usize = 4;
/// What an inline image, sound or file is taken to cost, since its size says little about that.
const TOKENS_PER_ATTACHMENT: u64 = 500;
/// A string this short changes the estimate little, whatever it holds.
const SHORTEST_ENCODED: usize = 256;
/// Anthropic refuses a smaller thinking budget, also when it is reached through another API.
const LEAST_THINKING_BUDGET: u64 = 1024;
/// How the names begin of models that reason out of sight without being asked to.
const REASONING_MODELS: [&str; 7] = ["gpt-5", "o1", "o3", "o4", "gemini-2.5", "gemini-3", "grok-4"];

/// What the scanner has met. Of a repeated key the last counts, as in the servers' own parsers.
#[derive(Default)]
pub struct RequestFields {
    model: Option<String>,
    stream: Option<bool>,
    places: Places,
    encoded_bytes: usize,
    attachments: u64,
    has_prompt: bool,
    /// It names something that the backend keeps, such as an agent or an earlier response.
    has_reference: bool,
    has_other_keys: bool,
    offers_tools: bool,
    mentions_reasoning: bool,
    declines_reasoning: bool,
    prompt: PromptReader,
    cache_key: Option<StateId>,
    refers_to: StateIds,
    /// The id of the message that is being read, and whether it only stands for a stored item.
    item: (Option<StateId>, bool),
    is_background: bool,
    terms: Terms,
}

impl Sink for RequestFields {
    fn unnamed(&mut self, _: &[u8]) {
        self.has_other_keys = true;
    }
}

/// What the fields add up to.
impl RequestFields {
    pub fn model_name(&self) -> Option<&str> {
        self.model.as_deref()
    }

    pub fn streams(&self) -> Option<bool> {
        self.stream
    }

    pub fn places(&self) -> &Places {
        &self.places
    }

    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    pub fn estimate_tokens(&self, body_len: usize) -> u64 {
        let text = body_len.saturating_sub(self.encoded_bytes).div_ceil(BYTES_PER_TOKEN) as u64;
        text.saturating_add(self.attachments.saturating_mul(TOKENS_PER_ATTACHMENT))
    }

    pub fn prompt_reader(&self) -> &PromptReader {
        &self.prompt
    }

    pub fn read_whole_prompt(&mut self) {
        self.prompt.read_all();
    }

    pub fn cache_key(&self) -> Option<u64> {
        self.cache_key.map(StateId::hash)
    }

    pub fn refers_to(&self) -> StateIds {
        self.refers_to
    }

    pub fn is_background(&self) -> bool {
        self.is_background
    }

    pub fn offers_tools(&self) -> bool {
        self.offers_tools
    }

    pub fn may_reason(&self, model: Option<&str>) -> bool {
        let mut parts = model.unwrap_or("").as_bytes().rsplit(|&byte| byte == b'/');
        let name = parts.next().unwrap_or_default();
        let reasons_unasked = REASONING_MODELS.iter().any(|it| name.starts_with(it.as_bytes()));
        (self.mentions_reasoning || reasons_unasked) && !self.declines_reasoning
    }

    /// How many of the kinds of keys that LLM calls have are there.
    pub fn count_signs(&self) -> u32 {
        let has_cap = self.places.caps.iter().any(Option::is_some);
        [self.model.is_some(), self.stream.is_some(), self.has_prompt, self.has_reference, has_cap]
            .into_iter()
            .map(u32::from)
            .sum()
    }

    /// Whether it has a `model` or a `stream` and nothing foreign, as a call that loads a model has.
    pub fn is_bare_call(&self) -> bool {
        (self.model.is_some() || self.stream.is_some()) && !self.has_other_keys
    }
}

/// The handlers that the dialects' shapes use.
impl RequestFields {
    /// The output cap under the dialect's `NAME`th name for it.
    pub fn cap<const NAME: usize>(&mut self, value: &Value<'_>) {
        if let Some(cap) = self.places.caps.get_mut(NAME) {
            *cap = Limit::read(value);
        }
    }

    /// The object that holds the cap under the dialect's own name.
    pub fn options(&mut self, value: &Value<'_>) {
        self.places.options.note(value);
        self.places.null_options = value.scalar_span();
        if !value.closes() {
            let [own, ..] = &mut self.places.caps;
            *own = None;
        }
    }

    pub fn body(&mut self, value: &Value<'_>) {
        self.places.body.note(value);
    }

    pub fn prompt(&mut self) {
        self.has_prompt = true;
    }

    /// For a key that only a continuation needs. It is as foreign as one that has no shape.
    pub fn term(&mut self, value: &Value<'_>) -> &mut Terms {
        self.has_other_keys |= value.json != Json::Null;
        &mut self.terms
    }

    /// A key that other services have too, and that is no sign of an LLM call.
    fn foreign(&mut self) {
        self.has_other_keys = true;
    }

    pub fn reference(&mut self, value: &Value<'_>) {
        self.has_reference |= value.has_content();
    }

    pub fn earlier_response(&mut self, value: &Value<'_>) {
        self.reference(value);
        state::note(&mut self.refers_to.response, value);
    }

    pub fn conversation(&mut self, value: &Value<'_>) {
        self.reference(value);
        state::note(&mut self.refers_to.conversation, value);
    }

    pub fn background(&mut self, value: &Value<'_>) {
        self.is_background = value.is_true();
    }

    pub fn text(&mut self, text: &[u8]) {
        self.prompt.message_text(text);
    }

    fn message(&mut self, value: &Value<'_>) {
        if value.closes() {
            self.prompt.end_message();
            if let (id @ Some(_), true) = core::mem::take(&mut self.item) {
                self.refers_to.item = id;
            }
        }
    }

    fn encrypted(&mut self, value: &Value<'_>) {
        self.encoded(value);
        state::note(&mut self.refers_to.encrypted, value);
    }

    /// An agent chooses its own tools, reasons as it sees fit, and takes no generation settings.
    pub fn agent(&mut self, value: &Value<'_>) {
        if value.has_content() {
            (self.has_reference, self.offers_tools, self.mentions_reasoning) = (true, true, true);
            self.places.refuses_cap = true;
        }
    }

    /// A switch, an effort, a budget, or an object of those.
    pub fn reasoning(&mut self, value: &Value<'_>) {
        self.mentions_reasoning |= value.json != Json::Null;
        self.declines_reasoning |= matches!(value.json, Json::Bool(false) | Json::Number(0.0))
            || matches!(value.word(), b"none" | b"disabled");
    }

    fn thinking_budget<const LEAST: u64>(&mut self, value: &Value<'_>) {
        self.places.thinking_budget = Limit::read(value).map(|budget| (budget, LEAST));
    }

    fn model(&mut self, value: &Value<'_>) {
        self.model = match value.word() {
            [] => None,
            name => Some(String::from_utf8_lossy(name).into_owned()),
        };
        self.places.model = value.scalar_span();
    }

    fn stream(&mut self, value: &Value<'_>) {
        self.stream = if let Json::Bool(stream) = value.json { Some(stream) } else { None };
    }

    /// Leaves base64 out of the estimate. The same keys also hold plain text, which has spaces.
    fn encoded(&mut self, value: &Value<'_>) -> bool {
        let is_encoded = value.span.len() > SHORTEST_ENCODED
            && value.word().iter().all(u8::is_ascii_graphic)
            && !value.word().is_empty();
        if is_encoded {
            self.encoded_bytes = self.encoded_bytes.saturating_add(value.span.len());
        }
        is_encoded
    }

    fn attachment(&mut self, value: &Value<'_>) {
        self.attachments += u64::from(self.encoded(value));
    }
}

/// The keys that request bodies share.
pub static REQUEST: Shape<RequestFields> = object(&[
    ("model", &leaf(RequestFields::model)),
    ("stream", &leaf(RequestFields::stream)),
    ("messages", &PROMPT),
    ("input", &PROMPT),
    ("contents", &PROMPT),
    ("prompt", &PLAIN_PROMPT),
    ("inputs", &ignored().reads_text(RequestFields::text).when_present(RequestFields::foreign)),
    ("system", &SYSTEM),
    ("instructions", &SYSTEM),
    ("systemInstruction", &SYSTEM),
    ("system_instruction", &SYSTEM),
    ("prompt_cache_key", &leaf(|fields, value| state::note(&mut fields.cache_key, value))),
    ("images", &ATTACHMENT),
    ("min_tokens", &leaf(|fields, value| fields.places.min_tokens = Limit::read(value))),
    ("tools", &TOOL),
    ("functions", &TOOL),
    ("mcp_servers", &TOOL),
    ("plugins", &TOOL),
    ("toolConfig", &object(&[("tools", &TOOL)])),
    ("web_search_options", &leaf(|fields, value| fields.offers_tools |= value.closes())),
])
.and(&THINKING);

static TOOL: Shape<RequestFields> =
    leaf(|fields, value| fields.offers_tools |= value.has_content());

/// The ways to ask for reasoning, in the body or in a dialect's object of options.
pub static THINKING: Shape<RequestFields> = object(&[
    ("thinking", &REASONING),
    ("reasoning", &REASONING),
    ("reasoning_effort", &REASONING),
    ("reasoning_config", &REASONING),
    ("reasoningConfig", &REASONING),
    ("thinkingConfig", &REASONING),
    ("thinking_config", &REASONING),
    ("thinking_level", &REASONING),
]);

static REASONING: Shape<RequestFields> = object(&[
    ("type", &leaf(RequestFields::reasoning)),
    ("effort", &leaf(RequestFields::reasoning)),
    ("enabled", &leaf(RequestFields::reasoning)),
    ("thinkingBudget", &leaf(RequestFields::reasoning)),
    ("thinking_budget", &leaf(RequestFields::reasoning)),
    ("budget_tokens", &leaf(RequestFields::thinking_budget::<LEAST_THINKING_BUDGET>)),
    // OpenRouter's name, and Cohere's.
    ("max_tokens", &leaf(RequestFields::thinking_budget::<LEAST_THINKING_BUDGET>)),
    ("token_budget", &leaf(RequestFields::thinking_budget::<1>)),
])
.on(RequestFields::reasoning);

pub static PLAIN_PROMPT: Shape<RequestFields> =
    ignored().reads_text(RequestFields::text).when_present(RequestFields::prompt);

/// A prompt to which an answer's text can be added.
pub static OPEN_PROMPT: Shape<RequestFields> = ignored()
    .on(|fields: &mut RequestFields, value| fields.terms.prompt(value))
    .reads_text(RequestFields::text)
    .when_present(RequestFields::prompt);

/// Messages to which another can be added.
pub static OPEN_MESSAGES: Shape<RequestFields> = object(&[])
    .and(&PROMPT)
    .on(|fields, value| {
        fields.terms.message(value, fields.prompt.in_reply());
        fields.message(value);
    })
    .reads_text(RequestFields::text)
    .when_present(RequestFields::prompt);

static SYSTEM: Shape<RequestFields> = object(&[("text", &SYSTEM), ("parts", &SYSTEM)])
    .only()
    .reads_text(|fields: &mut RequestFields, text| fields.prompt.system_text(text))
    .when_present(RequestFields::foreign);

static PROMPT: Shape<RequestFields> = object(&[
    ("role", &leaf(|fields: &mut RequestFields, value| fields.prompt.role(value.word()))),
    ("id", &leaf(|fields: &mut RequestFields, value| state::note(&mut fields.item.0, value))),
    ("type", &leaf(|fields, value| fields.item.1 = value.word() == b"item_reference")),
])
.and(&MESSAGE)
.on(RequestFields::message)
.reads_text(RequestFields::text)
.when_present(RequestFields::prompt);

static MESSAGE: Shape<RequestFields> = object(MESSAGE_KEYS).only().reads_text(RequestFields::text);

/// The ways from a message to its text and its attachments, in all dialects.
static MESSAGE_KEYS: &[(&str, &Shape<RequestFields>)] = &[
    ("text", &MESSAGE),
    ("content", &MESSAGE),
    ("parts", &MESSAGE),
    ("output", &MESSAGE),
    ("source", &MESSAGE),
    ("file", &MESSAGE),
    ("image", &MESSAGE),
    ("video", &MESSAGE),
    ("document", &MESSAGE),
    ("input_audio", &MESSAGE),
    ("inlineData", &MESSAGE),
    ("inline_data", &MESSAGE),
    ("data", &ATTACHMENT),
    ("bytes", &ATTACHMENT),
    ("images", &ATTACHMENT),
    ("file_data", &ATTACHMENT),
    ("image_url", &ATTACHMENT),
    ("audio_url", &ATTACHMENT),
    ("video_url", &ATTACHMENT),
    ("signature", &SEALED),
    ("thoughtSignature", &SEALED),
    ("encrypted_content", &leaf(RequestFields::encrypted)),
];
static ATTACHMENT: Shape<RequestFields> =
    object(&[("url", &ATTACHMENT)]).on(RequestFields::attachment);
/// Earlier reasoning, handed back encrypted.
static SEALED: Shape<RequestFields> = leaf(|fields, value| _ = fields.encoded(value));
