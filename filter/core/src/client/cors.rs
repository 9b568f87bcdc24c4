//! Lets a browser read an error that takes the place of a response which it was allowed to read.

use crate::headers::Headers;

const ALLOW_ORIGIN: &str = "access-control-allow-origin";
const KEPT: [&str; 6] = [
    ALLOW_ORIGIN,
    "access-control-allow-credentials",
    "access-control-expose-headers",
    "cross-origin-resource-policy",
    "timing-allow-origin",
    "vary",
];

/// Shared data is bounded, so a longer value does not outlive its attempt.
const LONGEST_STORED: usize = 1024;

pub type CorsHeaders = Vec<(&'static str, String)>;

pub fn of_response(headers: &Headers) -> CorsHeaders {
    if headers.get(ALLOW_ORIGIN).is_none() {
        return Vec::new();
    }
    let joined = |name| {
        let values: Vec<_> = headers.all(name).map(String::from_utf8_lossy).collect();
        (!values.is_empty()).then(|| (name, values.join(", ")))
    };
    KEPT.into_iter().filter_map(joined).collect()
}

/// The headers as they are stored for a call's later attempts, which may get no response.
pub fn to_stored(headers: &CorsHeaders) -> Vec<(String, String)> {
    let fitting = headers.iter().filter(|(_, value)| value.len() <= LONGEST_STORED);
    fitting.map(|(name, value)| ((*name).into(), value.clone())).collect()
}

pub fn from_stored(stored: Vec<(String, String)>) -> CorsHeaders {
    let known = |(name, value)| Some((KEPT.into_iter().find(|kept| *kept == name)?, value));
    stored.into_iter().filter_map(known).collect()
}
