//! Finding out why a server is slow.

pub mod probe;
pub mod report;
pub mod timing;
