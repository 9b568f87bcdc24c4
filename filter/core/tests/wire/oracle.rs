//! A plain reading of a whole body with serde_json, which shares no code with the reader.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokenclock_core::wire::{Api, Usage};

use super::frames;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Expected {
    /// Events that have output.
    pub tokens: u32,
    pub text_bytes: usize,
    pub visible: bool,
    pub ended: bool,
    pub failed: bool,
    pub usage: Usage,
    pub tool_calls: u32,
}

/// The data of each event, by the HTML standard's rules.
pub fn sse_data(body: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(body).replace("\r\n", "\n").replace('\r', "\n");
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    let (mut events, mut data) = (Vec::new(), Vec::new());
    for line in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        let (field, value) = line.split_once(':').unwrap_or((line, ""));
        if field == "data" {
            data.push(value.strip_prefix(' ').unwrap_or(value));
        } else if line.is_empty() && !data.is_empty() {
            events.push(std::mem::take(&mut data).join("\n"));
        }
    }
    events
}

pub fn expect(dialect: Api, content_type: &str, body: &[u8]) -> Expected {
    let parse = |data: &str| serde_json::from_str(data).unwrap_or_else(|_| Value::from(data));
    let text = String::from_utf8_lossy(body);
    let mut tally = Tally::default();
    let events = if content_type.starts_with("text/event-stream") {
        sse_data(body).iter().map(|data| parse(data)).collect()
    } else if content_type == frames::CONTENT_TYPE {
        frames::decode(body).into_iter().map(|(name, data)| json!({name: data})).collect()
    } else if content_type.contains("ndjson") {
        text.lines().map(parse).collect()
    } else {
        tally.expected.ended = true;
        match parse(&text) {
            Value::Array(events) => events,
            whole => vec![whole],
        }
    };
    for event in &events {
        tally.has_output = false;
        tally.expected.ended |= event == "[DONE]";
        tally.expected.failed |= !event["error"].is_null() || event["type"] == "error";
        match dialect {
            Api::Chat | Api::Completions => tally.chat(event),
            Api::Responses => tally.responses(event),
            Api::Anthropic => tally.anthropic(event),
            Api::Gemini => tally.gemini(event),
            Api::Ollama => tally.ollama(event),
            Api::Tgi => tally.tgi(event),
            Api::Bedrock => tally.bedrock(event),
            Api::Cohere => tally.cohere(event),
            Api::Interactions => tally.interactions(event),
            _ => panic!("a stream in {dialect} has no events"),
        }
        tally.expected.tokens += u32::from(tally.has_output);
    }
    tally.conclude()
}

#[derive(Default)]
struct Tally {
    expected: Expected,
    has_output: bool,
    finished: BTreeMap<u64, bool>,
    /// The last value of each usage field, by its own name.
    reported: BTreeMap<String, f64>,
}

