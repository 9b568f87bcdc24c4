//! Real responses, cut anywhere, against a plain reading of them.

use serde_json::Value;
use tokenclock_core::wire::{Api, ErrorKind, Usage, classify_error};

use crate::invariants::{Summary, summarise};
use crate::oracle::{expect, sse_data};
use crate::recordings::{Recording, captures, provider_streams};
use crate::samples::SSE;
use crate::{seen, sse_reader};

fn read(recording: &Recording) -> Summary {
    let reads = recording.reads.iter().map(Vec::as_slice);
    summarise(recording.dialect, &recording.content_type, reads).expect("a known dialect")
}

fn check(recording: &Recording) {
    let Recording { name, dialect, content_type, .. } = recording;
    let body = recording.reads.concat();
    let summary = read(recording);
    assert_eq!(seen(&summary), expect(*dialect, content_type, &body), "{name}");
    assert!(summary.ended, "{name}");
    // Pieces of one byte cut everywhere. The longer ones also cut where the fast path is at work.
    for size in [1, 2, 3, 61, 257, 509, 1021, body.len()] {
        let cut = summarise(*dialect, content_type, body.chunks(size));
        assert_eq!(cut.as_ref(), Some(&summary), "{name} in pieces of {size}");
    }
}

#[test]
fn captures_read_the_same_at_any_split() {
    captures().iter().for_each(check);
}

/// The provider streams that answer LLM calls. The others must be transcriptions.
fn llm_streams() -> Vec<Recording> {
    let mut streams = provider_streams();
    streams.retain(|it| {
        assert_eq!(it.dialect == Api::Opaque, it.name.contains("-audio-"), "{}", it.name);
        it.dialect != Api::Opaque
    });
    streams
}

#[test]
fn provider_streams_read_the_same_at_any_split() {
    for recording in llm_streams() {
        check(&recording);
        let error = match &recording.name {
            name if name.contains("-quota-error") => Some(ErrorKind::Throttled),
            name => name.contains("-error").then_some(ErrorKind::Rejected),
        };
        assert_eq!(read(&recording).error, error, "{}", recording.name);
    }
}

/// Input and output, for the recordings in which no single field holds them.
const WORKED_OUT_USAGE: [(&str, u64, u64); 18] = [
    // Anthropic: the sum of `iterations`, cache included.
    ("anthropic-advisor.sse", 1128 + 2543 + 1283, 135 + 18 + 10),
    ("anthropic-compaction.sse", 60_385 + 612, 522 + 2819),
    ("anthropic-compaction-cache.sse", 100 + 55_096 + 181, 83 + 8),
    // Grok: reasoning is beside the completion, and on Azure the cache is beside the prompt.
    ("xai-chat-reasoning.sse", 307, 26 + 227),
    ("azure-grok.sse", 7 + 161, 8),
    // Google: the prompt and the tools' results in; candidates and thoughts out. Each pair adds up
    // to the total that Google reports.
    ("gemini-builtin-tools.sse", 87, 78),
    ("gemini-code-execution.sse", 147 + 360, 108 + 168),
    ("gemini-file-search.sse", 15 + 770, 37 + 742),
    ("gemini-url-context.sse", 32 + 4610, 25 + 37),
    ("gemini-web-search.sse", 17 + 102, 241 + 412),
    ("gemini3-file-search.sse", 427 + 771, 122 + 447),
    ("gemini-interactions-search.sse", 22 + 198, 590 + 1173),
    ("vertex-flex.sse", 5, 1 + 100),
    // Cohere: `tokens`, not `billed_units`.
    ("cohere-citations.sse", 508, 86),
    ("cohere-thinking.sse", 1430, 2697),
    // Bedrock: the `metadata` frame.
    ("bedrock-code-execution.bin", 1002, 59),
    ("bedrock-nova-grounding.bin", 141, 95),
    ("bedrock-redacted-thinking.bin", 92, 253),
];

