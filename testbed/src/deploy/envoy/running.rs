//! A running Envoy, and what can be asked of it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::backlog::Lines;
use super::process::{ADMIN_ADDRESS, BOOTSTRAP, Logs, Process, STDERR, STDOUT};
use super::{bootstrap, document, files, module};

/// Compiling the module takes a second or so, and many times that on a busy machine.
const START_PATIENCE: Duration = Duration::from_secs(120);
/// For anything else that is asked of Envoy.
pub const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);
const FILTER_FILE: &str = "filter.json";

/// Envoy stops when this is dropped.
#[derive(Debug)]
pub struct RunningEnvoy {
    process: Process,
    client: reqwest::Client,
    admin_url: String,
    /// The name and URL of each listener that has a port, in the bootstrap's order.
    listeners: Vec<(String, String)>,
}

impl RunningEnvoy {
    /// Starts a proxy and waits until it serves. Fails if the filter rejects its configuration.
    /// `bootstrap` is given the path at which Envoy will find `filter_file`.
    pub async fn start(
        command: Command,
        logs: Logs,
        filter_file: &Value,
        bootstrap: impl FnOnce(&Path) -> Result<Value>,
    ) -> Result<Self> {
        let folder = new_folder()?;
        let filter_path = folder.path().join(FILTER_FILE);
        write_json(&filter_path, filter_file)?;
        let envoy = Self::boot(command, logs, folder, &bootstrap(&filter_path)?).await?;
        let (accepted, _) = envoy.filter_updates().await?;
        ensure!(accepted > 0, "Envoy did not load the filter:\n{}", complaints(&envoy.log()));
        Ok(envoy)
    }

    /// Starts a bootstrap that watches no filter file, and waits until it serves.
    pub async fn start_static(command: Command, bootstrap: &Value) -> Result<Self> {
        Self::boot(command, Logs::Files, new_folder()?, bootstrap).await
    }

    async fn boot(
        command: Command,
        logs: Logs,
        folder: TempDir,
        bootstrap: &Value,
    ) -> Result<Self> {
        write_json(&folder.path().join(BOOTSTRAP), bootstrap)?;
        let mut envoy = Self {
            process: Process::spawn(command, folder, logs)?,
            // A kept connection would die with the runtime that opened it, which this may outlive.
            client: crate::http::loopback_builder()
                .pool_max_idle_per_host(0)
                .timeout(PATIENCE)
                .build()?,
            admin_url: String::new(),
            listeners: Vec::new(),
        };
        let address_file = envoy.process.path(ADMIN_ADDRESS);
        envoy.admin_url = envoy
            .wait(START_PATIENCE, "its admin port", || async {
                let address: std::net::SocketAddr =
                    fs::read_to_string(&address_file).ok()?.parse().ok()?;
                Some(format!("http://{address}"))
            })
            .await?;
        let serving = || async {
            let stats = envoy.stats_matching("listener_manager.workers_started").await.ok()?;
            stats.values().any(|&started| started > 0).then_some(())
        };
        envoy.wait(START_PATIENCE, "its listeners", serving).await?;
        let listed = envoy.admin("/listeners").await?;
        let listeners = listed.lines().filter_map(|line| line.split_once("::"));
        envoy.listeners = listeners
            .filter(|(_, address)| address.parse::<std::net::SocketAddr>().is_ok())
            .map(|(name, address)| (name.to_owned(), format!("http://{address}")))
            .collect();
        Ok(envoy)
    }

    /// Where clients connect, such as `http://127.0.0.1:40123`, over HTTP/1.1 or h2c.
    pub fn url(&self) -> &str {
        self.listeners.first().map_or("", |(_, url)| url)
    }

    pub fn listener_url(&self, name: &str) -> Option<&str> {
        self.listeners.iter().find(|(known, _)| known == name).map(|(_, url)| url.as_str())
    }

    pub fn admin_url(&self) -> &str {
        &self.admin_url
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// How Envoy ended, if it has.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.process.exit_status()
    }

    /// Envoy's own log so far.
    pub fn log(&self) -> String {
        self.process.read_lines(STDERR)
    }

    pub fn log_path(&self) -> PathBuf {
        self.process.path(STDERR)
    }

