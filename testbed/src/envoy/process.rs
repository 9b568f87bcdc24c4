//! An Envoy process that cannot outlive its owner.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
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

/// How Envoy is run.
#[derive(Clone, Debug)]
pub struct Launch {
    pub workers: usize,
    /// How often the access log is written. A short time costs CPU even when Envoy is idle.
    pub log_flush: Duration,
    /// Additions to Envoy's environment.
    pub env: Vec<(String, String)>,
    /// Additions to its command line.
    pub args: Vec<String>,
}

impl Default for Launch {
    fn default() -> Self {
        Self { workers: 1, log_flush: Duration::from_millis(20), env: Vec::new(), args: Vec::new() }
    }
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
    pub fn spawn(binary: &Path, folder: TempDir, launch: &Launch) -> Result<Self> {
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
        let spawned = Command::new(binary)
            .args(["--config-path", BOOTSTRAP, "--admin-address-path", ADMIN_ADDRESS])
            .arg("--disable-hot-restart")
            .args(["--file-flush-interval-msec", &launch.log_flush.as_millis().to_string()])
            .args(["--concurrency", &launch.workers.to_string()])
            .args(&launch.args)
            .envs(launch.env.iter().cloned())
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
                Err(error).with_context(|| format!("cannot run {}", binary.display()))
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
