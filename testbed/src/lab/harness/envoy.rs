//! An Envoy under test, and what a test can ask of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokenclock_core::telemetry::timeline::Timeline;

use super::{Host, HostsFile, Launch, Setup, Spec, adjust};
use crate::deploy::envoy::{PATIENCE, RunningEnvoy, bootstrap, document, last_lines, process};

/// Envoy stops when this is dropped. If that is due to a panic, its logs are printed.
#[derive(Debug)]
pub struct Envoy {
    running: RunningEnvoy,
    /// What it runs, if it has a filter that can be updated.
    spec: Option<Spec>,
}

impl Envoy {
    /// Starts a proxy and waits until it serves. Fails if the filter rejects its configuration.
    pub async fn start(spec: Spec) -> Result<Self> {
        let mut settings = spec.settings();
        settings.make_paths_absolute()?;
        let spec = spec.with_settings(settings);
        let command = command(&spec.launch).await?;
        if spec.setup == Setup::Bare {
            let running = RunningEnvoy::start_static(command, &adjust::bootstrap(&spec)?).await?;
            return Ok(Self { running, spec: None });
        }
        let bootstrap = |filter_path: &Path| adjust::reloadable(&spec, filter_path);
        let running = RunningEnvoy::start(
            command,
            process::Logs::Files,
            &adjust::filter_file(&spec),
            bootstrap,
        )
        .await?;
        Ok(Self { running, spec: Some(spec) })
    }

    /// Starts any bootstrap, with its admin on a free port. Give its listeners the port 0.
    /// The module is at the relative path `tokenclock.wasm`, and standard output is the access log.
    pub async fn start_raw(bootstrap: &Value, launch: &Launch) -> Result<Self> {
        let mut bootstrap = bootstrap.clone();
        let admin = json!({ "address": bootstrap::socket(([127, 0, 0, 1], 0).into()) });
        document::extend(&mut bootstrap, json!({ "admin": admin }));
        let running = RunningEnvoy::start_static(command(launch).await?, &bootstrap).await?;
        Ok(Self { running, spec: None })
    }

    /// Where clients connect, such as `http://127.0.0.1:40123`, over HTTP/1.1 or h2c.
    pub fn url(&self) -> &str {
        self.running.url()
    }

    pub fn listener_url(&self, name: &str) -> Option<&str> {
        self.running.listener_url(name)
    }

    pub fn admin_url(&self) -> &str {
        self.running.admin_url()
    }

    pub fn pid(&self) -> u32 {
        self.running.pid()
    }

    /// How Envoy ended, if it has.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.running.exit_status()
    }

    /// Envoy's own log so far.
    pub fn log(&self) -> String {
        self.running.log()
    }

    pub fn log_path(&self) -> PathBuf {
        self.running.log_path()
    }

    pub fn access_log(&self) -> String {
        self.running.access_log()
    }

    pub fn access_log_path(&self) -> PathBuf {
        self.running.access_log_path()
    }

    /// The timelines logged so far, in the order in which their attempts ended.
    pub fn timelines(&self) -> Vec<Timeline> {
        let timeline = |line: &str| {
            let json = &line[line.find(r#"{"tokenclock":"#)?..];
            serde_json::Deserializer::from_str(json).into_iter().next()?.ok()
        };
        self.access_log().lines().filter_map(timeline).collect()
    }

    /// Waits until there are at least `count` timelines, and returns all.
    pub async fn wait_for_timelines(&self, count: usize) -> Result<Vec<Timeline>> {
        let enough = || async { Some(self.timelines()).filter(|found| found.len() >= count) };
        self.running.wait(PATIENCE, &format!("{count} timelines"), enough).await
    }

    /// Waits for a line of Envoy's log that contains `text`, and returns it.
    pub async fn wait_for_log(&self, text: &str) -> Result<String> {
        let line =
            || async { self.log().lines().find(|line| line.contains(text)).map(str::to_owned) };
        self.running.wait(PATIENCE, &format!("`{text}` in its log"), line).await
    }

    /// Waits for a series of `/stats/prometheus` whose line has all these parts, and returns the whole
    /// page. The filter writes its counts a moment after a call, and its gauges once a second.
    pub async fn wait_for_metric(&self, parts: &[&str]) -> Result<String> {
        let is_wanted = |line: &str| parts.iter().all(|part| line.contains(part));
        let page = || async {
            self.admin("/stats/prometheus").await.ok().filter(|page| page.lines().any(is_wanted))
        };
        self.running.wait(PATIENCE, &format!("a metric with {parts:?}"), page).await
    }

    /// The answer to a GET on the admin port, such as `/stats/prometheus` or `/config_dump`.
    pub async fn admin(&self, path: &str) -> Result<String> {
        self.running.admin(path).await
    }

    /// All counters and gauges, by their name in Envoy.
    pub async fn stats(&self) -> Result<BTreeMap<String, u64>> {
        self.running.stats_matching("").await
    }

    /// Replaces the filter's configuration. Fails if it is rejected; the old one then goes on serving.
    pub async fn reload(&mut self, config: Value) -> Result<()> {
        self.update(|spec| spec.config = config).await
    }

    /// Replaces the filter's module, and keeps its configuration.
    pub async fn upgrade(&mut self, module: &Path) -> Result<()> {
        let module = std::path::absolute(module)?;
        self.update(|spec| spec.module = Some(module)).await
    }

    /// Replaces a pool's hosts, and waits until Envoy has read them.
    pub async fn replace_hosts(
        &self,
        file: &HostsFile,
        hosts: impl IntoIterator<Item: Into<Host>>,
    ) -> Result<()> {
        let counter = format!("cluster.{}.update_success", file.backend());
        let updates = async || self.running.stats_matching(&counter).await.ok()?.remove(&counter);
        let before = updates().await.with_context(|| format!("Envoy has no {counter}"))?;
        file.replace(hosts)?;
        let read = || async { updates().await.filter(|&now| now > before).map(drop) };
        self.running.wait(PATIENCE, "the new hosts", read).await
    }

    /// Changes the filter's part of the [`Spec`]. The rest of Envoy's configuration stays as it is.
    pub async fn update(&mut self, change: impl FnOnce(&mut Spec)) -> Result<()> {
        let mut spec =
            self.spec.clone().context("only a filter started from a Spec can be updated")?;
        change(&mut spec);
        self.running.replace_filter(&adjust::filter_file(&spec)).await?;
        self.spec = Some(spec);
        Ok(())
    }
}

impl Drop for Envoy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let news =
                log.lines().filter(|line| !line.contains("[info]") || line.contains("[wasm]"));
            eprintln!("--- Envoy's log\n{}", last_lines(news, 60));
            eprintln!("--- Envoy's access log\n{}", last_lines(self.access_log().lines(), 12));
        }
    }
}

async fn command(launch: &Launch) -> Result<Command> {
    let mut command = process::command(launch.workers, launch.log_flush).await?;
    command.args(&launch.args).envs(launch.env.iter().cloned());
    Ok(command)
}
