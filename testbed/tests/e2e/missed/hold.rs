//! Headers are held for as long as a failover may follow, and no longer than the client will wait.

use crate::support::*;

#[tokio::test]
async fn the_node_sdks_timeout_header_ends_the_hold_in_time() {
    let slow = Script::new().role().wait(secs(4)).tokens(5, ms(10)).finish();
    let rig = Scenario::new(slow).config(json!({"deadlines": {"first_token": "9s"}})).start().await;
    let call = async |seconds| rig.call(&Call::chat().header("x-stainless-timeout", seconds)).await;

    // Node rounds 500 ms down to 0, and Anthropic's Python SDK spells out that it has no timeout.
    let replies = join_all(["2", "0", "NOT_GIVEN"].map(call)).await;

    for (reply, headers_after) in replies.iter().zip([ms(1600), secs(4), secs(4)]) {
        assert_served_by(reply, "a");
        assert_took(reply.headers_at.unwrap(), headers_after);
    }
}

#[tokio::test]
async fn a_written_hold_that_would_prevent_failover_is_warned_of() {
    let config = json!({"deadlines": {"first_token": "32s", "hold": "30s", "total": "2m"}});
    let rig = Scenario::new(healthy()).config(config).start().await;

    assert_served_by(&rig.chat().await, "a");

    let warning = rig.envoy.wait_for_log("deadlines.hold (30s)").await.unwrap();
    assert!(warning.contains("32s"), "{warning}");
}

mod volume {
    use super::*;

    #[tokio::test]
    #[ignore = "takes over half a minute: run `make soak`"]
    async fn an_unwritten_hold_lasts_until_a_first_token_deadline_of_32_s() {
        let rig = Scenario::new(Script::new().headers().hang())
            .config(json!({"deadlines": {"first_token": "32s", "total": "2m"}}))
            .start()
            .await;
        rig.a.play_once(Script::new().role().hang());

        for reply in rig.calls(&Call::chat(), 2, 2).await {
            assert_served_by(&reply, "b");
            assert_took(reply.total, secs(32));
        }
    }
}
