//! What the steps share for reading and rewriting a module.

use std::convert::Infallible;

use anyhow::Result;
use wasm_encoder::Module;
use wasm_encoder::reencode::Reencode;
use wasmparser::{Parser, Payload};

/// Gives the module as `step` changes it.
pub fn rewrite(step: &mut impl Reencode<Error = Infallible>, module: &[u8]) -> Result<Vec<u8>> {
    let mut changed = Module::new();
    step.parse_core_module(&mut changed, Parser::new(0), module)?;
    Ok(changed.finish())
}

/// Imported functions take the first indices.
pub fn count_imports(module: &[u8]) -> Result<usize> {
    for payload in Parser::new(0).parse_all(module) {
        if let Payload::ImportSection(imports) = payload? {
            return Ok(imports.into_imports().count());
        }
    }
    Ok(0)
}
