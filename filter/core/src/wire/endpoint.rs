//! Telling an LLM call by its path.

use core::fmt::Write;
use core::ops::Range;

use super::dialects::Dialect;

/// What the path of an LLM call says about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub dialect: Dialect,
    /// The model, where the path names it.
    pub model: Option<String>,
    /// Whether the call streams, where the path decides it.
    pub streams: Option<bool>,
}

/// A path that a dialect serves, under any prefix.
pub struct Route {
    pub suffix: &'static str,
    pub streams: Option<bool>,
    /// What comes before the model, if the path has one just before the suffix.
    pub model_after: Option<&'static str>,
}

impl Route {
    pub const fn new(suffix: &'static str, streams: Option<bool>) -> Self {
        Self { suffix, streams, model_after: None }
    }

    pub const fn with_model(
        before: &'static str,
        suffix: &'static str,
        streams: Option<bool>,
    ) -> Self {
        Self { suffix, streams, model_after: Some(before) }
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

impl Endpoint {
    /// The endpoint of a path that the user has mapped to `dialect`.
    pub fn of(dialect: Dialect) -> Self {
        Self { dialect, model: None, streams: None }
    }

    /// Recognises an LLM call by its method and its path, which may have a query.
    pub fn recognise(method: &str, path: &str) -> Option<Self> {
        if method == "GET" && resumes_response(path) {
            return Some(Self { streams: Some(true), ..Self::of(Dialect::Responses) });
        }
        let (dialect, route, model) = (method == "POST").then(|| find_route(path))??;
        let model = path.get(model).filter(|model| !model.is_empty()).map(percent_decode);
        Some(Self { dialect, model, streams: route.streams })
    }

    /// `path` with another model in it. None if the path does not name the model.
    pub fn path_with_model(&self, path: &str, model: &str) -> Option<String> {
        let (_, _, place) =
            find_route(path).filter(|(.., place)| self.model.is_some() && !place.is_empty())?;
        let mut changed = path.get(..place.start)?.to_owned();
        let model = if self.dialect == Dialect::Gemini {
            model.trim_start_matches("models/")
        } else {
            model
        };
        for byte in model.bytes() {
            if byte.is_ascii_alphanumeric() || b"-._~@".contains(&byte) {
                changed.push(byte.into());
            } else {
                write!(changed, "%{byte:02X}").ok()?;
            }
        }
        Some(changed + path.get(place.end..)?)
    }
}

fn split_query(path: &str) -> (&str, &str) {
    let (path, query) = path.split_once('?').unwrap_or((path, ""));
    (path.trim_end_matches('/'), query)
}

fn find_route(path: &str) -> Option<(Dialect, &'static Route, Range<usize>)> {
    let (path, _) = split_query(path);
    Dialect::ALL.iter().find_map(|dialect| {
        dialect
            .spec()
            .routes
            .iter()
            .find_map(|route| Some((*dialect, route, route.find_model(path)?)))
    })
}

/// `GET /responses/{id}?stream=true` picks up the stream of a background response.
fn resumes_response(path: &str) -> bool {
    let (path, query) = split_query(path);
    query.split('&').any(|pair| pair == "stream=true")
        && path.rsplit_once('/').is_some_and(|(parent, _)| parent.ends_with("/responses"))
}

fn percent_decode(text: &str) -> String {
    let hex = |byte: &u8| char::from(*byte).to_digit(16);
    let (mut rest, mut decoded) = (text.as_bytes(), Vec::new());
    while let [byte, after @ ..] = rest {
        rest = after;
        if let (b'%', [high, low, after @ ..]) = (byte, after)
            && let (Some(high), Some(low)) = (hex(high), hex(low))
        {
            decoded.push((high << 4 | low) as u8);
            rest = after;
        } else {
            decoded.push(*byte);
        }
    }
    String::from_utf8_lossy(&decoded).into_owned()
}
