//! What the command reads, as a user runs it.

mod capped;
mod limits;
mod linear;
mod released;
mod spelling;
#[allow(dead_code)]
#[path = "../diagnosis/support.rs"]
mod support;
