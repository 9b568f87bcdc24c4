//! Healthy streams of every kind come out as they went in.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use tokenclock_core::wire::{Api, Dialect};

use super::exchange::{Case, call_to, patient, play, scenario};
use super::frames;
use super::oracle::expect;
use super::recordings::{Recording, captures, provider_streams};
use super::samples::{CHAT, SAMPLES, SSE, Sample};
use crate::support::*;

fn replay(recording: &Recording, rng: &mut fastrand::Rng) -> Case {
    let Recording { name, dialect, content_type, reads, .. } = recording;
    let is_whole = name.contains("nonstream") || recording.status != 200;
    let path = match (&recording.request, SAMPLES.iter().find(|it| it.dialect == *dialect)) {
        (Some((method, path)), _) if method == "POST" => path,
        (_, Some(sample)) => sample.path,
        (_, None) => frames::converse().path,
    };
    let case = Case::new(name, reads.concat()).call(call_to(path).set("stream", !is_whole));
    let script = Script::new().status(recording.status).header("content-type", content_type);
    let size = rng.usize(case.body.len() / 12..case.body.len() / 3);
    Case { script: script.raw_in_pieces(case.body.clone(), size, ms(2)), ..case }
}

async fn recordings_arrive_intact(setup: Setup) {
    let mut recordings = captures();
    recordings.extend(provider_streams());
    // A loading backend's answer is waited out, not passed on.
    recordings.retain(|recording| recording.status != 503);
    let others: Vec<_> = recordings.extract_if(.., |it| it.dialect == Api::Opaque).collect();
    let rng = &mut fastrand::Rng::with_seed(setup as u64);
    let cases: Vec<_> = recordings.iter().map(|recording| replay(recording, rng)).collect();
    let rig = patient(setup).alone().start().await;

    let mut expectations = vec![None; cases.len()];
    for exchange in play(&rig, &cases, 32).await {
        let (recording, timeline) = (&recordings[exchange.index], &exchange.timeline);
        exchange.assert_intact();
        assert_eq!(exchange.reply.status, Some(recording.status), "{exchange}");
        if recording.status != 200 {
            continue;
        }
        let expected = expectations[exchange.index].get_or_insert_with(|| {
            expect(recording.dialect, &recording.content_type, &exchange.reply.body)
        });
        exchange.assert_outcome(if expected.failed { Outcome::UpstreamError } else { Outcome::Ok });
        let (usage, streams) = (expected.usage, timeline.streaming == Some(true));
        let input = timeline.input_tokens.filter(|_| !timeline.input_tokens_estimated);
        let reported = (input, timeline.cached_tokens, timeline.reasoning_tokens);
        assert_eq!(reported, (usage.input, usage.cached, usage.reasoning), "{exchange}");
        let output = usage.output.unwrap_or(expected.tokens.into());
        assert_eq!(timeline.output_tokens.unwrap_or(0), output, "{exchange}");
        assert_eq!(timeline.first_token_ms.is_some(), streams && expected.tokens > 0, "{exchange}");
        assert_eq!(timeline.first_text_ms.is_some(), streams && expected.visible, "{exchange}");
    }

    // These answer no LLM call, so they have no timeline.
    for case in others.iter().map(|recording| replay(recording, rng)) {
        rig.a.play(case.script);
        let reply = rig.call(&case.call).await;
        assert!(reply.body == case.body && reply.attempts().is_none(), "{}", case.name);
    }
}

#[tokio::test]
async fn recorded_streams_arrive_intact_as_a_drop_in() {
    recordings_arrive_intact(Setup::DropIn).await;
}

#[tokio::test]
async fn recorded_streams_arrive_intact_over_two_hops() {
    recordings_arrive_intact(Setup::TwoHops).await;
}

#[tokio::test]
async fn any_split_and_any_spelling_give_the_same_tokens() {
    let plain = CHAT.body;
    let mut cases = vec![
        Case::new("CRLF", plain.replace('\n', "\r\n")),
        Case::new("CR", plain.replace('\n', "\r")),
        Case::new("no space", plain.replace("data: ", "data:")),
        Case::new("byte-order mark", format!("\u{feff}{plain}")),
        Case::new("several lines", plain.replace(",\"choices\"", ",\ndata: \"choices\"")),
        Case::new("no last line end", plain.trim_end()),
        Case::new("not JSON at first", format!("data: {{oops\n\n{plain}")),
        Case::new("not JSON in between", plain.replace("\n\n", "\n\ndata: <oops>\n\n")),
    ];
    let crlf_by_bytes = Script::new().raw_in_pieces(cases[0].body.clone(), 1, ms(1));
    cases.push(Case { script: crlf_by_bytes, ..Case::new("CRLF by bytes", cases[0].body.clone()) });
    cases.extend(SAMPLES.iter().map(|sample| {
        let script = Script::new().header("content-type", sample.content_type);
        Case {
            script: script.raw_in_pieces(sample.body, 1, ms(1)),
            ..Case::of(sample, sample.body)
        }
    }));
    for setup in [Setup::DropIn, Setup::TwoHops] {
        let rig = patient(setup).start().await;
        for exchange in play(&rig, &cases, 100).await {
            exchange.assert_healthy();
            let timeline = &exchange.timeline;
            assert_eq!(
                (timeline.input_tokens, timeline.output_tokens),
                (Some(12), Some(3)),
                "{exchange}"
            );
            assert!(
                timeline.first_text_ms.is_some() && !exchange.is_limited("timed_by_bytes"),
                "{exchange}"
            );
        }
    }
}

