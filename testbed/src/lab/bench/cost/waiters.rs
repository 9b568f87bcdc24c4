//! What queued calls cost while they wait, and when a backend's health changes under them.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::requests::columns;
use super::rig::{self, STATUS_PATH};
use crate::deploy::envoy;
use crate::lab::bench::figures::{Row, interleave};
use crate::lab::bench::proxy::Proxy;
use crate::lab::client::{Call, Client, Reply};
use crate::lab::harness::{Setup, Spec};
use crate::lab::mock::{Backend, Script, ms};

const WORKERS: usize = 8;
/// The kernel spreads them at random, so it takes many for each worker to have some.
const CONNECTIONS: usize = 64;
const TENANTS: usize = 4;
/// As many as the failures in a row that take a backend out.
const SLOTS: usize = 3;
const WINDOW: Duration = ms(2000);
const GAP: Duration = ms(25);

pub async fn many_against_few(rounds: usize) -> Result<Vec<Row>> {
    let results = interleave(rounds, &[1000, 10_000], async |&count| round(count).await).await?;
    let [few, many] = results.map(|rounds| columns(&rounds));
    let rows = |count: &str, [waiting, change, usual, hold_up]: &[Vec<f64>; 4]| {
        [
            Row::new(format!("{count} waiting, CPU"), "% of a core", waiting),
            Row::new(format!("{count}, CPU for a change of health"), "ms", change),
            Row::new(format!("{count}, longest hold-up with no change"), "ms", usual),
            Row::new(format!("{count}, longest hold-up in a change"), "ms", hold_up).at_most(50.0),
        ]
    };
    let [waiting, change, usual, hold_up] = rows("10,000", &many);
    let change = change.versus("1,000", &few[1]).at_most(10.0);
    let many = [waiting.at_most(5.0), change, usual, hold_up];
    Ok(rows("1,000", &few).into_iter().chain(many).collect())
}

/// Open streams would drown the CPU that a change takes. So one preferred backend fails with none
/// open, and the other beside them.
async fn round(count: usize) -> Result<[f64; 4]> {
    let queue = Queue::fill(count).await?;
    let window = async || {
        sleep(WINDOW).await;
        Ok(())
    };
    let (waiting, ()) = queue.proxy.cpu_during(window()).await?;
    let change = async {
        queue.full[0].stop().await;
        window().await
    };
    // The filter spreads its work out, so the change lasts until the proxy is nearly as quiet again.
    let (mut last, ()) = queue.proxy.cpu_during(change).await?;
    let (mut change, deadline) = (last - waiting, Instant::now() + rig::PATIENCE);
    while last > 2.0 * waiting {
        ensure!(Instant::now() < deadline, "the proxy stays busy after a change of health");
        (last, ()) = queue.proxy.cpu_during(window()).await?;
        change += last - waiting;
    }
    let usual = queue.hold_up_ms(None).await?;
    let hold_up = queue.hold_up_ms(Some(&queue.full[1])).await?;

    let status = rig::status(&queue.proxy).await?;
    let out = status.backends.iter().filter(|it| it.health.iter().any(|it| it.state == "loaded"));
    ensure!(out.count() == 2, "the two failed backends were not taken out: {status:?}");
    ensure!(status.queued as usize > count * 9 / 10, "the waiters did not stay: {status:?}");
    Ok([100.0 * waiting / WINDOW.as_secs_f64(), change * 1e3, usual, hold_up])
}

/// A proxy whose calls wait for three full backends. A fourth serves another model.
struct Queue {
    proxy: Proxy,
    /// Two preferred ones and the fallback.
    full: [Backend; 3],
    steady: Backend,
    clients: Vec<Client>,
    calls: JoinSet<Reply>,
}

impl Queue {
    async fn fill(count: usize) -> Result<Self> {
        let stuck = || rig::backend(Script::silent());
        let full: [_; 3] = tokio::try_join!(stuck(), stuck(), stuck())?.into();
        let steady =
            rig::backend(Script::healthy(WINDOW.div_duration_f64(GAP) as usize, GAP)).await?;
        let slots = json!({ "max_concurrent": SLOTS });
        let config = json!({
            "status_path": STATUS_PATH,
            "backends": { "a": slots, "b": slots, "c": slots, "steady": {} },
            "routing": { "prefer": ["a", "b"], "fallback": ["c"], "signals": ["failures"] },
            "deadlines": { "queue": "10m", "first_token": "10m", "total": "30m" },
            "admission": { "tenant_header": "x-tenant", "max_queued": count },
            "rules": [{
                "match": { "model": "steady" }, "routing": { "prefer": ["steady"], "fallback": [] },
            }],
        });
        let backends = ["a", "b", "c", "steady"].into_iter().zip(full.iter().chain([&steady]));
        let backends = backends.map(|(name, backend)| envoy::Backend::new(name, backend.url()));
        let mut spec = Spec::new(Setup::Held, backends, config).with_workers(WORKERS);
        // Envoy's own default. The harness flushes so often that an idle proxy would show it.
        spec.launch.log_flush = Duration::from_secs(10);
        let clients = (0..CONNECTIONS).map(|_| Client::loopback_http2()).collect::<Result<_>>()?;
        let proxy = Proxy::envoy(spec).await?;
        let mut queue = Self { proxy, full, steady, clients, calls: JoinSet::new() };

        for index in 0..count + SLOTS * queue.full.len() {
            let tenant = format!("tenant-{}", index / CONNECTIONS % TENANTS);
            let call = Call::chat().header("x-tenant", tenant);
            let client = queue.clients[index % CONNECTIONS].clone();
            let url = queue.proxy.url().to_owned();
            queue.calls.spawn(async move { client.send(url, &call).await });
        }
        let deadline = Instant::now() + rig::PATIENCE;
        while (rig::status(&queue.proxy).await?.queued as usize) < count {
            let ended = queue.calls.try_join_next();
            ensure!(ended.is_none(), "a call did not wait: {ended:?}");
            ensure!(Instant::now() < deadline, "the queue did not fill");
            sleep(ms(200)).await;
        }
        Ok(queue)
    }

    /// The longest gap beyond the usual one, in a stream on each connection.
    async fn hold_up_ms(&self, failing: Option<&Backend>) -> Result<f64> {
        let call = Call::chat().model("steady").leave_after(rig::PATIENCE);
        let streams = self.clients.iter().map(|client| rig::complete(client, &self.proxy, &call));
        let change = async {
            self.steady.wait_until(|counts| counts.in_flight == CONNECTIONS).await?;
            if let Some(backend) = failing {
                sleep(WINDOW / 4).await;
                backend.stop().await;
            }
            anyhow::Ok(())
        };
        let (replies, changed) = tokio::join!(join_all(streams), change);
        let replies = replies.into_iter().collect::<Result<Vec<_>>>()?;
        changed?;
        let pairs = replies.iter().flat_map(|reply| reply.arrivals.windows(2));
        let longest = pairs.map(|pair| pair[1].at - pair[0].at).max().unwrap_or_default();
        Ok(longest.saturating_sub(GAP).as_secs_f64() * 1e3)
    }
}
