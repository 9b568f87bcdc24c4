//! How long a response is kept from the client, in the hope of a first token or of a retry.

use core::time::Duration;

use crate::attempt::answer::Answer;
use crate::config::USUAL_HOLD;
use crate::request::Request;
use crate::time::Instant;

/// How long an error's body is waited for, to tell what kind of error it is.
const ERROR_BODY: Duration = Duration::from_secs(1);

/// The part of a client's read timeout for which its response may be held.
const OF_READ_TIMEOUT: f64 = 0.8;

/// What comes this soon after a stream's headers only opens it. Later bytes keep it alive.
const OPENING: Duration = Duration::from_secs(1);

/// A JSON document that is longer than this is an answer, not an error under a 200.
const LONGEST_ERROR: u64 = 4096;

/// When the response must be let go, in a call that arrived at `since`. `None` if it can wait for
/// the attempt's own deadline. The relay gives nothing up by letting headers go.
pub fn due(
    request: &Request,
    since: Instant,
    answer: &Answer,
    is_relayed: bool,
) -> Option<Instant> {
    let (times, limits) = (answer.times(), &request.rule().deadlines);
    if answer.has_error_status() {
        return Some(times.headers + ERROR_BODY);
    }
    // A proxy in front may drop a silent connection, so keep-alives must get through to it. A
    // stream that is silent anyway loses nothing by being held.
    let keeps_alive = times.last_byte.is_some_and(|last| last > times.headers + OPENING)
        || (is_relayed && answer.has_events());
    let own = match limits.hold_is_written {
        true => Some(limits.hold),
        false => {
            (keeps_alive || (!answer.streams() && limits.response.is_none())).then_some(USUAL_HOLD)
        }
    };
    let patience = request.head().read_timeout.map(|timeout| timeout.mul_f64(OF_READ_TIMEOUT));
    own.into_iter().chain(patience).min().map(|limit| since + limit)
}

/// Whether a successful response has shown enough of itself to be let go.
pub fn has_begun(request: &Request, answer: &Answer) -> bool {
    let may_be_error = answer.head().may_hide_error && answer.bytes() <= LONGEST_ERROR;
    // An answer in one piece has no first token to wait for.
    let is_whole = !answer.streams() && !may_be_error;
    // A background call is never retried, and its client needs the id to come back with.
    answer.has_first_token() || (answer.bytes() > 0 && (is_whole || request.is_background()))
}
