//! What a backend makes and keeps, and a later call may refer to: a stored response, a conversation,
//! encrypted reasoning. Only its maker can serve such a call.

use core::hash::Hasher;
use core::num::NonZeroU64;

use super::shape::Value;

/// The collections whose members have a path of their own, as in `/v1/responses/{id}/cancel`.
const COLLECTIONS: [&[u8]; 3] = [b"responses", b"conversations", b"interactions"];

/// The hash of an id, or of the start of encrypted content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateId(NonZeroU64);

impl StateId {
    pub fn of(text: &[u8]) -> Option<Self> {
        let mut hasher = twox_hash::XxHash64::default();
        hasher.write(text);
        NonZeroU64::new(hasher.finish()).filter(|_| !text.is_empty()).map(Self)
    }

    /// The id in a path that has no query.
    pub fn in_path(path: &[u8]) -> Option<Self> {
        let segments = || path.rsplit(|byte| *byte == b'/');
        let mut with_parents = segments().zip(segments().skip(1));
        Self::of(with_parents.find(|(_, parent)| COLLECTIONS.contains(parent))?.0)
    }

    pub fn hash(self) -> u64 {
        self.0.get()
    }
}

/// What a response has made, or a request refers to. Of items, the latest stands for all: a client
/// hands back whole answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateIds {
    pub response: Option<StateId>,
    pub conversation: Option<StateId>,
    pub encrypted: Option<StateId>,
    pub item: Option<StateId>,
}

impl StateIds {
    pub fn all(self) -> impl Iterator<Item = StateId> {
        [self.response, self.conversation, self.encrypted, self.item].into_iter().flatten()
    }
}

/// Puts a string's id in its place. Anything else leaves the place as it is.
pub fn note(place: &mut Option<StateId>, value: &Value<'_>) {
    *place = StateId::of(value.word()).or(*place);
}
