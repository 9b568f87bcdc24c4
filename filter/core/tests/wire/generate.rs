//! Seeded streams and requests, spelt in every way that JSON and server-sent events allow.

use fastrand::Rng;
use serde_json::{Value, json};
use tokenclock_core::wire::Api;

const CHARACTERS: &str = "aaabbc  01{}[]:,\"\\/\n\r\té水🌊";

pub fn pick<T: Clone>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())].clone()
}

pub fn text(rng: &mut Rng) -> String {
    let characters: Vec<_> = CHARACTERS.chars().collect();
    let len = pick(rng, &[0, 1, 2, 3, 5, 8, 8, 300]);
    (0..len).map(|_| pick(rng, &characters)).collect()
}

/// A value that means nothing, though it has the keys that matter elsewhere.
pub fn decoy(rng: &mut Rng, depth: u32) -> Value {
    let keys = ["content", "text", "delta", "error", "usage", "model", "stream", "max_tokens"];
    match rng.u32(..if depth == 0 { 3 } else { 5 }) {
        0 => pick(rng, &[Value::Null, json!(true), json!(-1.5e-7), json!(12)]),
        1 | 2 => text(rng).into(),
        3 => (0..rng.u32(..3)).map(|_| decoy(rng, depth - 1)).collect(),
        _ => (0..rng.u32(..3)).map(|_| (pick(rng, &keys), decoy(rng, depth - 1))).collect(),
    }
}

/// An event whose form comes from `form`, and whose text and numbers come from `rng`.
pub fn event(dialect: Api, form: &mut Rng, rng: &mut Rng) -> Value {
    let (text, pad, n, m) = (text(rng), text(rng), rng.u32(..2000), rng.u32(..50));
    let (index, reason) = (form.u32(..2), pick(form, &[None, None, None, Some("stop")]));
    let mut event = match dialect {
        Api::Chat | Api::Completions => {
            let call =
                json!({"function": {"name": pick(form, &[None, Some("f")]), "arguments": text}});
            let deltas = [
                json!({"role": "assistant", "content": null}),
                json!({"content": text}),
                json!({"content": text, "reasoning_content": pad}),
                json!({"reasoning": text, "reasoning_details": [{"text": text}]}),
                json!({"reasoning_details": [{"text": text}]}),
                json!({"refusal": text}),
                json!({"tool_calls": [call]}),
                json!({"content": [{"thinking": [{"text": text}]}, {"text": pad}]}),
            ];
            let choice = match dialect {
                Api::Chat => {
                    json!({"index": index, "delta": pick(form, &deltas), "finish_reason": reason})
                }
                _ => json!({"index": index, "text": text, "finish_reason": reason}),
            };
            let usage = json!({"prompt_tokens": n, "completion_tokens": m, "prompt_tokens_details": {"cached_tokens": m}});
            let usage = pick(form, &[None, None, Some(usage)]);
            json!({"choices": [choice], "created": n, "obfuscation": pad, "usage": usage})
        }
        Api::Responses => {
            let delta = pick(
                form,
                &["output_text", "refusal", "reasoning_summary_text", "function_call_arguments"],
            );
            let item = json!({"type": pick(form, &["message", "reasoning", "function_call"])});
            let usage = json!({"input_tokens": n, "output_tokens": m, "output_tokens_details": {"reasoning_tokens": m}});
            let delta = json!({"type": format!("response.{delta}.delta"), "delta": text, "sequence_number": n});
            let events = [
                json!({"type": "response.created", "response": {"instructions": text, "error": null}}),
                json!({"type": "response.output_item.added", "item": item}),
                json!({"type": "response.output_item.done", "item": item}),
                json!({"type": "response.output_text.done", "text": text}),
                json!({"type": "response.incomplete", "response": {"usage": usage}}),
            ];
            if form.bool() { delta } else { pick(form, &events) }
        }
        Api::Anthropic => {
            let key = pick(form, &["text", "thinking", "partial_json", "signature"]);
            let block = pick(form, &["text", "tool_use", "server_tool_use", "redacted_thinking"]);
            let usage =
                json!({"input_tokens": n, "cache_read_input_tokens": m, "output_tokens": 1});
            let events = [
                json!({"type": "ping"}),
                json!({"type": "message_start", "message": {"usage": usage}}),
                json!({"type": "content_block_start", "content_block": {"type": block}}),
                json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": m}}),
            ];
            let delta = json!({"type": "content_block_delta", "delta": {key: text}});
            if form.bool() { delta } else { pick(form, &events) }
        }
        Api::Gemini => {
            let parts = [
                json!({"text": text}),
                json!({"text": text, "thought": true}),
                json!({"functionCall": {"name": "f", "args": {"text": pad}}}),
                json!({"inlineData": {"data": pad}}),
            ];
            let parts: Value = (0..form.u32(..3)).map(|_| pick(form, &parts)).collect();
            let usage =
                json!({"promptTokenCount": n, "candidatesTokenCount": m, "thoughtsTokenCount": n});
            let candidate =
                json!({"content": {"parts": parts}, "index": index, "finishReason": reason});
            json!({"candidates": [candidate], "usageMetadata": pick(form, &[None, Some(usage)])})
        }
        Api::Ollama => {
            let events = [
                json!({"done": false, "created_at": pad, "message": {"content": text}}),
                json!({"done": false, "message": {"content": "", "thinking": text}}),
                json!({"done": false, "message": {"tool_calls": [{"function": {"name": "f"}}]}}),
                json!({"done": false, "response": text}),
                json!({"done": true, "prompt_eval_count": n, "eval_count": m}),
            ];
            pick(form, &events)
        }
        Api::Tgi => {
            let details = reason.map(|_| json!({"generated_tokens": m, "input_length": n}));
            let token = json!({"text": text, "special": form.u32(..4) == 0});
            json!({"token": token, "generated_text": reason, "details": details})
        }
        Api::Cohere => {
            let message = |kind, it: Value| json!({"type": kind, "delta": {"message": it}});
            let call = json!({"function": {"name": "f", "arguments": text}});
            let usage = json!({"tokens": {"input_tokens": n, "output_tokens": m}});
            let events = [
                message("content-delta", json!({"content": {"text": text}})),
                message("content-delta", json!({"content": {"thinking": text}})),
                message("tool-plan-delta", json!({"tool_plan": text})),
                message("tool-call-start", json!({"tool_calls": call})),
                json!({"type": "message-end", "delta": {"finish_reason": "COMPLETE", "usage": usage}}),
            ];
            pick(form, &events)
        }
        Api::Interactions => {
            let step = json!({"type": pick(form, &["thought", "model_output", "function_call"])});
            let usage = json!({"total_input_tokens": n, "total_output_tokens": m, "total_thought_tokens": m});
            let events = [
                json!({"event_type": "step.start", "step": step}),
                json!({"event_type": "step.delta", "delta": {"text": text}, "event_id": pad}),
                json!({"event_type": "step.delta", "delta": {"content": {"text": text}}}),
                json!({"event_type": "interaction.completed", "interaction": {"usage": usage}}),
            ];
            pick(form, &events)
        }
        _ => panic!("{dialect} has no events in text"),
    };
    event["extra"] = decoy(form, 3);
    event
}

