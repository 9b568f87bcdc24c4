//! What the fuzz targets share.

#[path = "../tests/wire/frames.rs"]
pub mod frames;
#[path = "../tests/wire/invariants.rs"]
pub mod invariants;
#[path = "../tests/wire/splicing.rs"]
pub mod splicing;

use tokenclock_core::wire::Api;

/// Derives a dialect and a piece size from the input's length, so that seeds need no header.
pub fn settings(input: &[u8]) -> (Api, usize) {
    let dialects = Api::ALL.len();
    (Api::ALL[input.len() % dialects], 2 + input.len() / dialects % 300)
}