#[test]
fn provider_streams_give_the_usage_that_their_providers_define() {
    for recording in llm_streams() {
        let (name, usage) = (&recording.name, read(&recording).usage);
        assert!(usage.cached <= usage.input, "{name}: {usage:?}");
        if let Some((_, input, output)) = WORKED_OUT_USAGE.iter().find(|(it, ..)| it == name) {
            assert_eq!((usage.input, usage.output), (Some(*input), Some(*output)), "{name}");
        }
    }
}

/// A ping, an event that opens a stream, or a delta with nothing in it.
fn is_filler(event: &Value) -> bool {
    const KINDS: &str = "ping message_start message-start response.created response.queued \
                         response.in_progress interaction.created interaction.status_update";
    let kind = event["type"].as_str().or(event["event_type"].as_str());
    match (kind, event["choices"].as_array()) {
        (Some("content_block_delta"), _) => is_empty(&event["delta"]),
        (Some(kind), _) => KINDS.split_whitespace().any(|known| known == kind),
        (None, Some(choices)) => {
            choices.iter().all(|it| is_empty(&it["delta"])) && event["usage"].is_null()
        }
        (None, None) => false,
    }
}

/// Whether it holds nothing but labels.
fn is_empty(value: &Value) -> bool {
    let is_label = |key: &str| ["type", "role", "index", "format"].contains(&key);
    match value {
        Value::Object(members) => members.iter().all(|(key, it)| is_label(key) || is_empty(it)),
        Value::Array(items) => items.iter().all(is_empty),
        _ => value.is_null() || value == "",
    }
}

#[test]
fn every_recorded_event_is_progress_unless_it_is_filler() {
    let streams = llm_streams().into_iter().filter(|it| it.content_type.starts_with(SSE));
    for Recording { name, dialect, reads, .. } in streams {
        let mut reader = sse_reader(dialect);
        for data in sse_data(&reads.concat()) {
            let progress = reader.read(format!("data: {data}\n\n").as_bytes()).progress;
            let is_filler = || serde_json::from_str(&data).is_ok_and(|event| is_filler(&event));
            assert!(progress || is_filler(), "{name}: {data}");
        }
    }
}

#[test]
fn captures_give_the_figures_that_the_servers_reported() {
    let captures = captures();
    let named = |name| read(captures.iter().find(|it| it.name == name).expect("the capture"));
    let usage = |input, output, cached, prefill_ms| Usage {
        input: Some(input),
        output: Some(output),
        cached,
        reasoning: None,
        prefill_ms,
    };
    assert_eq!(named("llama-chat-usage").usage, usage(35, 16, Some(34), Some(50.465)));
    assert_eq!(named("llama-chat-nonstream").usage, usage(35, 16, Some(24), Some(334.417)));
    assert_eq!(named("llama-long-messages").usage, usage(436, 4, Some(24), None));
    assert_eq!(named("llama-long-responses").usage, usage(436, 16, Some(24), None));
    assert_eq!(named("vllm-n2").usage, usage(35, 16, None, None));
    assert_eq!(named("vllmflags-queued-b").usage.prefill_ms.map(f64::round), Some(1550.0));
    assert_eq!(named("vllm-chat").usage, Usage::default());
    assert_eq!(named("llama-tool-complete").tool_calls, 1);
    assert_eq!((named("llama-cv-idle-0").tokens, named("vllm-cv-idle-0").tokens), (32, 32));
}

#[test]
fn captured_errors_are_classified() {
    let mut errors: Vec<_> = captures()
        .into_iter()
        .filter(|capture| capture.status != 200)
        .map(|capture| (classify_error(capture.status, &capture.reads.concat()), capture.name))
        .collect();
    errors.sort_by(|a, b| a.1.cmp(&b.1));
    let expected = [
        (ErrorKind::Loading, "llama-during-load"),
        (ErrorKind::ContextLength, "llama-too-long"),
        (ErrorKind::ContextLength, "vllm-too-long"),
        (ErrorKind::Rejected, "vllm-unknown-model"),
    ];
    assert_eq!(errors, expected.map(|(kind, name)| (kind, name.to_owned())));
}
