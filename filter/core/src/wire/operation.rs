//! Telling an LLM call by its path.

use core::ops::Range;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::dialects::Api;
use crate::names::Task;

/// What is escaped in a model's name. Vertex AI writes a model's version after a plain `@`.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'@');
/// Their routes are [ambiguous](Route::ambiguous) under other prefixes, but not as they stand here.
const STANDARD_PATHS: [&str; 3] = ["/v1/completions", "/v1/responses", "/v1beta/interactions"];
/// Vertex AI serves Anthropic's token count as if it were a model of this name.
const TOKEN_COUNT_MODEL: &str = "count-tokens";

/// The calls that name a model but write no answer, and the dialect of their errors.
const OTHER_TASKS: &[(Task, Api, Route)] = &[
    (Task::Embeddings, Api::Ollama, Route::new("/api/embed", Some(false))),
    (Task::Embeddings, Api::Ollama, Route::new("/api/embeddings", Some(false))),
    (Task::Embeddings, Api::Chat, Route::with_model("/deployments/", "/embeddings", Some(false))),
    (Task::Embeddings, Api::Chat, Route::new("/embeddings", Some(false))),
    (Task::Embeddings, Api::Cohere, Route::new("/embed", Some(false))),
    (Task::Embeddings, Api::Gemini, Route::with_model("/models/", ":embedContent", Some(false))),
    (
        Task::Embeddings,
        Api::Gemini,
        Route::with_model("/models/", ":batchEmbedContents", Some(false)),
    ),
    (Task::Rerank, Api::Chat, Route::new("/rerank", Some(false))),
    (Task::Rerank, Api::Chat, Route::new("/reranking", Some(false))),
    (Task::Rerank, Api::Chat, Route::new("/score", Some(false))),
    (Task::TokenCount, Api::Anthropic, Route::new("/messages/count_tokens", Some(false))),
    (Task::TokenCount, Api::Responses, Route::new("/responses/input_tokens", Some(false))),
    (Task::TokenCount, Api::Gemini, Route::with_model("/models/", ":countTokens", Some(false))),
    (Task::TokenCount, Api::Bedrock, Route::with_model("/model/", "/count-tokens", Some(false))),
    (Task::TokenCount, Api::Chat, Route::new("/tokenize", Some(false))),
    (Task::TokenCount, Api::Chat, Route::new("/detokenize", Some(false))),
    (Task::Compaction, Api::Responses, Route::new("/responses/compact", Some(false))),
];

/// What the method and the path of an LLM call say about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    pub dialect: Api,
    pub task: Task,
    /// The model, where the path names it.
    pub model: Option<String>,
    /// Whether the call streams, where the path decides it.
    pub streams: Option<bool>,
    certain: bool,
}

/// A path that a dialect serves, under any prefix.
pub struct Route {
    suffix: &'static str,
    streams: Option<bool>,
    /// What comes before the model, if the path has one just before the suffix.
    model_after: Option<&'static str>,
    ambiguous: bool,
}

impl Route {
    pub const fn new(suffix: &'static str, streams: Option<bool>) -> Self {
        Self { suffix, streams, model_after: None, ambiguous: false }
    }

    pub const fn with_model(
        before: &'static str,
        suffix: &'static str,
        streams: Option<bool>,
    ) -> Self {
        Self { model_after: Some(before), ..Self::new(suffix, streams) }
    }

    /// Services that have nothing to do with LLMs use such paths too, so the body must confirm.
    pub const fn ambiguous(self) -> Self {
        Self { ambiguous: true, ..self }
    }

    /// If `path` is this route's, gives the place of its model, which may be empty.
    fn find_model(&self, path: &str) -> Option<Range<usize>> {
        let start = path.strip_suffix(self.suffix).or_else(|| {
            // Some clients escape the colon before a Google method.
            let start = path.strip_suffix(self.suffix.strip_prefix(':')?)?;
            start.strip_suffix("%3A").or(start.strip_suffix("%3a"))
        })?;
        let Some(before) = self.model_after else { return Some(0..0) };
        let (prefix, model) = start.split_at_checked(start.rfind('/')? + 1)?;
        (prefix.ends_with(before) && !model.is_empty()).then_some(prefix.len()..start.len())
    }
}

