//! A header map, as the ABI hands it over.

use tokenclock_core::headers::Headers;

/// A copy of a header map, fetched in one call.
pub struct HeaderBlock(Vec<u8>);

impl HeaderBlock {
    /// The bytes are a count, each pair's two lengths, then the names and values with a NUL each.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }

    pub fn parse(&self) -> Headers<'_> {
        let mut words = self.0.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word) as usize);
        let count = words.next().unwrap_or(0).min(self.0.len() / 8);
        let mut text = self.0.get(4 + 8 * count..).unwrap_or_default();
        let mut next = || {
            let (field, rest) = text.split_at_checked(words.next()?)?;
            text = rest.get(1..)?;
            Some(field)
        };
        let mut pairs = Vec::with_capacity(count);
        while pairs.len() < count
            && let Some((name, value)) = next().zip(next())
        {
            pairs.push((str::from_utf8(name).unwrap_or(""), value));
        }
        Headers(pairs)
    }
}
