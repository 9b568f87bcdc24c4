//! A relay around the seam, with a backend and a client that know only serde_json. The tests and
//! the fuzz target both use it.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tokenclock_core::names::Continuation;
use tokenclock_core::wire::{
    Api, Diverged, RequestFacts, Seam, Splitter, StreamReader, Unit, apply_edits,
};

use crate::invariants::scan;

pub const DIALECTS: [Api; 4] = [Api::Chat, Api::Completions, Api::Anthropic, Api::Ollama];
pub const PROMPT: &str = "Say \"it\":";
pub const INPUT_TOKENS: u64 = 10;

pub fn request(dialect: Api) -> Value {
    let messages = json!([{"role": "user", "content": PROMPT}]);
    match dialect {
        Api::Completions => json!({"model": "m", "prompt": PROMPT, "max_tokens": 5000}),
        Api::Ollama => {
            json!({"model": "m", "messages": messages, "options": {"num_predict": 5000}})
        }
        _ => json!({"model": "m", "messages": messages, "max_tokens": 5000}),
    }
}

pub struct Relay {
    pub seam: Seam,
    /// What the client has got.
    pub out: Vec<u8>,
    dialect: Api,
    body: Vec<u8>,
    facts: RequestFacts,
}

impl Relay {
    pub fn new(dialect: Api, body: &Value) -> Self {
        let body = body.to_string().into_bytes();
        let facts = scan(dialect, [&body[..]]);
        Self { seam: Seam::new(&facts).unwrap(), out: Vec::new(), dialect, body, facts }
    }

    /// Plays one attempt's stream, in pieces of this size, up to its end or its first error.
    pub fn play(&mut self, stream: impl AsRef<[u8]>, piece: usize) -> Result<(), Diverged> {
        let lines = self.dialect == Api::Ollama;
        let content_type = if lines { "application/x-ndjson" } else { "text/event-stream" };
        let mut reader = StreamReader::new(self.dialect, true, Some(content_type), None);
        reader.note_units();
        let (mut splitter, mut result, mut has_failed) = (Splitter::default(), Ok(()), false);
        for chunk in stream.as_ref().chunks(piece.max(1)) {
            reader.read(chunk);
            splitter.split(&reader, chunk, &mut |event, unit| {
                has_failed |= *unit == Unit::Error;
                if !has_failed && result.is_ok() {
                    result = self.seam.pass(event, unit, &mut self.out);
                }
            });
        }
        result
    }

    /// The next attempt's request.
    pub fn resume(&mut self, method: Continuation) -> Value {
        self.resume_with(method, None, None, None)
    }

    pub fn resume_with(
        &mut self,
        method: Continuation,
        model: Option<&str>,
        rule_cap: Option<u64>,
        cap_field: Option<&str>,
    ) -> Value {
        let edits = self.seam.resume(method, &self.facts, model, rule_cap, cap_field);
        assert!(edits.is_sorted_by(|a, b| a.range.end <= b.range.start), "{edits:?}");
        serde_json::from_slice(&apply_edits(&self.body, &edits)).unwrap()
    }

    pub fn heard(&self) -> Heard {
        hear(self.dialect, &self.out)
    }
}

/// Writes the events of one attempt. Its number shows in its id, time and model.
#[derive(Clone, Copy)]
pub struct Writer(pub Api, pub u64);

