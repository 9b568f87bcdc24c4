//! Real responses, cut anywhere, against a plain reading of them.

use tokenclock_core::wire::{Dialect, ErrorKind, StreamKind, StreamReader, Usage, classify_error};

use crate::invariants::{Summary, summarise};
use crate::oracle::expect;
use crate::recordings::{Recording, captures, provider_streams};
use crate::seen;

fn read(recording: &Recording) -> Summary {
    let reads = recording.reads.iter().map(Vec::as_slice);
    summarise(recording.dialect, &recording.content_type, reads).expect("a known dialect")
}

fn check(recording: &Recording) {
    let Recording { name, dialect, content_type, .. } = recording;
    let body = recording.reads.concat();
    if *dialect == Dialect::Opaque {
        let mut reader = StreamReader::new(*dialect, true, Some(content_type), None);
        assert_eq!((reader.read(&body).tokens, reader.kind()), (1, StreamKind::Bytes), "{name}");
        return;
    }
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

#[test]
fn provider_streams_read_the_same_at_any_split() {
    for recording in provider_streams() {
        check(&recording);
        let error = recording.name.contains("-error").then_some(ErrorKind::Rejected);
        if recording.dialect != Dialect::Opaque {
            assert_eq!(read(&recording).error, error, "{}", recording.name);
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
