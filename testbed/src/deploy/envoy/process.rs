//! An Envoy process that cannot outlive its owner.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tempfile::TempDir;

pub const BOOTSTRAP: &str = "bootstrap.json";
pub const ADMIN_ADDRESS: &str = "admin-address";
pub const STDOUT: &str = "access.log";
pub const STDERR: &str = "envoy.log";

/// The command that runs Envoy, which is downloaded if need be. `log_flush` is how often the access
/// log is written: a short time costs CPU even when Envoy is idle.
pub async fn command(workers: usize, log_flush: Duration) -> Result<Command> {
    let mut command = Command::new(super::binary::find().await?);
    command
        .args(["--file-flush-interval-msec", &log_flush.as_millis().to_string()])
        .args(["--concurrency", &workers.to_string()]);
    Ok(command)
}

#[derive(Debug)]
pub struct Process {
    envoy: Mutex<Child>,
    pid: u32,
    watchdog: Child,
    folder: TempDir,
}

impl Process {
    /// Runs Envoy in `folder`, which holds its bootstrap and gets its logs.
    pub fn spawn(mut command: Command, folder: TempDir) -> Result<Self> {
        // Each stream takes two descriptors, and the usual soft limit is 1,024.
        if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(1 << 20).max(soft), hard);
        }
        // No destructor runs when this program is killed, but its end of the pipe closes. The
        // watchdog then ends the process group that only it and Envoy are in.
        let mut watchdog = Command::new("/bin/sh")
            .args(["-c", r#"read -r _; rm -rf "$1"; kill -s KILL 0"#, "envoy-watchdog"])
            .arg(folder.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot run /bin/sh")?;
        let log = |name| File::options().create(true).append(true).open(folder.path().join(name));
        let spawned = command
            .args(["--config-path", BOOTSTRAP, "--admin-address-path", ADMIN_ADDRESS])
            .arg("--disable-hot-restart")
            .current_dir(folder.path())
            .process_group(watchdog.id().try_into()?)
            .stdin(Stdio::null())
            .stdout(log(STDOUT)?)
            .stderr(log(STDERR)?)
            .spawn();
        match spawned {
            Ok(envoy) => Ok(Self { pid: envoy.id(), envoy: Mutex::new(envoy), watchdog, folder }),
            Err(error) => {
                let _ = watchdog.wait();
                Err(error)
                    .with_context(|| format!("cannot run {}", command.get_program().display()))
            }
        }
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The whole lines of one of its files so far.
    pub fn read_lines(&self, name: &str) -> String {
        let bytes = fs::read(self.path(name)).unwrap_or_default();
        let whole = memchr::memrchr(b'\n', &bytes).map_or(0, |last| last + 1);
        String::from_utf8_lossy(&bytes[..whole]).into_owned()
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.envoy.lock().unwrap_or_else(PoisonError::into_inner).try_wait().ok().flatten()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        for child in
            [self.envoy.get_mut().unwrap_or_else(PoisonError::into_inner), &mut self.watchdog]
        {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
