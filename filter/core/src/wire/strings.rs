//! Finds the end of a JSON string that is being skipped. Nearly all of a request is such a string.

use core::hint::black_box;

use wide::u8x16;

const LANES: usize = 16;
const BLOCK: usize = 4 * LANES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skipped {
    /// The closing quote is at this place.
    Closed(usize),
    /// The string goes on. `escaping` says that the next byte is escaped.
    Open { escaping: bool },
}

/// `text` lies inside a string, and its first byte is not escaped.
pub fn skip(text: &[u8]) -> Skipped {
    let (blocks, rest) = text.as_chunks::<BLOCK>();
    // As constants, wasm-opt would move these into the loop, where V8 builds them anew each round.
    let (quote, backslash) = black_box((u8x16::splat(b'"'), u8x16::splat(b'\\')));
    let mut escaping = false;
    for (index, block) in blocks.iter().enumerate() {
        let (quotes, mut backslashes) = (places(block, quote), places(block, backslash));
        // One bit for each byte, so that an escaped quote costs no more than a letter.
        let mut escaped = u64::from(escaping);
        backslashes &= !escaped;
        while let pairs @ 1.. = backslashes & (backslashes << 1) {
            backslashes &= !(1 << pairs.trailing_zeros());
        }
        escaped |= backslashes << 1;
        if let ends @ 1.. = quotes & !escaped {
            return Skipped::Closed(index * BLOCK + ends.trailing_zeros() as usize);
        }
        escaping = backslashes >> (BLOCK - 1) == 1;
    }
    for (index, byte) in rest.iter().enumerate() {
        if *byte == b'"' && !escaping {
            return Skipped::Closed(blocks.len() * BLOCK + index);
        }
        escaping = *byte == b'\\' && !escaping;
    }
    Skipped::Open { escaping }
}

/// A bit for each place in the block that holds the byte which fills `wanted`.
#[inline(always)]
fn places(block: &[u8; BLOCK], wanted: u8x16) -> u64 {
    let [a, b, c, d] = block.as_chunks::<LANES>().0 else { return 0 };
    let bits =
        |lanes: &[u8; LANES]| u64::from(u8x16::from_array(*lanes).simd_eq(wanted).to_bitmask());
    bits(a) | bits(b) << LANES | bits(c) << (2 * LANES) | bits(d) << (3 * LANES)
}

#[cfg(test)]
mod tests {
    #[cfg(target_arch = "wasm32")]
    use wasm_bindgen_test::wasm_bindgen_test as test;

    use super::*;

    /// serde_json, given the string with a further letter that any open escape can take.
    fn by_serde(text: &[u8]) -> Skipped {
        let end = |tail: &[u8]| {
            let json = [b"\"", text, tail].concat();
            let mut strings = serde_json::Deserializer::from_slice(&json).into_iter::<String>();
            strings.next()?.ok().map(|_| strings.byte_offset() - 2)
        };
        end(b"").map_or_else(|| Skipped::Open { escaping: end(b"\"").is_none() }, Skipped::Closed)
    }

    #[test]
    fn a_string_ends_where_serde_json_says_at_every_length() {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..4000 {
            let pieces = ["n", "nnnnnnn", r"\\", r"\\\\", r"\n", r#"\""#];
            let mut piece = || match rng.usize(..60) {
                0 => "\"",
                _ => rng.choice(pieces).unwrap_or_default(),
            };
            let text: Vec<u8> = (0..200).flat_map(|_| piece().bytes()).take(round % 200).collect();
            assert_eq!(skip(&text), by_serde(&text), "{}", text.escape_ascii());
        }
    }
}
