//! Every attempt leaves one line that says where its time went, and nothing private.

use std::time::{SystemTime, UNIX_EPOCH};

use tokenclock_core::time::to_ms;

use crate::support::*;

#[track_caller]
fn assert_stages_add_up(timeline: &Timeline) {
    let Timeline { backoff_ms, model_load_ms, queue_ms, first_token_ms, .. } = *timeline;
    let Timeline { stream_ms, unanswered_ms, total_ms, .. } = *timeline;
    let stages = [backoff_ms, model_load_ms, queue_ms, first_token_ms, stream_ms, unanswered_ms];
    assert!(stages.iter().flatten().all(|&stage| stage >= 0.0), "{timeline:?}");
    let sum: f64 = stages.iter().flatten().sum();
    assert!((sum - total_ms.unwrap()).abs() < 0.01, "{timeline:?}");
    assert!(first_token_ms.is_none() || unanswered_ms.is_none(), "{timeline:?}");
}

async fn assert_every_ending_leaves_one_timeline(setup: Setup) {
    let begun = Script::new().role().wait(ms(50)).tokens(3, ms(25)).wait(ms(50));
    let chat = Call::chat;
    let endings = [
        (Outcome::Ok, healthy(), chat()),
        (Outcome::Ok, healthy(), chat().non_streaming()),
        (Outcome::FirstTokenTimeout, Script::silent(), chat()),
        (Outcome::FirstTokenTimeout, Script::new().role().hang(), chat()),
        (Outcome::StallTimeout, begun.clone().hang(), chat()),
        (Outcome::TotalTimeout, Script::healthy(99, ms(50)), chat().header(header::BUDGET, "1s")),
        (Outcome::Truncated, begun.clone(), chat()),
        (Outcome::UpstreamError, Script::error(500), chat()),
        (Outcome::UpstreamError, Script::new().reset(), chat()),
        (Outcome::UpstreamError, Script::new().role().wait(ms(50)).reset(), chat()),
        (Outcome::UpstreamError, begun.clone().reset(), chat()),
        (Outcome::ClientGone, Script::silent(), chat().leave_after(secs(1))),
        (Outcome::ClientGone, Script::healthy(99, ms(50)), chat().leave_after_tokens(2)),
        (Outcome::InvalidHeader, healthy(), chat().header(header::CLASS, "urgent")),
    ];
    let rig = Scenario::new(healthy())
        .setup(setup)
        .without_fallback()
        .config(json!({"retry": {"max_attempts": 1}}))
        .start()
        .await;
    let scripts: Vec<_> = endings.iter().map(|(_, script, _)| script.clone()).collect();
    rig.a.play_with(move |request| scripts[request.json()["n"].as_u64().unwrap() as usize].clone());

    let send = async |(index, (.., call)): (usize, &(_, _, Call))| {
        rig.call(&call.clone().set("n", index).header("x-request-id", index.to_string())).await
    };
    join_all(endings.iter().enumerate().map(send)).await;

    let timelines = rig.timelines(endings.len()).await;
    assert_eq!(timelines.len(), endings.len());
    for timeline in timelines {
        let index: usize = timeline.request_id.as_ref().unwrap().parse().unwrap();
        assert_eq!(timeline.outcome, endings[index].0.as_str(), "{timeline:?}");
        assert_stages_add_up(&timeline);
    }
}

#[tokio::test]
async fn drop_in_leaves_a_timeline_on_every_ending() {
    assert_every_ending_leaves_one_timeline(Setup::DropIn).await;
}

#[tokio::test]
async fn held_leaves_a_timeline_on_every_ending() {
    assert_every_ending_leaves_one_timeline(Setup::Held).await;
}

#[tokio::test]
async fn two_hops_leave_a_timeline_on_every_ending() {
    assert_every_ending_leaves_one_timeline(Setup::TwoHops).await;
}

#[tokio::test]
async fn stages_add_up_through_a_queue_a_model_load_and_a_back_off() {
    let rig = Scenario::new(Script::healthy(5, ms(50)))
        .without_fallback()
        .config(json!({"backends": {"a": {"max_concurrent": 1}}}))
        .start()
        .await;
    rig.a.play_once(Script::error(500));
    rig.a.play_once(Script::loading());

    let replies = rig.calls(&Call::chat(), 4, 4).await;

    assert_all_served(&replies);
    let timelines = rig.timelines(6).await;
    timelines.iter().for_each(assert_stages_add_up);
    let some_waited = |stage: fn(&Timeline) -> Option<f64>| {
        timelines.iter().filter_map(stage).any(|wait| wait > 20.0)
    };
    assert!(some_waited(|timeline| timeline.queue_ms), "{timelines:?}");
    assert!(some_waited(|timeline| timeline.model_load_ms), "{timelines:?}");
    assert!(some_waited(|timeline| timeline.backoff_ms), "{timelines:?}");
    let last = timelines.last().unwrap();
    let whole_call = span(last.total_ms) + span(last.earlier_attempts_ms.or(Some(0.0)));
    assert_took(replies[3].total, whole_call);
}

