//! What stands for a name in shared data: a hash, whose size is fixed and which gives nothing away.

use core::hash::Hasher;

/// A key as it is stored. Other code uses the types below, which cannot be mixed up.
pub type Key = u64;

pub fn key_of(name: &[u8]) -> Key {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(name);
    hasher.finish()
}

macro_rules! key_types {
    ($($name:ident),+) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub struct $name(Key);

        impl $name {
            pub fn of(name: impl AsRef<[u8]>) -> Self {
                Self::stored(key_of(name.as_ref()))
            }

            pub const fn stored(key: Key) -> Self {
                Self(key)
            }
        }

        impl From<$name> for Key {
            fn from(key: $name) -> Self {
                key.0
            }
        }
    )+};
}

key_types!(BackendKey, CallKey, ModelKey, ReplicaKey, RuleKey, TenantKey);
