//! What the operator is told. Typed records of an attempt and of the fleet are turned into
//! timelines, spans, metrics and the status. Nothing here is read to decide anything.

pub(crate) mod fleet;
pub mod metrics;
pub(crate) mod notes;
pub(crate) mod record;
pub mod span;
pub mod status;
pub mod timeline;
