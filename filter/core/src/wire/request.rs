//! What a request body says, and the changes that a backend's settings make to it.

use core::ops::Range;

use super::dialects::{Dialect, Spec};
use super::endpoint::Endpoint;
use super::json::Scanner;
use super::shape::{Json, Shape, Value, leaf, object};

const BYTES_PER_TOKEN: usize = 4;
/// What an inline image, sound or file is taken to cost, since its size says little about that.
const TOKENS_PER_ATTACHMENT: u64 = 500;
/// A string this short changes the estimate little, whatever it holds.
const SHORTEST_ENCODED: usize = 256;
/// Anthropic refuses a smaller thinking budget.
const LEAST_THINKING_BUDGET: u64 = 1024;

/// Replaces `range` of the request body with `text`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    pub range: Range<usize>,
    pub text: String,
}

/// Applies edits that are in order and do not overlap, as [`RequestFacts::edits`] gives them.
pub fn apply_edits(body: &[u8], edits: &[Edit]) -> Vec<u8> {
    let added: usize = edits.iter().map(|edit| edit.text.len()).sum();
    let mut edited = Vec::with_capacity(body.len() + added);
    let mut copied = 0;
    for edit in edits {
        if let (Some(kept), true) =
            (body.get(copied..edit.range.start), edit.range.end <= body.len())
        {
            edited.extend_from_slice(kept);
            edited.extend_from_slice(edit.text.as_bytes());
            copied = edit.range.end;
        }
    }
    edited.extend_from_slice(body.get(copied..).unwrap_or_default());
    edited
}

/// An object to which members can be added. They go first, so that a long prompt need not move.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Object {
    /// Just after its opening brace.
    start: usize,
    /// Known once it has closed.
    empty: Option<bool>,
}

impl Object {
    fn note(&mut self, value: &Value<'_>) {
        match value.json {
            Json::Close { empty } => self.empty = Some(empty),
            _ => *self = Self { start: value.span.end, empty: None },
        }
    }

    fn insert(self, members: &str) -> Option<Edit> {
        let comma = if self.empty? { "" } else { "," };
        Some(Edit { range: self.start..self.start, text: format!("{members}{comma}") })
    }
}

/// A limit in the body. It has no `tokens` if it is null, negative or not a number.
#[derive(Clone, Debug, PartialEq)]
struct Limit {
    span: Range<usize>,
    tokens: Option<u64>,
    is_null: bool,
}

/// What the scanner has met. Of a repeated key the last counts, as in the servers' own parsers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Found {
    model: Option<String>,
    model_span: Option<Range<usize>>,
    stream: Option<bool>,
    /// The output cap under the dialect's own name, an older one, and one that few servers know.
    caps: [Option<Limit>; 3],
    thinking_budget: Option<Limit>,
    /// The object that holds the cap, where that is not the body itself; or the null in its place.
    options: Object,
    null_options: Option<Range<usize>>,
    body: Object,
    encoded_bytes: usize,
    attachments: u64,
}

fn is_scalar(value: &Value<'_>) -> bool {
    !matches!(value.json, Json::List | Json::Open | Json::Close { .. })
}

fn limit(value: &Value<'_>) -> Option<Limit> {
    is_scalar(value).then(|| Limit {
        span: value.span.clone(),
        tokens: value.count(),
        is_null: value.json == Json::Null,
    })
}

impl Found {
    /// The output cap under the dialect's `NAME`th name for it.
    pub fn cap<const NAME: usize>(&mut self, value: &Value<'_>) {
        if let Some(cap) = self.caps.get_mut(NAME) {
            *cap = limit(value);
        }
    }

    pub fn thinking_budget(&mut self, value: &Value<'_>) {
        self.thinking_budget = limit(value);
    }

    /// The object that holds the cap.
    pub fn options(&mut self, value: &Value<'_>) {
        self.options.note(value);
        self.null_options = is_scalar(value).then(|| value.span.clone());
        if !value.closes() {
            self.caps = Default::default();
        }
    }

    pub fn body(&mut self, value: &Value<'_>) {
        self.body.note(value);
    }

