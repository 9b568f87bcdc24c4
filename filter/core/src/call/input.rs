//! What the proxy tells a call about a response.

use crate::names::Cause;

/// Who made a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Backend,
    /// The proxy, for this reason.
    Proxy(Cause),
}

/// How long the proxy can keep a response from the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Never,
    /// Until more than this much of the body has come.
    Bytes(usize),
}

/// What ended a call's stream, if not the call itself or the end of the response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    ClientGone,
    /// The backend reset it. `unseen` says that the client had not been sent the headers yet.
    Reset {
        unseen: bool,
    },
    /// One of the proxy's own timeouts or limits.
    Proxy,
}
