//! An Envoy process that cannot outlive its owner.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tempfile::TempDir;

use super::backlog::{Backlog, Lines};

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

/// Where Envoy's two logs go.
#[derive(Clone, Copy, Debug)]
pub enum Logs {
    /// To files in its folder, which keep everything: for a run that is short.
    Files,
    /// To memory, a bounded amount, from which they are taken as they come.
    Memory,
}

#[derive(Debug)]
pub struct Process {
    envoy: Mutex<Child>,
    pid: u32,
    watchdog: Child,
    folder: TempDir,
    /// By the name that each log would have as a file.
    backlogs: HashMap<&'static str, Backlog>,
}

impl Process {
    /// Runs Envoy in `folder`, which holds its bootstrap.
    pub fn spawn(mut command: Command, folder: TempDir, logs: Logs) -> Result<Self> {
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
        let mut backlogs = HashMap::new();
        let mut log = |name| -> std::io::Result<Stdio> {
            let Logs::Memory = logs else {
                let file = File::options().create(true).append(true).open(folder.path().join(name));
                return file.map(Stdio::from);
            };
            let (backlog, pipe) = Backlog::new()?;
            backlogs.insert(name, backlog);
            Ok(pipe.into())
        };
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
            Ok(envoy) => {
                Ok(Self { pid: envoy.id(), envoy: Mutex::new(envoy), watchdog, folder, backlogs })
            }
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

    /// The whole lines of one of its logs so far, without those that were taken.
    pub fn read_lines(&self, name: &str) -> String {
        if let Some(backlog) = self.backlogs.get(name) {
            return backlog.peek();
        }
        let bytes = fs::read(self.path(name)).unwrap_or_default();
        let whole = memchr::memrchr(b'\n', &bytes).map_or(0, |last| last + 1);
        String::from_utf8_lossy(&bytes[..whole]).into_owned()
    }

    /// Takes the new lines of a log that goes to [`Logs::Memory`].
    pub fn take_lines(&self, name: &str) -> Lines {
        self.backlogs.get(name).map(Backlog::take).unwrap_or_default()
    }

    /// Once this has a value, the logs have Envoy's last words.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        let status =
            self.envoy.lock().unwrap_or_else(PoisonError::into_inner).try_wait().ok()??;
        // A child of a script that wraps Envoy could keep the pipes open for ever.
        let deadline = Instant::now() + Duration::from_secs(2);
        while !self.backlogs.values().all(Backlog::has_ended) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        Some(status)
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
