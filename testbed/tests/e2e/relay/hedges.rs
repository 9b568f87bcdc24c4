//! A second attempt beside one whose first token is late.

use super::*;

const AFTER: Duration = ms(300);

fn hedging(a: Script) -> Scenario {
    relay(a).config(json!({ "hedge": { "after": "300ms" }, "deadlines": { "first_token": "10s" } }))
}

#[tokio::test]
async fn a_stuck_backend_costs_only_the_hedges_wait_and_is_closed() {
    for http2 in [false, true] {
        for stuck in [Script::silent(), Script::new().role().hang()] {
            let rig = hedging(stuck).http2(http2).start().await;
            let reply = rig.chat().await;

            assert_whole(&reply);
            assert_took(reply.first_token.unwrap(), AFTER);
            assert_eq!((reply.backend(), reply.attempts()), (Some("b"), Some(2)));
            wait_for_cancelled(&rig.a, 1).await;
            assert_eq!(attempts(rig.timelines(2).await), ["first superseded", "hedge ok"]);
            assert_nothing_is_left(&rig).await;
        }
    }
}

#[tokio::test]
async fn the_first_attempt_can_still_win_and_outlives_a_hedge_that_fails() {
    for (b, expected) in [
        (Script::silent(), "hedge superseded"),
        (Script::error(500), "hedge upstream_error hedged"),
    ] {
        let rig = hedging(story().wait(ms(1500))).b(b).start().await;
        let reply = rig.chat().await;

        assert_whole(&reply);
        assert_eq!(reply.backend(), Some("a"));
        assert_eq!(attempts(rig.timelines(2).await), ["first ok", expected]);
        assert_nothing_is_left(&rig).await;
    }
}

#[tokio::test]
async fn a_hedge_that_wins_and_breaks_is_continued_and_both_are_counted_with_their_prompts() {
    let rig = hedging(story()).b(story().breaks_after(4, Break::Reset)).fresh().start().await;
    rig.a.play_once(Script::silent());

    assert_whole(&rig.chat().await);
    let expected = ["first superseded", "hedge upstream_error continued", "continuation ok"];
    assert_eq!(attempts(rig.timelines(3).await), expected);
    rig.envoy.wait_for_metric(&["tokenclock_calls_total{"]).await.unwrap();
    // The worker answers this after it has written the rest of that batch.
    rig.status().await;
    let stats = rig.envoy.stats().await.unwrap();
    let sum = |metric: &str, kind: &str| -> u64 {
        stats
            .iter()
            .filter(|(name, _)| name.contains(metric) && name.contains(kind))
            .map(|it| it.1)
            .sum()
    };
    for kind in ["kind=.=hedge", "kind=.=continuation"] {
        assert_eq!(sum("tokenclock_extra_attempts_total", kind), 1);
        assert!(sum("tokenclock_repeated_prompt_tokens_total", kind) >= 10);
    }
}

#[tokio::test]
async fn a_client_that_leaves_at_any_moment_closes_every_attempt() {
    let slow = Script::continuable(1000, ms(50));
    for (a, b) in [
        (Script::silent(), Script::silent()),
        (Script::new().role().hang(), Script::new().role().hang()),
        (slow.clone(), slow.clone()),
        (story().breaks_after(2, Break::Reset), Script::silent()),
        (story().breaks_after(2, Break::Reset), slow),
    ] {
        let rig = hedging(a).b(b).start().await;
        let calls = [1, 5, 20, 290, 305, 600].map(|after| Call::chat().leave_after(ms(after)));
        let replies = join_all(calls.iter().map(|call| rig.call(call))).await;

        assert!(replies.iter().all(|it| it.outcome() == Outcome::ClientGone), "{replies:?}");
        assert_nothing_is_left(&rig).await;
    }
}
