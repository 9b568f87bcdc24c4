//! Profile-guided optimisation of the module: lays out its code for the calls that go well.
//!
//! Most of what the filter does happens once for each call, when its code has long left the
//! processor's caches. That time goes by how scattered the code is, and V8 puts the handling of
//! every fault in between. So this plays healthy calls through the module in an interpreter, notes
//! which way each branch goes, and tells V8 which way to expect.
//!
//! The result computes the same. A poor profile can make it slower, but never wrong.

mod inlining;
mod layout;
mod module;
mod probes;
mod profile;
#[cfg(test)]
mod tests;
mod training;

use anyhow::{Context, Result};

/// The same module and the same training always give the same bytes.
pub fn optimise(module: &[u8]) -> Result<Vec<u8>> {
    let module = inlining::prevent(module).context("it is no WebAssembly module")?;
    let probed = probes::add(&module)?;
    let counts = training::play(&probed.module).context("it does not serve healthy calls")?;
    layout::apply(&module, &probed.read(&counts))
}
