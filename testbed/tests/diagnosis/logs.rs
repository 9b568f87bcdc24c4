//! Logs as people have them.

use std::collections::BTreeMap;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tokenclock::report::cohort::Dimension;
use tokenclock::report::log::{Log, SAMPLE_SIZE};
use tokenclock::report::read::{Reader, Tally};
use tokenclock_core::telemetry::timeline::Timeline;

use crate::support::{healthy, lines};

fn read(content: impl AsRef<[u8]>) -> (Vec<Timeline>, Tally) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    let (mut reader, mut timelines) = (Reader::default(), Vec::new());
    reader.read(file.path(), |timeline| timelines.push(timeline)).unwrap();
    (timelines, reader.tally)
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// With the characters that each kind of wrapping has to escape.
fn awkward(number: u64) -> Timeline {
    Timeline {
        tenant: Some(r#"é "q" \ {"tokenclock":1}"#.into()),
        region: Some(String::new()),
        ..healthy(number)
    }
}

fn sorted(timeline: &str) -> Value {
    json!(serde_json::from_str::<BTreeMap<String, Value>>(timeline).unwrap())
}

const WRAPPINGS: [fn(&str) -> String; 14] = [
    |t| t.into(),
    |t| {
        format!(
            "[2027-01-15T08:00:00Z] \"POST /v1/chat/completions HTTP/1.1\" 200 - {t} \"curl/8\""
        )
    },
    |t| format!("[info][wasm] wasm log tokenclock: tokenclock timeline {t}"),
    |t| format!(r#"{{"status":200,"tokenclock":{t},"path":"/"}}"#),
    |t| json!({"status": 200, "tokenclock": t}).to_string(),
    |t| json!({"log": json!({"timeline": t}).to_string() + "\n", "stream": "stdout"}).to_string(),
    |t| format!("level=info msg={} pod=gateway", json!(t)),
    |t| format!("2027-01-15,\"{}\",gateway", t.replace('"', "\"\"")),
    |t| format!("[pod/gateway] stdout F {}", json!({"timeline": sorted(t)})),
    |t| t.replace(":1,", ":\"1\",").replace(":200.0", ":\"200.0\"").replace(":true", ":\"true\""),
    |t| json!({"message": sorted(t).to_string()}).to_string(),
    |t| t.replace("\"attempt\":1", "\"attempt\":1.0").replace("\"limited\":[]", "\"limited\":null"),
    |t| format!("{:#}", serde_json::from_str::<Value>(t).unwrap()),
    |t| format!("{:#}", json!([{"payload": {"timeline": sorted(t)}}])),
];

#[test]
fn every_wrapping_gives_the_same_timelines() {
    let expected = [awkward(0), awkward(1)];
    for wrap in WRAPPINGS {
        for ending in ["\n", "\r\n"] {
            let text = expected
                .each_ref()
                .map(|timeline| wrap(&timeline.to_json()))
                .join("\n")
                .replace('\n', ending);
            let (timelines, tally) = read(&text);
            assert_eq!((&timelines[..], tally.damaged), (&expected[..], 0), "{text}");
        }
    }
}

#[test]
fn a_line_cut_anywhere_costs_only_itself() {
    for wrap in WRAPPINGS {
        let (whole, last) = (wrap(&healthy(0).to_json()) + "\n", wrap(&awkward(1).to_json()));
        for cut in (0..last.len()).step_by(23) {
            let (timelines, tally) = read([whole.as_bytes(), &last.as_bytes()[..cut]].concat());
            assert_eq!(timelines[0], healthy(0));
            assert!(timelines[1..].iter().all(|timeline| *timeline == awkward(1)));
            assert!(
                cut == 0 || timelines.len() == 2 || tally.damaged + tally.other_lines > 0,
                "{last} at {cut}"
            );
        }
    }
}

#[test]
fn what_is_skipped_is_counted_and_placed() {
    let [one, two] = [0, 1].map(|number| healthy(number).to_json());
    let text = [
        "starting",
        &one,
        "",
        r#"{"tokenclock":"-","path":"/health"}"#,
        &format!("tokenclock timeline {one}"),
        &two.replace(":200.0", ":\"fast\""),
        &two.replace(":200.0", ":-5"),
        &format!("{}{two}", &two[..150]),
        &two[..300],
    ];
    let (timelines, tally) = read(text.join("\n"));
    assert_eq!(timelines, [healthy(0), healthy(1)]);
    assert_eq!((tally.other_lines, tally.damaged, tally.repeats), (2, 4, 1));
    let expected = [
        "line 6: first_token_ms: invalid type",
        "line 7: first_token_ms is out of range",
        "line 8",
        "line 9: the timeline is cut",
    ];
    assert!(
        tally.problems.iter().zip(expected).all(|(problem, words)| problem.contains(words)),
        "{tally:?}"
    );
}

#[test]
fn gzip_and_the_encodings_of_windows_are_read() {
    let text = lines([awkward(0), awkward(1)]);
    let utf16: Vec<u8> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let joined = [gzip(&lines([awkward(0)])), gzip(&lines([awkward(1)]))].concat();
    for content in [
        joined,
        utf16,
        format!("\u{feff}{text}").into(),
        [b"\xff\x00\xfe\n", text.as_bytes()].concat(),
    ] {
        assert_eq!(read(content).0, [awkward(0), awkward(1)]);
    }
}

#[test]
fn a_gzip_file_that_is_cut_gives_what_it_has() {
    let packed = gzip(&lines((0..1000).map(healthy)));
    let (timelines, tally) = read(&packed[..packed.len() / 2]);
    assert!((300..700).contains(&timelines.len()), "{}", timelines.len());
    assert!(
        tally.problems.iter().any(|problem| problem.contains("nothing can be read after")),
        "{tally:?}"
    );
}

#[test]
fn fields_and_words_of_a_later_release_are_accepted() {
    let (timelines, _) =
        read(r#"{"tokenclock":2,"new":{"a":[1]},"outcome":"new_timeout","total_ms":5}"#);
    assert_eq!((&*timelines[0].outcome, timelines[0].total_ms), ("new_timeout", Some(5.0)));
}

#[test]
fn a_long_log_is_counted_in_full_but_kept_in_part() {
    let count = SAMPLE_SIZE as u64 * 5 / 4;
    let log: Log =
        (0..count).map(|n| Timeline { tenant: Some(format!("t{n}")), ..healthy(n) }).collect();
    let tenants = &log.segments[Dimension::Tenant as usize].0;
    assert_eq!((log.all.completed, log.sample.len(), tenants.len()), (count, SAMPLE_SIZE, 201));
    assert_eq!(tenants.values().map(|cohort| cohort.attempts).sum::<u64>(), count);
    let late = log
        .sample
        .iter()
        .filter(|t| t.start_unix_ms >= healthy(count * 4 / 5).start_unix_ms)
        .count();
    assert!(
        (late as f64 / SAMPLE_SIZE as f64 - 0.2).abs() < 0.01,
        "the sample favours part of the log"
    );
}