/// JSON with its keys in any order, any white space from `spaces`, and needless escapes.
pub fn spell(value: &Value, spaces: &[&str], rng: &mut Rng) -> String {
    let (before, after, escapes) = (pick(rng, spaces), pick(rng, spaces), rng.u32(..8) == 0);
    let spelt = match value {
        Value::String(text) if escapes => {
            let units: String = text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
            format!("\"{units}\"")
        }
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| spell(item, spaces, rng)).collect();
            format!("[{}{after}]", items.join(","))
        }
        Value::Object(members) => {
            let member = |(key, value): (&String, &Value)| {
                format!(
                    "{}:{}",
                    spell(&key.as_str().into(), spaces, rng),
                    spell(value, spaces, rng)
                )
            };
            let mut members: Vec<_> = members.iter().map(member).collect();
            rng.shuffle(&mut members);
            format!("{{{}{after}}}", members.join(","))
        }
        plain => plain.to_string(),
    };
    format!("{before}{spelt}{after}")
}

/// A stream in which, as in real ones, most events have the form of the one before.
pub fn stream(dialect: Api, content_type: &str, rng: &mut Rng) -> Vec<u8> {
    let line_end = pick(rng, &["\n", "\n", "\r\n", "\r"]);
    let spaces: &[&str] = match rng.u32(..3) {
        0 if !content_type.contains("ndjson") => &["", "", "", " ", "\n"],
        1 => &["", "", "", " ", "\t"],
        _ => &[""],
    };
    let mut form_seed = rng.u64(..);
    let events = (0..rng.u32(1..10)).map(|_| {
        if rng.u32(..3) == 0 {
            form_seed = rng.u64(..);
        }
        let form = &mut Rng::with_seed(form_seed);
        let data = spell(&event(dialect, form, rng), spaces, form);
        if !content_type.contains("event-stream") {
            return data;
        }
        let field = pick(form, &["data: ", "data:"]);
        let before =
            pick(form, &["", "", "event: message\n", ": note\n", "id: 7\n", "\n", ":\n\n"]);
        let data = data.replace('\n', &format!("\n{field}"));
        format!("{before}{field}{data}\n\n").replace('\n', line_end)
    });
    let events: Vec<_> = events.collect();
    let body = match content_type {
        "application/json" => format!("[{}\n]", events.join("\n,\r\n")),
        "application/x-ndjson" => events.join("\n") + pick(rng, &["", "\n", "\r\n"]),
        _ => pick(rng, &["", "", "\u{feff}"]).to_owned() + &events.concat(),
    };
    body.into_bytes()
}

/// Changes, drops or copies a few bytes.
pub fn damage(body: &mut Vec<u8>, rng: &mut Rng) {
    for _ in 0..rng.u32(1..4) {
        let at = rng.usize(..=body.len());
        let end = rng.usize(at..=body.len().min(at + 12));
        let bytes = match rng.u32(..3) {
            0 => vec![pick(rng, b"\"\\{}[]:,\r\n 0e\xff")],
            1 => body[at..end].repeat(2),
            _ => Vec::new(),
        };
        body.splice(at..end, bytes);
    }
}