    pub fn access_log(&self) -> String {
        self.process.read_lines(STDOUT)
    }

    pub fn access_log_path(&self) -> PathBuf {
        self.process.path(STDOUT)
    }

    /// With [`Logs::Memory`], the lines of Envoy's own log since the last call.
    pub fn take_log(&self) -> Lines {
        self.process.take_lines(STDERR)
    }

    /// The same for the access log.
    pub fn take_access_log(&self) -> Lines {
        self.process.take_lines(STDOUT)
    }

    /// The answer to a GET on the admin port, such as `/stats/prometheus` or `/config_dump`.
    pub async fn admin(&self, path: &str) -> Result<String> {
        let response = self.client.get(format!("{}{path}", self.admin_url)).send().await?;
        let body =
            crate::http::body(response.error_for_status()?, &crate::limits::ADMIN_REPLY).await?;
        Ok(String::from_utf8_lossy(&body).into_owned())
    }

    /// The counters and gauges whose name in Envoy matches `regex`.
    pub async fn stats_matching(&self, regex: &str) -> Result<BTreeMap<String, u64>> {
        let text = self.admin(&format!("/stats?filter={regex}")).await?;
        let pairs = text.lines().filter_map(|line| line.rsplit_once(": "));
        Ok(pairs.filter_map(|(name, value)| Some((name.to_owned(), value.parse().ok()?))).collect())
    }

    /// Replaces the filter's module and configuration. Fails if Envoy rejects them; the old ones
    /// then go on serving.
    pub async fn replace_filter(&self, filter_file: &Value) -> Result<()> {
        let before = self.filter_updates().await?;
        let logged = self.log().len();
        write_json(&self.process.path(FILTER_FILE), filter_file)?;
        let answered = || async { self.filter_updates().await.ok().filter(|now| *now != before) };
        let (accepted, _) = self.wait(START_PATIENCE, "the filter's update", answered).await?;
        ensure!(
            accepted > before.0,
            "Envoy rejected the update:\n{}",
            complaints(&self.log()[logged..])
        );
        Ok(())
    }

    /// How many versions of the filter Envoy has accepted, and how many rejected.
    async fn filter_updates(&self) -> Result<(u64, u64)> {
        let prefix = format!("extension_config_discovery.http_filter.{}.", bootstrap::FILTER);
        let stats = self.stats_matching(&prefix).await?;
        let count = |name| stats.get(&format!("{prefix}{name}")).copied().unwrap_or(0);
        Ok((count("update_success"), count("update_rejected") + count("update_failure")))
    }

    /// Asks `probe` until it finds something. Fails, naming `what`, if Envoy stops or time runs out.
    pub async fn wait<T, F>(
        &self,
        patience: Duration,
        what: &str,
        probe: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Option<T>>,
    {
        let deadline = Instant::now() + patience;
        loop {
            let ended = self.exit_status();
            if let Some(found) = probe().await {
                return Ok(found);
            }
            if let Some(status) = ended {
                bail!("Envoy stopped ({status}):\n{}", complaints(&self.log()));
            }
            ensure!(
                Instant::now() < deadline,
                "waited {patience:?} for {what}:\n{}",
                complaints(&self.log())
            );
            tokio::time::sleep(POLL).await;
        }
    }
}

/// The part of Envoy's log that says what went wrong.
fn complaints(log: &str) -> String {
    const ROUTINE: [&str; 2] = ["[info]", "no configured limit to the number of allowed active"];
    let lines = log
        .lines()
        .filter(|line| !line.trim().is_empty() && !ROUTINE.iter().any(|text| line.contains(text)));
    last_lines(lines, 20)
}

pub fn last_lines<'a>(lines: impl Iterator<Item = &'a str>, count: usize) -> String {
    let lines: Vec<_> = lines.collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

fn new_folder() -> Result<TempDir> {
    let folder = tempfile::tempdir_in(std::path::absolute(std::env::temp_dir())?);
    let folder = folder.context("cannot make a temporary folder")?;
    fs::write(folder.path().join(module::FILE_NAME), module::bytes()?)?;
    Ok(folder)
}

fn write_json(path: &Path, content: &Value) -> Result<()> {
    files::replace(path, format!("{:#}", document::without_comments(content)).as_bytes())
}
