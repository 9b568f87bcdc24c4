//! Who is to try again after an error: the front hop, or nobody. With no advice, the client may.

use crate::attempt::life::Attempt;
use crate::names::{Outcome, Verdict, header};
use crate::request::Request;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// The retry mark, and the status that stands for it where one is configured.
    FrontHopRetries { outcome: Outcome, status: Option<u16> },
    /// The official clients obey this, so that their retries do not multiply the filter's.
    DoNotRetry,
}

impl Advice {
    pub fn after(
        request: &Request,
        failed: &Attempt,
        verdict: Option<Verdict>,
        mark_status: Option<u16>,
    ) -> Option<Self> {
        let outcome = failed.outcome()?;
        let has_retry_after = failed.answer().is_some_and(|it| it.head().retry_after.is_some());
        if verdict.is_some_and(Verdict::retries) {
            return Some(Self::FrontHopRetries { outcome, status: mark_status });
        }
        let futile = match (outcome, verdict) {
            (Outcome::TotalTimeout | Outcome::ModelLoadTimeout | Outcome::NoBackend, _) => true,
            // The backend may be at work on it still.
            (Outcome::FirstTokenTimeout | Outcome::ResponseTimeout | Outcome::Truncated, _)
                if request.is_background() =>
            {
                true
            }
            _ if has_retry_after => false,
            (_, Some(Verdict::DoesNotFit | Verdict::BudgetExhausted | Verdict::NoBackend)) => true,
            // Where the filter cannot retry, the client's own retry is the only one there is.
            (_, Some(Verdict::MaxAttempts)) => failed.number() > 1,
            _ => false,
        };
        futile.then_some(Self::DoNotRetry)
    }

    pub fn header(self) -> (&'static str, String) {
        match self {
            Self::FrontHopRetries { outcome, .. } => (header::RETRY, outcome.to_string()),
            Self::DoNotRetry => (header::SHOULD_RETRY, "false".into()),
        }
    }

    /// The status that takes the place of the response's own.
    pub fn status(self) -> Option<u16> {
        match self {
            Self::FrontHopRetries { status, .. } => status,
            Self::DoNotRetry => None,
        }
    }
}