#[tokio::test]
async fn a_timeline_holds_the_calls_context_and_the_backends_figures() {
    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    let answer = Script::new()
        .header("x-request-id", "req_77")
        .header("openai-processing-ms", "41")
        .header("x-ratelimit-remaining-tokens", "900")
        .headers()
        .wait(ms(200))
        .role()
        .wait(ms(200))
        .reasoning(3, ms(100))
        .wait(ms(400))
        .tokens(3, ms(100))
        .finish_reason("stop")
        .usage(120, 6, 64)
        .done();
    let rig = Scenario::new(answer)
        .config(json!({"region": "eu-1", "admission": {"tenant_header": "x-tenant"}}))
        .start()
        .await;
    let call = Call::chat()
        .header("x-request-id", "mine")
        .header("x-tenant", "acme")
        .header(header::CLASS, "batch")
        .header("traceparent", format!("00-{TRACE}-00f067aa0ba902b7-01"));
    let sent = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();

    assert_served_by(&rig.call(&call).await, "a");

    let timeline = rig.timeline(0).await;
    let expected = json!({
        "request_id": "mine", "trace_id": TRACE, "attempt": 1, "mode": "enforce", "rule": "default",
        "class": "batch", "tenant": "acme", "region": "eu-1", "dialect": "chat", "model": "mock",
        "streaming": true, "backend": "a", "choice": "preferred", "outcome": "ok", "status": 200,
        "input_tokens": 120, "input_tokens_estimated": false, "output_tokens": 6, "cached_tokens": 64,
        "prefill_ms": null, "backend_queue_ms": null, "retry": null, "limited": [],
        "backend_request_id": "req_77", "backend_processing_ms": 41.0,
        "rate_limit": {"x-ratelimit-remaining-tokens": "900"},
        "deadlines": {"queue_ms": 10e3, "first_token_ms": 2e3, "stall_ms": 1e3, "total_ms": 30e3},
    });
    let fields = serde_json::to_value(&timeline).unwrap();
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&fields[name], value, "{name}");
    }
    assert!(ms(timeline.start_unix_ms.unwrap()).abs_diff(sent) < SLACK);
    let Timeline { headers_ms, first_byte_ms, first_token_ms, first_text_ms, .. } = timeline;
    assert!([headers_ms, first_byte_ms, first_token_ms, first_text_ms].is_sorted());
    assert_took(span(first_byte_ms), ms(200));
    assert_took(span(first_text_ms), secs(1));
    assert_took(span(timeline.gap_max_ms), ms(250));
    assert_took(secs(30) - span(timeline.budget_left_ms), span(timeline.total_ms));
}

/// What a capture's own lines say, read without the filter's reader.
struct Recorded {
    token_ms: Vec<f64>,
    end_ms: f64,
    prefill_ms: Option<f64>,
}

fn recorded(name: &str) -> Recorded {
    let mut found = Recorded { token_ms: Vec::new(), end_ms: 0.0, prefill_ms: None };
    for line in std::fs::read_to_string(capture_path(name)).unwrap().lines() {
        let read: Value = serde_json::from_str(line).unwrap();
        found.end_ms = read["t_ms"].as_f64().unwrap();
        let data = read["data"].as_str().unwrap_or_default().lines();
        for event in data.filter_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok()) {
            if event["choices"][0]["delta"]["content"].as_str().is_some_and(|text| !text.is_empty())
            {
                found.token_ms.push(found.end_ms);
            }
            let (llama, vllm) = (&event["timings"], &event["metrics"]);
            let prefill = llama["prompt_ms"].as_f64().or(vllm["time_to_first_token_ms"].as_f64());
            found.prefill_ms = prefill.or(found.prefill_ms);
        }
    }
    found
}

#[tokio::test]
async fn timelines_of_replayed_captures_agree_with_the_captures_own_times() {
    let names = [
        "llama-cv-busy-0",
        "llama-cv-decode-only-0",
        "llama-queued-b",
        "vllm-cv-busy-1",
        "vllm-queued-b",
        "vllmflags-long-prompt",
    ];
    let rig = Scenario::new(healthy())
        .without_fallback()
        .config(json!({"deadlines": {"first_token": "20s", "stall": "10s"}}))
        .start()
        .await;
    rig.a.play_with(|request| capture(request.json()["model"].as_str().unwrap()));

    assert_all_served(
        &join_all(names.map(async |name| rig.call(&Call::chat().model(name)).await)).await,
    );

    for timeline in rig.timelines(names.len()).await {
        let Recorded { token_ms, end_ms, prefill_ms } = recorded(timeline.model.as_ref().unwrap());
        let near = |measured: Option<f64>, expected: f64, tolerance: f64| {
            let agrees = (measured.unwrap() - expected).abs() <= tolerance;
            assert!(agrees, "{measured:?} is not {expected}: {timeline:?}");
        };
        let noise_ms = to_ms(SLACK) / 3.0;
        assert_stages_add_up(&timeline);
        near(timeline.first_token_ms, token_ms[0], noise_ms);
        near(timeline.total_ms, end_ms, noise_ms);
        match prefill_ms {
            Some(prefill_ms) => {
                near(timeline.prefill_ms, prefill_ms, 0.01);
                near(timeline.backend_queue_ms, token_ms[0] - prefill_ms, noise_ms);
            }
            None => assert_eq!((timeline.prefill_ms, timeline.backend_queue_ms), (None, None)),
        }

        let gaps: Vec<_> = token_ms.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let count = gaps.len() as f64;
        let mean = gaps.iter().sum::<f64>() / count;
        near(timeline.gap_mean_ms, mean, noise_ms / count);
        near(timeline.gap_max_ms, gaps.iter().copied().fold(0.0, f64::max), noise_ms);
        if gaps.len() > 20 {
            let variance = gaps.iter().map(|gap| (gap - mean).powi(2)).sum::<f64>() / count;
            near(timeline.gap_cv, variance.sqrt() / mean, 0.2);
        }
    }
}

