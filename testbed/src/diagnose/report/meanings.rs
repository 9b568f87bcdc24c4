//! What to do about the endings whose cure is a setting or a key, which no timing shows.

use tokenclock_core::names::{Cause, Outcome};

/// A sentence or two for each such outcome or cause among `words`.
pub fn of(words: &str) -> impl Iterator<Item = String> {
    let meanings = [
        (
            Outcome::ResponseTimeout.as_str(),
            "a call that does not stream got no answer within `deadlines.response`. If the server \
             was only slow, raise that or `response_per_1k_output`.",
        ),
        (
            Outcome::RequestTooLarge.as_str(),
            "the request was over `max_request_size` before it named the model that routes it. \
             Raise that limit, or have the client write `model` first.",
        ),
        (
            Outcome::NoBackend.as_str(),
            "no backend of the call's rule takes its API or class. See the backends' `apis` and \
             `classes` in `tokenclock check`.",
        ),
        (
            Cause::KeyRejected.as_str(),
            "the backend refused the key that the proxy supplies, and is out until a probe \
             succeeds. Renew the key in its `api_key_env`, or check that account's credit.",
        ),
    ];
    let present = meanings.into_iter().filter(|(word, _)| words.contains(word));
    present.map(|(word, meaning)| format!("{word}: {meaning}"))
}