impl Operation {
    /// The operation of a path that the user has mapped to `dialect`.
    pub fn of(dialect: Api) -> Self {
        Self { dialect, task: Task::Generation, model: None, streams: None, certain: true }
    }

    /// Recognises what may be an LLM call by its method and its path, which may have a query.
    pub fn recognise(method: &str, path: &str) -> Option<Self> {
        if method == "GET" {
            return Some(Self { streams: Some(true), ..Self::of(resumed_stream(path)?) });
        }
        Self::at(path, (method == "POST").then(|| find_generation(path))??)
    }

    /// Recognises a call that names a model but asks it for no answer, such as for embeddings.
    pub fn recognise_other_task(method: &str, path: &str) -> Option<Self> {
        Self::at(path, (method == "POST").then(|| find_other_task(path))??)
    }

    fn at(path: &str, (task, dialect, route, model): Found) -> Option<Self> {
        let model = match path.get(model) {
            Some(TOKEN_COUNT_MODEL) => return None,
            None | Some("") => None,
            Some(model) => Some(percent_decode_str(model).decode_utf8_lossy().into_owned()),
        };
        let certain = !route.ambiguous || STANDARD_PATHS.contains(&split_query(path).0);
        Some(Self { dialect, task, model, streams: route.streams, certain })
    }

    /// Whether the path alone shows an LLM call. If not, the body decides: see
    /// [`RequestFacts::is_llm_call`](super::RequestFacts::is_llm_call).
    pub fn is_certain(&self) -> bool {
        self.certain
    }

    /// `path` with another model in it. None if the path does not name the model.
    pub fn path_with_model(&self, path: &str, model: &str) -> Option<String> {
        let (.., place) = find_generation(path)
            .or_else(|| find_other_task(path))
            .filter(|(.., place)| self.model.is_some() && !place.is_empty())?;
        let model = match self.dialect {
            Api::Gemini => model.trim_start_matches("models/"),
            _ => model,
        };
        let (before, after) = (path.get(..place.start)?, path.get(place.end..)?);
        Some(format!("{before}{}{after}", utf8_percent_encode(model, ESCAPED)))
    }
}

impl From<&Self> for Operation {
    fn from(operation: &Self) -> Self {
        operation.clone()
    }
}

fn split_query(path: &str) -> (&str, &str) {
    let end = path.bytes().position(|byte| byte == b'?').unwrap_or(path.len());
    let (path, query) = (path.get(..end).unwrap_or(path), path.get(end + 1..).unwrap_or(""));
    (path.trim_end_matches('/'), query)
}

/// With the place of the path's model.
type Found = (Task, Api, &'static Route, Range<usize>);

fn find_other_task(path: &str) -> Option<Found> {
    let (path, _) = split_query(path);
    OTHER_TASKS
        .iter()
        .find_map(|(task, api, route)| Some((*task, *api, route, route.find_model(path)?)))
}

fn find_generation(path: &str) -> Option<Found> {
    let (path, _) = split_query(path);
    Api::ALL.iter().find_map(|dialect| {
        dialect
            .spec()
            .routes
            .iter()
            .find_map(|route| Some((Task::Generation, *dialect, route, route.find_model(path)?)))
    })
}

/// `GET /responses/{id}?stream=true` picks up the stream of a background call, as does the same on
/// `/interactions`. There is no body to confirm it, so the prefix or the id must be the API's own.
fn resumed_stream(path: &str) -> Option<Api> {
    let (path, query) = split_query(path);
    if !query.split('&').any(|pair| pair == "stream=true") {
        return None;
    }
    let (parent, id) = path.rsplit_once('/')?;
    match parent.rsplit_once('/')? {
        (prefix, "responses") if prefix.ends_with("/v1") || id.starts_with("resp_") => {
            Some(Api::Responses)
        }
        (prefix, "interactions") if prefix.ends_with("/v1beta") || id.starts_with("v1_") => {
            Some(Api::Interactions)
        }
        _ => None,
    }
}
