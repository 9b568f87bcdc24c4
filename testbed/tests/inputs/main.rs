//! What the command reads, as a user runs it.

mod released;
#[allow(dead_code)]
#[path = "../diagnosis/support.rs"]
mod support;
