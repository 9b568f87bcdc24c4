//! Writing the files that Envoy reads.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

/// Envoy notices a file only when it is moved into place, and must never see half of one.
pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        draft.write_all(content)?;
        draft.as_file().set_permissions(std::fs::Permissions::from_mode(0o644))?;
        draft.persist(path).map_err(|failed| failed.error)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
