//! What attempts tell the fleet about their backends.

use core::time::Duration;

use crate::time::Instant;

/// The attempt behind a report.
#[derive(Clone, Copy, Debug, Default)]
pub struct SampleSource {
    pub stream: u32,
    /// The tenant or credential, so that one client's trouble is not taken for the backend's.
    pub client: u32,
    pub dispatched: Instant,
}

#[derive(Clone, Copy, Debug)]
pub enum Report {
    /// An attempt has gone to the backend.
    Sent,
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
    Failed {
        mid_stream: bool,
    },
    /// Retry-After, or a rate limit that is used up.
    Throttled(Duration),
    /// Input tokens by the filter's estimate, and by the backend's count.
    Usage {
        estimated: u64,
        reported: u64,
    },
}

/// The wait for a first token, and the size of the prompt.
#[derive(Clone, Copy, Debug)]
pub struct FirstToken {
    pub ms: f64,
    pub input_tokens: u64,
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
}

/// A measure over a window, and over the better of its halves. One hiccup spoils only one half.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Measure {
    pub whole: f64,
    pub better_half: f64,
}
