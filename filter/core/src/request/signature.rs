//! Tells a request whose sender has signed it. Any change to such a request may get it refused.

use crate::headers::Headers;

/// Headers that hold a signature, or a checksum of the body.
const HEADERS: [&str; 7] = [
    "signature",
    "signature-input",
    "content-digest",
    "repr-digest",
    "digest",
    "content-md5",
    "x-amz-content-sha256",
];

/// Parts of the names of authorization schemes that sign, such as `AWS4-HMAC-SHA256`,
/// `AWS4-ECDSA-P256-SHA256`, `TC3-HMAC-SHA256`, `Signature` and `bce-auth-v1`.
const SCHEMES: [&str; 4] = ["aws4-", "hmac", "signature", "bce-auth-"];

pub fn is_signed(headers: &Headers) -> bool {
    let has = |text: &[u8], part: &str| {
        text.windows(part.len()).any(|window| window.eq_ignore_ascii_case(part.as_bytes()))
    };
    let signs = |authorization: &[u8]| {
        let scheme = authorization.split(|byte| b" /".contains(byte)).next().unwrap_or_default();
        // With no scheme before it, the value is a bare key, which may hold any letters.
        scheme.len() < authorization.len() && SCHEMES.iter().any(|part| has(scheme, part))
    };
    headers.0.iter().any(|&(name, value)| match name {
        "authorization" => signs(value),
        // A URL that was signed beforehand.
        ":path" => has(value.get(headers.path().len()..).unwrap_or_default(), "signature="),
        name => HEADERS.contains(&name),
    })
}
