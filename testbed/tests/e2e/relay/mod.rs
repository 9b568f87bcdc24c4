//! What only the relay does. With `E2E_SETUP=relay`, the scenarios of two hops run on it as well.

mod client;
mod continuation;
mod hedges;
mod operations;
mod sdks;
mod soak;

use tokenclock::mock::Break;

use crate::support::*;

const LENGTH: usize = 12;
const BREAKS: [Break; 4] = [Break::Stall, Break::Reset, Break::EarlyEnd, Break::ErrorEvent];

fn story() -> Script {
    Script::continuable(LENGTH, ms(5))
}

/// Both backends continue, and health does not move a test's calls.
fn relay(a: Script) -> Scenario {
    let continues = json!({ "continuation": "continue_final_message" });
    Scenario::new(a).b(story()).setup(Setup::Relay).config(json!({
        "backends": { "a": continues, "b": continues },
        "routing": { "signals": [] },
    }))
}

#[track_caller]
fn assert_whole(reply: &Reply) {
    assert!(reply.is_complete(), "{reply:?}");
    assert_eq!(content(reply), Script::continuable_text(LENGTH));
}

/// Each attempt's kind, outcome and verdict, in the order in which they began.
fn attempts(mut timelines: Vec<Timeline>) -> Vec<String> {
    timelines.sort_by_key(|timeline| timeline.attempt);
    let words = timelines.into_iter().map(|it| [it.kind, Some(it.outcome), it.retry]);
    words.map(|words| words.into_iter().flatten().collect::<Vec<_>>().join(" ")).collect()
}

/// No slot is held, no backend is at work, and Envoy has no stream open on either listener.
async fn assert_nothing_is_left(rig: &Rig) {
    rig.wait_until_idle().await;
    for backend in rig.replicas.iter().chain([&rig.a, &rig.b]) {
        wait_for_in_flight(backend, 0).await;
    }
    let deadline = Instant::now() + secs(10);
    loop {
        let gauges = "http.(front|tokenclock_inner).downstream_rq_active|upstream_rq_active";
        let open = rig.envoy.admin(&format!("/stats?filter={gauges}")).await.unwrap();
        if open.lines().all(|line| line.ends_with(": 0")) {
            return assert!(open.lines().count() > 3, "{open}");
        }
        assert!(Instant::now() < deadline, "streams are left:\n{open}");
        sleep(ms(50)).await;
    }
}
