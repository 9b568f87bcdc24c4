//! Reloads, upgrades and rollbacks with streams open.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenclock::client::{Call, Client, Ending};
use tokenclock::envoy::{Backend, Envoy, OnFailure, Setup, Spec, module};
use tokenclock_core::names::Outcome;

use super::live::Source;
use crate::support::seats;

async fn proxy(config: Value, on_failure: OnFailure) -> Result<(Source, Envoy)> {
    let source = Source::start().await?;
    let spec = Spec::new(Setup::TwoHops, [Backend::new("a", source.url()?)], config);
    Ok((source, Envoy::start(Spec { on_failure, ..spec }.with_workers(2)).await?))
}

fn stall_after(limit: &str) -> Value {
    json!({ "deadlines": { "stall": limit }, "retry": { "max_attempts": 2 } })
}

/// The same module with a custom section: to Envoy another release, which gets VMs of its own.
fn release(folder: &TempDir, name: &str) -> Result<PathBuf> {
    let length = u8::try_from(name.len())?;
    let path = folder.path().join(name);
    std::fs::write(
        &path,
        [&module::bytes()?[..], &[0, length + 1, length], name.as_bytes()].concat(),
    )?;
    Ok(path)
}

async fn modules_loaded(envoy: &Envoy) -> Result<u64> {
    Ok(envoy.stats().await?["wasm.envoy.wasm.runtime.v8.created"])
}

/// The stall deadline of the next call, from its timeline.
async fn stall_in_force(
    source: &Source,
    envoy: &Envoy,
    ended_before: usize,
) -> Result<Option<f64>> {
    envoy.wait_for_timelines(ended_before).await?;
    source.stream(envoy.url()).await?.finish().await?;
    let timelines = envoy.wait_for_timelines(ended_before + 1).await?;
    Ok(timelines[ended_before].deadlines.and_then(|deadlines| deadlines.stall_ms))
}

#[tokio::test]
async fn open_streams_keep_their_deadlines_across_a_reload_and_new_ones_get_the_new() -> Result<()>
{
    let _seat = seats::one().await;
    let (source, mut envoy) = proxy(stall_after("3s"), OnFailure::Closed).await?;
    let (finishing, stalling) =
        (source.stream(envoy.url()).await?, source.stream(envoy.url()).await?);

    envoy.reload(stall_after("10m")).await?;

    finishing.finish().await?;
    assert_eq!(stalling.stall().await?.ending, Ending::ErrorEvent(Some(Outcome::StallTimeout)));
    assert_eq!(stall_in_force(&source, &envoy, 2).await?, Some(600_000.0));
    Ok(())
}

#[tokio::test]
async fn streams_stay_guarded_across_an_upgrade_and_its_rollback() -> Result<()> {
    let _seat = seats::one().await;
    let folder = tempfile::tempdir()?;
    let (source, mut envoy) = proxy(stall_after("3s"), OnFailure::Closed).await?;
    let mut open = vec![(source.stream(envoy.url()).await?, source.stream(envoy.url()).await?)];
    let first_release = folder.path().join("first");
    std::fs::write(&first_release, module::bytes()?)?;

    let before = modules_loaded(&envoy).await?;
    envoy.upgrade(&release(&folder, "second")?).await?;
    assert!(modules_loaded(&envoy).await? > before, "the upgrade made no new VM");
    open.push((source.stream(envoy.url()).await?, source.stream(envoy.url()).await?));
    envoy.upgrade(&first_release).await?;
    open.push((source.stream(envoy.url()).await?, source.stream(envoy.url()).await?));

    let ends = open.into_iter().map(|(finishing, stalling)| async {
        finishing.finish().await?;
        stalling.stall().await
    });
    for stalled in futures_util::future::try_join_all(ends).await? {
        assert_eq!(stalled.ending, Ending::ErrorEvent(Some(Outcome::StallTimeout)));
    }
    Ok(())
}

#[tokio::test]
async fn a_slot_stays_taken_across_a_reload_and_an_upgrade() -> Result<()> {
    let _seat = seats::one().await;
    let one_slot = |queue| json!({ "backends": { "a": { "max_concurrent": 1 } }, "deadlines": { "queue": queue, "first_token": "5s" } });
    let (source, mut envoy) = proxy(one_slot("100ms"), OnFailure::Closed).await?;
    let refusal = async |envoy: &Envoy| {
        anyhow::Ok(Client::loopback()?.send(envoy.url(), &Call::chat()).await.reason())
    };
    let holder = source.stream(envoy.url()).await?;

    envoy.reload(one_slot("200ms")).await?;
    assert_eq!(refusal(&envoy).await?, Some(Outcome::QueueTimeout));
    let folder = tempfile::tempdir()?;
    envoy.upgrade(&release(&folder, "second")?).await?;
    assert_eq!(refusal(&envoy).await?, Some(Outcome::QueueTimeout));

    holder.finish().await?;
    envoy.wait_for_timelines(3).await?;
    source.stream(envoy.url()).await?.finish().await
}

#[tokio::test]
async fn a_rejected_update_leaves_the_old_filter_serving_under_every_failure_policy() -> Result<()>
{
    let _seat = seats::one().await;
    for on_failure in [OnFailure::Closed, OnFailure::Open, OnFailure::Reload] {
        let (source, mut envoy) = proxy(stall_after("1m"), on_failure).await?;
        let open = source.stream(envoy.url()).await?;

        let refused =
            envoy.reload(stall_after("soon")).await.expect_err("a bad duration was accepted");
        assert!(refused.to_string().contains("deadlines.stall"), "{on_failure:?}: {refused}");
        let half_copied = tempfile::NamedTempFile::new()?;
        std::fs::write(&half_copied, &module::bytes()?[..10_000])?;
        envoy.upgrade(half_copied.path()).await.expect_err("half a module was accepted");

        open.finish().await?;
        assert_eq!(stall_in_force(&source, &envoy, 1).await?, Some(60_000.0), "{on_failure:?}");
        envoy.reload(stall_after("2m")).await?;
        assert_eq!(stall_in_force(&source, &envoy, 2).await?, Some(120_000.0), "{on_failure:?}");
    }
    Ok(())
}
