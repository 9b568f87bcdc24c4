//! Puts the filter's module into the binary: the file that `TOKENCLOCK_WASM` names, else a new build.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "wasm32-unknown-unknown";

/// What the module is made from.
const SOURCES: [&str; 7] = [
    "Cargo.toml",
    "Cargo.lock",
    "filter/core/Cargo.toml",
    "filter/core/src",
    "filter/pgo",
    "filter/wasm",
    "testdata/dialects",
];

fn main() {
    if let Err(error) = carry_module() {
        error.lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn carry_module() -> Result<(), String> {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo set no OUT_DIR")?);
    // Build scripts run in their package's folder.
    let workspace = Path::new("..");
    println!("cargo::rerun-if-env-changed=TOKENCLOCK_WASM");
    let module = match env::var_os("TOKENCLOCK_WASM").filter(|path| !path.is_empty()) {
        Some(path) => {
            let path = workspace.join(path);
            println!("cargo::rerun-if-changed={}", path.display());
            path
        }
        None => build_module(workspace, &out_dir)?,
    };
    let bytes =
        fs::read(&module).map_err(|error| format!("cannot read {}: {error}", module.display()))?;
    fs::write(out_dir.join("tokenclock.wasm"), bytes).map_err(|error| error.to_string())
}

fn build_module(workspace: &Path, out_dir: &Path) -> Result<PathBuf, String> {
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    // The outer cargo has locked its own folder. This one is beside its `build`, so that check,
    // clippy and test, which each have an OUT_DIR, share one build of the filter.
    let target_dir = out_dir.ancestors().nth(3).unwrap_or(out_dir).join("filter");
    let program = env::var_os("CARGO").ok_or("cargo set no CARGO")?;
    let cargo = |rustflags: &str| {
        let mut command = Command::new(&program);
        command
            .current_dir(workspace)
            .env("CARGO_TARGET_DIR", &target_dir)
            .env("CARGO_BUILD_BUILD_DIR", &target_dir)
            // The outer build's flags and lint driver are not meant for the module.
            .env("CARGO_ENCODED_RUSTFLAGS", rustflags)
            .env_remove("RUSTC_WORKSPACE_WRAPPER");
        command
    };
    run(cargo("-Ctarget-feature=+simd128")
        .args(["rustc", "--locked", "--package", "tokenclock-wasm", "--profile", "filter"])
        .args(["--target", TARGET, "--", "-Clink-arg=--compress-relocations"]))?;
    let built = target_dir.join(TARGET).join("filter/tokenclock_wasm.wasm");
    let optimised = out_dir.join("optimised.wasm");
    let pgo = ["run", "--locked", "--package", "tokenclock-pgo", "--"];
    run(cargo("").args(pgo).args([&built, &optimised]))?;
    Ok(optimised)
}

fn run(cargo: &mut Command) -> Result<(), String> {
    let output = cargo.output().map_err(|error| format!("cannot run cargo: {error}"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    if output.status.success() {
        Ok(())
    } else if log.contains("target may not be installed") {
        Err(format!(
            "the filter needs Rust's wasm target: run `rustup target add {TARGET}`, \
             or set TOKENCLOCK_WASM to a released tokenclock.wasm"
        ))
    } else {
        Err(format!("the filter does not build:\n{log}"))
    }
}
