//! Writes a timeline as serde_json would write a [`Timeline`](super::Timeline), straight from what the
//! call knows. To fill that struct first, and search its sixty keys for escapes, would add to every call.

use core::time::Duration;
use std::collections::BTreeMap;

use serde::Serialize;

use super::AppliedDeadlines;
use crate::time::to_ms;

/// Takes each field of a timeline, in order.
pub type Put<'a> = &'a mut dyn FnMut(Key, &dyn Write);

/// A field's name as it stands between two values: `,"name":`.
#[derive(Clone, Copy)]
pub struct Key(pub &'static str);

impl Key {
    pub fn name(self) -> &'static str {
        self.0.trim_matches([',', '"', ':'])
    }
}

/// Hands each `name: value` to a [`Put`].
macro_rules! fields {
    ($put:ident { $($name:ident: $value:expr),+ $(,)? }) => {$(
        $put($crate::telemetry::timeline::json::Key(concat!(",\"", stringify!($name), "\":")), &$value);
    )+};
}
pub(crate) use fields;

/// One line of JSON.
pub fn line(fields: impl FnOnce(Put<'_>)) -> String {
    // It is over 1 KiB, and growing to that from nothing would cost several copies.
    let mut line = Vec::with_capacity(2048);
    object(&mut line, fields);
    String::from_utf8(line).unwrap_or_default()
}

fn object(to: &mut Vec<u8>, fields: impl FnOnce(Put<'_>)) {
    let start = to.len();
    fields(&mut |key, value| member(to, key, value));
    if let Some(first_comma) = to.get_mut(start) {
        *first_comma = b'{';
    }
    to.push(b'}');
}

#[inline(never)]
fn member(to: &mut Vec<u8>, key: Key, value: &dyn Write) {
    to.extend_from_slice(key.0.as_bytes());
    value.write(to);
}

pub trait Write {
    fn write(&self, to: &mut Vec<u8>);

    /// As a span's tag has it: text without its quotes, and `None` for null.
    fn to_tag(&self) -> Option<String> {
        let mut text = Vec::new();
        self.write(&mut text);
        String::from_utf8(text).ok()
    }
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

by_serde!(bool, u64, Vec<&str>, &BTreeMap<String, String>);

impl Write for &str {
    fn write(&self, to: &mut Vec<u8>) {
        by_serde(self, to);
    }

    fn to_tag(&self) -> Option<String> {
        Some((*self).into())
    }
}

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

/// In milliseconds.
impl Write for Duration {
    fn write(&self, to: &mut Vec<u8>) {
        to_ms(*self).write(to);
    }
}

impl<T: Write> Write for Option<T> {
    fn write(&self, to: &mut Vec<u8>) {
        match self {
            Some(value) => value.write(to),
            None => to.extend_from_slice(b"null"),
        }
    }

    fn to_tag(&self) -> Option<String> {
        self.as_ref()?.to_tag()
    }
}

impl Write for AppliedDeadlines {
    fn write(&self, to: &mut Vec<u8>) {
        let Self { queue_ms, first_token_ms, response_ms, stall_ms, total_ms } = *self;
        object(to, |put| {
            fields!(put { queue_ms: queue_ms, first_token_ms: first_token_ms });
            if response_ms.is_some() {
                fields!(put { response_ms: response_ms });
            }
            fields!(put { stall_ms: stall_ms, total_ms: total_ms });
        });
    }
}

#[cfg(test)]
mod tests {
    #[cfg(target_arch = "wasm32")]
    use wasm_bindgen_test::wasm_bindgen_test as test;

    use super::*;

    /// That all of a timeline's fields are written, and in its order, is checked by the simulator.
    #[test]
    fn values_are_written_as_serde_json_writes_them() {
        #[derive(Serialize)]
        struct Sample<'a> {
            model: &'a str,
            total_ms: f64,
            gap_cv: f64,
            queue_ms: Option<f64>,
            deadlines: AppliedDeadlines,
        }
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let model: String = (0..8).map(|_| rng.char('\0'..='é')).collect();
            let response_ms = rng.bool().then_some(1.5);
            let sample = Sample {
                model: &model,
                total_ms: (rng.u64(..) >> rng.u32(..64)) as f64 / 1e3,
                gap_cv: f64::from_bits(rng.u64(..)),
                queue_ms: rng.choice([0.0, -0.0, 0.0004, 10.5, f64::NAN, f64::INFINITY]),
                deadlines: AppliedDeadlines { response_ms, ..AppliedDeadlines::default() },
            };
            let written = line(|put| {
                fields!(put {
                    model: sample.model,
                    total_ms: sample.total_ms,
                    gap_cv: sample.gap_cv,
                    queue_ms: sample.queue_ms,
                    deadlines: sample.deadlines,
                });
            });
            assert_eq!(Some(written), serde_json::to_string(&sample).ok());
        }
    }
}
