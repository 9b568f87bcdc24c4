//! What a call asks of the proxy.

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Change the request's headers, and let it go to the backend.
    Dispatch(Vec<Change>),
    /// Change the response's headers, and let it go to the client. Nothing is retried after this,
    /// unless the changes hold the retry mark.
    Commit(Vec<Change>),
    /// Answer the client in place of the backend, whose request is cancelled.
    Reply(Reply),
    /// End a committed response: with this event if there is one and it can be sent, and in any
    /// case so that the client cannot take it for complete.
    Cut(Option<Vec<u8>>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Set(&'static str, String),
    Add(&'static str, String),
    Remove(&'static str),
}

/// A JSON response.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}
