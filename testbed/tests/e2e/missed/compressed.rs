//! The filter cannot read a compressed request, but still times its answer.

use crate::healthy::compression::gzip;
use crate::healthy::is_limited;
use crate::support::*;

/// A zstd frame that stores fewer than 256 bytes as they are (RFC 8878).
fn zstd(plain: &[u8]) -> Vec<u8> {
    let length = u8::try_from(plain.len()).unwrap();
    let last_raw_block = (u32::from(length) << 3 | 1).to_le_bytes();
    [b"\x28\xb5\x2f\xfd\x20", &[length][..], &last_raw_block[..3], plain].concat()
}

fn compressed(call: &Call, accept: &str) -> [Call; 2] {
    [("gzip", gzip(&call.payload())), ("zstd", zstd(&call.payload()))].map(|(coding, body)| {
        call.clone().raw_body(body).header("content-encoding", coding).header("accept", accept)
    })
}

#[tokio::test]
async fn a_compressed_request_that_accepts_events_has_its_first_token_deadline() {
    let calls = compressed(&Call::chat(), "text/event-stream");
    for setup in Setup::GUARDED {
        let scenario = Scenario::new(Script::silent()).setup(setup);
        let rig = scenario.config(json!({"max_output_tokens": 64})).start().await;

        for reply in join_all(calls.iter().map(|call| rig.call(call))).await {
            match setup {
                Setup::TwoHops => assert_served_by(&reply, "b"),
                _ => assert_refused(&reply, 504, Outcome::FirstTokenTimeout),
            }
            assert_took(reply.total, FIRST_TOKEN);
        }

        let received = [rig.a.requests(), rig.b.requests()].concat();
        assert!(received.iter().all(|it| calls.iter().any(|call| call.payload() == it.body)));
        for timeline in rig.timelines(received.len()).await {
            assert!(is_limited(&timeline, "request_compressed"), "{timeline:?}");
        }
    }
}

#[tokio::test]
async fn one_that_does_not_say_so_is_not_dropped_as_its_late_stream_starts() {
    let late = Script::new().wait(FIRST_TOKEN + ms(500)).role().wait(ms(300));
    let rig = Scenario::new(late.tokens(3, ms(10)).finish()).start().await;
    let calls = compressed(&Call::chat(), "application/json");

    for reply in join_all(calls.iter().map(|call| rig.call(call))).await {
        assert_served_by(&reply, "a");
    }
}
