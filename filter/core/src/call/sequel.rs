//! What follows a fault in the relay, where the client may have part of an answer already, or another
//! attempt may be running. The retry policy decides as ever; this sets its terms.

use crate::attempt::answer::Answer;
use crate::attempt::fault::Fault;
use crate::names::{Cause, NotContinued, Verdict};
use crate::relay::{Leg, Methods, Prospect, Sequel};

use super::cap;

/// What the relay allows after a fault.
pub enum Allowance {
    /// The client has nothing, so any retry will do.
    Retry,
    /// The attempt beside it goes on.
    Rival,
    Continuation(Methods),
    /// The same backend has the request again, without the prefill. The failure does not count.
    Replay,
    /// The answer lacks only these bytes.
    End(Vec<u8>),
    Nothing(NotContinued),
}

pub fn allowance(leg: &Leg, fault: &Fault, answer: Option<&Answer>) -> Allowance {
    if leg.has_rival() {
        return Allowance::Rival;
    }
    let Some(prospect) = leg.prospect() else { return Allowance::Retry };
    let misfit = match fault.cause() {
        _ if leg.method().is_none() => None,
        Some(Cause::Diverged) => Some(NotContinued::Diverged),
        Some(Cause::Rejected) if cap::may_have_caused(fault, answer) => Some(NotContinued::Refused),
        _ => None,
    };
    match (prospect, misfit) {
        (_, Some(_)) if leg.fall_back_on_replay() => Allowance::Replay,
        (_, Some(reason)) | (Prospect::None(reason), None) => Allowance::Nothing(reason),
        (Prospect::End(bytes), None) => Allowance::End(bytes),
        (Prospect::Continue(methods), None) => Allowance::Continuation(methods),
    }
}

impl Allowance {
    /// The verdict, where the retry policy has no say.
    pub fn verdict(&self) -> Option<Verdict> {
        match self {
            Self::Retry | Self::Continuation(_) | Self::Replay => None,
            Self::Rival => Some(Verdict::Hedged),
            Self::End(_) | Self::Nothing(_) => Some(Verdict::Committed),
        }
    }

    pub fn methods(&self) -> Option<Methods> {
        if let Self::Continuation(methods) = self { Some(*methods) } else { None }
    }

    /// What follows once the policy has said whether it `retries`, and why that is no continuation.
    pub fn sequel(self, retries: bool) -> (Sequel, Option<NotContinued>) {
        match self {
            _ if retries => (Sequel::Another, None),
            Self::Rival => (Sequel::Rival, None),
            Self::End(bytes) => (Sequel::End(bytes), Some(NotContinued::NothingLeft)),
            Self::Retry | Self::Replay => (Sequel::Nothing, None),
            Self::Continuation(_) => (Sequel::Nothing, Some(NotContinued::NoRetry)),
            Self::Nothing(reason) => (Sequel::Nothing, Some(reason)),
        }
    }
}
