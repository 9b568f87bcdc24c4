//! The configuration, as people type it and as proxies pass it on.

// Clippy's exemption for tests does not reach their helper functions.
#![allow(clippy::indexing_slicing, clippy::unwrap_used)]

use std::time::Duration;

use serde_json::{Value, json};
use tokenclock_core::config::{Config, Pattern, parse_duration};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

fn parse(json: &str) -> Config {
    Config::parse(json.as_bytes()).unwrap()
}

fn rules(config: Value) -> Value {
    parse(&config.to_string()).effective()["rules"].take()
}

#[test]
fn nothing_at_all_is_one_attempt_with_deadlines_that_a_reasoning_model_meets() {
    let config = parse("{}");
    for same in ["", " \r\n", "null", "\u{feff}", r#"{"$schema": "x", "rules": null, "retry": {}}"#]
    {
        assert_eq!(parse(same), config, "{same:?}");
    }
    let rule = &config.rules[0];
    assert_eq!((rule.retry.max_attempts, rule.deadlines.min_tokens_per_second), (1, None));
    assert!(rule.deadlines.first_token.min(rule.deadlines.stall) > Duration::from_secs(90));
}

#[test]
fn every_spelling_of_a_configuration_gives_the_same_result() {
    let plain =
        parse(r#"{"backends":{"a":{"max_concurrent":32},"b":{}},"deadlines":{"stall":"1500ms"}}"#);
    for text in [
        r#"{"deadlines":{"stall":"1.5s"},"backends":{"b":null,"a":{"max_concurrent":32.0}}}"#,
        r#"{"deadlines":{"stall":" 1 s 500 ms "},"backends":{"a":{"max_concurrent":3.2e1},"b":{}}}"#,
        "\u{feff}{\r\n\"backends\": {\"a\": {\"max_concurrent\": 32}, \"b\": {}},\r\n\"deadlines\": {\"stall\": \"1s500ms\"}\r\n}\r\n",
    ] {
        assert_eq!(parse(text), plain, "{text}");
    }
    for (text, ms) in
        [("2 s", 2000), ("1m30s", 90_000), ("0.25s", 250), ("1h", 3_600_000), ("0s", 0)]
    {
        assert_eq!(parse_duration(text), Some(Duration::from_millis(ms)), "{text}");
    }
    for text in [
        "",
        "5",
        "0",
        "1m30",
        "-1s",
        "5M",
        "s",
        "soon",
        "18446744073709551615s 1000000000ns",
        "1844674407 3709551615s 500ms 500ms",
    ] {
        assert_eq!(parse_duration(text), None, "{text}");
    }
}

#[test]
fn each_mistake_is_named_with_its_path() {
    for (text, expected) in [
        (
            r#"{"deadlines":{"stall":3}}"#,
            "deadlines.stall: found 3, expected a duration with a unit",
        ),
        (
            r#"{"deadlines":{"stall":"3"}}"#,
            "deadlines.stall: found string \"3\", expected a duration",
        ),
        (r#"{"deadlines":{"stall":"0s"}}"#, "deadlines.stall: expected at least 1ms"),
        (r#"{"deadline":{}}"#, "deadline: unknown key `deadline`; did you mean `deadlines`?"),
        (r#"{"deadlines":{"firstToken":"1s"}}"#, "did you mean `first_token`?"),
        (r#"{"deadlines":{"stall_timeout":"1s"}}"#, "did you mean `stall`?"),
        (
            r#"{"rules":[{"match":{"modle":"x"}}]}"#,
            "rules[0].match.modle: unknown key `modle`; did you mean `model`?",
        ),
        (r#"{"log":{"colour":1}}"#, "expected one of: timelines, sample_percent"),
        (r#"{"mode":"Observe"}"#, "mode: unknown value `Observe`; did you mean `observe`?"),
        (r#"{"mode":"observe","mode":"enforce"}"#, "the key `mode` is given twice"),
        (r#"{"backends":{"a":{},"a":{}}}"#, "backends: `a` is given twice"),
        (r#"{"backends":{"a b":{}}}"#, "backends.a b: expected a name"),
        (r#"{"backends":["a"]}"#, "backends: found a list, expected an object keyed by name"),
        (
            r#"{"backends":{"a":{"max_concurrent":1.5}}}"#,
            "max_concurrent: found 1.5, expected a whole number",
        ),
        (r#"{"backends":{"a":{"max_concurrent":0}}}"#, "to send it nothing, set `drain`"),
        (
            r#"{"backends":{"main":{}},"routing":{"prefer":["mian"]}}"#,
            "routing.prefer[0]: unknown backend `mian`; did you mean `main`?",
        ),
        (r#"{"routing":{"prefer":"a"}}"#, "routing.prefer: found string \"a\", expected a list"),
        (
            r#"{"routing":{"prefer":["a"],"fallback":["a"]}}"#,
            "routing.fallback: `a` is in `prefer` too",
        ),
        (r#"{"routing":{"fallback":["a"]}}"#, "routing.fallback: needs `prefer`"),
        (r#"{"backends":{"a":{"drain":true}},"routing":{"prefer":["a"]}}"#, "is drained"),
        (
            r#"{"routing":{"max_slowdown":1}}"#,
            "routing.max_slowdown: found 1, expected more than 1",
        ),
        (
            r#"{"deadlines":{"total":"1m"},"rules":[{"deadlines":{"first_token":"90s"}}]}"#,
            "rules[0].deadlines.first_token: is longer than `total` (1m)",
        ),
        (
            r#"{"deadlines":{"stall":"5s","tool_call_stall":"1s"}}"#,
            "tool_call_stall: is shorter than `stall` (5s)",
        ),
        (r#"{"admission":{"max_per_tenant":1}}"#, "needs `admission.tenant_header`"),
        (r#"{"admission":{"batch_share":70}}"#, "found 70, expected more than 0 and at most 1"),
        (r#"{"retry":{"mark_status":503}}"#, "retry.mark_status: final errors have this status"),
        (r#"{"rules":[{"retry":{"mark_status":510}}]}"#, "belongs at the top level"),
        (r#"{"rules":[{"name":"x"},{"name":"x"}]}"#, "rules[1].name: another rule is named `x`"),
        (r#"{"paths":[{"match":"/ask"}]}"#, "paths[0]: needs the key `dialect`"),
        (r#"{"buffer_limit":32768}"#, "expected a size with a unit"),
        ("[]", "found a list, expected an object"),
        ("{\n\"mode\": }", "not valid JSON: expected value at line 2"),
        ("{} {}", "not valid JSON: trailing characters"),
    ] {
        let message = Config::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(message.contains(expected), "{text}\n gave {message}\n not  {expected}");
    }
}

#[test]
fn a_rule_overrides_the_top_level_key_by_key() {
    let rules = rules(json!({
        "routing": { "prefer": ["a"], "fallback": ["b", "c"] },
        "deadlines": { "first_token": "5s", "stall": "3s", "min_tokens_per_second": 3 },
        "rules": [
            { "routing": { "prefer": ["b"] }, "deadlines": { "stall": "10m", "min_tokens_per_second": 0 } },
            { "routing": { "prefer": [] } },
        ],
    }));
    let deadlines = ["first_token", "stall", "tool_call_stall", "min_tokens_per_second"];
    assert_eq!(
        json!(deadlines.map(|key| &rules[0]["deadlines"][key])),
        json!(["5s", "10m", "10m", null])
    );
    assert_eq!(
        json!(deadlines.map(|key| &rules[2]["deadlines"][key])),
        json!(["5s", "3s", "5m", 3.0])
    );
    assert_eq!(json!([0, 1].map(|rule| &rules[rule]["routing"]["fallback"])), json!([["c"], []]));
    assert_eq!(json!([0, 2].map(|rule| &rules[rule]["name"])), json!(["rule-1", "default"]));
}

#[test]
fn a_star_stands_for_any_text() {
    for (pattern, text, matches) in [
        ("r1-*", "r1-70b", true),
        ("r1-*", "my-r1-70b", false),
        ("*", "", true),
        ("a*a", "a", false),
        ("*-x-*", "a-x-b", true),
        ("a*b*b", "ab", false),
        ("a**b", "ab", true),
        ("exact", "exactly", false),
    ] {
        assert_eq!(Pattern(pattern.into()).matches(text.as_bytes()), matches, "{pattern} {text}");
    }
}

#[test]
fn a_number_in_quotes_is_that_number() {
    let parse = |text: &str| Config::parse(text.as_bytes());
    let plain = r#"{"backends":{"a":{"max_concurrent":32}},"retry":{"budget_ratio":0.5}}"#;
    let quoted = r#"{"backends":{"a":{"max_concurrent":"32"}},"retry":{"budget_ratio":"0.5"}}"#;
    assert_eq!(parse(quoted).unwrap(), parse(plain).unwrap());
    for bad in ["32.5", "-1", "many", "", "inf"] {
        let error = parse(&quoted.replace("32", bad)).unwrap_err();
        assert_eq!(error.path, "backends.a.max_concurrent", "{bad}");
    }
}

#[test]
fn a_written_hold_that_ends_before_the_first_token_deadline_is_warned_of_once() {
    let warnings = |config: serde_json::Value| {
        Config::parse(config.to_string().as_bytes()).unwrap().warnings()
    };
    assert_eq!(warnings(json!({})), [""; 0]);
    assert_eq!(warnings(json!({ "deadlines": { "first_token": "32s" } })), [""; 0]);
    assert_eq!(warnings(json!({ "deadlines": { "first_token": "5s", "hold": "20s" } })), [""; 0]);

    let inherited = json!({ "deadlines": { "first_token": "32s", "hold": "30s" }, "rules": [{}] });
    let [warning] = &warnings(inherited)[..] else { panic!("expected one warning") };
    assert!(
        warning
            .starts_with("deadlines.hold (30s) is not longer than the first_token deadline (32s)")
    );

    let rules = json!([{ "name": "slow", "deadlines": { "first_token": "1m" } }]);
    let by_rule = json!({ "deadlines": { "first_token": "5s", "hold": "20s" }, "rules": rules });
    assert!(warnings(by_rule)[0].starts_with("rule slow: "));
    let backends = json!({ "a": { "first_token": "1m" } });
    let by_backend =
        json!({ "deadlines": { "first_token": "5s", "hold": "20s" }, "backends": backends });
    assert!(warnings(by_backend)[0].contains("(1m)"));
}
