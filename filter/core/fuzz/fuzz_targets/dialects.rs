//! Any lines, as the events of each dialect, as a whole response and as an error's body.

#![no_main]

use tokenclock_core::wire::classify_error;
use tokenclock_fuzz::invariants::check_stream;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (dialect, piece) = tokenclock_fuzz::settings(input);
    // Each event comes twice, so that the fast path gets its turn, and then meets the next event.
    let mut stream = Vec::new();
    for line in input.split(|byte| *byte == b'\n') {
        let event = [b"data: ", line.strip_prefix(b"data:").unwrap_or(line), b"\n\n"];
        stream.extend(event.concat().repeat(2));
    }
    check_stream(dialect, "text/event-stream", &stream, piece);
    check_stream(dialect, "application/json", input, piece);
    classify_error(400, input);
});
