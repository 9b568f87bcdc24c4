//! What LLM requests and responses look like on the wire.
//!
//! Everything here is fed bytes as they come, in chunks cut anywhere, and gives the same result
//! for every cut. Nothing builds a JSON tree or keeps an event, so memory does not depend on the
//! input, and time is linear in it. Bytes are only ever read: the caller forwards them.
//!
//! A response goes through `framing` (where events begin and end), `json` (the few values that
//! matter), its file in `dialects` (what those mean, as an `event`) and `answer` (the stream so
//! far). `repeat` skips the first three for an event that looks like the one before it.

mod answer;
mod dialects;
mod endpoint;
mod errors;
mod event;
mod framing;
mod json;
mod reader;
mod repeat;
mod request;
mod shape;
mod strings;

pub use answer::{Reading, Usage};
pub use dialects::Dialect;
pub use endpoint::Endpoint;
pub use errors::{ErrorKind, Failure, classify_error};
pub use reader::{StreamKind, StreamReader};
pub use request::{Edit, RequestFacts, RequestScanner, apply_edits};
