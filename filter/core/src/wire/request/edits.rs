//! Changes a request's model and its output cap, and leaves every other byte as it is.

use core::ops::Range;

use crate::wire::dialects::CapRules;
use crate::wire::shape::{Json, Value};

/// The names of a chat call's [caps](Places::caps).
const CHAT_CAPS: [&str; 3] = ["max_completion_tokens", "max_tokens", "n_predict"];

/// Replaces `range` of the request body with `text`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    pub range: Range<usize>,
    pub text: String,
}

/// Applies edits that are in order and do not overlap, as
/// [`RequestFacts::edits`](super::RequestFacts::edits) gives them.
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

pub fn sort_edits(edits: &mut Vec<Edit>) {
    crate::sorting::sort_by_key(edits, |edit| edit.range.start);
}

/// An object to which members can be added. They go first, so that a long prompt need not move.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Object {
    /// Just after its opening brace.
    start: usize,
    /// Known once it has closed.
    empty: Option<bool>,
}

impl Object {
    pub fn note(&mut self, value: &Value<'_>) {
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

/// A number of tokens in the body. It has no `tokens` if it is null, negative or not a number.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    span: Range<usize>,
    tokens: Option<u64>,
    is_null: bool,
}

impl Limit {
    pub fn read(value: &Value<'_>) -> Option<Self> {
        // Google's and Python's servers take a number in quotes.
        let tokens = value.count().or_else(|| str::from_utf8(value.word()).ok()?.parse().ok());
        Some(Self { span: value.scalar_span()?, tokens, is_null: value.json == Json::Null })
    }

    /// The most tokens that it allows as a cap; nothing if it allows any number.
    fn as_cap(&self, rules: &CapRules) -> Option<u64> {
        self.tokens.filter(|tokens| *tokens > 0 || !rules.zero_is_unlimited)
    }
}

/// The places in a body that an edit may touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Places {
    pub body: Object,
    pub model: Option<Range<usize>>,
    /// The output cap under the dialect's own name, an older one, and one that few servers know.
    pub caps: [Option<Limit>; 3],
    /// The object that holds the cap, where that is not the body itself; or the null in its place.
    pub options: Object,
    pub null_options: Option<Range<usize>>,
    /// With the smallest budget that the API takes.
    pub thinking_budget: Option<(Limit, u64)>,
    pub min_tokens: Option<Limit>,
    /// A cap that the body does not have would make it invalid.
    pub refuses_cap: bool,
}

impl Places {
    pub fn output_cap(&self, rules: &CapRules) -> Option<u64> {
        self.caps.iter().flatten().find_map(|cap| cap.as_cap(rules))
    }

    pub fn editor(&self) -> Editor<'_> {
        Editor { places: self, edits: Vec::new(), new_members: Vec::new() }
    }
}

/// Collects the edits to one body.
pub struct Editor<'a> {
    places: &'a Places,
    edits: Vec<Edit>,
    /// What the body's own object gains.
    new_members: Vec<String>,
}

