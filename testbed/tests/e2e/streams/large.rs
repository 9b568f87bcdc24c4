//! Large events and bursts, against each of Envoy's buffer limits.

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use tokenclock::envoy::Spec;
use tokenclock_core::wire::Dialect;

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
    // The client need not read the events, which is slow in a build that is not optimised.
    let call = Call::new(Dialect::Opaque, CHAT.path, json!({"stream": true}));
    Case { script, call, ..Case::new(name, body) }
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

async fn assert_all_healthy(rig: &Rig, cases: &[Case]) {
    play(rig, cases, 2).await.iter().for_each(|exchange| exchange.assert_healthy());
}

/// Envoy reads up to 1 MiB from a backend at once, which is also the limit of listeners and routes.
fn envoys_default_limits(spec: &mut Spec) {
    (spec.backend_buffer_limit, spec.retry_body_limit) = (MIB as u32, MIB as u32);
}

#[tokio::test]
async fn large_streams_arrive_intact_under_the_shipped_limits() {
    let cases = large_streams();
    let burst = cases.last().unwrap();
    for setup in Setup::GUARDED {
        let rig = patient(setup).alone().start().await;
        assert_all_healthy(&rig, &cases).await;

        // A client that reads late lets every buffer on the way fill up.
        for (backend, name) in [(&rig.a, "a"), (&rig.b, "b")] {
            backend.play(burst.script.clone());
            let request = rig.request(reqwest::Method::POST, CHAT.path).header("x-to", name);
            let response = request.body(burst.call.payload()).send().await.unwrap();
            sleep(ms(400)).await;
            assert!(response.bytes().await.unwrap() == burst.body, "{setup:?} from {name}");
        }
    }
}

#[tokio::test]
async fn under_envoys_default_limits_bursts_below_1_mib_are_safe_and_a_setting_makes_all_safe() {
    let below = [
        around("a 900 KB event", CHAT.without_end(), token(900_000)),
        around("a 900 KB first token", CHAT.opening(), token(900_000)),
        around("a 900 KB burst", CHAT.without_end(), token(850).repeat(1000)),
    ];
    for setup in [Setup::DropIn, Setup::TwoHops] {
        let mut rig = patient(setup).spec(envoys_default_limits).alone().start().await;
        assert_all_healthy(&rig, &below).await;
        rig.reload(json!({"buffer_limit": "128KiB"})).await.unwrap();
        assert_all_healthy(&rig, &large_streams()).await;
    }
}

#[tokio::test]
async fn large_streams_arrive_intact_through_a_32_kib_listener() {
    for setup in [Setup::DropIn, Setup::Held] {
        let rig = patient(setup).spec(|spec| spec.buffer_limit = 32 << 10).alone().start().await;
        assert_all_healthy(&rig, &large_streams()).await;
    }
}

/// Envoy's CPU time for a call, as the least of three.
async fn cpu_time(rig: &Rig, case: &Case) -> Duration {
    let clock = clock_getcpuclockid(Pid::from_raw(rig.envoy.pid() as i32)).unwrap();
    rig.a.play(case.script.clone());
    let mut least = Duration::MAX;
    for _ in 0..3 {
        let before = clock.now().unwrap();
        assert!(rig.call(&case.call).await.body == case.body, "{}", case.name);
        least = least.min((clock.now().unwrap() - before).into());
    }
    least
}

#[tokio::test]
async fn ten_times_the_size_takes_no_more_than_linear_time_and_little_memory() {
    let cases = |scale: usize| {
        let prompt = around("prompt", CHAT.without_end(), String::new());
        [
            Case {
                call: prompt.call.clone().prompt("a line of text\n".repeat(6250 * scale)),
                ..prompt
            },
            around("event", CHAT.without_end(), token(2 * MIB * scale)),
            around("stream", CHAT.without_end(), token(150).repeat(10_000 * scale)),
        ]
    };
    let rig = patient(Setup::Held).fresh().alone().start().await;
    for (small, large) in cases(1).iter().zip(&cases(10)) {
        let (short, memory) = (cpu_time(&rig, small).await, rig.memory_mib());
        let (long, growth) = (cpu_time(&rig, large).await, rig.memory_mib() - memory);
        println!("{}: {short:.1?}, then {long:.1?} and {growth:+.1} MiB", small.name);
        // Quadratic time would give 100 times, and a kept event 18 MiB.
        assert!(long < short * 30 && growth < 12.0, "{}", small.name);
    }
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
    let (large, small) = ([CHAT.without_end(), &token(MIB)].concat(), token(5).repeat(40));
    let script = Script::new().raw(large.clone()).wait(ms(200));
    let script = script.raw_in_pieces(small.clone(), token(5).len(), ms(20));
    // The relay keeps back an event of any size, so its client gets none of the unfinished one.
    let inside =
        Case { body: CHAT.without_end().to_owned().into(), ..Case::new("inside", open.clone()) };
    let cases = [inside, Case { script, ..Case::new("later", large + &small) }];
    let cases = cases.map(|case| case.then(Script::hang));
    let rig = scenario(Setup::TwoHops).alone().start().await;
    for exchange in play(&rig, &cases, 8).await {
        if exchange.index == 1 || two_hops() == Setup::Relay {
            exchange.assert_cut(Outcome::StallTimeout);
            continue;
        }
        exchange.assert_outcome(Outcome::StallTimeout);
        assert!(open.as_bytes().starts_with(&exchange.reply.body), "{exchange}");
        assert!(matches!(exchange.reply.ending, Ending::Reset(_)), "{exchange}");
    }
}
