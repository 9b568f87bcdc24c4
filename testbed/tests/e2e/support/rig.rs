//! A running scenario.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokenclock::envoy::Spec;
use tokenclock_core::telemetry::status::{HealthStatus, Status};

use super::*;

pub(super) const STATUS_PATH: &str = "/tokenclock/status";

/// Envoy in front of two scripted backends. Dropping it checks that Envoy and the filter survived.
pub struct Rig {
    pub envoy: loans::Loan,
    pub a: Arc<Backend>,
    pub b: Arc<Backend>,
    /// See [`Scenario::replicas`].
    pub replicas: Vec<Arc<Backend>>,
    pub client: Client,
    /// What Envoy runs now.
    pub spec: Spec,
    pub(super) _seat: seats::Seat,
}

impl Rig {
    /// Sends a call. A hang fails the test.
    pub async fn call(&self, call: &Call) -> Reply {
        let reply = tokio::time::timeout(secs(90), self.client.send(self.envoy.url(), call));
        reply.await.expect("the call hangs")
    }

    /// Sends a short streaming chat completion.
    pub async fn chat(&self) -> Reply {
        self.call(&Call::chat()).await
    }

    /// Sends `count` calls, `at_once` at a time, and returns the replies in order of ending.
    pub async fn calls(&self, call: &Call, count: usize, at_once: usize) -> Vec<Reply> {
        stream::iter(0..count).map(|_| self.call(call)).buffer_unordered(at_once).collect().await
    }

    /// Starts a call every `gap`, whatever becomes of the earlier ones.
    pub async fn paced_calls(&self, call: &Call, count: u32, gap: Duration) -> Vec<Reply> {
        let one = async |index| {
            sleep(gap * index).await;
            self.call(call).await
        };
        join_all((0..count).map(one)).await
    }

    /// Sends one call after another until a reply is the one `wanted`, and returns them all.
    pub async fn call_until(&self, what: &str, wanted: impl Fn(&Reply) -> bool) -> Vec<Reply> {
        let deadline = Instant::now() + secs(30);
        let mut replies = vec![self.chat().await];
        while let Some(last) = replies.last().filter(|last| !wanted(last)) {
            assert!(Instant::now() < deadline, "waited in vain until {what}: {last:?}");
            sleep(ms(20)).await;
            replies.push(self.chat().await);
        }
        replies
    }

    /// Sends a call in the background. Aborting the task hangs up.
    pub fn spawn(&self, call: &Call) -> tokio::task::JoinHandle<Reply> {
        let (client, url, call) = (self.client.clone(), self.envoy.url().to_owned(), call.clone());
        tokio::spawn(async move { client.send(url, &call).await })
    }

    /// Waits for the timelines of at least `count` attempts, and returns all in order of ending.
    pub async fn timelines(&self, count: usize) -> Vec<Timeline> {
        self.envoy.wait_for_timelines(count).await.unwrap()
    }

    /// The timeline of the attempt that ended `index`th, from 0.
    pub async fn timeline(&self, index: usize) -> Timeline {
        self.timelines(index + 1).await.swap_remove(index)
    }

    /// Changes the running configuration, as [`Scenario::config`] does.
    pub async fn reload(&mut self, change: Value) -> anyhow::Result<()> {
        let mut config = self.spec.config.clone();
        scenario::merge(&mut config, change);
        self.envoy.reload(config.clone()).await?;
        self.spec.config = config;
        Ok(())
    }

    /// Starts a request that is not an LLM call.
    pub fn request(&self, method: reqwest::Method, path: &str) -> reqwest::RequestBuilder {
        let client = tokenclock::http::loopback_builder().timeout(secs(30)).build().unwrap();
        client.request(method, format!("{}{path}", self.envoy.url()))
    }

    pub async fn status(&self) -> Status {
        let response = self.request(reqwest::Method::GET, STATUS_PATH).send().await.unwrap();
        response.json().await.expect("the status path answers JSON")
    }

    pub async fn wait_for_status(&self, holds: impl Fn(&Status) -> bool) -> Status {
        let deadline = Instant::now() + secs(20);
        loop {
            let status = self.status().await;
            if holds(&status) {
                return status;
            }
            assert!(Instant::now() < deadline, "the status stays {status:?}");
            sleep(ms(20)).await;
        }
    }

    /// Waits until nothing is queued and every slot is free.
    pub async fn wait_until_idle(&self) {
        let idle = |status: &Status| {
            status.queued == 0 && status.backends.iter().all(|backend| backend.in_flight == 0)
        };
        self.wait_for_status(idle).await;
    }

    /// The lines in which the filter reported a backend as loaded.
    pub fn load_reports(&self) -> Vec<String> {
        let log = self.envoy.log();
        log.lines().filter(|line| line.contains(" is loaded")).map(str::to_owned).collect()
    }

    /// Stops the whole process for a while, as a machine that is short of CPU does.
    pub async fn pause_envoy(&self, pause: Duration) {
        use nix::sys::signal::{Signal, kill};

        let envoy = nix::unistd::Pid::from_raw(self.envoy.pid().try_into().unwrap());
        kill(envoy, Signal::SIGSTOP).unwrap();
        sleep(pause).await;
        kill(envoy, Signal::SIGCONT).unwrap();
    }

    /// Envoy's heap and the filter's VMs. Its code is left out: as the kernel evicts that, it
    /// would hide a leak.
    pub fn memory_mib(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.envoy.pid())).unwrap();
        let resident = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        resident.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
    }

    /// How many of Envoy's workers have taken a connection.
    pub async fn workers_used(&self) -> usize {
        let counts_connections = |name: &str| {
            name.starts_with("listener.127.")
                && name.contains(".worker_")
                && name.ends_with(".downstream_cx_total")
        };
        let stats = self.envoy.stats().await.unwrap();
        stats.iter().filter(|&(name, &count)| count > 0 && counts_connections(name)).count()
    }

    /// A backend's health under the default rule.
    pub async fn health(&self, backend: &str) -> HealthStatus {
        let status = self.status().await;
        let backend = status.backends.into_iter().find(|known| known.name == backend).unwrap();
        backend.health.into_iter().find(|health| health.rule == "default").unwrap()
    }

    /// Stops Envoy. Dropping the rig only hands it on to another test.
    pub fn stop(mut self) {
        self.assert_survived();
        self.envoy.stop();
    }

    fn assert_survived(&self) {
        assert_eq!(self.envoy.exit_status(), None, "Envoy stopped");
        let log = self.envoy.log();
        let trap = |line: &&str| line.contains("Uncaught") || line.contains("panicked");
        assert_eq!(log.lines().find(trap), None, "the filter trapped");
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() && !self.envoy.is_stopped() {
            self.assert_survived();
        }
    }
}
