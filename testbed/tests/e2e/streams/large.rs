//! Large events and bursts, against each of Envoy's buffer limits.

use tokenclock::envoy::Spec;

use super::exchange::{Case, patient, play, scenario};
use super::samples::CHAT;
use crate::support::*;

const MIB: usize = 1 << 20;

fn token(bytes: usize) -> String {
    format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{}\"}}}}]}}\n\n", "x".repeat(bytes))
}

/// A stream that sends `middle` all at once, after a pause that lets the filter settle.
fn around(name: &str, start: &'static str, middle: String) -> Case {
    let body = bytes::Bytes::from([start, &middle, CHAT.body].concat());
    let script = Script::new().raw(start).wait(ms(50)).raw(body.slice(start.len()..));
    Case { script, ..Case::new(name, body) }
}

fn large_streams() -> Vec<Case> {
    vec![
        around("a 40 KB event", CHAT.without_end(), token(40_000)),
        around("a 5 MiB event", CHAT.without_end(), token(5 * MIB)),
        around("a 5 MiB first token", CHAT.opening(), token(5 * MIB)),
        around(
            "2 MiB of comments first",
            CHAT.opening(),
            format!(": {}\n\n", "x".repeat(1020)).repeat(2048),
        ),
        around("a 20 MiB burst", CHAT.without_end(), token(4096).repeat(5120)),
    ]
}

async fn large_streams_arrive_intact(limits: fn(&mut Spec)) {
    let cases = large_streams();
    for setup in Setup::GUARDED {
        let rig = patient(setup).spec(limits).alone().start().await;
        play(&rig, &cases, 2).await.iter().for_each(|exchange| exchange.assert_healthy());
    }
}

#[tokio::test]
async fn large_streams_arrive_intact_under_the_shipped_limits() {
    large_streams_arrive_intact(|_| {}).await;
}

#[tokio::test]
async fn large_streams_arrive_intact_under_envoys_default_limits() {
    large_streams_arrive_intact(|spec| spec.backend_buffer_limit = MIB as u32).await;
}

#[tokio::test]
async fn large_streams_arrive_intact_through_a_32_kib_listener() {
    large_streams_arrive_intact(|spec| spec.buffer_limit = 32 << 10).await;
}

#[tokio::test]
async fn a_32_kib_listener_that_the_filter_is_not_told_of_does_not_crash_envoy() {
    let halves = |bytes| {
        let case = around("an event in pieces", CHAT.without_end(), token(bytes));
        Case { script: Script::new().raw_in_pieces(case.body.clone(), 10_000, ms(5)), ..case }
    };
    let cases = [halves(20_000), halves(40_000), halves(60_000), halves(200_000)];
    for setup in [Setup::DropIn, Setup::TwoHops] {
        let untold = patient(setup).config(json!({"buffer_limit": "1MiB"}));
        let rig = untold.spec(|spec| spec.buffer_limit = 32 << 10).start().await;
        play(&rig, &cases, 4).await;
        rig.a.play(healthy());
        assert_served_by(&rig.chat().await, "a");
    }
}

#[tokio::test]
async fn a_stall_inside_an_event_too_large_to_keep_back_resets_the_stream() {
    let open = [CHAT.without_end(), &token(MIB)[..MIB]].concat();
    let after_large = [CHAT.without_end(), &token(MIB)].concat();
    let cases = [Case::new("inside", open.clone()), Case::new("after", after_large)]
        .map(|case| case.then(Script::hang));
    let rig = scenario(Setup::TwoHops).alone().start().await;
    for exchange in play(&rig, &cases, 8).await {
        if exchange.index == 1 {
            exchange.assert_cut(Outcome::StallTimeout);
            continue;
        }
        exchange.assert_outcome(Outcome::StallTimeout);
        assert!(open.as_bytes().starts_with(&exchange.reply.body), "{exchange}");
        assert!(matches!(exchange.reply.ending, Ending::Reset(_)), "{exchange}");
    }
}
