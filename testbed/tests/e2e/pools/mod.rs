//! Backend `a` is a pool, and `b` is the fallback. All verdicts are the default ones.

mod affinity;
mod failures;
mod hosts;
mod picker;
mod privacy;
mod shortage;
mod slots;
mod soak;
mod state;
mod verdicts;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::{StreamExt, stream};
use tokenclock::envoy::{self, HostsFile};
use tokenclock::mock::gpu::{Gpu, Profile};
use tokenclock_core::names::ReplicaChoice;
use tokenclock_core::telemetry::status::ReplicaStatus;

use crate::support::*;

/// An answer with no gaps, in which a busy machine cannot pass for an uneven replica.
fn brief() -> Script {
    Script::healthy(1, ms(0))
}

fn with_default_verdicts(a: Script) -> Scenario {
    Scenario::new(a).b(brief()).config(json!({"routing": {"max_observed_cv": null}}))
}

/// A fixed list of the replicas `r0` to `r3`.
fn pool() -> Scenario {
    with_default_verdicts(brief()).replicas(4)
}

/// A fixed list of the test's own servers.
fn pool_at(urls: impl IntoIterator<Item = String>) -> Scenario {
    let pool = envoy::Backend::pool("a", urls);
    with_default_verdicts(brief()).spec(|spec| spec.backends[0] = pool)
}

fn pool_by_eds(file: &HostsFile) -> Scenario {
    let file = file.clone();
    with_default_verdicts(brief()).spec(|spec| spec.tuning.hosts_files.push(file))
}

async fn mocks(prefix: &str, script: Script) -> Vec<Backend> {
    let start = async |index| Backend::start(&format!("{prefix}{index}"), script.clone()).await;
    join_all((0..4).map(start)).await.into_iter().map(Result::unwrap).collect()
}

fn all_play(rig: &Rig, script: &Script) {
    rig.replicas.iter().for_each(|replica| replica.play(script.clone()));
}

async fn fast_gpu(address: SocketAddr) -> anyhow::Result<Gpu> {
    let profile = Profile { token_gap: ms(2), prefill_per_1k: ms(2), ..Profile::vllm() };
    Gpu::start_on(address, profile).await
}

/// A call that has no prompt and no connection in common with any other.
fn question() -> Call {
    static ASKED: AtomicUsize = AtomicUsize::new(0);
    let prompt = format!("Question {}", ASKED.fetch_add(1, Ordering::Relaxed));
    chat_on_any_worker().prompt(prompt).set("max_tokens", 1)
}

/// Sends questions, four at a time.
async fn ask(rig: &Rig, count: usize) -> Vec<Reply> {
    let one = async |_| rig.call(&question()).await;
    stream::iter(0..count).map(one).buffer_unordered(4).collect().await
}

/// Sends questions until the filter has found this many replicas, and returns their replies.
async fn find_replicas(rig: &Rig, count: usize) -> Vec<Reply> {
    let mut replies = ask(rig, 24).await;
    while replicas(rig).await.len() != count {
        assert!(replies.len() < 200, "it knows {:?}", replicas(rig).await);
        replies.extend(ask(rig, 8).await);
    }
    assert_served_in_the_pool(&replies);
    replies
}

async fn replicas(rig: &Rig) -> Vec<ReplicaStatus> {
    rig.status().await.backends.into_iter().find(|backend| backend.name == "a").unwrap().replicas
}

/// The addresses of the replicas that the status path shows as anything but healthy.
async fn blamed(rig: &Rig) -> Vec<SocketAddr> {
    let troubled = replicas(rig).await.into_iter().filter(|it| it.health.state != "healthy");
    troubled.map(|replica| replica.address.parse().unwrap()).collect()
}

/// The timelines of `replies`, where `earlier` are all that the rig had before them.
async fn attempts(rig: &Rig, earlier: &[Reply], replies: &[Reply]) -> Vec<Timeline> {
    let count = |replies: &[Reply]| -> usize {
        replies.iter().map(|reply| reply.attempts().unwrap_or(1) as usize).sum()
    };
    rig.timelines(count(earlier) + count(replies)).await.split_off(count(earlier))
}

fn count_at(attempts: &[Timeline], replica: SocketAddr) -> usize {
    attempts.iter().filter(|attempt| attempt.replica == Some(replica.to_string())).count()
}

/// The name of the scripted mock that wrote an answer.
#[track_caller]
fn author(reply: &Reply) -> String {
    assert!(reply.is_complete(), "{reply:?}");
    content(reply).split_once("0 ").unwrap().0.to_owned()
}

#[track_caller]
fn assert_served_in_the_pool(replies: &[Reply]) {
    replies.iter().for_each(|reply| assert_served_by(reply, "a"));
}
