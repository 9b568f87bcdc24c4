//! Each call is counted once, by what its client got.

use std::collections::BTreeMap;

use tokenclock::mock::Break;

use crate::support::*;

/// `tokenclock_calls_total` by result and tier, once it has counted this many.
async fn counted(rig: &Rig, calls: u64) -> BTreeMap<String, u64> {
    let deadline = Instant::now() + secs(20);
    loop {
        let mut counts = BTreeMap::new();
        let metrics = rig.envoy.admin("/stats/prometheus").await.unwrap();
        for line in metrics.lines().filter(|line| line.starts_with("tokenclock_calls_total{")) {
            let label = |name| line.split(name).nth(1).unwrap().split('"').nth(1).unwrap();
            let count: u64 = line.rsplit(' ').next().unwrap().parse().unwrap();
            *counts.entry(format!("{} {}", label("result="), label("tier="))).or_default() += count;
        }
        if counts.values().sum::<u64>() >= calls {
            return counts;
        }
        assert!(Instant::now() < deadline, "only {counts:?}");
        sleep(ms(50)).await;
    }
}

#[tokio::test]
async fn a_call_counts_once_by_what_its_client_got_however_many_attempts_it_took() {
    let config = json!({ "routing": { "signals": [] }, "retry": { "max_attempts": 2 } });
    let rig = Scenario::new(healthy()).config(config).fresh().start().await;
    let begun = || Script::new().role().tokens(2, ms(10));
    for (a, b, call) in [
        (healthy(), healthy(), Call::chat()),
        (Script::error(500), healthy(), Call::chat()),
        (Script::error(500), Script::error(500), Call::chat()),
        (Script::error(500), Script::new().role().wait(ms(100)).reset(), Call::chat()),
        (Script::error(400), healthy(), Call::chat()),
        (healthy(), healthy(), Call::chat().header(header::CLASS, "no class")),
        (begun().hang(), healthy(), Call::chat()),
        (Script::healthy(999, ms(20)), healthy(), Call::chat().leave_after(ms(500))),
    ] {
        rig.a.play(a);
        rig.b.play(b);
        rig.call(&call).await;
    }
    rig.wait_until_idle().await;

    let expected = [
        ("ok preferred", 1),
        ("ok fallback", 1),
        ("failed fallback", 2),
        ("rejected preferred", 1),
        ("rejected none", 1),
        ("cut preferred", 1),
        ("client_gone preferred", 1),
    ];
    assert_eq!(counted(&rig, 8).await, expected.map(|(key, count)| (key.into(), count)).into());
}

#[tokio::test]
async fn a_hedged_and_continued_call_is_one_that_is_ok() {
    let story = || Script::continuable(12, ms(5));
    let continues = json!({ "continuation": "continue_final_message" });
    let config =
        json!({ "backends": { "a": continues, "b": continues }, "hedge": { "after": "300ms" } });
    let scenario = Scenario::new(story()).b(story().breaks_after(4, Break::Reset));
    let rig = scenario.setup(Setup::Relay).config(config).fresh().start().await;
    rig.a.play_once(Script::silent());

    assert!(rig.chat().await.is_complete());

    assert_eq!(rig.timelines(3).await.len(), 3);
    rig.wait_until_idle().await;
    assert_eq!(counted(&rig, 1).await, [("ok preferred".into(), 1)].into());
}
