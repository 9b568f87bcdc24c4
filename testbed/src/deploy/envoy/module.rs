//! The filter's wasm module.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::limits::MODULE;

/// A bootstrap run by [`RunningEnvoy`](super::RunningEnvoy) finds the module under this relative path.
pub const FILE_NAME: &str = "tokenclock.wasm";

static CARRIED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tokenclock.wasm"));

/// The module that `TOKENCLOCK_WASM` names, else the one that this program carries.
pub fn bytes() -> Result<Cow<'static, [u8]>> {
    let Some(path) = super::binary::variable("TOKENCLOCK_WASM").map(PathBuf::from) else {
        return Ok(CARRIED.into());
    };
    Ok(read(&path)
        .with_context(|| format!("cannot read TOKENCLOCK_WASM, {}", path.display()))?
        .into())
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut module = Vec::new();
    File::open(path)?.take(MODULE.bytes as u64 + 1).read_to_end(&mut module)?;
    MODULE.check_bytes(module.len()).map(|()| module)
}
