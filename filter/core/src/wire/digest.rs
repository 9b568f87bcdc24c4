//! Tells an event that says something new from one that repeats the event before it.

/// An event that has more to say than this is taken to be new, which bounds the cost of hashing.
const MAX_BYTES: u16 = 4096;
/// The event after a token is nearly always another token, whose hash nobody needs.
const MAX_BYTES_AFTER_TOKEN: u16 = 128;
const FNV_PRIME: u32 = 0x0100_0193;

/// A hash of what an event says apart from its output. Ids, clocks and padding are not fed to it.
#[derive(Clone, Copy)]
pub struct Digest {
    hash: u32,
    /// How many more bytes it takes. None once it has stopped hashing.
    room: Option<u16>,
}

impl Default for Digest {
    fn default() -> Self {
        Self { hash: 0, room: Some(MAX_BYTES) }
    }
}

impl Digest {
    pub const AFTER_TOKEN: Self = Self { hash: 0, room: Some(MAX_BYTES_AFTER_TOKEN) };

    #[inline(always)]
    pub fn add(&mut self, bytes: &[u8]) {
        if let Some(room) = self.room {
            self.hash(bytes, room);
        }
    }

    fn hash(&mut self, bytes: &[u8], room: u16) {
        self.room = u16::try_from(bytes.len()).ok().and_then(|len| room.checked_sub(len));
        if self.room.is_some() {
            // Quotes and brackets are left out, so that `""`, `[]` and `{}` say nothing.
            let counts = |byte: &&u8| **byte >= b'0' && !matches!(**byte | 0x20, b'{' | b'}');
            let mix = |hash: u32, byte: &u8| (hash ^ u32::from(*byte)).wrapping_mul(FNV_PRIME);
            self.hash = bytes.iter().filter(counts).fold(self.hash, mix);
        }
    }

    /// Stops hashing: the event is new whatever else it holds.
    pub fn stop(&mut self) {
        self.room = None;
    }

    pub fn is_empty(self) -> bool {
        self.hash == 0 && self.room.is_some()
    }

    pub fn repeats(self, earlier: Self) -> bool {
        self.hash == earlier.hash && self.room.is_some() && earlier.room.is_some()
    }
}
