//! Makes a case from a seed: first what is said, then how it travels.

mod bedrock;
mod calls;
mod headers;
mod others;
mod streams;
mod transport;

use std::net::SocketAddr;

use fastrand::Rng;

use super::case::Case;

pub fn case(seed: u64, backend: SocketAddr) -> Case {
    // Neighbouring seeds would begin with similar draws.
    let rng = &mut Rng::with_seed(seed).fork();
    let mut case = match rng.u32(..20) {
        0..13 => calls::call(seed, rng),
        13..15 => others::lookalike(seed, rng),
        15..19 => others::request(seed, rng),
        _ => others::websocket(seed, rng),
    };
    transport::choose(&mut case, rng);
    headers::add(&mut case, rng, backend);
    case
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn one_in(rng: &mut Rng, count: u32) -> bool {
    rng.u32(..count) == 0
}

/// Mostly small; else near a size at which the filter or Envoy changes its ways, or above them all.
fn size(rng: &mut Rng) -> usize {
    match rng.u32(..40) {
        0..30 => rng.usize(1..600),
        30..33 => rng.usize(600..100_000),
        33..39 => (pick(rng, &[16, 28, 32, 64, 256, 1020, 1024]) << 10) + rng.usize(..600) - 400,
        _ => rng.usize(1 << 20..3 << 20),
    }
}

/// About `size` bytes that can stand inside a JSON string. No two stretches of it are the same,
/// so that bytes out of order show.
fn text(rng: &mut Rng, size: usize) -> String {
    const WORDS: [&str; 7] =
        ["rivers ", "río ", "川 ", "🌊 ", r"line\n", r#"\"stream\":true "#, r"data: [DONE]\n\n"];
    let mut text = String::with_capacity(size + 32);
    while text.len() < size {
        let times = ((size - text.len()) / 64).clamp(1, 200);
        text += &format!("{}{} ", pick(rng, &WORDS).repeat(times), rng.u16(..));
    }
    text
}

/// Text of any [`size`].
fn any_text(rng: &mut Rng) -> String {
    let size = size(rng);
    text(rng, size)
}

/// Bytes of any [`size`] that are no text.
fn any_bytes(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![0; size(rng)];
    rng.fill(&mut bytes);
    bytes
}
