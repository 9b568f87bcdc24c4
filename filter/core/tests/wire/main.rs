//! Tests of `tokenclock_core::wire`. All but those that read files also run on wasm32.

// Clippy's exemption for tests does not reach their helper functions.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod bedrock;
mod dialects;
mod endpoints;
mod errors;
mod frames;
mod framing;
mod generate;
mod invariants;
mod limits;
mod oracle;
mod progress;
mod properties;
#[cfg(not(target_arch = "wasm32"))]
mod recorded;
#[cfg(not(target_arch = "wasm32"))]
mod recordings;
mod released;
mod requests;
mod samples;
mod seam;
mod splicing;
mod usage;

use invariants::Summary;
use oracle::Expected;
use serde_json::Value;
use tokenclock_core::wire::{Api, StreamReader};

/// The part of a summary that the oracle also works out.
fn seen(summary: &Summary) -> Expected {
    let Summary { tokens, text_bytes, visible, ended, error, usage, tool_calls, .. } = *summary;
    Expected { tokens, text_bytes, visible, ended, failed: error.is_some(), usage, tool_calls }
}

fn sse_reader(dialect: Api) -> StreamReader {
    StreamReader::new(dialect, true, Some(samples::SSE), None)
}

fn event(data: &Value) -> Vec<u8> {
    format!("data: {data}\n\n").into_bytes()
}

/// Reads one event, and gives the words that describe it and the reader after it.
fn describe(reader: &mut StreamReader, event: &[u8]) -> String {
    let reading = reader.read(event);
    let facts = [
        (reading.visible, "text"),
        (reading.tokens == 1 && !reading.visible, "token"),
        (reading.tokens == 0 && reading.progress, "progress"),
        (reader.in_quiet_work(), "quiet"),
        (reader.ended(), "ended"),
    ];
    let words: Vec<_> = facts.iter().filter(|(holds, _)| *holds).map(|(_, word)| *word).collect();
    words.join(" ")
}

/// Plays events, each with the words that must [`describe`] it.
#[track_caller]
fn play(dialect: Api, steps: &[(Value, &str)]) {
    let mut reader = sse_reader(dialect);
    for (index, (data, expected)) in steps.iter().enumerate() {
        assert_eq!(describe(&mut reader, &event(data)), *expected, "event {index}: {data}");
    }
}
