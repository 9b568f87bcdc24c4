//! What a client hears of an answer that broke and went on.

use fastrand::Rng;
use serde_json::{Value, json};
use tokenclock_core::names::Continuation::{self, *};
use tokenclock_core::names::NotContinued;
use tokenclock_core::wire::{Api, Diverged, Seam};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::generate::{self, damage, pick};
use crate::invariants::scan;
use crate::splicing::{Case, DIALECTS, Relay, Writer, check_any_streams, check_case, request};

const WHOLE: usize = usize::MAX;
const FIRST: Writer = Writer(Api::Chat, 1);
const SECOND: Writer = Writer(Api::Chat, 2);
const FOX: [&str; 4] = ["The", " quick", " brown", " fox"];

fn with(dialect: Api, members: Value) -> Value {
    let mut body = request(dialect);
    body.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
    body
}

fn broken(dialect: Api, body: &Value, tokens: &[&str]) -> Relay {
    let mut relay = Relay::new(dialect, body);
    relay.play(Writer(dialect, 1).beginning(tokens), WHOLE).unwrap();
    relay
}

fn broken_chat(tokens: &[&str]) -> Relay {
    broken(Api::Chat, &request(Api::Chat), tokens)
}

/// The text of a chat answer whose attempts write these tokens.
fn joined(first: &[&str], method: Continuation, second: &[&str]) -> Result<String, Diverged> {
    let mut relay = broken_chat(first);
    relay.resume(method);
    let played = relay.play(SECOND.whole(10, second), WHOLE);
    if played.is_err() {
        assert_eq!(relay.heard().text, first.concat());
    }
    played.map(|()| relay.heard().text)
}

#[test]
fn each_method_asks_in_its_own_way() {
    let user = &request(Api::Chat)["messages"][0];
    let reply = |mark: Option<&str>| {
        let mut reply = json!({"role": "assistant", "content": "A \"b\"\nc"});
        mark.into_iter().for_each(|mark| reply[mark] = true.into());
        json!({"messages": [user, reply], "max_tokens": 4997})
    };
    let mut flagged = reply(None);
    flagged["continue_final_message"] = true.into();
    flagged["add_generation_prompt"] = false.into();
    for (method, changes) in [
        (ContinueFinalMessage, flagged),
        (AssistantMessage, reply(None)),
        (Prefix, reply(Some("prefix"))),
        (Partial, reply(Some("partial"))),
        (Replay, json!({})),
    ] {
        let mut relay = broken_chat(&["A", " \"b\"", "\nc", "\n\n"]);
        assert_eq!(relay.seam.method(method), Ok(method));
        assert_eq!(relay.resume(method), with(Api::Chat, changes));
    }
}

#[test]
fn other_dialects_get_a_prefill_only_where_it_is_known_to_work() {
    let mut completions = broken(Api::Completions, &request(Api::Completions), &[" a\\", "\"b"]);
    let expected = json!({"model": "m", "prompt": "Say \"it\": a\\\"b", "max_tokens": 4998});
    assert_eq!(completions.resume(ContinueFinalMessage), expected);

    for (dialect, cap) in [(Api::Anthropic, "/max_tokens"), (Api::Ollama, "/options/num_predict")] {
        let mut relay = broken(dialect, &request(dialect), &FOX);
        assert_eq!(relay.seam.method(ContinueFinalMessage), Ok(Replay));
        let sent = relay.resume(AssistantMessage);
        assert_eq!(sent["messages"][1], json!({"role": "assistant", "content": FOX.concat()}));
        assert_eq!(sent.pointer(cap), Some(&json!(4996)));
    }
    for (dialect, body) in [
        (Api::Ollama, json!({"model": "m", "prompt": "Hi"})),
        (Api::Completions, json!({"model": "m", "prompt": [1, 2, 3]})),
    ] {
        assert_eq!(Relay::new(dialect, &body).seam.method(AssistantMessage), Ok(Replay));
    }
}

