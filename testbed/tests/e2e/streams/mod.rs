//! Every stream arrives intact, over HTTP/1.1 and HTTP/2 on both sides of Envoy.

mod bedrock;
mod dialects;
pub mod exchange;
mod intact;
mod large;
mod progress;
mod requests;
pub mod sdks;
mod signature;

#[path = "../../../../filter/core/tests/wire/frames.rs"]
pub mod frames;
#[allow(dead_code)]
#[path = "../../../../filter/core/tests/wire/oracle.rs"]
mod oracle;
#[path = "../../../../filter/core/tests/wire/recordings.rs"]
mod recordings;
#[path = "../../../../filter/core/tests/wire/samples.rs"]
pub mod samples;
