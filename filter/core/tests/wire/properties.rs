//! Seeded properties. A failure prints its input.

use fastrand::Rng;
use serde_json::{Value, json};
use tokenclock_core::wire::{Api, apply_edits};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::generate::{self, damage, decoy, pick, spell, text};
use crate::invariants::{check_request, check_stream, scan, summarise};
use crate::oracle::expect;
use crate::samples::{SAMPLES, Sample};
use crate::seen;

const CASES: u64 = 1200;

fn for_each_stream(check: impl Fn(Sample, Vec<u8>, &mut Rng)) {
    for seed in 0..CASES {
        let rng = &mut Rng::with_seed(seed);
        let sample = pick(rng, &SAMPLES);
        check(sample, generate::stream(sample.dialect, sample.content_type, rng), rng);
    }
}

#[test]
fn any_valid_stream_reads_as_serde_json_reads_it() {
    for_each_stream(|Sample { dialect, content_type, .. }, body, rng| {
        let expected = expect(dialect, content_type, &body);
        for size in [body.len(), rng.usize(1..600)] {
            let summary = summarise(dialect, content_type, body.chunks(size)).unwrap();
            assert_eq!(seen(&summary), expected, "{dialect} by {size}: {}", body.escape_ascii());
        }
    });
}

#[test]
fn a_damaged_stream_reads_the_same_at_any_split() {
    for_each_stream(|Sample { dialect, content_type, .. }, mut body, rng| {
        damage(&mut body, rng);
        check_stream(dialect, content_type, &body, rng.usize(2..600));
    });
}

/// A request, and the path to the dialect's output cap in it.
fn request(rng: &mut Rng) -> (Api, Value, &'static str) {
    let limit = pick(rng, &[Value::Null, json!(-1), json!(7), json!(16), json!(1e6), json!("9")]);
    let (dialect, mut body, cap) = pick(
        rng,
        &[
            (Api::Chat, json!({"max_completion_tokens": limit}), "/max_completion_tokens"),
            (Api::Completions, json!({"max_tokens": limit}), "/max_tokens"),
            (Api::Responses, json!({"max_output_tokens": limit}), "/max_output_tokens"),
            (Api::Anthropic, json!({"max_tokens": limit}), "/max_tokens"),
            (Api::Ollama, json!({"options": {"num_predict": limit}}), "/options/num_predict"),
            (
                Api::Tgi,
                json!({"parameters": {"max_new_tokens": limit}}),
                "/parameters/max_new_tokens",
            ),
            (
                Api::Gemini,
                json!({"generationConfig": {"maxOutputTokens": limit}}),
                "/generationConfig/maxOutputTokens",
            ),
        ],
    );
    if rng.u32(..3) == 0 {
        body = json!({});
    }
    let members = [
        ("model", text(rng).into()),
        ("stream", rng.bool().into()),
        ("messages", decoy(rng, 4)),
        ("tools", decoy(rng, 4)),
    ];
    for (key, value) in members.into_iter().filter(|_| rng.bool()) {
        body[key] = value;
    }
    (dialect, body, cap)
}

#[test]
fn any_valid_request_is_read_and_capped() {
    for seed in 0..CASES {
        let rng = &mut Rng::with_seed(seed);
        let (dialect, body, cap) = request(rng);
        let spelt = spell(&body, &["", "", " ", "\r\n"], rng);
        check_request(dialect, spelt.as_bytes(), rng.usize(1..40));

        let number = |it: &Value| it.as_f64().or_else(|| it.as_str()?.parse().ok());
        let own = body.pointer(cap).and_then(number).filter(|own| *own >= 0.0);
        let facts = scan(dialect, [spelt.as_bytes()]);
        assert_eq!(facts.output_cap, own.map(|own| own as u64), "{spelt}");
        let edited = apply_edits(spelt.as_bytes(), &facts.edits(None, Some(16)));
        let edited: Value = serde_json::from_slice(&edited).unwrap();
        let capped = edited.pointer(cap).and_then(number);
        assert_eq!(capped, Some(own.unwrap_or(16.0).min(16.0)), "{spelt}");
    }
}

#[test]
fn a_damaged_request_reads_the_same_at_any_split() {
    for seed in 0..CASES {
        let rng = &mut Rng::with_seed(seed);
        let (dialect, body, _) = request(rng);
        let mut body = spell(&body, &[""], rng).into_bytes();
        damage(&mut body, rng);
        check_request(dialect, &body, rng.usize(1..40));
    }
}
