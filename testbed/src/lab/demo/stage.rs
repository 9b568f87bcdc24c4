//! Two Envoys, each in front of its own two simulated GPUs.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use serde_json::json;
use tokenclock_core::telemetry::timeline::Timeline;

use crate::deploy::envoy::Backend;
use crate::diagnose::report::attempt::ends_call;
use crate::lab::client::{Call, Client, Reply};
use crate::lab::harness::{Envoy, Setup, Spec};
use crate::lab::mock::gpu::{Gpu, Profile};
use crate::lab::mock::ms;

pub const FIRST_TOKEN: Duration = ms(1000);
pub const STALL: Duration = ms(800);
pub const HEDGE: Duration = ms(300);
pub const TOTAL: Duration = ms(4000);
pub const SLOTS: usize = 8;
pub const MAX_QUEUED: usize = 16;
/// Only the calls with this header are hedged, so that the others show the deadlines.
const URGENT: &str = "x-urgent";

pub struct Stage {
    plain: Side,
    guarded: Side,
    client: Client,
}

struct Side {
    envoy: Envoy,
    a: Gpu,
    _b: Gpu,
}

/// What the same calls got on each side, in the order in which they were sent.
pub struct Seen {
    pub plain: Vec<Reply>,
    pub guarded: Vec<Reply>,
    /// The filter's account of the guarded calls.
    pub timelines: Vec<Timeline>,
}

impl Stage {
    pub async fn start() -> Result<Self> {
        // One after the other, since the first may have to download Envoy.
        let (plain, guarded) = (Side::start(Setup::Bare).await?, Side::start(Setup::Relay).await?);
        Ok(Self { plain, guarded, client: Client::loopback()? })
    }

    /// Does the same to the preferred backend of both sides.
    pub fn with_preferred(&self, change: impl Fn(&Gpu)) {
        change(&self.plain.a);
        change(&self.guarded.a);
    }

    /// Sends both sides `count` calls for `tokens` tokens, one every `gap`.
    pub async fn send(&self, count: u32, gap: Duration, tokens: u32) -> Result<Seen> {
        self.send_call(call(tokens), count, gap).await
    }

    /// Sends both sides one call that the filter may hedge.
    pub async fn send_urgent(&self, tokens: u32) -> Result<Seen> {
        self.send_call(call(tokens).header(URGENT, "yes"), 1, Duration::ZERO).await
    }

    async fn send_call(&self, call: Call, count: u32, gap: Duration) -> Result<Seen> {
        let one = async |side: &Side, index| {
            tokio::time::sleep(gap * index).await;
            self.client.send(side.envoy.url(), &call).await
        };
        let all = |side| join_all((0..count).map(move |index| one(side, index)));
        let earlier = self.guarded.envoy.timelines().len();
        let (plain, guarded) = tokio::join!(all(&self.plain), all(&self.guarded));
        let mut timelines = self.guarded.envoy.timelines();
        while timelines[earlier..].iter().filter(|it| ends_call(it)).count() < guarded.len() {
            timelines = self.guarded.envoy.wait_for_timelines(timelines.len() + 1).await?;
        }
        Ok(Seen { plain, guarded, timelines: timelines.split_off(earlier) })
    }
}

fn call(tokens: u32) -> Call {
    Call::chat().set("max_tokens", tokens).set("temperature", 0).leave_after(TOTAL * 3)
}

impl Side {
    async fn start(setup: Setup) -> Result<Self> {
        let profile = Profile {
            slots: SLOTS,
            token_gap: ms(40),
            batch_exponent: 0.1,
            prefill_chunk: 3500,
            ..Profile::vllm()
        };
        let (a, b) = (Gpu::start(profile.clone()).await?, Gpu::start(profile).await?);
        let seconds = |span: Duration| format!("{}s", span.as_secs_f64());
        let backend = json!({"max_concurrent": SLOTS, "continuation": "continue_final_message"});
        let config = json!({
            "backends": {"a": backend, "b": backend},
            // The GPUs are simulated on this machine, whose own jitter must not count as load.
            "routing": {
                "prefer": ["a"], "fallback": ["b"], "probe_interval": "600ms",
                "signals": ["cv", "failures"], "max_observed_cv": 0.75,
            },
            "deadlines": {"first_token": seconds(FIRST_TOKEN), "stall": seconds(STALL), "total": seconds(TOTAL)},
            "retry": {"max_attempts": 2},
            "admission": {"max_queued": MAX_QUEUED},
            "rules": [{
                "name": "urgent", "match": {"headers": {URGENT: "yes"}},
                "hedge": {"after": seconds(HEDGE)},
            }],
        });
        let backends = [Backend::new("a", a.url()), Backend::new("b", b.url())];
        let mut spec = Spec::new(setup, backends, config);
        if setup == Setup::Bare {
            spec.tuning.route = json!({"timeout": seconds(TOTAL)});
        }
        Ok(Self { envoy: Envoy::start(spec).await?, a, _b: b })
    }
}
