//! Where events begin and end, and which bodies have none.

use tokenclock_core::wire::{Api, ErrorKind, StreamKind, StreamReader};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::invariants::{STALL, Summary, check_stream, summarise};
use crate::samples::{CHAT, JSON, NDJSON, SAMPLES, SSE, Sample};
use crate::{seen, sse_reader};

const TOKEN: &str = r#"data: {"choices":[{"delta":{"content":"a"}}]}"#;

fn read(dialect: Api, content_type: &str, body: &str) -> Summary {
    check_stream(dialect, content_type, body.as_bytes(), 7);
    summarise(dialect, content_type, [body.as_bytes()]).unwrap()
}

#[test]
fn every_cut_of_every_sample_reads_the_same() {
    for Sample { dialect, content_type, body, .. } in SAMPLES {
        let whole = Some(read(dialect, content_type, body));
        for cut in 0..body.len() {
            let pieces = <[_; 2]>::from(body.as_bytes().split_at(cut));
            assert_eq!(summarise(dialect, content_type, pieces), whole, "{dialect} cut at {cut}");
        }
    }
}

#[test]
fn other_spellings_of_an_event_stream_read_like_the_plain_one() {
    let plain = CHAT.body;
    let spellings = [
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        plain.replace("\n\n", "\r\n\r"),
        plain.replace("data: ", "data:"),
        plain.replace(",\"choices\"", ",\ndata: \"choices\""),
        plain.replace(",\"choices\"", "\n: a\0comment\r\ndata\ndata:,\"choices\""),
        plain.replace("data: ", "id: 1\nretry: 5\nevent:\ndata: "),
        format!("\u{feff}{}", plain.strip_prefix(CHAT.opening()).unwrap()),
        plain.trim_end().to_owned(),
    ];
    for body in spellings {
        let [other, plain] = [&body, plain].map(|body| seen(&read(Api::Chat, SSE, body)));
        assert_eq!(other, plain, "{body:?}");
    }
}

#[test]
fn only_the_first_byte_order_mark_is_one() {
    let tokens = |body: String| read(Api::Chat, SSE, &body).tokens;
    assert_eq!(tokens(format!("\u{feff}{TOKEN}\n\n\u{feff}{TOKEN}\n\n")), 1);
    assert_eq!(tokens(format!("{TOKEN}\n\n\u{feff}{TOKEN}\n\n{TOKEN}\n\n")), 2);
}

#[test]
fn an_open_event_is_unfinished_and_a_comment_is_not() {
    let mut reader = sse_reader(Api::Chat);
    let steps = [
        (": keep", 6),
        ("-alive\n", 0),
        ("event: x\n", 9),
        (": inside\n", 18),
        (TOKEN, 18 + TOKEN.len()),
        ("\r\n\r", 0),
        ("\nda", 2),
    ];
    for (bytes, unfinished) in steps {
        reader.read(bytes.as_bytes());
        assert_eq!(reader.unfinished(), unfinished, "after {bytes:?}");
    }
}

#[test]
fn an_event_that_is_not_json_is_passed_over() {
    for odd in ["oops", "{\"choices\":[{\"delta\":{\"content\":\"x\"}", "{}}", "\"\\", "[1]", ""] {
        for body in [
            format!("data: {odd}\n\n{}", CHAT.body),
            CHAT.body.replacen("\n\n", &format!("\n\ndata: {odd}\n\n"), 6),
        ] {
            let summary = read(Api::Chat, SSE, &body);
            assert_eq!((summary.tokens, summary.ended, summary.error), (3, true, None), "{odd}");
        }
    }
}

#[test]
fn gemini_errors_count_without_a_data_field() {
    let error = "{\n  \"error\": {\n    \"code\": 429,\n    \"message\": \"slow down\"\n  }\n}";
    for (content_type, body) in [
        (SSE, format!("{error}\n")),
        (SSE, error.into()),
        (JSON, error.into()),
        (JSON, format!("[{error}]")),
    ] {
        assert_eq!(read(Api::Gemini, content_type, &body).error, Some(ErrorKind::Throttled));
    }
}