#[tokio::test]
async fn envoys_own_log_gets_the_timelines_that_were_asked_for() {
    let mut rig = Scenario::new(healthy()).without_fallback().start().await;
    rig.a.play_with(|request| match request.json()["model"].as_str() {
        Some("good") => healthy(),
        _ => Script::error(400),
    });
    let phases = [
        ("off", json!({"timelines": "off"})),
        ("failures", json!({"timelines": "failures"})),
        ("sampled", json!({"timelines": "all", "sample_percent": 50})),
        ("all", json!({"timelines": "all", "sample_percent": 100})),
    ];
    for (phase, log) in phases {
        rig.reload(json!({"region": phase, "log": log})).await.unwrap();
        rig.calls(&Call::chat().model("good"), 40, 10).await;
        rig.calls(&Call::chat().model("bad"), 40, 10).await;
    }
    rig.call(&Call::chat().model("the-last")).await;
    rig.envoy.wait_for_log("the-last").await.unwrap();

    let log = rig.envoy.log();
    let lines = log.lines().filter_map(|line| line.split_once("tokenclock timeline "));
    let logged: Vec<Timeline> =
        lines.map(|(_, json)| serde_json::from_str(json).unwrap()).collect();
    let count = |phase| logged.iter().filter(|seen| seen.region.as_deref() == Some(phase)).count();
    assert_eq!([count("off"), count("failures"), count("all")], [0, 40, 81]);
    assert!((18..=62).contains(&count("sampled")), "{} of 80", count("sampled"));
    let in_access_log = rig.timelines(321).await;
    assert!(logged.iter().all(|timeline| in_access_log.contains(timeline)));
}

#[tokio::test]
async fn no_prompt_answer_or_credential_reaches_a_log_or_a_metric() {
    const SECRET: &str = "s3cr3t";
    let rig = Scenario::new(healthy())
        .config(json!({
            "log": {"timelines": "all"},
            "max_output_tokens": 10,
            "routing": {"allow_client_directive": true},
            "admission": {"tenant_header": "authorization", "max_per_tenant": 50},
        }))
        .spec(|spec| {
            spec.launch.args = ["--component-log-level", "wasm:debug"].map(String::from).into()
        })
        .start()
        .await;
    let echo =
        json!({"error": {"message": format!("Bad key or prompt: {SECRET}"), "code": SECRET}});
    let begun = Script::new().header("set-cookie", SECRET).text(SECRET).tool_call(SECRET);
    let scripts = [
        begun.clone().finish(),
        begun.clone().raw(format!("data: not JSON {SECRET}\n\n")),
        begun.clone().raw(format!("data: {echo}\n\n")),
        begun.reset(),
        Script::new().text(SECRET).hang(),
        Script::new().status(401).json(&echo),
        Script::new().status(500).json(&echo),
        Script::silent(),
    ];
    scripts.iter().for_each(|script| rig.a.play_once(script.clone()));
    let call = Call::chat()
        .path(format!("/v1/chat/completions?key={SECRET}"))
        .prompt(SECRET)
        .header("authorization", format!("Bearer {SECRET}"))
        .header("x-api-key", SECRET)
        .header("cookie", SECRET);

    rig.calls(&call, scripts.len(), scripts.len()).await;
    rig.call(&call.clone().raw_body(format!(r#"{{"messages": {SECRET}"#))).await;
    rig.call(&call.header(header::ROUTING, SECRET).model("the-last")).await;

    rig.envoy.wait_for_log("invalid_header").await.unwrap();
    rig.timelines(scripts.len() + 4).await;
    let metrics = rig.envoy.wait_for_metric(&[r#"reason="invalid_header""#]).await.unwrap();
    let status = format!("{:?}", rig.status().await);
    for output in [rig.envoy.log(), rig.envoy.access_log(), metrics, status] {
        assert_eq!(output.lines().find(|line| line.contains(SECRET)), None);
    }
}
