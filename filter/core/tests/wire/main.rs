//! Tests of `tokenclock_core::wire`. All but those that read files also run on wasm32.

// Clippy's exemption for tests does not reach their helper functions.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod dialects;
mod endpoints;
mod errors;
mod framing;
mod generate;
mod invariants;
mod limits;
mod oracle;
mod properties;
#[cfg(not(target_arch = "wasm32"))]
mod recorded;
#[cfg(not(target_arch = "wasm32"))]
mod recordings;
mod requests;
mod samples;

use invariants::Summary;
use oracle::Expected;
use serde_json::Value;
use tokenclock_core::wire::{Dialect, StreamReader};

/// The part of a summary that the oracle also works out.
fn seen(summary: &Summary) -> Expected {
    let Summary { tokens, text_bytes, visible, ended, error, usage, tool_calls, .. } = *summary;
    Expected { tokens, text_bytes, visible, ended, failed: error.is_some(), usage, tool_calls }
}

fn sse_reader(dialect: Dialect) -> StreamReader {
    StreamReader::new(dialect, true, Some(samples::SSE), None)
}

fn event(data: &Value) -> Vec<u8> {
    format!("data: {data}\n\n").into_bytes()
}
