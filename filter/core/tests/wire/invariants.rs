//! What must hold for any bytes at all. The property tests and the fuzz targets both check it.

use serde_json::Value;
use tokenclock_core::names::Outcome;
use tokenclock_core::wire::{
    Api, ErrorKind, Failure, Operation, RequestFacts, RequestScanner, StreamKind, StreamReader,
    Usage, apply_edits,
};

pub const STALL: Failure<'static> =
    Failure { status: 504, reason: Outcome::StallTimeout, message: "no \"output\" for 3s" };

/// All that a reader says about a body.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    pub tokens: u32,
    pub text_bytes: usize,
    pub visible: bool,
    pub quiet: bool,
    pub worked_unseen: bool,
    pub ended: bool,
    pub error: Option<ErrorKind>,
    pub usage: Usage,
    pub tool_calls: u32,
    pub unfinished: usize,
    pub error_event: Option<Vec<u8>>,
}

/// Reads a body that arrives in these pieces. Nothing if it turns out to have no events.
pub fn summarise<'a>(
    dialect: Api,
    content_type: &str,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> Option<Summary> {
    let mut reader = StreamReader::new(dialect, true, Some(content_type), None);
    let mut readings: Vec<_> = pieces.into_iter().map(|piece| reader.read(piece)).collect();
    let (unfinished, error_event) = (reader.unfinished(), reader.error_event(&STALL));
    readings.push(reader.finish());
    assert_eq!(reader.truncated(), !reader.ended());
    (reader.kind() != StreamKind::Bytes).then(|| Summary {
        tokens: readings.iter().map(|reading| reading.tokens).sum(),
        text_bytes: readings.iter().map(|reading| reading.text_bytes).sum(),
        visible: readings.iter().any(|reading| reading.visible),
        quiet: reader.in_quiet_work(),
        worked_unseen: reader.worked_unseen(),
        ended: reader.ended(),
        error: reader.error(),
        usage: reader.usage(),
        tool_calls: reader.tool_calls(),
        unfinished,
        error_event,
    })
}

/// The cuts make no difference, and our error event is read as one wherever we would send it.
///
/// A body read byte by byte never takes the fast path, so this also compares the two paths.
pub fn check_stream(dialect: Api, content_type: &str, body: &[u8], piece: usize) {
    let whole = summarise(dialect, content_type, [body]);
    for size in [1, piece.max(1)] {
        let cut = summarise(dialect, content_type, body.chunks(size));
        assert_eq!(cut, whole, "{dialect} in pieces of {size}: {}", body.escape_ascii());
    }
    if let Some(Summary { error_event: Some(event), unfinished, .. }) = &whole {
        let sent = [&body[..body.len() - unfinished], event];
        let error = summarise(dialect, content_type, sent).and_then(|summary| summary.error);
        assert_eq!(error, Some(ErrorKind::Server), "{dialect}: {}", sent.concat().escape_ascii());
    }
}

pub fn scan<'a>(dialect: Api, pieces: impl IntoIterator<Item = &'a [u8]>) -> RequestFacts {
    let mut scanner = RequestScanner::new(Operation::of(dialect));
    pieces.into_iter().for_each(|piece| scanner.push(piece));
    scanner.finish()
}

/// The cuts make no difference, and edits keep JSON valid and touch only what they are meant to.
pub fn check_request(dialect: Api, body: &[u8], piece: usize) {
    let shown = body.escape_ascii();
    let facts = scan(dialect, [body]);
    assert_eq!(scan(dialect, body.chunks(piece.max(1))), facts, "{shown}");
    let [whole, in_pieces] = [body.len(), piece].map(|piece| {
        let mut scanner = RequestScanner::new(Operation::of(dialect));
        scanner.read_prefixes();
        body.chunks(piece.max(1)).for_each(|chunk| scanner.push(chunk));
        scanner.finish()
    });
    assert_eq!(whole, in_pieces, "{shown}");
    let edits = facts.edits(Some("other \"model\""), Some(2000));
    assert!(edits.is_sorted_by(|a, b| a.range.end <= b.range.start), "{edits:?} in {shown}");
    let edited = apply_edits(body, &edits);

    let Ok(Value::Object(mut before)) = serde_json::from_slice(body) else { return };
    let Ok(Value::Object(mut after)) = serde_json::from_slice(&edited) else {
        panic!("{shown} became {}", edited.escape_ascii());
    };
    if let Some(Value::String(model)) = before.get("model") {
        assert_eq!(after["model"], "other \"model\"", "{shown}");
        if (1..=256).contains(&model.len()) {
            assert_eq!(facts.model.as_ref(), Some(model), "{shown}");
        }
    }
    if let Some(Value::Bool(stream)) = before.get("stream") {
        assert_eq!(facts.streams, *stream, "{shown}");
    }
    for key in EDITED_KEYS {
        before.remove(key);
        after.remove(key);
    }
    assert_eq!(after, before, "{shown}");
}

const EDITED_KEYS: [&str; 23] = [
    "model",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n_predict",
    "max_tokens_to_sample",
    "max_gen_len",
    "min_tokens",
    "thinking",
    "thinking_config",
    "thinking_level",
    "thinkingConfig",
    "reasoning",
    "reasoning_effort",
    "reasoning_config",
    "reasoningConfig",
    "inferenceConfig",
    "textGenerationConfig",
    "additionalModelRequestFields",
    "generationConfig",
    "generation_config",
    "options",
    "parameters",
];
