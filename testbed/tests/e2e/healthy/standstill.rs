//! Time in which Envoy itself stood still cuts no stream and frees no slot.

use super::assert_nobody_is_blamed;
use crate::support::*;

/// Longer than a worker's slots count without being renewed.
const LONG_STOP: Duration = secs(6);

#[tokio::test]
async fn no_deadline_passes_while_envoy_stands_still() {
    let config = json!({"deadlines": {"stall": "2s"}, "routing": {"signals": ["failures"]}});
    let rig = Scenario::new(healthy()).config(config).workers(4).start().await;
    // Each is due again only just after Envoy has come back, and past its deadline by the clock.
    let silence = ms(3500);
    rig.a.play_with(move |request| match request.number % 3 {
        0 => Script::new().wait(silence).tokens(3, ms(10)).finish(),
        1 => Script::new().role().wait(silence).tokens(3, ms(10)).finish(),
        _ => Script::new().tokens(1, ms(0)).wait(silence).tokens(2, ms(10)).finish(),
    });
    let stop = async {
        wait_for_in_flight(&rig.a, 30).await;
        rig.pause_envoy(secs(3)).await;
    };
    let call = chat_on_any_worker();

    let (replies, ()) = tokio::join!(rig.calls(&call, 30, 30), stop);

    assert_all_served(&replies);
    assert_nobody_is_blamed(&rig).await;
}

/// Twice as many calls wait as run, on four workers, when Envoy stops.
async fn assert_slot_limit_outlasts_a_stop(slots: usize) {
    let config = json!({
        "backends": {"a": {"max_concurrent": slots}},
        "deadlines": {"queue": "1m", "stall": "3s", "total": "1m"},
    });
    let rig = Scenario::new(healthy()).without_fallback().config(config).workers(4).start().await;
    (0..slots).for_each(|_| rig.a.play_once(Script::healthy(45, ms(200))));
    let stop = async {
        rig.wait_for_status(|status| status.queued as usize == 2 * slots).await;
        rig.pause_envoy(LONG_STOP).await;
    };
    let call = chat_on_any_worker();

    let (replies, ()) = tokio::join!(rig.paced_calls(&call, 3 * slots as u32, ms(5)), stop);

    assert_all_served(&replies);
    assert_eq!(rig.a.counts().peak_in_flight, slots);
    assert!(rig.workers_used().await > 1);
    rig.wait_until_idle().await;
}

#[tokio::test]
async fn the_slot_limit_holds_across_workers_after_a_long_stop() {
    assert_slot_limit_outlasts_a_stop(6).await;
}

mod volume {
    use super::*;

    #[tokio::test]
    #[ignore = "repeats a quicker test at a larger size: run `make soak`"]
    async fn twenty_slots_stay_twenty() {
        assert_slot_limit_outlasts_a_stop(20).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "takes about a minute: run `make soak`"]
    async fn none_of_3000_streams_is_cut() {
        let rig = Scenario::new(Script::healthy(40, secs(1)))
            .without_fallback()
            .config(json!({"deadlines": {"first_token": "5s", "stall": "3s", "total": "2m"}}))
            .workers(2)
            .alone()
            .start()
            .await;
        rig.a.count_only();
        let stop = async {
            wait_for_in_flight(&rig.a, 3000).await;
            sleep(secs(2)).await;
            rig.pause_envoy(secs(4)).await;
        };
        let call = Call::chat().discard_body();

        let (replies, ()) = tokio::join!(rig.paced_calls(&call, 3000, ms(4)), stop);

        assert_all_served(&replies);
        assert_eq!(rig.a.counts().requests, 3000);
    }
}
