//! `tokenclock check`, on the filter's configuration and on Envoy's.

mod files;
mod relay;
mod traps;

use std::path::Path;

use anyhow::Result;

use crate::install::tokenclock;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// `tokenclock check` on a file with this content.
fn check(folder: &Path, name: &str, content: impl AsRef<[u8]>) -> Result<tokio::process::Command> {
    std::fs::write(folder.join(name), content)?;
    let mut command = tokenclock(["check", name]);
    command.current_dir(folder);
    Ok(command)
}