#[tokio::test]
async fn events_under_a_missing_or_wrong_content_type_are_read_as_events() {
    let labelled = |sample: &Sample, body: &'static str| {
        ["", "application/json", "text/plain"].map(|label| Case::at(sample.path, label, body))
    };
    let whole: Vec<_> = SAMPLES.iter().flat_map(|it| labelled(it, it.body)).collect();
    let cut = SAMPLES.iter().flat_map(|it| labelled(it, it.without_end()));
    let stalling: Vec<_> = cut.map(|case| case.then(Script::hang)).collect();
    for setup in [Setup::DropIn, Setup::TwoHops] {
        let rig = scenario(setup).start().await;
        for exchange in play(&rig, &whole, 30).await {
            exchange.assert_healthy();
            assert_eq!(exchange.timeline.output_tokens, Some(3), "{exchange}");
            assert!(!exchange.is_limited("timed_by_bytes"), "{exchange}");
        }
        for exchange in play(&rig, &stalling, 120).await {
            exchange.assert_cut(Outcome::StallTimeout);
        }
    }
}

#[tokio::test]
async fn either_end_marker_is_a_success_even_with_no_token() {
    let finish = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"length\"}]}\n\n";
    let cases = [
        Case::new("finish reason alone", format!("{}{finish}", CHAT.without_end())),
        Case::new("[DONE] alone", format!("{}data: [DONE]\n\n", CHAT.without_end())),
        Case::new("no token", format!("{}{finish}data: [DONE]\n\n", CHAT.opening())),
        Case::new("no token and no [DONE]", finish),
    ];
    for setup in [Setup::DropIn, Setup::TwoHops] {
        let rig = patient(setup).start().await;
        for exchange in play(&rig, &cases, 16).await {
            exchange.assert_healthy();
            assert!(exchange.reply.total < secs(10), "it was held: {exchange}");
        }
    }
}

/// Streams that the filter cannot read, as a call, a script's headers and a body.
fn unreadable_streams() -> Vec<(Call, Script, Vec<u8>)> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::none());
    gzip.write_all(CHAT.body.as_bytes()).unwrap();
    let typed = |content_type: &str| Script::new().header("content-type", content_type);
    let opaque = |path| Call::new(Dialect::Opaque, path, json!({"stream": true}));
    let foreign = "data: {\"content\":\"a\",\"stop\":false}\n\n".repeat(60);
    vec![
        (Call::chat(), typed(SSE).header("content-encoding", "gzip"), gzip.finish().unwrap()),
        (
            opaque("/model/m/converse-stream"),
            typed("application/vnd.amazon.eventstream"),
            (0..=255).collect(),
        ),
        (opaque("/my/llm"), typed(SSE), CHAT.without_end().into()),
        (opaque("/v1/completions"), typed(SSE), foreign.into()),
        (Call::chat(), typed(SSE), "bare words ".repeat(20).into()),
        (Call::chat(), typed("text/plain"), "plain words ".repeat(20).into()),
    ]
}

#[tokio::test]
async fn unreadable_streams_are_timed_by_bytes_and_nothing_is_added() {
    let (mut steady, mut stalling) = (Vec::new(), Vec::new());
    for (index, (call, headers, body)) in unreadable_streams().into_iter().enumerate() {
        let call = call.header("accept-encoding", "gzip, deflate");
        let case = || Case::new(format!("stream {index}"), body.clone()).call(call.clone());
        // It lasts longer than the first-token deadline, which the first bytes must satisfy.
        let script = headers.clone().raw_in_pieces(body.clone(), body.len() / 20, FIRST_TOKEN / 16);
        steady.push(Case { script, ..case() });
        stalling.push(Case { script: headers.raw(body.clone()).hang(), ..case() });
    }
    for setup in [Setup::DropIn, Setup::TwoHops] {
        let paths = json!({"paths": [{"match": "/my/llm", "dialect": "opaque"}]});
        let rig = scenario(setup).config(paths).start().await;
        for exchange in play(&rig, &steady, 20).await {
            exchange.assert_healthy();
            assert!(exchange.is_limited("timed_by_bytes"), "{exchange}");
            assert_eq!(exchange.received.header("accept-encoding"), Some("identity"));
        }
        for exchange in play(&rig, &stalling, 20).await {
            exchange.assert_outcome(Outcome::StallTimeout);
            assert_eq!(exchange.reply.body, stalling[exchange.index].body, "{exchange}");
            assert!(matches!(exchange.reply.ending, Ending::Reset(_)), "{exchange}");
        }
    }
}
