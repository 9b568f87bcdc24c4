//! Any bytes, in each framing.

#![no_main]

use tokenclock_core::wire::Api;
use tokenclock_fuzz::invariants::check_stream;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let (dialect, piece) = tokenclock_fuzz::settings(body);
    check_stream(Api::Chat, "text/event-stream", body, piece);
    check_stream(Api::Ollama, "application/x-ndjson", body, piece);
    check_stream(Api::Gemini, "application/json", body, piece);
    check_stream(dialect, "application/x-ndjson", body, piece);
    // With no content type, the first byte chooses the framing.
    check_stream(dialect, "", body, piece);
});