impl Writer {
    pub fn frame(self, data: &Value) -> String {
        match self.0 {
            Api::Ollama => format!("{data}\n"),
            Api::Anthropic => {
                format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap())
            }
            _ => format!("data: {data}\n\n"),
        }
    }

    pub fn chunk(self, mut data: Value) -> String {
        data["model"] = format!("m{}", self.1).into();
        if self.0 == Api::Ollama {
            data["created_at"] = format!("t{}", self.1).into();
        } else {
            (data["id"], data["created"]) = (format!("id{}", self.1).into(), self.1.into());
        }
        self.frame(&data)
    }

    pub fn delta(self, delta: Value) -> String {
        self.chunk(json!({"choices": [{"index": 0, "delta": delta, "finish_reason": null}]}))
    }

    pub fn opening(self, input: u64) -> String {
        match self.0 {
            Api::Chat => self.delta(json!({"role": "assistant", "content": ""})),
            Api::Anthropic => {
                self.message_start(input)
                    + &self.block_start(0, json!({"type": "text", "text": ""}))
            }
            _ => String::new(),
        }
    }

    pub fn message_start(self, input: u64) -> String {
        let usage = json!({"input_tokens": input, "output_tokens": 1});
        let message = json!({"id": format!("id{}", self.1), "usage": usage});
        self.frame(&json!({"type": "message_start", "message": message}))
    }

    pub fn block_start(self, index: u64, block: Value) -> String {
        self.frame(&json!({"type": "content_block_start", "index": index, "content_block": block}))
    }

    pub fn block_stop(self, index: u64) -> String {
        self.frame(&json!({"type": "content_block_stop", "index": index}))
    }

    pub fn tokens(self, tokens: &[impl AsRef<str>]) -> String {
        let token = |text: &str| match self.0 {
            Api::Chat => self.delta(json!({"content": text})),
            Api::Completions => self.chunk(json!({"choices": [{"index": 0, "text": text}]})),
            Api::Ollama => self
                .chunk(json!({"message": {"role": "assistant", "content": text}, "done": false})),
            _ => {
                let delta = json!({"type": "text_delta", "text": text});
                self.frame(&json!({"type": "content_block_delta", "index": 0, "delta": delta}))
            }
        };
        tokens.iter().map(|text| token(text.as_ref())).collect()
    }

    pub fn message_end(self, input: u64, output: u64) -> String {
        let usage = json!({"input_tokens": input, "output_tokens": output});
        let delta = json!({"stop_reason": "stop"});
        self.frame(&json!({"type": "message_delta", "delta": delta, "usage": usage}))
            + &self.frame(&json!({"type": "message_stop"}))
    }

    pub fn end(self, input: u64, output: u64) -> String {
        match self.0 {
            Api::Anthropic => self.block_stop(0) + &self.message_end(input, output),
            Api::Ollama => self.chunk(json!({
                "message": {"role": "assistant", "content": ""},
                "done": true, "done_reason": "stop", "prompt_eval_count": input, "eval_count": output,
            })),
            _ => {
                let usage = json!({
                    "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output,
                });
                self.chunk(json!({"choices": [{"index": 0, "finish_reason": "stop"}]}))
                    + &self.chunk(json!({"choices": [], "usage": usage}))
                    + "data: [DONE]\n\n"
            }
        }
    }

    pub fn beginning(self, tokens: &[impl AsRef<str>]) -> String {
        self.opening(INPUT_TOKENS) + &self.tokens(tokens)
    }

    pub fn whole(self, input: u64, tokens: &[impl AsRef<str>]) -> String {
        self.opening(input) + &self.tokens(tokens) + &self.end(input, tokens.len() as u64)
    }
}

/// What a client makes of a stream.
#[derive(Debug, Default, PartialEq)]
pub struct Heard {
    pub text: String,
    /// Each different id, time and model.
    pub names: BTreeSet<String>,
    /// A word for each event that is not text: `role`, `stop`, `message_start` and so on.
    pub outline: Vec<String>,
    /// Input and output tokens.
    pub usage: Option<(u64, u64)>,
}

fn payloads(dialect: Api, stream: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines = stream.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty());
    lines.filter_map(move |line| match dialect {
        Api::Ollama => Some(line),
        _ => line.strip_prefix(b"data: "),
    })
}

pub fn hear(dialect: Api, stream: &[u8]) -> Heard {
    let mut heard = Heard::default();
    for data in payloads(dialect, stream) {
        if data == b"[DONE]" {
            heard.outline.push("done".into());
            continue;
        }
        let event: Value = serde_json::from_slice(data).unwrap();
        let all = |places: &[&str]| -> Vec<&Value> {
            places.iter().filter_map(|at| event.pointer(at)).filter(|it| !it.is_null()).collect()
        };
        let texts = [
            "/choices/0/delta/content",
            "/choices/0/text",
            "/delta/text",
            "/message/content",
            "/response",
        ];
        heard.text.extend(all(&texts).iter().map(|text| text.as_str().unwrap()));
        let names = all(&["/id", "/created", "/created_at", "/model", "/message/id"]);
        heard.names.extend(names.iter().map(|name| name.to_string()));
        let words = [
            "/choices/0/delta/role",
            "/choices/0/finish_reason",
            "/done_reason",
            "/type",
            "/delta/stop_reason",
        ];
        for word in all(&words).iter().map(|word| word.as_str().unwrap()) {
            match word {
                "content_block_delta" | "message_delta" => {}
                _ if event["index"].is_u64() => {
                    heard.outline.push(format!("{word} {}", event["index"]))
                }
                _ => heard.outline.push(word.into()),
            }
        }
        let input = all(&["/usage/prompt_tokens", "/usage/input_tokens", "/prompt_eval_count"]);
        let output = all(&["/usage/completion_tokens", "/usage/output_tokens", "/eval_count"]);
        if let Some(output) = output.first().and_then(|output| output.as_u64()) {
            let input = input.first().and_then(|input| input.as_u64()).unwrap_or(0);
            assert!(event["usage"]["total_tokens"].as_u64().is_none_or(|it| it == input + output));
            heard.usage = Some((input, output));
        }
    }
    heard
}

/// The text so far that a request carries.
fn prefill_of(request: &Value) -> &str {
    match request["prompt"].as_str() {
        Some(prompt) => prompt.strip_prefix(PROMPT).unwrap(),
        None => request["messages"][1]["content"].as_str().unwrap_or(""),
    }
}

/// One answer, and what befalls it.
#[derive(Debug)]
pub struct Case {
    pub dialect: Api,
    pub tokens: Vec<String>,
    /// For each break, how many bytes of the stream came, and the next backend's method.
    pub breaks: Vec<(usize, Continuation)>,
    /// Whether a backend sends a message's prefill back before it goes on.
    pub echoes: bool,
    pub piece: usize,
}

