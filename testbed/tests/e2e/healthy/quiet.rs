//! A model that writes a tool call or reasons out of sight is neither stalled nor loaded.

use super::assert_nobody_is_blamed;
use crate::streams::exchange::{Case, call_to, play, scenario};
use crate::streams::frames::{CONTENT_TYPE, converse};
use crate::streams::samples::{CHAT, SAMPLES};
use crate::support::*;

fn tools() -> Value {
    json!([{"type": "function", "function": {"name": "search"}}])
}

fn text_and_then_a_tool_call(silence: Duration) -> Script {
    let text = Script::new().role().tokens(3, ms(0));
    text.wait(silence).tool_call("search").tool_arguments(3, ms(0)).finish()
}

#[tokio::test]
async fn silence_in_a_call_that_offers_tools_outlasts_the_stall_deadline_in_every_dialect() {
    let with_silence = |path: &str, content_type, text: &[u8], body: &[u8]| {
        let script = Script::new().header("content-type", content_type).raw(text.to_vec());
        let script = script.wait(STALL * 2).raw(body[text.len()..].to_vec());
        let call = match content_type {
            CONTENT_TYPE => call_to(path).set("toolConfig", json!({"tools": tools()})),
            _ => call_to(path).set("tools", tools()),
        };
        Case { script, call, ..Case::new(path, body.to_vec()) }
    };
    let mut cases: Vec<_> = SAMPLES
        .map(|it| {
            with_silence(it.path, it.content_type, it.without_end().as_bytes(), it.body.as_bytes())
        })
        .into();
    let bedrock = converse();
    cases.push(with_silence(bedrock.path, CONTENT_TYPE, &bedrock.without_end(), &bedrock.body()));

    for setup in Setup::GUARDED {
        let rig = scenario(setup).start().await;
        play(&rig, &cases, 100).await.iter().for_each(|exchange| exchange.assert_healthy());
    }
}

#[tokio::test]
async fn that_silence_ends_at_the_tool_call_stall_and_only_real_tools_earn_it() {
    let rig = Scenario::new(text_and_then_a_tool_call(secs(2)))
        .config(json!({"deadlines": {"tool_call_stall": "4s"}}))
        .start()
        .await;
    let call = Call::chat().set("tools", tools());
    assert_served_by(&rig.call(&call).await, "a");

    rig.a.play(Script::new().role().tokens(3, ms(0)).hang());
    let no_tools = Call::chat().set("tools", json!([]));
    let (with, without) = tokio::join!(rig.call(&call), rig.call(&no_tools));

    for (reply, limit) in [(with, secs(4)), (without, STALL)] {
        assert_error_event(&reply, Outcome::StallTimeout);
        assert!((limit..limit + secs(3)).contains(&reply.total), "{reply:?}");
    }
}

/// Twelve pauses as uneven as those of a loaded backend, each after `events`, then the whole answer.
fn jittery(path: &str, events: &[Value]) -> (Call, Script) {
    let sample = SAMPLES.iter().find(|sample| sample.path == path).unwrap();
    let events: String = events.iter().map(|event| format!("data: {event}\n\n")).collect();
    let pauses = [ms(10), ms(200)].into_iter().cycle().take(12);
    let script = pauses.fold(Script::new(), |script, it| script.raw(events.clone()).wait(it));
    (call_to(path), script.raw(sample.body))
}

#[tokio::test]
async fn pauses_in_quiet_work_are_no_sample_of_health() {
    let thinking = json!({"type": "content_block_delta", "delta": {"thinking": "hm"}});
    let text = json!({"type": "response.output_text.delta", "delta": "so"});
    let searched =
        json!({"type": "response.output_item.done", "item": {"type": "web_search_call"}});
    let summary = json!({"choices": [{"delta": {"reasoning_content": "hm"}}]});
    let (chat, summaries) = jittery(CHAT.path, &[summary]);
    let quiet_work = [
        jittery("/v1/messages", &[thinking]),
        jittery("/v1/responses", &[text.clone(), searched]),
        (chat.set("reasoning_effort", "high"), summaries),
    ];
    let rig = Scenario::new(healthy()).start().await;

    for (call, script) in quiet_work {
        rig.a.play(script);
        assert_eq!(count_served_by(&rig.calls(&call, 8, 8).await, "a"), 8, "{call:?}");
        assert_eq!(rig.health("a").await.gap_cv, None, "{call:?}");
    }
    assert_nobody_is_blamed(&rig).await;

    // The same pauses in plain text are load.
    let (call, script) = jittery("/v1/responses", &[text]);
    rig.a.play(script);
    assert_all_served(&rig.calls(&call, 8, 8).await);
    rig.wait_for_status(|status| status.backends[0].health[0].gap_cv.is_some()).await;
}

#[tokio::test]
async fn a_first_token_that_is_late_for_hidden_reasoning_or_a_tool_call_is_no_load() {
    let config = json!({"deadlines": {"first_token": "20s"}, "retry": {"early_failover": true}});
    let after = |wait| Script::new().role().wait(wait);
    let rig = Scenario::new(after(ms(300)).text("so").finish()).config(config).start().await;
    assert_all_served(&rig.calls(&Call::chat(), 6, 3).await);

    let late = secs(3);
    rig.a.play_with(move |request| match request.json()["tools"] {
        Value::Null => after(late).text("so").finish(),
        _ => after(late).tool_call("search").tool_arguments(1, ms(0)).finish(),
    });
    let calls = [
        Call::chat().set("reasoning_effort", "high"),
        Call::chat().set("reasoning", json!({"effort": "low"})),
        Call::chat().model("gpt-5"),
        Call::chat().set("tools", tools()),
    ];
    let replies = join_all(calls.iter().map(|call| rig.paced_calls(call, 6, ms(150)))).await;

    assert_eq!(count_served_by(&replies.concat(), "a"), 24);
    assert_nobody_is_blamed(&rig).await;
}

mod volume {
    use super::*;

    #[tokio::test]
    #[ignore = "takes over four minutes: run `make soak`"]
    async fn with_no_configuration_a_tool_call_may_come_after_255_s() {
        let rig = Scenario::new(text_and_then_a_tool_call(secs(255)))
            .spec(|spec| spec.config = Value::Null)
            .start()
            .await;
        let call = Call::chat().set("tools", tools()).leave_after(secs(300));

        let reply = rig.client.send(rig.envoy.url(), &call).await;

        assert!(reply.is_complete() && reply.text().contains("search"), "{reply:?}");
    }
}
