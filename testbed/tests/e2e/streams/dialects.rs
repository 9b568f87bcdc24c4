//! Each dialect's clients get their own kind of error, before the commit point and after it.

use tokenclock_core::wire::Api;

use super::exchange::{Case, play, scenario};
use super::samples::{CHAT, SAMPLES, Sample};
use crate::support::*;

/// Each sample's tokens, and then half an event.
fn broken_off(sample: &Sample) -> Case {
    let whole = sample.without_end();
    let half = &sample.body[whole.len()..][..20];
    Case::of(sample, whole).then(|script| script.wait(ms(20)).raw(half))
}

#[tokio::test]
async fn a_stall_or_an_early_end_gives_whole_events_and_then_the_dialects_error() {
    let at_boundary = |sample: &Sample| Case::of(sample, sample.without_end());
    let ending = || SAMPLES.iter().flat_map(|sample| [at_boundary(sample), broken_off(sample)]);
    let stalling: Vec<_> = ending().map(|case| case.then(Script::hang)).collect();
    let mut ending: Vec<_> = ending().collect();
    ending.push(
        Case::new("with a length", CHAT.without_end())
            .then(|script| script.header("content-length", CHAT.without_end().len().to_string())),
    );
    ending.push(
        Case::new("with trailers", CHAT.without_end()).then(|script| script.trailer("x-done", "1")),
    );
    for setup in Setup::GUARDED {
        let rig = scenario(setup).start().await;
        for (cases, reason) in [(&stalling, Outcome::StallTimeout), (&ending, Outcome::Truncated)] {
            for exchange in play(&rig, cases, 64).await {
                exchange.assert_cut(reason);
                assert_eq!(exchange.timeline.attempt, 1, "{exchange}");
            }
        }
    }
}

#[tokio::test]
async fn before_the_first_token_the_error_is_json_in_the_dialect() {
    let silent = |sample| Case::of(sample, Sample::opening(sample)).then(Script::hang);
    let cases: Vec<_> = SAMPLES.iter().map(silent).collect();
    let rig = scenario(Setup::Held).start().await;
    for exchange in play(&rig, &cases, 32).await {
        let (reply, dialect) = (&exchange.reply, SAMPLES[exchange.index].dialect);
        assert_eq!(reply.status, Some(504), "{exchange}");
        assert_eq!(reply.header("content-type"), Some("application/json"));
        assert_eq!(reply.header(header::REASON), Some("first_token_timeout"));
        let reason = match dialect {
            Api::Gemini => "/error/details/0/reason",
            Api::Ollama | Api::Tgi | Api::Cohere => "/code",
            _ => "/error/code",
        };
        assert_eq!(reply.json().pointer(reason), Some(&json!("first_token_timeout")), "{exchange}");
        assert_word(&exchange.timeline.dialect, dialect);
    }
}

#[tokio::test]
async fn an_overload_inside_a_200_fails_over_in_each_dialect() {
    let rig = Scenario::new(healthy()).config(json!({"routing": {"signals": []}})).start().await;
    for sample in &SAMPLES {
        let overload = match sample.dialect {
            Api::Anthropic => {
                "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n"
            }
            Api::Responses => {
                "event: error\ndata: {\"type\":\"error\",\"code\":\"server_error\"}\n\n"
            }
            Api::Gemini => "{\n  \"error\": {\"code\": 503, \"status\": \"UNAVAILABLE\"}\n}\n",
            Api::Ollama => "{\"error\":\"server busy\"}\n",
            Api::Tgi => {
                "data: {\"error\":\"Model is overloaded\",\"error_type\":\"overloaded\"}\n\n"
            }
            Api::Cohere => {
                "data: {\"type\":\"message-end\",\"delta\":{\"finish_reason\":\"ERROR\"}}\n\n"
            }
            Api::Interactions => {
                "data: {\"event_type\":\"error\",\"error\":{\"code\":\"unavailable\"}}\n\n"
            }
            _ => "data: {\"error\":{\"message\":\"overloaded\",\"code\":503}}\n\n",
        };
        let whole = Case::of(sample, sample.body);
        rig.a.play(Case::of(sample, [sample.opening(), overload].concat()).script);
        rig.b.play(whole.script);
        let reply = rig.call(&whole.call).await;
        assert_served_by(&reply, "b");
        assert_eq!((reply.text().as_ref(), reply.attempts()), (sample.body, Some(2)));
    }
}

#[tokio::test]
async fn a_finish_reason_that_names_a_fault_fails_over_or_is_recorded() {
    let fault = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"network_error\"}]}\n\n";
    let ending_after = |start| format!("{start}{fault}data: [DONE]\n\n");
    let rig = Scenario::new(healthy()).config(json!({"routing": {"signals": []}})).start().await;
    rig.a.play(Script::new().raw(ending_after(CHAT.opening())));
    assert_served_by(&rig.chat().await, "b");

    rig.a.play(Script::new().raw(ending_after(CHAT.without_end())));
    assert_eq!(rig.chat().await.text(), ending_after(CHAT.without_end()));
    assert_eq!(rig.timeline(2).await.outcome, Outcome::UpstreamError.as_str());
}

#[tokio::test]
async fn an_error_in_a_whole_200_fails_over() {
    let rig = Scenario::new(healthy()).config(json!({"routing": {"signals": []}})).start().await;
    rig.a.play(Script::new().json(&json!({"error": {"code": 429}})));
    for call in [Call::chat().non_streaming(), Call::chat()] {
        let reply = rig.call(&call).await;
        assert_served_by(&reply, "b");
        assert_eq!(reply.attempts(), Some(2));
    }
}

#[tokio::test]
async fn each_servers_words_for_a_full_context_are_understood() {
    let messages = [
        "The prompt length (9) should not exceed max_num_tokens (8)",
        "Prompt of 9 tokens exceeds the max_model_len of 8",
        "Request prompt exceeds the KV memory budget: input_len=9.",
    ];
    let cases = messages.map(|message| {
        let body = json!({"error": {"message": message}}).to_string();
        Case::at(CHAT.path, "application/json", body).then(|script| script.status(400))
    });
    let rig = scenario(Setup::TwoHops).start().await;
    for exchange in play(&rig, &cases, 12).await {
        exchange.assert_intact();
        assert_word(&exchange.timeline.cause, "context_length");
    }
}

#[tokio::test]
async fn paths_match_under_any_prefix_or_as_the_user_maps_them() {
    let mapped = |index| format!("/mine/{index}/*/ask");
    let paths = SAMPLES.iter().enumerate();
    let paths: Value = paths
        .map(|(index, sample)| json!({"match": mapped(index), "dialect": sample.dialect}))
        .collect();
    let rig = scenario(Setup::Held).config(json!({"paths": paths})).start().await;
    let at = |sample: &Sample, path: String| {
        let case = Case::of(sample, sample.without_end());
        Case { call: case.call.path(path), ..case }
    };
    let cases = SAMPLES.iter().enumerate().flat_map(|(index, sample)| {
        [
            at(sample, format!("/team/blue{}", sample.path)),
            at(sample, mapped(index).replace('*', "v2") + "?q=1"),
        ]
    });
    for exchange in play(&rig, &cases.collect::<Vec<_>>(), 32).await {
        exchange.assert_cut(Outcome::Truncated);
        assert_word(&exchange.timeline.dialect, SAMPLES[exchange.index / 2].dialect);
    }

    rig.a.play(Script::new().raw(CHAT.without_end()));
    let unmapped = rig.call(&Call::chat().path("/mine/other")).await;
    assert_eq!((unmapped.text().as_ref(), unmapped.attempts()), (CHAT.without_end(), None));
}
