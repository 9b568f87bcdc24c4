//! Many streams, the tick, and reloads.

use super::rig::{Chat, DEADLINES, Envoy, HELD, PROMPT, ms, start, token};
use crate::host::Side;
use crate::host::model::End;

#[test]
fn a_thousand_deadlines_at_once_are_spread_over_ticks() {
    let mut envoy = start(HELD, DEADLINES);
    let calls: Vec<u32> = (0..1000).map(|_| envoy.ask(PROMPT)).collect();
    envoy.wait(ms(6000));
    assert!(calls.iter().all(|id| envoy.client(*id).status() == Some(504)));
}

#[test]
fn after_standing_still_the_worker_reads_before_it_cuts() {
    let mut envoy = start(HELD, DEADLINES);
    let id = envoy.streaming_call();
    envoy.stand_still(ms(4000));
    envoy.wait(ms(5));
    envoy.emit(id, &token("b"));
    envoy.wait(ms(1000));
    envoy.finish(id);
    assert_eq!(envoy.client(id).end, End::Clean);
    assert_eq!(envoy.timeline(id)["outcome"], "ok");
}

#[test]
fn a_proxy_without_llm_calls_never_ticks() {
    let mut envoy = start(HELD, DEADLINES);
    envoy.request(&[(":method", "GET"), (":path", "/")], true);
    assert!(!envoy.tick_within(ms(3_600_000)));
}

#[test]
fn a_timeline_starts_by_the_wall_clock_and_follows_it_within_a_second() {
    let mut envoy = start(HELD, DEADLINES);
    let start_after = |envoy: &mut Envoy, wait| {
        envoy.wait(ms(wait));
        let id = envoy.begin(&[]);
        envoy.client_leaves(id);
        envoy.timeline(id)["start_unix_ms"].as_u64().unwrap()
    };
    let first = start_after(&mut envoy, 0);
    assert_eq!(first / 1_000_000_000, 1800);
    assert_eq!(start_after(&mut envoy, 250) - first, 250);
    envoy.put_wall_clock_forward(ms(60_000));
    assert_eq!(start_after(&mut envoy, 1000) - first, 61_250);
}

#[test]
fn deferred_work_outlives_the_root_context_that_owned_the_queue() {
    let mut envoy = Envoy::new(HELD);
    let old_root = envoy.configure(DEADLINES);
    let old = envoy.streaming_call();
    envoy.configure(DEADLINES);
    let new = envoy.ask(PROMPT);
    envoy.open_stream(new);
    envoy.send(new, Side::Response, token("a").as_bytes(), false);
    assert_eq!(envoy.client(new).text(), "");

    envoy.finish(old);
    envoy.remove_root(old_root);
    envoy.wait(ms(0));
    assert_eq!(envoy.client(new).text(), token("a"));
}
