//! Writes a timeline as serde_json would, without searching its sixty keys for escapes each time.
//! That took a seventh of all that the filter does for a call.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{AppliedDeadlines, Timeline};

pub trait Write {
    fn write(&self, to: &mut Vec<u8>);
}

fn by_serde(value: &impl Serialize, to: &mut Vec<u8>) {
    _ = serde_json::to_writer(to, value);
}

macro_rules! by_serde {
    ($($name:ty),+) => {$(
        impl Write for $name {
            fn write(&self, to: &mut Vec<u8>) {
                by_serde(self, to);
            }
        }
    )+};
}

by_serde!(bool, u16, u32, u64, String, Vec<String>, BTreeMap<String, String>, AppliedDeadlines);

impl Write for f64 {
    /// Nearly every figure is a whole number of thousandths, which needs no search for its digits.
    fn write(&self, to: &mut Vec<u8>) {
        let thousandths = (self * 1e3 + 0.5) as u64;
        if thousandths >= 1 << 48 || (thousandths as f64 / 1e3).to_bits() != self.to_bits() {
            return by_serde(self, to);
        }
        (thousandths / 1000).write(to);
        let digit = |place: u64| b'0' + (thousandths / place % 10) as u8;
        to.extend_from_slice(match &[b'.', digit(100), digit(10), digit(1)][..] {
            [short @ .., b'0', b'0'] | [short @ .., b'0'] => short,
            all => all,
        });
    }
}

impl<T: Write> Write for Option<T> {
    fn write(&self, to: &mut Vec<u8>) {
        match self {
            Some(value) => value.write(to),
            None => to.extend_from_slice(b"null"),
        }
    }
}

/// A field that is left out here does not compile.
macro_rules! object {
    ($name:ident: $first:ident $($field:ident)+) => {
        impl Write for $name {
            fn write(&self, to: &mut Vec<u8>) {
                let Self { $first, $($field),+ } = self;
                let keys = [
                    concat!("{\"", stringify!($first), "\":"),
                    $(concat!(",\"", stringify!($field), "\":")),+
                ];
                let values: [&dyn Write; _] = [$first, $($field),+];
                for (key, value) in keys.iter().zip(&values) {
                    to.extend_from_slice(key.as_bytes());
                    value.write(to);
                }
                to.push(b'}');
            }
        }
    };
}

object!(Timeline:
    tokenclock request_id call_id trace_id attempt kind start_unix_ms mode rule class tenant region dialect
    task model backend_model streaming backend choice signal replica replica_choice would_route_to
    would_queue cold_start
    outcome observed_outcome status cause retry retry_to not_continued continuation
    earlier_attempts_ms backoff_ms model_load_ms
    queue_ms first_token_ms stream_ms unanswered_ms total_ms backend_queue_ms prefill_ms headers_ms
    first_byte_ms first_text_ms gap_mean_ms gap_cv gap_max_ms input_tokens input_tokens_estimated
    output_tokens output_tokens_estimated output_cap cached_tokens reasoning_tokens tool_calls
    deadlines budget_left_ms limited backend_request_id backend_processing_ms rate_limit
);

#[cfg(test)]
mod tests {
    #[cfg(target_arch = "wasm32")]
    use wasm_bindgen_test::wasm_bindgen_test as test;

    use super::*;

    #[test]
    fn a_timeline_is_written_as_serde_json_writes_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let thousandths = rng.u64(..) >> rng.u32(..64);
            let timeline = Timeline {
                model: Some((0..8).map(|_| rng.char('\0'..='é')).collect()),
                total_ms: Some(thousandths as f64 / 1e3),
                gap_cv: Some(f64::from_bits(rng.u64(..))),
                queue_ms: rng.choice([0.0, -0.0, 0.0004, 10.5, f64::NAN, f64::INFINITY]),
                deadlines: rng.bool().then(AppliedDeadlines::default),
                ..Timeline::new()
            };
            assert_eq!(Some(timeline.to_json()), serde_json::to_string(&timeline).ok());
        }
    }
}
