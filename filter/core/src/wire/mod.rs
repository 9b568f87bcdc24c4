//! What LLM requests and responses look like on the wire.
//!
//! Everything here is fed bytes as they come, in chunks cut anywhere, and gives the same result
//! for every cut. Nothing builds a JSON tree or keeps an event, so memory does not depend on the
//! input, and time is linear in it. Bytes are only ever read: the caller forwards them.
//!
//! A request's path gives an `operation`, and its body is read and edited in `request`.
//!
//! A response goes through four steps, which `reader` drives:
//!
//! 1. `framing` (or `frames`, for Bedrock) finds where events begin and end.
//! 2. `json` picks out the few values that a `shape` names.
//! 3. The API's file in `dialects` says what those values mean, as an `event`.
//! 4. `answer` adds the event to the stream so far.
//!
//! `repeat` skips the first three for a token whose event looks like the one before it.
//!
//! Only the relay keeps bytes: `units` cuts a stream into whole events, and `seam` joins two streams.

mod answer;
mod dialects;
mod digest;
mod errors;
mod event;
mod frames;
mod framing;
mod json;
mod operation;
mod payload;
mod reader;
mod released;
mod repeat;
mod request;
mod seam;
mod shape;
mod state;
mod strings;
mod units;
mod usage;

pub use answer::Reading;
pub use dialects::Api;
pub(crate) use errors::tells_of_refusal;
pub use errors::{ErrorKind, Failure, classify_error};
pub use operation::Operation;
pub use reader::{StreamKind, StreamReader};
pub use released::{Dialect, Endpoint};
pub use request::{Edit, RequestFacts, RequestScanner, apply_edits};
pub use seam::{Diverged, Seam};
pub(crate) use state::StateId;
pub use units::{Splitter, Unit};
pub use usage::Usage;