#[test]
fn flags_that_the_request_has_are_changed_in_place() {
    let flags = json!({"continue_final_message": false, "add_generation_prompt": true});
    let sent = broken(Api::Chat, &with(Api::Chat, flags), &FOX).resume(ContinueFinalMessage);
    assert_eq!([&sent["continue_final_message"], &sent["add_generation_prompt"]], [true, false]);
}

#[test]
fn limits_are_lowered_by_what_was_delivered() {
    let body = with(Api::Chat, json!({"max_tokens": 100, "min_tokens": 50}));
    let limits = |rule_cap, field| {
        let sent = broken(Api::Chat, &body, &FOX).resume_with(Partial, Some("n"), rule_cap, field);
        assert_eq!(sent["model"], "n");
        ["max_tokens", "min_tokens", "n_predict"].map(|key| sent[key].as_u64())
    };
    assert_eq!(limits(None, Some("n_predict")), [Some(96), Some(46), None]);
    assert_eq!(limits(Some(20), None), [Some(16), Some(16), None]);
    assert_eq!(limits(Some(20), Some("n_predict")), [Some(16), Some(16), Some(16)]);

    let uncapped = json!({"model": "m", "prompt": "Hi"});
    assert_eq!(broken(Api::Completions, &uncapped, &FOX).resume(Partial)["max_tokens"], 12);
    assert_eq!(
        broken(Api::Completions, &uncapped, &["a"; 17]).resume(Partial).get("max_tokens"),
        None
    );
    assert!(broken(Api::Completions, &uncapped, &["a"; 16]).seam.ending(None).is_some());
}