impl Editor<'_> {
    pub fn set_model(&mut self, model: &str, add_if_missing: bool) {
        let text = serde_json::to_string(model).unwrap_or_default();
        match self.places.model.clone() {
            Some(range) => self.edits.push(Edit { range, text }),
            None if add_if_missing => self.new_members.push(format!("\"model\":{text}")),
            None => {}
        }
    }

    /// Lowers or adds the cap. It stays above `limit` only as far as a valid request needs.
    /// `field` is the one name under which the server takes a cap, if the operator has said so.
    pub fn cap_output(&mut self, rules: &CapRules, limit: u64, field: Option<&str>) {
        let places = self.places;
        let budget = places.thinking_budget.as_ref().and_then(|(budget, least)| {
            let tokens = budget.tokens?;
            Some((budget, tokens, tokens.min(*least)))
        });
        // A request whose thinking budget is not below its cap is refused.
        let max = limit.max(rules.least).max(budget.map_or(0, |(.., least)| least + 1));
        let changed = match field {
            Some(field) => self.write_cap_as(field, rules, max),
            None => self.write_cap(rules, max),
        };
        if !changed {
            return;
        }
        if let Some((budget, tokens, least)) = budget
            && tokens >= max
        {
            self.set(budget, (max / 2).max(least));
        }
        // So is one that asks for more tokens than its cap allows.
        if let Some(min_tokens) = places.min_tokens.as_ref().filter(|it| it.tokens > Some(max)) {
            self.set(min_tokens, max);
        }
    }

    /// Takes `written` tokens off the least that the request asks for, and keeps that within `cap`.
    pub fn lower_min_tokens(&mut self, written: u64, cap: Option<u64>) {
        if let Some(limit @ Limit { tokens: Some(tokens), .. }) = &self.places.min_tokens {
            self.edits.retain(|edit| edit.range != limit.span);
            self.set(limit, tokens.saturating_sub(written).min(cap.unwrap_or(u64::MAX)));
        }
    }

    /// Sets a member of the body, whose value lies at `place` if it is there already.
    pub fn set_flag(&mut self, name: &str, place: Option<Range<usize>>, value: &str) {
        match place {
            Some(range) => self.edits.push(Edit { range, text: value.into() }),
            None => self.new_members.push(format!("\"{name}\":{value}")),
        }
    }

    pub fn insert(&mut self, at: usize, text: String) {
        self.edits.push(Edit { range: at..at, text });
    }

    /// Says whether it has changed anything.
    fn write_cap(&mut self, rules: &CapRules, max: u64) -> bool {
        // Where no cap is given the server's default holds, and a higher cap would lift it.
        let may_add =
            !self.places.refuses_cap && rules.default.is_none_or(|default| max <= default);
        // Servers take a null under any name, but may refuse a number under the older one, or both.
        let [own, older, rare] = self.places.caps.each_ref().map(Option::as_ref);
        let [older, rare] = [older, rare].map(|cap| cap.filter(|cap| !cap.is_null));
        let own = own.filter(|cap| !cap.is_null || (older.is_none() && may_add));
        let mut changed = false;
        for cap in [own, older, rare].into_iter().flatten() {
            if cap.as_cap(rules).is_none_or(|tokens| tokens > max) {
                self.set(cap, max);
                changed = true;
            }
        }
        if let (Some(key), None, true) = (rules.key, own.or(older), may_add) {
            self.add_member(rules.parent, format!("\"{key}\":{max}"));
            changed = true;
        }
        changed
    }

    /// Lowers every cap, and sees to it that one is named `field`.
    fn write_cap_as(&mut self, field: &str, rules: &CapRules, max: u64) -> bool {
        let (before, lowest) =
            (self.edits.len(), self.places.output_cap(rules).map_or(max, |it| it.min(max)));
        let mut has_field = false;
        for (name, cap) in CHAT_CAPS.iter().zip(&self.places.caps) {
            let (Some(cap), is_field) = (cap, *name == field) else { continue };
            has_field |= is_field;
            if (is_field || !cap.is_null) && cap.as_cap(rules).is_none_or(|tokens| tokens > max) {
                self.set(cap, lowest);
            }
        }
        if !has_field {
            self.add_member(None, format!("\"{field}\":{lowest}"));
        }
        !has_field || self.edits.len() > before
    }

    fn set(&mut self, limit: &Limit, tokens: u64) {
        self.edits.push(Edit { range: limit.span.clone(), text: tokens.to_string() });
    }

    fn add_member(&mut self, parent: Option<&str>, member: String) {
        let Some(parent) = parent else { return self.new_members.push(member) };
        match (self.places.options.insert(&member), self.places.null_options.clone()) {
            (Some(edit), _) => self.edits.push(edit),
            (None, Some(range)) => self.edits.push(Edit { range, text: format!("{{{member}}}") }),
            (None, None) => self.new_members.push(format!("\"{parent}\":{{{member}}}")),
        }
    }

    pub fn into_edits(mut self) -> Vec<Edit> {
        if !self.new_members.is_empty() {
            self.edits.extend(self.places.body.insert(&self.new_members.join(",")));
        }
        sort_edits(&mut self.edits);
        self.edits
    }
}
