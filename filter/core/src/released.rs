//! The paths under which release 0.1.0 published what has since moved or been renamed. Programs
//! that use them keep compiling. Nothing in this project does.

#[doc(hidden)]
pub use crate::telemetry::{metrics, status, timeline};

/// `crate::attempt` re-exports these. What the release called an attempt is a [`Call`](crate::call::Call).
pub mod attempt {
    pub use crate::call::{Call as Attempt, Ending, Hold, Origin};
    pub use crate::client::{Action, Change, Reply, strip_mark};
    pub use crate::guard::status_reply;
}

#[doc(hidden)]
pub mod shared {
    pub use crate::store::keys::{Key, key_of};
    pub use crate::store::{Namespace as Space, Shared, Store};

    pub mod calls {
        pub use crate::store::calls::CallRecord as Call;
        use crate::store::keys::{CallKey, Key};
        use crate::store::{Namespace, calls};
        use crate::time::Instant;

        pub fn leave(space: &Namespace, now: Instant, id: Key, call: &Call) {
            calls::RECORDS.leave(space, now, CallKey::stored(id), call);
        }

        pub fn take(space: &Namespace, id: Key) -> Option<Call> {
            calls::RECORDS.take(space, CallKey::stored(id))
        }
    }

    pub mod ledger {
        pub use crate::store::ledger::{
            Admitted, Claim, LEASE, Ledger, QueueLimits as Room, Slot, SlotOption as Want,
        };
    }
}