fn each(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

impl Tally {
    fn output(&mut self, value: &Value, visible: bool) {
        let len = text(value).len();
        self.has_output |= len > 0;
        self.expected.visible |= len > 0 && visible;
        self.expected.text_bytes += len;
    }

    fn tool_call_if(&mut self, is_call: bool) {
        self.has_output |= is_call;
        self.expected.tool_calls += u32::from(is_call);
    }

    fn choice(&mut self, index: &Value, reason: &Value) {
        *self.finished.entry(index.as_u64().unwrap_or(0)).or_default() |= !text(reason).is_empty();
    }

    fn report(&mut self, fields: &Value) {
        for (name, value) in fields.as_object().into_iter().flatten() {
            if name.ends_with("_tokens_details") {
                self.report(value);
            } else if let Some(number) = value.as_f64() {
                self.reported.insert(name.clone(), number);
            }
        }
    }

    fn chat(&mut self, event: &Value) {
        for choice in each(&event["choices"]) {
            let delta = &choice["delta"];
            for said in [&choice["text"], &delta["content"], &delta["refusal"]] {
                self.output(said, true);
            }
            for part in each(&delta["content"]) {
                self.output(&part["text"], true);
                each(&part["thinking"]).for_each(|thought| self.output(&thought["text"], false));
            }
            self.output(&delta["reasoning"], false);
            self.output(&delta["reasoning_content"], false);
            for call in each(&delta["tool_calls"]) {
                self.tool_call_if(!text(&call["function"]["name"]).is_empty());
                self.output(&call["function"]["arguments"], false);
            }
            if text(&delta["reasoning"]).is_empty() {
                for detail in each(&delta["reasoning_details"]) {
                    self.output(&detail["text"], false);
                    self.output(&detail["summary"], false);
                }
            }
            self.choice(&choice["index"], &choice["finish_reason"]);
        }
        for fields in ["/usage", "/x_groq/usage", "/timings"] {
            self.report(event.pointer(fields).unwrap_or(&Value::Null));
        }
        self.report(&json!({"prompt_ms": event["metrics"]["time_to_first_token_ms"]}));
    }

    fn responses(&mut self, event: &Value) {
        match text(&event["type"]) {
            "response.output_text.delta" | "response.refusal.delta" => {
                self.output(&event["delta"], true);
            }
            kind if kind.ends_with(".delta") => self.output(&event["delta"], false),
            "response.output_item.added" => {
                self.tool_call_if(text(&event["item"]["type"]).ends_with("_call"));
            }
            "response.completed" | "response.incomplete" => self.expected.ended = true,
            "response.failed" => self.expected.failed = true,
            _ => {}
        }
        self.report(&event["response"]["usage"]);
        self.report(&json!({"prompt_ms": event["response"]["metrics"]["time_to_first_token_ms"]}));
    }

    fn anthropic(&mut self, event: &Value) {
        let (delta, block) = (&event["delta"], text(&event["content_block"]["type"]));
        self.output(&delta["text"], true);
        self.output(&delta["thinking"], false);
        self.output(&delta["partial_json"], false);
        self.tool_call_if(["tool_use", "server_tool_use", "mcp_tool_use"].contains(&block));
        self.has_output |= block == "redacted_thinking";
        self.expected.ended |= event["type"] == "message_stop" || delta["stop_reason"].is_string();
        let mut opening_usage = event["message"]["usage"].clone();
        opening_usage.as_object_mut().map(|fields| fields.remove("output_tokens"));
        self.report(&opening_usage);
        self.report(&event["usage"]);
        // Each compaction or advisor is a run of a model, which the counts above leave out.
        let runs = &event["usage"]["iterations"];
        let counts = [
            "input_tokens",
            "output_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
        ];
        for name in counts {
            let sum = each(runs).filter_map(|run| run[name].as_u64()).reduce(|a, b| a + b);
            self.report(&json!({name: sum}));
        }
    }

    fn gemini(&mut self, event: &Value) {
        for candidate in each(&event["candidates"]) {
            for part in each(&candidate["content"]["parts"]) {
                self.output(&part["text"], part["thought"] != true);
                self.tool_call_if(part["functionCall"]["name"].is_string());
                self.tool_call_if(part["toolCall"].is_object());
                let others = [
                    "functionCall",
                    "toolResponse",
                    "executableCode",
                    "codeExecutionResult",
                    "inlineData",
                ];
                self.has_output |= others.iter().any(|key| part[key].is_object());
            }
            self.choice(&candidate["index"], &candidate["finishReason"]);
        }
        if event["usageMetadata"]["totalTokenCount"].is_number() {
            self.reported.clear();
        }
        self.report(&event["usageMetadata"]);
    }

    fn ollama(&mut self, event: &Value) {
        let message = &event["message"];
        self.output(&message["content"], true);
        self.output(&event["response"], true);
        self.output(&message["thinking"], false);
        self.output(&event["thinking"], false);
        each(&message["tool_calls"]).for_each(|_| self.tool_call_if(true));
        self.expected.ended |= event["done"] == true;
        self.report(event);
    }

    fn tgi(&mut self, event: &Value) {
        if event["token"]["special"] == false {
            self.output(&event["token"]["text"], true);
        }
        self.expected.ended |= event["generated_text"].is_string();
        self.report(&event["details"]);
    }

    /// Each event is under the name that its frame gives it. Of the chunks, it knows only Titan's.
    fn bedrock(&mut self, event: &Value) {
        let chunk = STANDARD.decode(text(&event["chunk"]["bytes"])).unwrap();
        let titan: Value = serde_json::from_slice(&chunk).unwrap_or_default();
        self.output(&titan["outputText"], true);
        self.expected.ended |= titan["amazon-bedrock-guardrailAction"] == "INTERVENED";
        self.report(&json!({"inputTokens": titan["inputTextTokenCount"]}));
        self.report(&json!({"outputTokens": titan["totalOutputTextTokenCount"]}));

        let delta = &event["contentBlockDelta"]["delta"];
        self.output(&delta["text"], true);
        self.output(&delta["reasoningContent"]["text"], false);
        self.output(&delta["toolUse"]["input"], false);
        self.has_output |= delta["reasoningContent"]["redactedContent"].is_string();
        self.tool_call_if(event["contentBlockStart"]["start"]["toolUse"].is_object());
        self.expected.ended |= event["messageStop"].is_object();
        self.report(&event["metadata"]["usage"]);
    }

    fn cohere(&mut self, event: &Value) {
        let (delta, message) = (&event["delta"], &event["delta"]["message"]);
        self.output(&message["content"]["text"], true);
        self.output(&message["content"]["thinking"], false);
        self.output(&message["tool_plan"], false);
        self.output(&message["tool_calls"]["function"]["arguments"], false);
        self.tool_call_if(event["type"] == "tool-call-start");
        self.expected.ended |= delta["finish_reason"].is_string();
        self.report(&delta["usage"]);
        self.report(&delta["usage"]["tokens"]);
    }

    fn interactions(&mut self, event: &Value) {
        self.output(&event["delta"]["text"], true);
        self.output(&event["delta"]["content"]["text"], false);
        self.output(&event["delta"]["arguments"], false);
        self.tool_call_if(text(&event["step"]["type"]).ends_with("_call"));
        self.expected.ended |= event["event_type"] == "interaction.completed";
        self.report(&event["interaction"]["usage"]);
    }

    fn conclude(self) -> Expected {
        let get = |name: &str| self.reported.get(name).copied();
        // The first of these sums, such as `a+b`, that has any term reported.
        let first = |sums: &str| {
            let sum = |sum: &str| sum.split('+').filter_map(get).reduce(|a, b| a + b);
            sums.split_whitespace().find_map(sum).map(|sum| sum as u64)
        };
        let mut usage = Usage {
            input: first(
                "prompt_tokens input_tokens+cache_read_input_tokens+cache_creation_input_tokens
                 promptTokenCount+toolUsePromptTokenCount prompt_eval_count input_length
                 inputTokens+cacheReadInputTokens+cacheWriteInputTokens
                 total_input_tokens+total_tool_use_tokens prompt_n+cache_n",
            ),
            output: first(
                "completion_tokens output_tokens candidatesTokenCount+thoughtsTokenCount
                 eval_count generated_tokens outputTokens total_output_tokens+total_thought_tokens
                 predicted_n",
            ),
            cached: first(
                "cached_tokens prompt_cache_hit_tokens cache_read_input_tokens
                 cachedContentTokenCount cacheReadInputTokens total_cached_tokens cache_n",
            ),
            reasoning: first(
                "reasoning_tokens thinking_tokens thoughtsTokenCount total_thought_tokens",
            ),
            prefill_ms: get("prompt_ms").or(get("prompt_eval_duration").map(|nanos| nanos / 1e6)),
        };
        // Where the figures cannot be read as OpenAI defines them, they are Grok's.
        let with_reasoning = first("prompt_tokens+completion_tokens+reasoning_tokens");
        if get("completion_tokens").is_some() && first("total_tokens") == with_reasoning {
            usage.output = first("completion_tokens+reasoning_tokens");
        }
        if let (Some(input), Some(cached)) = (usage.input, first("cached_tokens"))
            && cached > input
        {
            usage.input = Some(input + cached);
        }
        let all_finished = !self.finished.is_empty() && self.finished.values().all(|done| *done);
        let ended = self.expected.ended || self.expected.failed || all_finished;
        Expected { ended, usage, ..self.expected }
    }
}
