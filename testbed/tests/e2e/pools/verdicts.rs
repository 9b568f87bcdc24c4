//! Probes cost their callers little, and verdicts rest on calls that can show the trouble.

use super::*;

/// P3, with a shorter `probe_interval` and calls that come a tenth later than it.
#[tokio::test]
async fn a_quiet_user_does_not_pay_for_every_probe_of_a_silent_backend() {
    let config =
        json!({"routing": {"probe_interval": "300ms"}, "deadlines": {"first_token": "1s"}});
    let rig = with_default_verdicts(Script::silent()).config(config).start().await;

    for _ in 0..30 {
        assert_served_by(&rig.chat().await, "b");
        sleep(ms(330)).await;
    }

    assert!((4..=10).contains(&rig.a.counts().requests), "{:?}", rig.a.counts());
}

/// P4.
#[tokio::test]
async fn of_two_backends_that_stall_the_one_that_has_recovered_serves() {
    let stalls = Script::new().role().tokens(3, ms(10)).hang();
    let rig = with_default_verdicts(stalls.clone()).b(stalls).start().await;
    for _ in 0..3 {
        ask(&rig, 4).await;
    }
    assert_eq!([rig.health("a").await.state, rig.health("b").await.state], ["loaded"; 2]);

    rig.b.play(brief());
    rig.call_until("b has answered", Reply::is_complete).await;

    // A probe may still try `a`.
    assert!(count_served_by(&rig.calls(&Call::chat(), 20, 1).await, "b") >= 18);
}

/// P6.
#[tokio::test]
async fn calls_that_do_not_stream_prove_nothing_about_gaps() {
    let gaps = [ms(3), ms(3), ms(3), ms(3), ms(150)];
    let jittery = Script::new().role().uneven_tokens(21, &gaps).finish();
    let rig = with_default_verdicts(jittery).without_fallback().start().await;
    rig.calls(&Call::chat(), 4, 1).await;
    assert_word(&rig.health("a").await.signal, Signal::Cv);

    rig.a.play(brief());
    assert_all_served(&rig.paced_calls(&Call::chat().non_streaming(), 14, ms(500)).await);

    assert_eq!(rig.health("a").await.state, "loaded");
}

/// P7.
#[tokio::test]
async fn one_broken_conversation_is_no_outage_where_clients_have_no_keys() {
    let rig = with_default_verdicts(brief()).start().await;
    rig.a.play_with(|request| match request.json()["messages"][0]["content"].as_str() {
        Some("broken") => Script::error(500),
        _ => brief(),
    });
    assert_served_in_the_pool(&ask(&rig, 5).await);

    for _ in 0..3 {
        assert_served_by(&rig.call(&Call::chat().prompt("broken")).await, "b");
    }

    assert_eq!(count_served_by(&ask(&rig, 10).await, "a"), 10);
}
