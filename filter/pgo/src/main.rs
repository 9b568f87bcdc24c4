//! `tokenclock-pgo MODULE OUTPUT`, the last step of `make wasm`.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, bail};

fn main() -> Result<()> {
    let paths: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    let [input, output] = paths.as_slice() else { bail!("usage: tokenclock-pgo MODULE OUTPUT") };
    let module = fs::read(input).with_context(|| format!("cannot read {}", input.display()))?;
    let optimised = tokenclock_pgo::optimise(&module)
        .with_context(|| format!("cannot optimise {}", input.display()))?;
    fs::write(output, optimised).with_context(|| format!("cannot write {}", output.display()))
}
