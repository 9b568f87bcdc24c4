//! Any bytes, in each framing.

#![no_main]

use tokenclock_core::wire::Dialect;
use tokenclock_fuzz::invariants::check_stream;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let (_, piece) = tokenclock_fuzz::settings(body);
    check_stream(Dialect::Chat, "text/event-stream", body, piece);
    check_stream(Dialect::Ollama, "application/x-ndjson", body, piece);
    check_stream(Dialect::Gemini, "application/json", body, piece);
});