#[test]
fn headers_decide_how_a_body_is_read() {
    use StreamKind::{Bytes, Events, Whole};
    let bedrock = "application/vnd.amazon.eventstream";
    let cases = [
        (Api::Chat, true, Some("Text/Event-Stream ;charset=UTF-8"), None, Events),
        (Api::Chat, true, Some(SSE), Some("identity"), Events),
        (Api::Chat, false, Some(SSE), None, Events),
        (Api::Chat, true, Some(SSE), Some("gzip"), Bytes),
        (Api::Chat, true, None, Some("gzip"), Bytes),
        (Api::Chat, true, Some(JSON), Some("gzip"), Whole),
        (Api::Chat, false, None, None, Whole),
        (Api::Bedrock, true, Some(bedrock), None, Events),
        (Api::Chat, false, Some(JSON), Some("br"), Whole),
        (Api::Gemini, true, Some("application/json; charset=UTF-8"), None, Events),
        (Api::Gemini, true, Some(JSON), Some("gzip"), Bytes),
        (Api::Gemini, false, Some(JSON), None, Whole),
        (Api::Ollama, true, Some(NDJSON), None, Events),
        (Api::Opaque, true, Some(SSE), None, Bytes),
        (Api::Opaque, false, Some(bedrock), None, Bytes),
    ];
    for (dialect, stream, content_type, encoding, kind) in cases {
        let reader = StreamReader::new(dialect, stream, content_type, encoding);
        assert_eq!(reader.kind(), kind, "{dialect} {stream} {content_type:?} {encoding:?}");
        assert_eq!(reader.error_event(&STALL).is_some(), kind == Events);
    }
}

#[test]
fn events_under_a_missing_or_wrong_content_type_read_as_under_the_right_one() {
    for Sample { dialect, content_type, body, .. } in SAMPLES {
        let right = read(dialect, content_type, body);
        let labels = ["", JSON, "text/plain", "application/octet-stream"];
        for label in labels.into_iter().chain((content_type == SSE).then_some(NDJSON)) {
            for start in ["", "\u{feff}", "\r\n\n"] {
                assert_eq!(
                    read(dialect, label, &format!("{start}{body}")),
                    right,
                    "{dialect} {label}"
                );
            }
        }
    }
}

#[test]
fn under_a_vague_content_type_the_first_byte_decides() {
    use StreamKind::{Bytes, Events, Whole};
    let cases = [
        (": wait\n", Events),
        (r#"{"choices":[{"message":{"content":"a"}}]}"#, Whole),
        ("{\"a\":1}\n{\"a\":2}\n", Bytes),
        ("plain words", Bytes),
        ("dates", Bytes),
        ("<html>", Bytes),
    ];
    for (body, kind) in cases {
        for label in [None, Some(JSON), Some("text/plain")] {
            let mut reader = StreamReader::new(Api::Chat, true, label, None);
            assert!(!reader.read(b"\n").progress && reader.is_undecided());
            reader.read(body.as_bytes());
            assert_eq!(
                (reader.kind(), reader.is_undecided()),
                (kind, false),
                "{body} as {label:?}"
            );
        }
    }
}

#[test]
fn an_empty_body_is_truncated_only_if_it_claimed_to_be_an_answer() {
    for (label, truncated) in [(None, false), (Some("text/html"), false), (Some(NDJSON), true)] {
        let mut reader = StreamReader::new(Api::Ollama, true, label, None);
        reader.finish();
        assert_eq!(reader.truncated(), truncated, "{label:?}");
    }
}

#[test]
fn a_stream_in_another_dialect_is_timed_by_bytes_and_never_truncated() {
    for events in 1..6 {
        let mut reader = sse_reader(Api::Completions);
        let tokens: u32 =
            (0..events).map(|_| reader.read(b"data: {\"content\":\"a\"}\n\n").tokens).sum();
        assert_eq!(reader.error_event(&STALL), None);
        reader.finish();
        assert!(!reader.truncated());
        assert_eq!((reader.kind() == StreamKind::Bytes, tokens > 0), (events >= 3, events >= 3));
    }
}

#[test]
fn text_that_only_claims_to_be_events_is_timed_by_bytes() {
    for (content_type, body) in
        [(SSE, "Hi"), (SSE, " dates"), (SSE, "Note: a\n\n"), (NDJSON, "Hi"), (JSON, "[1]\n")]
    {
        let mut reader = StreamReader::new(Api::Ollama, true, Some(content_type), None);
        assert_eq!(
            (reader.read(body.as_bytes()).tokens, reader.kind()),
            (1, StreamKind::Bytes),
            "{body}"
        );
    }
    assert!(read(Api::Chat, SSE, "data: Hi").ended);
    // Once the dialect has shown itself, such a line is only noise.
    assert_eq!(read(Api::Chat, SSE, &format!("{TOKEN}\n\nHi\n{TOKEN}\n\n")).tokens, 2);
}

#[test]
fn keep_alives_are_neither_progress_nor_another_dialect() {
    let keep_alives = [
        ": hi\n\n",
        "data: {\"type\":\"keepalive\"}\n\n",
        "event: ping\ndata: 17\n\n",
        "data: ping\n\n",
        "data: {}\n\n",
        "data:\n\n",
        " \n\n",
        "\n",
    ];
    for dialect in Api::ALL.iter().filter(|dialect| **dialect != Api::Opaque) {
        for keep_alive in keep_alives {
            let mut reader = sse_reader(*dialect);
            assert!(
                !reader.read(keep_alive.repeat(5).as_bytes()).progress,
                "{dialect} {keep_alive}"
            );
            assert!(reader.error_event(&STALL).is_some(), "{dialect} {keep_alive}");
        }
    }
}
