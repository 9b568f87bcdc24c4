//! A proxy under test, and what the kernel says that it has used.

use anyhow::{Context, Result};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use super::peer::Peer;
use crate::lab::harness::{Envoy, Spec};

pub enum Proxy {
    Envoy(Box<Envoy>),
    Peer(Box<Peer>),
}

impl From<Peer> for Proxy {
    fn from(peer: Peer) -> Self {
        Self::Peer(Box::new(peer))
    }
}

impl Proxy {
    pub async fn envoy(spec: Spec) -> Result<Self> {
        Ok(Self::Envoy(Box::new(Envoy::start(spec).await?)))
    }

    pub fn url(&self) -> &str {
        match self {
            Self::Envoy(envoy) => envoy.url(),
            Self::Peer(peer) => &peer.url,
        }
    }

    fn pid(&self) -> u32 {
        match self {
            Self::Envoy(envoy) => envoy.pid(),
            Self::Peer(peer) => peer.pid,
        }
    }

    /// The seconds of CPU, user and system, that all the proxy's threads use during `work`.
    pub async fn cpu_during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<(f64, T)> {
        let clock = clock_getcpuclockid(Pid::from_raw(self.pid().try_into()?));
        let clock = clock.context("the proxy has stopped")?;
        let before = clock.now()?;
        let result = work.await?;
        Ok((std::time::Duration::from(clock.now()? - before).as_secs_f64(), result))
    }

    pub fn resident_kib(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        Ok(line.context("the proxy has stopped")?.trim_end_matches("kB").trim().parse()?)
    }
}
