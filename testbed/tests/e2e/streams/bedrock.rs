//! Bedrock's binary event stream is guarded like any other.

use super::exchange::{Case, play, scenario};
use super::frames::{CONTENT_TYPE, FramedSample, converse, decode, exception, invoke};
use crate::support::*;

fn answered(sample: &FramedSample, body: Vec<u8>) -> Case {
    Case::at(sample.path, CONTENT_TYPE, body)
}

#[tokio::test]
async fn a_stall_or_an_early_end_gives_whole_frames_and_then_an_exception() {
    let broken_off = |sample: FramedSample| {
        let half_a_frame = sample.end[..20].to_vec();
        answered(&sample, sample.without_end()).then(|it| it.wait(ms(20)).raw(half_a_frame))
    };
    let ending = || [converse(), invoke()].map(broken_off);
    let stalling = ending().map(|case| case.then(Script::hang));
    for setup in Setup::GUARDED {
        let rig = scenario(setup).start().await;
        for (cases, reason) in [(&stalling, Outcome::StallTimeout), (&ending(), Outcome::Truncated)]
        {
            for exchange in play(&rig, cases, 8).await {
                exchange.assert_cut(reason);
                let (name, _) = decode(&exchange.reply.body).pop().unwrap();
                assert_eq!(name, "modelStreamErrorException");
                assert_word(&exchange.timeline.dialect, "bedrock");
            }
        }
    }
}

#[tokio::test]
async fn an_exception_before_the_first_token_fails_over() {
    let rig = Scenario::new(healthy()).config(json!({"routing": {"signals": []}})).start().await;
    for (index, sample) in [converse(), invoke()].iter().enumerate() {
        let whole = answered(sample, sample.body());
        rig.a.play(answered(sample, exception("throttlingException", "Too many tokens")).script);
        rig.b.play(whole.script);
        let reply = rig.call(&whole.call).await;
        assert_served_by(&reply, "b");
        assert!(reply.body == whole.body, "{reply:?}");
        assert_eq!(rig.a.counts().requests, index + 1);
    }
    let timelines = rig.timelines(4).await;
    let mut served = timelines.iter().filter(|it| it.outcome == "ok").peekable();
    assert!(served.peek().is_some());
    assert!(served.all(|it| (it.input_tokens, it.output_tokens) == (Some(12), Some(3))));
}
