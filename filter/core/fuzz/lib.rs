//! What the fuzz targets share.

#[path = "../tests/wire/invariants.rs"]
pub mod invariants;

use tokenclock_core::wire::Dialect;

/// Derives a dialect and a piece size from the input's length, so that seeds need no header.
pub fn settings(input: &[u8]) -> (Dialect, usize) {
    let dialects = Dialect::ALL.len();
    (Dialect::ALL[input.len() % dialects], 2 + input.len() / dialects % 300)
}
