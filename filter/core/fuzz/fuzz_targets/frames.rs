//! Any bytes, as Bedrock's event stream.
//!
//! A fuzzer seldom finds a right checksum, so the input is also put into sound frames: whole as
//! one frame's headers, and line by line as a frame's type, a space and its payload.

#![no_main]

use tokenclock_core::wire::Api;
use tokenclock_fuzz::frames::{CONTENT_TYPE, chunk, frame, headers};
use tokenclock_fuzz::invariants::check_stream;

fn frame_of(line: &[u8]) -> Vec<u8> {
    let mut parts = line.splitn(2, |byte| *byte == b' ');
    let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
    let payload = parts.next().unwrap_or_default();
    match &*name {
        "" => chunk(payload),
        name if name.ends_with("Exception") => frame(&headers("exception", name), payload),
        name => frame(&headers("event", name), payload),
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (_, piece) = tokenclock_fuzz::settings(input);
    let framed: Vec<_> = input.split(|byte| *byte == b'\n').take(16).flat_map(frame_of).collect();
    for body in [input, &frame(input, b"{}"), &framed] {
        check_stream(Api::Bedrock, CONTENT_TYPE, body, piece);
    }
});