    fn model(&mut self, value: &Value<'_>) {
        self.model = Some(String::from_utf8_lossy(value.word()).into_owned())
            .filter(|name| !name.is_empty());
        self.model_span = is_scalar(value).then(|| value.span.clone());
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
pub static REQUEST: Shape<Found> = object(&[
    ("model", &leaf(Found::model)),
    (
        "stream",
        &leaf(|found, value| {
            found.stream = if let Json::Bool(stream) = value.json { Some(stream) } else { None };
        }),
    ),
    ("messages", &PROMPT),
    ("input", &PROMPT),
    ("contents", &PROMPT),
    ("images", &ATTACHMENT),
]);

/// The ways from a message to its attachments, in all dialects.
static PROMPT: Shape<Found> = object(&[
    ("content", &PROMPT),
    ("parts", &PROMPT),
    ("output", &PROMPT),
    ("source", &PROMPT),
    ("file", &PROMPT),
    ("image", &PROMPT),
    ("video", &PROMPT),
    ("document", &PROMPT),
    ("input_audio", &PROMPT),
    ("inlineData", &PROMPT),
    ("inline_data", &PROMPT),
    ("data", &ATTACHMENT),
    ("bytes", &ATTACHMENT),
    ("images", &ATTACHMENT),
    ("file_data", &ATTACHMENT),
    ("image_url", &ATTACHMENT),
    ("audio_url", &ATTACHMENT),
    ("video_url", &ATTACHMENT),
    ("signature", &SEALED),
    ("thoughtSignature", &SEALED),
    ("encrypted_content", &SEALED),
]);
static ATTACHMENT: Shape<Found> = object(&[("url", &ATTACHMENT)]).on(Found::attachment);
/// Earlier reasoning, handed back encrypted.
static SEALED: Shape<Found> = leaf(|found, value| _ = found.encoded(value));

/// Reads a request body as it arrives, without keeping it.
pub struct RequestScanner {
    endpoint: Endpoint,
    scanner: Scanner<Found>,
    found: Found,
    len: usize,
}

impl RequestScanner {
    pub fn new(endpoint: &Endpoint) -> Self {
        let scanner = Scanner::new(endpoint.dialect.spec().request);
        Self { endpoint: endpoint.clone(), scanner, found: Found::default(), len: 0 }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.scanner.push(chunk, self.len, &mut self.found);
        self.len = self.len.saturating_add(chunk.len());
    }

    /// What the bytes so far say. A body that is cut short or not JSON gives what came before that.
    pub fn finish(&self) -> RequestFacts {
        let (endpoint, mut found) = (&self.endpoint, self.found.clone());
        let spec = endpoint.dialect.spec();
        if !self.scanner.is_done() {
            found.body.empty = None;
        }
        for cap in found.caps.iter_mut().flatten() {
            cap.tokens = cap.tokens.filter(|tokens| *tokens > 0 || !spec.zero_cap_is_unlimited);
        }
        let text_tokens =
            self.len.saturating_sub(found.encoded_bytes).div_ceil(BYTES_PER_TOKEN) as u64;
        RequestFacts {
            model: endpoint.model.clone().or_else(|| found.model.clone()),
            streams: endpoint.streams.or(found.stream).unwrap_or(spec.streams_by_default),
            input_tokens: text_tokens
                .saturating_add(found.attachments.saturating_mul(TOKENS_PER_ATTACHMENT)),
            output_cap: found.caps.iter().flatten().find_map(|cap| cap.tokens),
            dialect: endpoint.dialect,
            needs_model: spec.model_in_body && endpoint.model.is_none(),
            found: Some(Box::new(found)),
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
    dialect: Dialect,
    needs_model: bool,
    found: Option<Box<Found>>,
}

impl RequestFacts {
    /// The edits, in order, that put `model` in the body and keep its output within
    /// `max_output_tokens`. A body that is not a whole JSON object gets none.
    pub fn edits(&self, model: Option<&str>, max_output_tokens: Option<u64>) -> Vec<Edit> {
        let (mut edits, mut added) = (Vec::new(), Vec::new());
        let Some(found) = self.found.as_ref().filter(|found| found.body.empty.is_some()) else {
            return edits;
        };
        if let Some(model) = model.filter(|model| found.model.as_deref() != Some(model)) {
            let text = serde_json::to_string(model).unwrap_or_default();
            match found.model_span.clone() {
                Some(range) => edits.push(Edit { range, text }),
                None if self.needs_model => added.push(format!("\"model\":{text}")),
                None => {}
            }
        }
        if let Some(max) = max_output_tokens {
            added.extend(found.cap_output(self.dialect.spec(), max, &mut edits));
        }
        if !added.is_empty() {
            edits.extend(found.body.insert(&added.join(",")));
        }
        // A handful of edits does not pay for the code of the standard sort.
        let mut ordered: Vec<Edit> = Vec::new();
        for edit in edits {
            ordered.insert(
                ordered.partition_point(|other| other.range.start <= edit.range.start),
                edit,
            );
        }
        ordered
    }

    /// Frees what only [`edits`](Self::edits) needs, which gives none from then on.
    pub fn forgo_edits(&mut self) {
        self.found = None;
    }
}

impl Found {
    /// Lowers or adds the cap. Returns the member that the body itself must gain for that, if any.
    fn cap_output(&self, spec: &Spec, max: u64, edits: &mut Vec<Edit>) -> Option<String> {
        let mut set = |limit: &Limit, to: u64| {
            edits.push(Edit { range: limit.span.clone(), text: to.to_string() })
        };
        // Servers take a null under any name, but may refuse a number under the older one, or both.
        let [own, older, rare] = self.caps.each_ref().map(Option::as_ref);
        let [older, rare] = [older, rare].map(|cap| cap.filter(|cap| !cap.is_null));
        let own = own.filter(|cap| !cap.is_null || older.is_none());
        let has_cap = own.or(older).is_some();
        for cap in [own, older, rare]
            .into_iter()
            .flatten()
            .filter(|cap| cap.tokens.is_none_or(|tokens| tokens > max))
        {
            set(cap, max);
            // A request whose thinking budget is not below its cap is refused.
            if let Some(budget) =
                self.thinking_budget.as_ref().filter(|budget| budget.tokens >= Some(max))
            {
                set(budget, (max / 2).max(LEAST_THINKING_BUDGET));
            }
        }
        let member = format!("\"{}\":{max}", spec.cap.filter(|_| !has_cap)?);
        let Some(options) = spec.cap_parent else { return Some(member) };
        edits.push(match (self.options.insert(&member), self.null_options.clone()) {
            (Some(edit), _) => edit,
            (None, Some(range)) => Edit { range, text: format!("{{{member}}}") },
            (None, None) => return Some(format!("\"{options}\":{{{member}}}")),
        });
        None
    }
}
