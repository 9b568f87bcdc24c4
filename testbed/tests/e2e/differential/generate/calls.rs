//! LLM calls in each dialect, and what a working server answers.

use fastrand::Rng;
use hyper::Method;

use super::super::case::{Case, Kind, Message};
use super::streams::{self, Stream};
use super::{any_text, one_in, pick};

/// In the JSON of an [`Api`], `TEXT` stands for the prompt or the answer.
struct Api {
    /// With `"stream"` in the body, or else those that stream.
    paths: &'static [&'static str],
    /// Where the path decides, those that do not stream.
    whole_paths: &'static [&'static str],
    /// The members of every request, and some that it may have.
    members: &'static [&'static str],
    options: &'static [&'static str],
    stream: Stream,
    whole: &'static str,
}

const MODEL: &str = r#""model":"small""#;
const MESSAGES: &str = r#""messages":[{"role":"user","content":"TEXT"}]"#;
const TOOLS: &str = r#""tools":[{"type":"function","function":{"name":"look_up","parameters":{"type":"object","properties":{"stream":{"type":"boolean"}}}}}]"#;
const CONTENTS: &str = r#""contents":[{"role":"user","parts":[{"text":"TEXT"}]}]"#;

const CHAT: Api = Api {
    paths: &[
        "/v1/chat/completions",
        "/chat/completions",
        "/v1/chat/completions/",
        "/openai/deployments/small/chat/completions?api-version=2024-10-21",
    ],
    whole_paths: &[],
    members: &[MODEL, MESSAGES],
    options: &[TOOLS, r#""max_tokens":64"#, r#""reasoning_effort":"low""#, r#""user":null"#],
    stream: streams::CHAT,
    whole: r#"{"id":"cmpl-1","object":"chat.completion","choices":[{"index":0,"message":{"role":"assistant","content":"TEXT"},"finish_reason":"stop"}],"usage":{"prompt_tokens":12,"completion_tokens":3}}"#,
};

const GEMINI: Api = Api {
    paths: &["/v1beta/models/small:streamGenerateContent?alt=sse"],
    whole_paths: &["/v1beta/models/small:generateContent", "/v1/models/small%3AgenerateContent"],
    members: &[CONTENTS],
    options: &[r#""generationConfig":{"maxOutputTokens":64}"#],
    stream: streams::GEMINI,
    whole: r#"{"candidates":[{"content":{"role":"model","parts":[{"text":"TEXT"}]},"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":12}}"#,
};

const APIS: [Api; 13] = [
    CHAT,
    CHAT,
    Api {
        paths: &["/v1/completions"],
        members: &[MODEL, r#""prompt":"TEXT""#],
        options: &[r#""max_tokens":64"#, r#""echo":false"#],
        stream: streams::COMPLETIONS,
        whole: r#"{"id":"cmpl-1","object":"text_completion","choices":[{"index":0,"text":"TEXT","finish_reason":"length"}]}"#,
        ..CHAT
    },
    Api {
        paths: &["/v1/responses", "/openai/v1/responses", "/backend-api/codex/responses"],
        members: &[MODEL, r#""input":"TEXT""#],
        options: &[r#""tools":[{"type":"web_search"}]"#, r#""previous_response_id":"resp_0""#],
        stream: streams::RESPONSES,
        whole: r#"{"id":"resp_1","object":"response","status":"completed","error":null,"output":[{"type":"message","content":[{"type":"output_text","text":"TEXT"}]}]}"#,
        ..CHAT
    },
    Api {
        paths: &["/v1/messages", "/v1/messages?beta=true", "/anthropic/v1/messages"],
        members: &[MODEL, MESSAGES, r#""max_tokens":2048"#],
        options: &[
            r#""thinking":{"type":"enabled","budget_tokens":1024}"#,
            r#""system":"Be brief.""#,
        ],
        stream: streams::ANTHROPIC,
        whole: r#"{"id":"msg_1","type":"message","role":"assistant","content":[{"type":"text","text":"TEXT"}],"stop_reason":"end_turn","usage":{"input_tokens":3,"output_tokens":3}}"#,
        ..CHAT
    },
    GEMINI,
    Api {
        paths: &[
            "/v1/projects/p/locations/us/publishers/google/models/small:streamGenerateContent",
        ],
        stream: streams::GEMINI_ARRAY,
        ..GEMINI
    },
    Api {
        paths: &["/v1beta/interactions"],
        members: &[MODEL, r#""input":"TEXT""#],
        options: &[r#""store":false"#],
        stream: streams::INTERACTIONS,
        whole: r#"{"id":"v1_1","object":"interaction","status":"completed","outputs":[{"type":"text","text":"TEXT"}]}"#,
        ..CHAT
    },
    Api {
        paths: &["/api/chat"],
        options: &[TOOLS, r#""options":{"num_predict":-1}"#],
        stream: streams::OLLAMA,
        whole: r#"{"model":"small","message":{"role":"assistant","content":"TEXT"},"done":true,"eval_count":3}"#,
        ..CHAT
    },
    Api {
        paths: &["/generate_stream"],
        whole_paths: &[],
        members: &[r#""inputs":"TEXT""#],
        options: &[r#""parameters":{"max_new_tokens":64}"#],
        stream: streams::TGI,
        whole: "",
    },
    Api {
        paths: &["/v2/chat"],
        stream: streams::COHERE,
        whole: r#"{"id":"1","finish_reason":"COMPLETE","message":{"role":"assistant","content":[{"type":"text","text":"TEXT"}]}}"#,
        ..CHAT
    },
    Api {
        paths: &["/model/us.amazon.nova-lite-v1%3A0/converse-stream"],
        whole_paths: &["/model/us.amazon.nova-lite-v1%3A0/converse"],
        members: &[r#""messages":[{"role":"user","content":[{"text":"TEXT"}]}]"#],
        options: &[r#""inferenceConfig":{"maxTokens":64}"#],
        stream: Stream::BedrockConverse,
        whole: r#"{"output":{"message":{"role":"assistant","content":[{"text":"TEXT"}]}},"stopReason":"end_turn","usage":{"inputTokens":12,"outputTokens":3}}"#,
    },
    Api {
        paths: &["/model/anthropic.claude-haiku-v1:0/invoke-with-response-stream"],
        whole_paths: &["/model/anthropic.claude-haiku-v1:0/invoke"],
        members: &[r#""anthropic_version":"bedrock-2023-05-31""#, MESSAGES, r#""max_tokens":64"#],
        options: &[r#""temperature":0.5"#],
        stream: Stream::BedrockInvoke,
        whole: r#"{"type":"message","role":"assistant","content":[{"type":"text","text":"TEXT"}],"stop_reason":"end_turn"}"#,
    },
];

pub fn call(seed: u64, rng: &mut Rng) -> Case {
    let api = &APIS[rng.usize(..APIS.len())];
    let streams = api.whole.is_empty() || !one_in(rng, 3);
    let mut case = Case::new(seed, if streams { Kind::StreamingCall } else { Kind::WholeCall });
    let paths = if streams || api.whole_paths.is_empty() { api.paths } else { api.whole_paths };
    (case.method, case.target) = (Method::POST, pick(rng, paths).into());
    case.request = request(api, streams, rng);
    match rng.u32(..20) {
        0 => redirect(&mut case, rng),
        1 => reject(&mut case, rng),
        2..6 if streams && api.paths == CHAT.paths => case.answer(200, streams::without_text(rng)),
        // Now and then a server answers in the form that was not asked for.
        _ if api.whole.is_empty() || streams != one_in(rng, 20) => {
            case.answer(200, api.stream.reply(rng));
            case.reply_is_stream = true;
            case.must_stream = streams && rng.bool();
        }
        _ => {
            let body = api.whole.replace("TEXT", &any_text(rng));
            // Some servers send white space until the answer is ready.
            let padding = if one_in(rng, 8) { "\n \n \n" } else { "" };
            case.answer(200, Message::of("application/json", format!("{padding}{body}")));
        }
    }
    if streams && case.target == "/v1/responses" && one_in(rng, 3) {
        (case.method, case.request) = (Method::GET, Message::default());
        case.target += "/resp_1?stream=true";
    }
    case
}

fn request(api: &Api, streams: bool, rng: &mut Rng) -> Message {
    let mut members = api.members.to_vec();
    members.extend(api.options.iter().filter(|_| one_in(rng, 3)));
    let streams_by_default = api.paths == ["/api/chat"];
    let body_decides = api.whole_paths.is_empty() && !api.whole.is_empty();
    if body_decides && (streams != streams_by_default || rng.bool()) {
        members.push(if streams { r#""stream":true"# } else { r#""stream": false"# });
    }
    rng.shuffle(&mut members);
    let (between, end) = pick(rng, &[(",", ""), (",", ""), (", ", "\n"), (",\r\n\t", " ")]);
    let body = format!("{{{}}}{end}", members.join(between)).replace("TEXT", &any_text(rng));
    let content_type = match rng.u32(..8) {
        0 => "application/json; charset=utf-8",
        // curl's default.
        1 => "application/x-www-form-urlencoded",
        _ => "application/json",
    };
    let accept = match rng.u32(..3) {
        0 if streams => "text/event-stream",
        1 => "*/*",
        // The OpenAI and Anthropic SDKs send this with streaming calls too.
        _ => "application/json",
    };
    Message::of(content_type, body).with("accept", accept)
}

pub fn redirect(case: &mut Case, rng: &mut Rng) {
    let reply =
        if rng.bool() { Message::untyped("") } else { Message::of("text/html", "<p>Moved") };
    let location = format!("https://llm.example.com{}", case.target);
    case.answer(pick(rng, &[301, 302, 303, 307, 308]), reply.with("location", location));
}

/// The server works, and the request is wrong.
fn reject(case: &mut Case, rng: &mut Rng) {
    let reply = match rng.u32(..4) {
        0 => Message::untyped(""),
        1 => Message::of("text/html", format!("<html>{}</html>", any_text(rng))),
        _ => Message::of(
            "application/json",
            r#"{"error":{"message":"`temperature` is out of range","type":"invalid_request_error"}}"#,
        ),
    };
    case.answer(pick(rng, &[400, 400, 401, 403, 404, 413, 422]), reply);
}
