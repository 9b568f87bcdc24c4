//! Why an attempt failed. One value says what it is called, whose fault it is, and what could cure it.

use core::time::Duration;

use crate::names::{Cause, Class, Outcome};
use crate::policy::retry::Cure;
use crate::wire::ErrorKind;

/// A missed deadline carries the limit that was missed.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// Says which of the filter's own headers is malformed, and how.
    InvalidHeader(String),
    UploadTimeout(Duration),
    /// With the most that could have been held.
    RequestTooLarge(usize),
    /// With the call's API and class.
    NoBackend(&'static str, Class),
    QueueFull,
    /// Its place in a full queue has gone to a tenant that had less of it.
    PushedOut,
    QueueTimeout(Duration),
    ModelLoadTimeout(Duration),
    FirstTokenTimeout(Duration),
    ResponseTimeout(Duration),
    /// With `reader_may_be_slow`, here and below, it may be the client that holds the stream up.
    StallTimeout {
        limit: Duration,
        reader_may_be_slow: bool,
    },
    SlowStream {
        tokens_per_second: f64,
        window: Duration,
        reader_may_be_slow: bool,
    },
    /// `backend_silent` says that one backend had all of this time, and sent nothing.
    TotalTimeout {
        limit: Duration,
        backend_silent: bool,
    },
    Truncated,
    AnswerTooLarge(usize),
    Upstream(Cause),
}

/// Who is at fault. Only the backend's faults count against its health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    /// The filter's own limits, Envoy's, or another filter.
    Proxy,
    Backend,
    /// A model that is still loading, an answer that is merely long, or there is no telling.
    Nobody,
}

impl Fault {
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::InvalidHeader(_) => Outcome::InvalidHeader,
            Self::UploadTimeout(_) => Outcome::UploadTimeout,
            Self::RequestTooLarge(_) => Outcome::RequestTooLarge,
            Self::NoBackend(..) => Outcome::NoBackend,
            Self::ResponseTimeout(_) => Outcome::ResponseTimeout,
            Self::QueueFull | Self::PushedOut => Outcome::QueueFull,
            Self::QueueTimeout(_) => Outcome::QueueTimeout,
            Self::ModelLoadTimeout(_) => Outcome::ModelLoadTimeout,
            Self::FirstTokenTimeout(_) => Outcome::FirstTokenTimeout,
            Self::StallTimeout { .. } => Outcome::StallTimeout,
            Self::SlowStream { .. } => Outcome::SlowStream,
            Self::TotalTimeout { .. } => Outcome::TotalTimeout,
            Self::Truncated => Outcome::Truncated,
            Self::AnswerTooLarge(_) => Outcome::AnswerTooLarge,
            Self::Upstream(_) => Outcome::UpstreamError,
        }
    }

    pub fn cause(&self) -> Option<Cause> {
        match *self {
            Self::Upstream(cause) => Some(cause),
            _ => None,
        }
    }

    pub fn reader_may_be_slow(&self) -> bool {
        matches!(
            self,
            Self::StallTimeout { reader_may_be_slow: true, .. }
                | Self::SlowStream { reader_may_be_slow: true, .. }
        )
    }

    pub fn side(&self) -> Side {
        match self {
            Self::InvalidHeader(_)
            | Self::UploadTimeout(_)
            | Self::RequestTooLarge(_)
            | Self::Upstream(Cause::ContextLength | Cause::Rejected) => Side::Client,
            Self::NoBackend(..)
            | Self::QueueFull
            | Self::PushedOut
            | Self::QueueTimeout(_)
            | Self::AnswerTooLarge(_)
            | Self::Upstream(Cause::Proxy) => Side::Proxy,
            _ if self.reader_may_be_slow() => Side::Nobody,
            Self::ModelLoadTimeout(_)
            | Self::Upstream(Cause::Loading | Cause::Diverged)
            | Self::TotalTimeout { backend_silent: false, .. } => Side::Nobody,
            Self::FirstTokenTimeout(_)
            | Self::ResponseTimeout(_)
            | Self::StallTimeout { .. }
            | Self::SlowStream { .. }
            | Self::TotalTimeout { backend_silent: true, .. }
            | Self::Truncated
            | Self::Upstream(
                Cause::Connection
                | Cause::Refused
                | Cause::Throttled
                | Cause::ServerError
                | Cause::KeyRejected,
            ) => Side::Backend,
        }
    }

    pub fn cure(&self) -> Cure {
        match self {
            Self::FirstTokenTimeout(_) | Self::ResponseTimeout(_) => Cure::FasterBackend,
            Self::Upstream(Cause::KeyRejected) => Cure::OtherKey,
            Self::Upstream(Cause::ContextLength) => Cure::OtherModel,
            Self::Upstream(Cause::Loading) => Cure::LoadedModel,
            Self::TotalTimeout { .. } => Cure::None,
            _ if self.side() == Side::Backend => Cure::AnyBackend,
            _ => Cure::None,
        }
    }
}

/// An error that the backend itself has sent.
impl From<ErrorKind> for Fault {
    fn from(kind: ErrorKind) -> Self {
        Self::Upstream(match kind {
            ErrorKind::Loading => Cause::Loading,
            ErrorKind::Throttled => Cause::Throttled,
            ErrorKind::Server => Cause::ServerError,
            ErrorKind::ContextLength => Cause::ContextLength,
            ErrorKind::Rejected => Cause::Rejected,
        })
    }
}