#[test]
fn a_backends_own_counts_outrank_the_count_of_events() {
    let counted = |writer: Writer, text: &str, input: u64, output: u64| {
        let usage = json!({
            "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output,
            "prompt_tokens_details": {"cached_tokens": input - 1},
        });
        writer.chunk(json!({"choices": [{"delta": {"content": text}}], "usage": usage}))
    };
    let mut relay = Relay::new(Api::Chat, &request(Api::Chat));
    relay.play(counted(FIRST, "Several tokens", 10, 7), WHOLE).unwrap();
    assert_eq!(relay.resume(AssistantMessage)["max_tokens"], 4993);
    relay.play(counted(SECOND, " more", 17, 2), WHOLE).unwrap();
    assert_eq!(relay.heard().usage, Some((10, 9)));
    assert_eq!(String::from_utf8_lossy(&relay.out).matches(r#""cached_tokens":10"#).count(), 1);
    assert_eq!(relay.resume(AssistantMessage)["max_tokens"], 4991);
}

#[test]
fn the_client_gets_the_bytes_of_an_unbroken_answer() {
    for dialect in DIALECTS {
        let mut relay = broken(dialect, &request(dialect), &FOX[..3]);
        relay.resume(AssistantMessage);
        relay.play(Writer(dialect, 2).whole(13, &[" fox"]), WHOLE).unwrap();
        assert_eq!(String::from_utf8(relay.out).unwrap(), Writer(dialect, 1).whole(10, &FOX));
    }
}

#[test]
fn a_role_beside_text_is_not_repeated() {
    let mut relay = broken_chat(&FOX);
    relay.resume(AssistantMessage);
    relay.play(SECOND.delta(json!({"role": "assistant", "content": " ran"})), WHOLE).unwrap();
    let heard = relay.heard();
    assert_eq!(
        (&*heard.text, heard.outline),
        ("The quick brown fox ran", vec!["assistant".into()])
    );
}

#[test]
fn white_space_that_was_trimmed_is_not_delivered_twice() {
    let first = ["if x:", "\n", "  "];
    assert_eq!(joined(&first, Partial, &["\n  ", "  y"]).unwrap(), "if x:\n    y");
    assert_eq!(joined(&first, Partial, &["\n", " ", " y"]).unwrap(), "if x:\n  y");
    assert_eq!(joined(&first, Partial, &["y"]).unwrap(), "if x:\n  y");
    assert_eq!(joined(&["a", "\u{2003}"], Partial, &["\u{2002}b"]).unwrap(), "a\u{2003}\u{2002}b");
}

#[test]
fn an_echo_is_dropped_and_a_mere_likeness_is_delivered() {
    let whole = Ok("The quick brown fox ran".to_owned());
    assert_eq!(joined(&FOX, Prefix, &["The quick brown fox", " ran"]), whole);
    assert_eq!(joined(&FOX, Partial, &["The qu", "ick brown fox r", "an"]), whole);
    assert_eq!(joined(&[" The quick"], Partial, &["The quick fox"]).unwrap(), " The quick fox");
    assert_eq!(joined(&["The end.\""], Partial, &["The", " next"]).unwrap(), "The end.\"The next");
    assert_eq!(joined(&["The end.\""], Partial, &["The", " e"]).unwrap(), "The end.\"The e");
}

#[test]
fn output_that_may_or_may_not_be_an_echo_is_not_delivered() {
    assert_eq!(joined(&["1"], Partial, &["1", "0"]), Err(Diverged));
    assert_eq!(joined(&["1"], Prefix, &["1", "0"]).unwrap(), "10");
    assert_eq!(joined(&["=-=-=-=-=-"], Partial, &["=-=-=-=-=-", "="]), Err(Diverged));
    let short = [" stone", " east"];
    assert_eq!(joined(&short, ContinueFinalMessage, &[" stone", " east", " a"]), Err(Diverged));
    assert_eq!(
        joined(&short, ContinueFinalMessage, &[" stone east", " a"]).unwrap(),
        " stone east a"
    );
    let story = ["Once upon a time there was", " a king"];
    assert_eq!(joined(&story, Partial, &[story[0], " a frog"]), Err(Diverged));
    assert_eq!(joined(&story, Partial, &[story[0]]), Err(Diverged));
}

#[test]
fn a_text_that_was_written_anew_is_counted_once() {
    let mut relay = broken_chat(&FOX[..3]);
    relay.resume(AssistantMessage);
    relay.play(SECOND.whole(13, &FOX), WHOLE).unwrap();
    assert_eq!((relay.heard().text, relay.heard().usage), (FOX.concat(), Some((10, 4))));
}

#[test]
fn a_replay_must_bring_the_same_text() {
    assert_eq!(joined(&FOX[..2], Replay, &["Th", "e quick br", "own"]).unwrap(), "The quick brown");
    assert_eq!(joined(&FOX[..2], Replay, &["The", " slow"]), Err(Diverged));
    assert_eq!(joined(&FOX[..2], Replay, &["The"]), Err(Diverged));
}

#[test]
fn a_sampled_request_is_replayed_only_with_a_seed_or_before_any_text() {
    let method = |dialect, members, tokens| {
        broken(dialect, &with(dialect, members), tokens).seam.method(Replay)
    };
    let sampled = Err(NotContinued::Sampled);
    assert_eq!(method(Api::Chat, json!({"temperature": 0.7}), &FOX), sampled);
    assert_eq!(method(Api::Chat, json!({"temperature": 0.7, "seed": -1}), &FOX), sampled);
    assert_eq!(method(Api::Ollama, json!({"options": {"temperature": 1}}), &FOX), sampled);
    assert_eq!(method(Api::Chat, json!({"temperature": 0.7, "seed": 4}), &FOX), Ok(Replay));
    assert_eq!(method(Api::Chat, json!({"temperature": 0}), &FOX), Ok(Replay));
    assert_eq!(method(Api::Chat, json!({"temperature": 0.7}), &[]), Ok(Replay));
}

#[test]
fn before_any_text_the_request_is_sent_again_as_it_was() {
    let mut relay = broken_chat(&[]);
    assert_eq!(relay.resume(ContinueFinalMessage), request(Api::Chat));
    let thought = |writer: Writer| writer.delta(json!({"reasoning_content": "Hm"}));
    relay.play(SECOND.opening(10) + &thought(SECOND) + &SECOND.tokens(&FOX), WHOLE).unwrap();
    let expected = FIRST.opening(10) + &thought(FIRST) + &FIRST.tokens(&FOX);
    assert_eq!(String::from_utf8(relay.out).unwrap(), expected);
}

#[test]
fn a_continuation_that_is_no_continuation_is_not_delivered() {
    for second in [
        SECOND.delta(json!({"reasoning_content": "The user wants"})),
        SECOND.delta(json!({"content": [{"type": "text", "text": "The"}]})),
        "data: [DONE]\n\n".into(),
        "data: {\"choices\":\n\n".into(),
        "Bad gateway\n".into(),
    ] {
        let mut relay = broken_chat(&FOX);
        relay.resume(AssistantMessage);
        assert_eq!(relay.play(&second, WHOLE), Err(Diverged), "{second}");
        assert_eq!(relay.out, FIRST.beginning(&FOX).as_bytes());
    }
}

#[test]
fn anthropic_blocks_stay_in_order() {
    let (first, second) = (Writer(Api::Anthropic, 1), Writer(Api::Anthropic, 2));
    let outline = |closed: bool, blocks: String| {
        let mut relay = broken(Api::Anthropic, &request(Api::Anthropic), &FOX);
        relay.play(if closed { first.block_stop(0) } else { String::new() }, WHOLE).unwrap();
        relay.resume(AssistantMessage);
        relay.play(second.message_start(14) + &blocks + &second.message_end(14, 1), WHOLE)?;
        Ok(relay.heard().outline.join(", ").replace("content_block_", ""))
    };
    let text = second.block_start(0, json!({"type": "text", "text": ""}));
    let tool =
        |index| second.block_start(index, json!({"type": "tool_use"})) + &second.block_stop(index);
    let plain = Ok("message_start, start 0, stop 0, stop, message_stop".to_owned());
    let with_tool =
        Ok("message_start, start 0, stop 0, start 1, stop 1, stop, message_stop".to_owned());
    for closed in [false, true] {
        assert_eq!(outline(closed, String::new()), plain);
        assert_eq!(outline(closed, tool(0)), with_tool);
        assert_eq!(outline(closed, text.clone() + &second.block_stop(0) + &tool(1)), with_tool);
    }
    assert_eq!(outline(true, text + &second.tokens(&[" ran"])), Err(Diverged));
}

#[test]
fn some_requests_are_never_continued() {
    use NotContinued::*;
    let own = json!([{"role": "user", "content": "Hi"}, {"content": "A", "role": "assistant"}]);
    for (dialect, members, why) in [
        (Api::Responses, json!({}), Dialect),
        (Api::Chat, json!({"response_format": {"type": "json_object"}}), StructuredOutput),
        (Api::Chat, json!({"guided_choice": ["a"]}), StructuredOutput),
        (Api::Chat, json!({"structured_outputs": {"regex": "a"}}), StructuredOutput),
        (Api::Chat, json!({"grammar": "root ::= a"}), StructuredOutput),
        (Api::Chat, json!({"json_schema": {}}), StructuredOutput),
        (Api::Ollama, json!({"format": "json"}), StructuredOutput),
        (Api::Anthropic, json!({"output_config": {"format": {}}}), StructuredOutput),
        (Api::Chat, json!({"tool_choice": "required"}), ToolCall),
        (Api::Chat, json!({"function_call": {"name": "f"}}), ToolCall),
        (Api::Anthropic, json!({"tool_choice": {"type": "any"}}), ToolCall),
        (Api::Chat, json!({"n": 2}), SeveralChoices),
        (Api::Completions, json!({"best_of": 2}), SeveralChoices),
        (Api::Completions, json!({"prompt": ["a", "b"]}), SeveralChoices),
        (Api::Completions, json!({"prompt": [[1], [2]]}), SeveralChoices),
        (Api::Chat, json!({"logprobs": true}), Logprobs),
        (Api::Completions, json!({"logprobs": 0}), Logprobs),
        (Api::Completions, json!({"echo": true}), Request),
        (Api::Completions, json!({"suffix": "}"}), Request),
        (Api::Chat, json!({"add_generation_prompt": false}), Request),
        (Api::Chat, json!({"stop": "x".repeat(300)}), Request),
        (Api::Chat, json!({"messages": own}), OwnPrefill),
        (Api::Chat, json!({"continue_final_message": true}), OwnPrefill),
    ] {
        let body = with(dialect, members).to_string();
        assert_eq!(Seam::new(&scan(dialect, [body.as_bytes()])).err(), Some(why), "{body}");
    }
    assert_eq!(Seam::new(&scan(Api::Chat, [&br#"{"model":"m""#[..]])).err(), Some(Request));

    let harmless = json!({
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"format": "x"}}}],
        "tool_choice": "auto", "n": 1, "logprobs": false, "top_logprobs": 0, "echo": false,
        "response_format": {"type": "text"}, "grammar": "", "guided_json": null, "stop": null,
        "messages": [own[0], own[1], own[0]],
    });
    assert_eq!(broken(Api::Chat, &with(Api::Chat, harmless), &FOX).seam.obstacle(), None);
}

#[test]
fn some_answers_are_never_continued() {
    use NotContinued::*;
    let anthropic = Writer(Api::Anthropic, 1);
    let ollama = |message| Writer(Api::Ollama, 1).chunk(json!({"message": message, "done": false}));
    let empty = json!({"content": "!", "reasoning": "", "tool_calls": [], "refusal": null, "annotations": []});
    for (dialect, more, why) in [
        (Api::Chat, FIRST.delta(empty), None),
        (Api::Chat, ": ping\n\n".into(), None),
        (Api::Chat, FIRST.delta(json!({"reasoning_content": "Hm"})), Some(Reasoning)),
        (Api::Chat, FIRST.tokens(&["<th", "ink>"]), Some(Reasoning)),
        (Api::Chat, FIRST.delta(json!({"tool_calls": [{"index": 0}]})), Some(ToolCall)),
        (Api::Chat, Writer(Api::Completions, 1).tokens(&FOX), Some(OtherOutput)),
        (Api::Chat, FIRST.tokens(&["</think>"]), Some(Reasoning)),
        (Api::Chat, FIRST.delta(json!({"refusal": "No"})), Some(OtherOutput)),
        (Api::Chat, FIRST.delta(json!({"audio": {"data": "AA"}})), Some(OtherOutput)),
        (Api::Chat, FIRST.tokens(&["HALF"]).replace("HALF", "\\ud83c"), Some(OtherOutput)),
        (Api::Chat, "data: {\"choices\":\n\n".into(), Some(OtherOutput)),
        (Api::Chat, FIRST.chunk(json!({"choices": [{"index": 1}]})), Some(SeveralChoices)),
        (Api::Chat, FIRST.tokens(&["x".repeat(1 << 20)]), Some(TooLong)),
        (Api::Chat, FIRST.tokens(&["\nUs"]), Some(StopSequence)),
        (Api::Chat, FIRST.tokens(&["\nUsh"]), None),
        (Api::Anthropic, anthropic.block_start(1, json!({"type": "text"})), Some(OtherOutput)),
        (Api::Anthropic, anthropic.block_start(1, json!({"type": "thinking"})), Some(Reasoning)),
        (Api::Anthropic, anthropic.block_start(1, json!({"type": "tool_use"})), Some(ToolCall)),
        (Api::Ollama, ollama(json!({"thinking": "Hm"})), Some(Reasoning)),
        (Api::Ollama, ollama(json!({"tool_calls": [{"function": {}}]})), Some(ToolCall)),
    ] {
        let mut relay = Relay::new(dialect, &with(dialect, json!({"stop": ["END", "\nUser:"]})));
        let stream = Writer(dialect, 1).beginning(&FOX) + &more;
        relay.play(&stream, WHOLE).unwrap();
        assert_eq!(relay.seam.obstacle(), why, "{more:.200}");
        assert!(relay.out == stream.as_bytes());
    }
}

#[test]
fn an_answer_that_has_used_up_its_cap_ends_with_length() {
    for (dialect, outline, usage) in [
        (Api::Chat, "assistant, length, done", None),
        (Api::Completions, "length, done", None),
        (Api::Anthropic, "message_start, start 0, stop 0, max_tokens, message_stop", Some((0, 4))),
        (Api::Ollama, "length", Some((0, 4))),
    ] {
        let mut relay = broken(dialect, &request(dialect), &FOX);
        let names = relay.heard().names;
        assert_eq!((relay.seam.ending(None), relay.seam.ending(Some(5))), (None, None));
        relay.out.extend(relay.seam.ending(Some(4)).unwrap());
        let heard = relay.heard();
        assert_eq!(heard.outline.join(", ").replace("content_block_", ""), outline);
        assert_eq!((heard.text, heard.names, heard.usage), (FOX.concat(), names, usage));
    }
}

#[test]
fn a_finished_answer_needs_only_its_end_marker() {
    let mut relay = broken_chat(&FOX);
    relay.play(FIRST.chunk(json!({"choices": [{"finish_reason": "stop"}]})), WHOLE).unwrap();
    assert_eq!(relay.seam.ending(None).unwrap(), b"data: [DONE]\n\n");
    relay.play("data: [DONE]\n\n", WHOLE).unwrap();
    assert_eq!(relay.seam.ending(None).unwrap(), b"");
}

#[test]
fn a_break_in_or_after_any_event_is_mended() {
    let tokens = ["Dear \"Zoë\"", ",", "\n\n", "  ", "水", "🌊\\", " ok\n", "\u{1}", "."];
    let tokens = tokens.map(String::from).to_vec();
    for dialect in DIALECTS {
        let stream = Writer(dialect, 1).whole(10, &tokens);
        // Only whole events reach the seam, so one cut inside each line stands for all.
        for cut in stream.match_indices('\n').flat_map(|(at, _)| [at - 3, at + 1]) {
            for (method, echoes) in
                [(AssistantMessage, false), (AssistantMessage, true), (Replay, false)]
            {
                let (tokens, breaks) = (tokens.clone(), vec![(cut, method)]);
                assert!(check_case(&Case {
                    dialect,
                    tokens,
                    breaks,
                    echoes,
                    piece: 1 + cut % 400
                }));
            }
        }
    }
}

#[test]
fn any_answer_survives_any_breaks_at_any_split() {
    let clear = (0..600).filter(|seed| {
        let rng = &mut Rng::with_seed(*seed);
        let tokens = (0..rng.usize(..14)).map(|_| generate::text(rng).chars().take(9).collect());
        let tokens: Vec<String> = tokens.filter(|token: &String| !token.is_empty()).collect();
        let breaks = (0..rng.usize(1..5)).map(|_| (rng.usize(..900), pick(rng, Continuation::ALL)));
        let breaks = breaks.collect();
        let (dialect, echoes, piece) = (pick(rng, &DIALECTS), rng.bool(), rng.usize(1..900));
        check_case(&Case { dialect, tokens, breaks, echoes, piece })
    });
    let clear = clear.count();
    assert!(clear > 520, "{clear}");
}

#[test]
fn damaged_streams_do_no_further_damage() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let dialect = pick(rng, &DIALECTS);
        let mut first = Writer(dialect, 1).beginning(&FOX[..2]).into_bytes();
        let mut second = Writer(dialect, 2).whole(12, &FOX[rng.usize(..3)..]).into_bytes();
        damage(if rng.bool() { &mut first } else { &mut second }, rng);
        check_any_streams(
            dialect,
            pick(rng, Continuation::ALL),
            [&first, &second],
            rng.usize(1..99),
        );
    }
}
