//! What attempts tell the fleet about their backends.

use core::time::Duration;

use crate::request::Request;
use crate::time::Instant;

/// The attempt behind a report.
#[derive(Clone, Copy, Debug, Default)]
pub struct SampleSource {
    pub stream: u32,
    /// The tenant or credential, so that one client's trouble is not taken for the backend's.
    pub client: u32,
    /// The same for one conversation's.
    pub conversation: u32,
    pub dispatched: Instant,
}

impl SampleSource {
    pub fn of(request: &Request, dispatched: Instant) -> Self {
        Self {
            // The draw is random, and so tells this attempt from others as well.
            stream: (request.share_draw() * f64::from(u32::MAX)) as u32,
            client: request.head().client,
            conversation: request.conversation() as u32,
            dispatched,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Report {
    /// An attempt has gone to the backend.
    Sent,
    /// The backend has all of a prompt that takes a while to read.
    Prompt {
        tokens: u64,
    },
    FirstToken(FirstToken, Arrival),
    /// A window of gaps. An attempt's `first` carries its first token too: together they are its
    /// verdict as a probe.
    Gaps {
        sample: Sample,
        first: bool,
        first_token: Option<FirstToken>,
    },
    /// `judged` says that a window of gaps has given the verdict as a probe already.
    Completed {
        generation_ms: f64,
        first_token: Option<FirstToken>,
        judged: bool,
    },
    Failed(Failure),
    /// A probe has said all that it will, so the next one can be planned.
    Probed(ProbeCost),
    /// Retry-After, or a rate limit that is used up.
    Throttled(Duration),
    /// Input tokens by the filter's estimate, and by the backend's count.
    Usage {
        estimated: u64,
        reported: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// No first token came in time.
    Silence,
    /// Nothing listens on its port.
    Refused,
    /// It has refused the key that the proxy supplies, as it will for every call.
    Key,
    /// The backend has sent an error, which may be the request's doing.
    Error {
        mid_stream: bool,
    },
    Other {
        mid_stream: bool,
    },
}

/// What a probe has cost its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeCost {
    /// It went elsewhere, failed at once and was retried, or lost its client.
    Nothing,
    /// It got an answer, and so as much as that was slow.
    Answer,
    Time,
}

/// The wait for a first token, and the size of the prompt.
#[derive(Clone, Copy, Debug)]
pub struct FirstToken {
    pub ms: f64,
    pub input_tokens: u64,
    pub asked: Instant,
    /// The part of the wait that went to the prompts before it. Health fills this in.
    pub excused_ms: f64,
}

/// A first token is overdue once a healthy backend would have sent it. It is then reported twice:
/// as `Missing` at that moment, and as `Late` if it comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    InTime,
    Missing,
    Late,
}

impl Arrival {
    /// Whether a bad first token is evidence of slowness. Only one of an overdue token's two reports
    /// is. That is the earlier one, except on a backend that is loaded already: there, silence may
    /// mean that it is failing, and only a token shows that it is merely slow.
    pub fn is_evidence(self, loaded: bool) -> bool {
        match self {
            Self::InTime => true,
            Self::Missing => !loaded,
            Self::Late => loaded,
        }
    }
}

/// One window of a stream's gaps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample {
    pub cv: Measure,
    pub gap_ms: Measure,
    pub span: Duration,
    /// It has several long pauses, which are no hiccup wherever they fall.
    pub halting: bool,
    pub pauses: Pauses,
    /// The part of `span` that went to this proxy's other prompts, and the part that may have gone to
    /// those of other proxies. Health fills these in.
    pub excused_ms: f64,
    pub unseen_ms: f64,
}

/// The gaps of a window that are much longer than its usual one, and the time that they add.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pauses {
    pub count: u8,
    pub lost_ms: f64,
}

/// A measure over a window, and over the better of its halves. One hiccup spoils only one half.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Measure {
    pub whole: f64,
    pub better_half: f64,
}
