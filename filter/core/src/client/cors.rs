//! Lets a browser read an error that takes the place of a response which it was allowed to read.

use crate::headers::Headers;
use crate::store::calls::{CallRecord, Mark};

const ALLOW_ORIGIN: &str = "access-control-allow-origin";
const ALLOW_CREDENTIALS: &str = "access-control-allow-credentials";
const KEPT: [&str; 6] = [
    ALLOW_ORIGIN,
    ALLOW_CREDENTIALS,
    "access-control-expose-headers",
    "cross-origin-resource-policy",
    "timing-allow-origin",
    "vary",
];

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

/// What a response allows this origin, for the call's later attempts, which may get no response.
pub fn marks(headers: &Headers, origin: &str) -> &'static [Mark] {
    match (headers.text(ALLOW_ORIGIN), headers.text(ALLOW_CREDENTIALS)) {
        (Some(allowed), Some("true")) if allowed == origin => {
            &[Mark::OriginAllowed, Mark::CredentialsAllowed]
        }
        (Some(allowed), _) if allowed == origin || allowed == "*" => &[Mark::OriginAllowed],
        _ => &[],
    }
}

/// The headers that stand for an earlier attempt's [`marks`].
pub fn of_history(past: &CallRecord, origin: Option<&str>) -> CorsHeaders {
    let (Some(origin), true) = (origin, past.has(Mark::OriginAllowed)) else { return Vec::new() };
    let mut headers = vec![(ALLOW_ORIGIN, origin.into()), ("vary", "origin".into())];
    headers.extend(past.has(Mark::CredentialsAllowed).then(|| (ALLOW_CREDENTIALS, "true".into())));
    headers
}