/// Wherever the breaks fall and however the bytes are split, the client hears the unbroken answer.
/// Says whether the case was clear enough for that to be required.
pub fn check_case(case: &Case) -> bool {
    let Case { dialect, ref tokens, ref breaks, echoes, piece } = *case;
    let (text, echoes) = (tokens.concat(), echoes && dialect != Api::Completions);
    let mut relay = Relay::new(dialect, &request(dialect));
    let (mut sent, mut usage) = (request(dialect), None);
    // If the first attempt has delivered nothing, the answer bears a later one's names.
    let mut first = None;
    // A token of white space that is not ASCII is trimmed, but counts as a word.
    let mut is_counted = !text.chars().any(|it| it.is_whitespace() && !it.is_ascii_whitespace());
    let mut was_held = false;
    for number in 1.. {
        let prefill = prefill_of(&sent);
        let rest = text.strip_prefix(prefill).expect("the prefill is the answer's beginning");
        assert_eq!(prefill, prefill.trim_end(), "{case:?}");
        let begins_alike = |chars: usize| {
            [prefill, prefill.trim_ascii_start()].iter().any(|text| {
                !text.is_empty() && rest.starts_with(&text.chars().take(chars).collect::<String>())
            })
        };
        let seems_echo = begins_alike(6);
        // Tokens that were held back go out as one event, which blurs their count at a later break.
        is_counted &= !was_held;
        was_held |= begins_alike(1);
        let (mut left, mut written, mut new) = (prefill.len(), 0, Vec::new());
        for token in tokens {
            written += u64::from(left > 0);
            new.extend(token.get(left..).filter(|it| !it.is_empty()));
            left = left.saturating_sub(token.len());
        }
        let (writer, input) = (Writer(dialect, number), INPUT_TOKENS + written);
        let echo = if echoes && written > 0 { writer.tokens(&[prefill]) } else { String::new() };
        let stream = writer.opening(input)
            + &echo
            + &writer.tokens(&new)
            + &writer.end(input, new.len() as u64);
        let next = breaks.get(number as usize - 1).filter(|(cut, _)| *cut < stream.len());
        let played = relay.play(&stream.as_bytes()[..next.map_or(stream.len(), |it| it.0)], piece);
        if !echoes && seems_echo && dialect != Api::Completions {
            return false;
        }
        assert!(text.starts_with(&relay.heard().text), "{case:?}");
        if played.is_err() {
            let head = (1..=4).rev().find_map(|len| prefill.get(..len)).unwrap().as_bytes();
            let recurs = prefill.as_bytes()[1..].windows(head.len()).any(|it| it == head);
            assert!(echoes && (prefill.len() < 8 || recurs), "{case:?}");
            return false;
        }
        first = first.or((!relay.out.is_empty()).then_some(number));
        let Some((_, method)) = next else {
            usage = Some((INPUT_TOKENS, written + new.len() as u64));
            break;
        };
        if let Some(ending) = relay.seam.ending(None) {
            relay.out.extend(ending);
            break;
        }
        if relay.seam.obstacle().is_some() {
            assert!(text.contains("think>"), "{case:?}");
            return false;
        }
        sent = relay.resume(relay.seam.method(*method).unwrap());
    }
    let heard = relay.heard();
    let unbroken = hear(dialect, Writer(dialect, first.unwrap()).whole(0, tokens).as_bytes());
    assert_eq!(heard, Heard { usage: heard.usage, ..unbroken }, "{case:?}");
    let total = |usage: Option<(u64, u64)>| usage.map(|(input, output)| input + output);
    if usage.is_some() && is_counted {
        assert_eq!(heard.usage, usage, "{case:?}");
    } else if usage.is_some() {
        assert!(total(heard.usage) >= total(usage), "{heard:?} from {case:?}");
    }
    true
}

/// Whatever two attempts send, the first passes unchanged, the next request is JSON, the split
/// changes nothing, and events that were JSON stay JSON.
pub fn check_any_streams(dialect: Api, method: Continuation, streams: [&[u8]; 2], piece: usize) {
    let is_json = |stream: &[u8]| {
        payloads(dialect, stream)
            .all(|data| data == b"[DONE]" || serde_json::from_slice::<Value>(data).is_ok())
    };
    let [whole, split] = [usize::MAX, piece].map(|piece| {
        let mut relay = Relay::new(dialect, &request(dialect));
        assert_eq!(relay.play(streams[0], piece), Ok(()));
        assert!(streams[0].starts_with(&relay.out));
        if relay.seam.ending(Some(3)).is_some() || relay.seam.obstacle().is_some() {
            return None;
        }
        let sent = relay.resume(method);
        let before = relay.out.len();
        _ = relay.play(streams[1], piece);
        assert!(
            !is_json(streams[1]) || is_json(&relay.out[before..]),
            "{}",
            relay.out.escape_ascii()
        );
        Some(sent)
    });
    if let (Some(whole), Some(split)) = (whole, split) {
        assert_eq!(whole, split, "{}", streams[0].escape_ascii());
    }
}
