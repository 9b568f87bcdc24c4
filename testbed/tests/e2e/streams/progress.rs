//! A backend that shows its work is not cut, and one that only fills the line is.

use std::fmt::Display;

use bytes::Bytes;
use tokenclock_core::wire::Api;

use super::exchange::{Case, play, scenario};
use super::frames;
use super::samples::{CHAT, SAMPLES, SSE, Sample};
use crate::support::*;

/// Well within the stall deadline. Eight of them are beyond the first-token deadline too.
const BEAT: Duration = ms(300);
const BEATS: usize = 8;

fn sample(dialect: Api) -> &'static Sample {
    SAMPLES.iter().find(|sample| sample.dialect == dialect).unwrap()
}

fn event(data: impl Display) -> Vec<u8> {
    format!("data: {data}\n\n").into()
}

/// An answer that sends `start`, then what `beat` gives for each beat, then `end`.
fn paced(path: &str, start: Vec<u8>, beat: impl Fn(usize) -> Vec<u8>, end: Vec<u8>) -> Case {
    let content_type = if path.starts_with("/model/") { frames::CONTENT_TYPE } else { SSE };
    let mut case = Case::at(path, content_type, start);
    for piece in (1..BEATS).map(beat).chain([end]) {
        case.body = Bytes::from([&case.body, &*piece].concat());
        case = case.then(|script| script.wait(BEAT).raw(piece));
    }
    case
}

/// The sample, with `work` and then `beat` between its last token and its end.
fn interrupted(sample: &Sample, work: &[Value], beat: impl Fn(usize) -> Vec<u8>) -> Case {
    let (tokens, end) = sample.body.split_at(sample.without_end().len());
    let start = tokens.bytes().chain(work.iter().flat_map(event)).collect();
    paced(sample.path, start, beat, end.into())
}

fn quiet_work() -> Vec<Case> {
    let silence = |_| Vec::new();
    let thinking = json!({"type": "content_block_delta", "delta": {"thinking": "hm"}});
    let searched =
        json!({"type": "response.output_item.done", "item": {"type": "web_search_call"}});
    let thought = json!({"event_type": "step.start", "step": {"type": "thought"}});
    let plan = json!({"type": "tool-plan-delta", "delta": {"message": {"tool_plan": "so"}}});
    let converse = frames::converse();
    let call = frames::event("contentBlockStart", &json!({"start": {"toolUse": {"name": "f"}}}));
    vec![
        interrupted(sample(Api::Anthropic), &[thinking], |_| event(r#"{"type":"ping"}"#)),
        interrupted(sample(Api::Responses), &[searched], silence),
        interrupted(sample(Api::Interactions), &[thought], silence),
        interrupted(sample(Api::Cohere), &[plan], silence),
        paced(converse.path, [converse.without_end(), call].concat(), silence, converse.end),
    ]
}

fn news() -> Vec<Case> {
    let step = |count| event(json!({"type": "something_new", "count": count}));
    let reading = |count| event(json!({"choices": [], "prompt_progress": {"processed": count}}));
    let finish = json!({"choices": [{"delta": {}, "finish_reason": "stop"}]});
    let usage = |count| event(json!({"choices": [], "usage": {"completion_tokens": count}}));
    let samples = SAMPLES.iter().filter(|sample| sample.content_type == SSE);
    let mut cases: Vec<_> = samples.map(|sample| interrupted(sample, &[], step)).collect();
    cases.push(paced(CHAT.path, reading(0), reading, CHAT.body.into()));
    cases.push(interrupted(&CHAT, &[finish], usage));
    cases
}

#[tokio::test]
async fn quiet_work_and_events_that_tell_something_new_outlast_the_deadlines() {
    let cases: Vec<_> = quiet_work().into_iter().chain(news()).collect();
    for setup in [Setup::DropIn, Setup::TwoHops] {
        let rig = scenario(setup).start().await;
        for exchange in play(&rig, &cases, 100).await {
            exchange.assert_healthy();
        }
    }
}

#[tokio::test]
async fn pings_and_repeats_do_not() {
    let fillers = [r#"{"type":"ping"}"#, r#"{"type":"something_new","count":1}"#];
    let samples = SAMPLES.iter().filter(|sample| sample.content_type == SSE);
    let filled = |sample, filler| {
        Case::of(sample, Sample::without_end(sample))
            .then(|it| it.raw_for_ever(event(filler), BEAT))
    };
    let cases: Vec<_> = samples.flat_map(|sample| fillers.map(|it| filled(sample, it))).collect();
    let rig = scenario(Setup::TwoHops).start().await;
    for exchange in play(&rig, &cases, 100).await {
        exchange.assert_cut(Outcome::StallTimeout);
    }
}
