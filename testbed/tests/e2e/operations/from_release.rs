//! An upgrade from the last release and its rollback, as docs/operations.md describes them, while
//! streams hold every slot and more calls wait. `make test-upgrade` runs it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use tokenclock::envoy::{Envoy, Launch, module};
use tokenclock_core::telemetry::status::Status;

use super::gated::{Gated, Open};
use crate::install::{printed, tokenclock};
use crate::support::*;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../testdata/released/upgrade");
/// The `max_concurrent` of the fixtures.
const SLOTS: u32 = 3;
const WORKERS: usize = 2;
/// Longer than the 5 s after which a worker's slots lapse unless it renews them.
const PAST_THE_LEASE: Duration = secs(7);

#[tokio::test]
#[ignore = "needs the released module: make test-upgrade"]
async fn no_stream_and_no_slot_is_lost_in_two_hops() -> Result<()> {
    upgrade_and_roll_back("two-hops").await
}

#[tokio::test]
#[ignore = "needs the released module: make test-upgrade"]
async fn no_stream_and_no_slot_is_lost_in_held() -> Result<()> {
    upgrade_and_roll_back("held").await
}

#[tokio::test]
#[ignore = "needs the released module: make test-upgrade"]
async fn no_stream_and_no_slot_is_lost_in_drop_in() -> Result<()> {
    upgrade_and_roll_back("drop-in").await
}

async fn upgrade_and_roll_back(setup: &'static str) -> Result<()> {
    let _seat = seats::one().await;
    let proxy = Proxy::start(setup).await?;
    let throughout = proxy.run("released-throughout").await?;
    let (first, second) = (proxy.run("released-1").await?, proxy.run("released-2").await?);
    let old_waiter = proxy.queue("released-waiter", 1).await?;

    // Today's module counts the released one's slots and its waiter, and queues behind it.
    proxy.upgrade().await?;
    let new_waiter = proxy.queue("today-waiter", 2).await?;
    sleep(PAST_THE_LEASE).await;
    proxy.shows(SLOTS, 2).await?;
    first.finish().await?;
    old_waiter.started().await?;
    proxy.shows(SLOTS, 1).await?;
    second.finish().await?;
    new_waiter.started().await?;
    old_waiter.finish().await?;
    proxy.shows(SLOTS - 1, 0).await?;
    let new_stream = proxy.run("today-1").await?;
    let last_new_waiter = proxy.queue("today-last-waiter", 1).await?;

    // The same the other way round.
    proxy.roll_back().await?;
    let restored_waiter = proxy.queue("released-restored-waiter", 2).await?;
    sleep(PAST_THE_LEASE).await;
    proxy.shows(SLOTS, 2).await?;
    throughout.finish().await?;
    last_new_waiter.started().await?;
    proxy.shows(SLOTS, 1).await?;
    new_waiter.finish().await?;
    restored_waiter.started().await?;
    for stream in [new_stream, last_new_waiter, restored_waiter] {
        stream.finish().await?;
    }

    // Every slot has come back, and can be used.
    proxy.shows(0, 0).await?;
    let mut streams = Vec::new();
    for slot in 0..SLOTS {
        streams.push(proxy.run(&format!("released-again-{slot}")).await?);
    }
    for stream in streams {
        stream.finish().await?;
    }
    assert_eq!(proxy.backend.most_at_once(), SLOTS);

    // Each module has a `region` of its own, so a timeline says which of them served its call.
    let timelines = proxy.envoy.wait_for_timelines(11).await?;
    assert_eq!(timelines.len(), 11);
    for timeline in timelines {
        let meant_for = timeline.request_id.as_deref().and_then(|id| id.split('-').next());
        assert_eq!(timeline.region.as_deref(), meant_for, "{timeline:?}");
        assert_eq!((timeline.attempt, timeline.outcome.as_str()), (1, "ok"), "{timeline:?}");
    }
    Ok(())
}

struct Proxy {
    envoy: Envoy,
    backend: Gated,
    folder: TempDir,
    setup: &'static str,
}

