//! Checks an AWS Signature Version 4, as Bedrock does.

use ring::hmac;
use sha2::{Digest, Sha256};
use tokenclock::mock::Received;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
/// The one in `sdks/clients.py`.
const SECRET: &str = "not-a-secret";

/// Whether the method, path, signed headers and body are those that the client signed.
pub fn is_valid(request: &Received) -> bool {
    claimed_and_right_signature(request).is_some_and(|(claimed, right)| claimed == right)
}

fn claimed_and_right_signature(request: &Received) -> Option<(&str, String)> {
    let fields = request.header("authorization")?.strip_prefix(ALGORITHM)?;
    let field = |name| fields.split(',').find_map(|field| field.trim().strip_prefix(name));
    let (_, scope) = field("Credential=")?.split_once('/')?;
    let names = field("SignedHeaders=")?;

    let mut headers = String::new();
    for name in names.split(';') {
        headers += &format!("{name}:{}\n", request.header(name)?);
    }
    // The path is escaped once more. Of its characters only these two need that, and it has no query.
    let path = request.path.replace('%', "%25").replace(':', "%3A");
    let (method, body) = (&request.method, hex::encode(Sha256::digest(&request.body)));
    let canonical = format!("{method}\n{path}\n\n{headers}\n{names}\n{body}");
    let (time, hash) = (request.header("x-amz-date")?, hex::encode(Sha256::digest(canonical)));
    let signed = format!("{ALGORITHM}\n{time}\n{scope}\n{hash}");

    let sign = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    let key = scope.split('/').fold(format!("AWS4{SECRET}").into_bytes(), sign);
    Some((field("Signature=")?, hex::encode(sign(key, &signed))))
}
