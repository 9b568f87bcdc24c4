//! The decisions: pure functions over snapshots, with no state, clock or randomness of their own.

pub mod budget;
pub mod replicas;
pub mod retry;
pub(crate) mod room;
pub mod routing;