impl Proxy {
    /// Starts the released module on the released bootstrap, with only paths and a port changed.
    async fn start(setup: &'static str) -> Result<Self> {
        let (backend, folder) = (Gated::start().await?, tempfile::tempdir()?);
        let port = backend.port();
        let fixture = |name: &str| {
            let text = fs::read_to_string(format!("{FIXTURES}/{name}"))?;
            anyhow::Ok(
                text.replace("127.0.0.1:8000", &format!("127.0.0.1:{port}"))
                    .replace("port_value: 8000", &format!("port_value: {port}"))
                    .replace("/tmp/upgrade", &folder.path().to_string_lossy()),
            )
        };
        let released = std::env::var_os("RELEASED_WASM").context("RELEASED_WASM is not set")?;
        fs::copy(released, folder.path().join("released.wasm"))?;
        fs::write(folder.path().join("filter.yaml"), fixture(&format!("{setup}.filter.yaml"))?)?;
        let relabelled = fixture("backends.yaml")?.replace("region: released", "region: today");
        fs::write(folder.path().join("backends.yaml"), relabelled)?;

        let bootstrap = serde_norway::from_str(&fixture(&format!("{setup}.envoy.yaml"))?)?;
        let launch = Launch { workers: WORKERS, ..Launch::default() };
        let envoy = seats::in_turn(Envoy::start_raw(&bootstrap, &launch)).await?;
        let proxy = Self { envoy, backend, folder, setup };
        proxy.runs_module("released.wasm").await?;
        Ok(proxy)
    }

    async fn upgrade(&self) -> Result<()> {
        let machines =
            async || anyhow::Ok(self.envoy.stats().await?["wasm.envoy.wasm.runtime.v8.active"]);
        let before = machines().await?;
        fs::copy(self.path("filter.yaml"), self.path("filter.previous.yaml"))?;
        let mut generate =
            tokenclock(["generate", "envoy", "backends.yaml", "--setup", self.setup]);
        generate.args(["--write-module", "today.wasm", "--filter-file", "filter.yaml"]);
        printed(generate.current_dir(&self.folder)).await?;
        self.runs_module("today.wasm").await?;

        // Envoy shares VMs between modules with the same bytes, so only other bytes add VMs to
        // those that the open streams keep alive.
        let today = fs::read(self.path("today.wasm"))?;
        assert!(today == *module::bytes()?, "`generate` wrote another module than today's");
        let is_new = today != fs::read(self.path("released.wasm"))?;
        let added = if is_new { WORKERS as u64 } else { 0 };
        until("a VM for each worker", async || Ok(machines().await? >= before + added)).await
    }

    async fn roll_back(&self) -> Result<()> {
        fs::rename(self.path("filter.previous.yaml"), self.path("filter.yaml"))?;
        self.runs_module("released.wasm").await
    }

    /// Waits until the filter that Envoy has accepted is the one with this module.
    async fn runs_module(&self, name: &str) -> Result<()> {
        let rejected = "extension_config_discovery.http_filter.tokenclock.update_rejected";
        until(name, async || {
            ensure!(self.envoy.stats().await?[rejected] == 0, "rejected:\n{}", self.envoy.log());
            Ok(self.envoy.admin("/config_dump?resource=ecds_filters").await?.contains(name))
        })
        .await
    }

    /// Starts a call that finds a free slot.
    async fn run(&self, id: &str) -> Result<Open> {
        let call = self.backend.call(self.envoy.url(), id)?;
        call.started().await?;
        Ok(call)
    }

    /// Starts a call that finds no free slot, and takes this place in the queue.
    async fn queue(&self, id: &str, place: u32) -> Result<Open> {
        let call = self.backend.call(self.envoy.url(), id)?;
        self.shows(SLOTS, place).await?;
        Ok(call)
    }

    /// Waits until the module that gets new requests counts this many slots and waiters.
    async fn shows(&self, in_flight: u32, queued: u32) -> Result<()> {
        let url = format!("{}/tokenclock/status", self.envoy.url());
        let client = tokenclock::http::loopback_builder().build()?;
        until(&format!("{in_flight} in flight and {queued} queued"), async || {
            ensure!(self.backend.most_at_once() <= SLOTS, "more calls ran than there are slots");
            let status: Status = client.get(&url).send().await?.json().await?;
            Ok((status.backends[0].in_flight, status.queued) == (in_flight, queued))
        })
        .await
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

async fn until(what: &str, holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds().await? {
        if start.elapsed() > secs(120) {
            bail!("gave up waiting for {what}");
        }
        sleep(ms(50)).await;
    }
    Ok(())
}
