//! Below a limit, ten times the input costs about ten times as much.

use crate::capped::{LARGE, cpu_seconds};
use crate::support::{Folder, Output, healthy, lines};

/// Runs the command on `input(size)` and on a tenth of that, and returns the first's output.
/// A quadratic cost would be a hundred times as high.
async fn assert_linear(arguments: &str, size: usize, input: impl Fn(usize) -> String) -> Output {
    let run = async |size| {
        let folder = Folder::new().with("input", input(size));
        let output = LARGE.run(&folder, &format!("tokenclock {arguments} input")).await;
        assert!(matches!(output.code, Some(0 | 1)), "{output:?}");
        (cpu_seconds(&folder), output)
    };
    let ((small, _), (large, output)) = (run(size / 10).await, run(size).await);
    // The shell counts in hundredths of a second.
    assert!(large < 30.0 * (small + 0.02), "{small} s, then {large} s, for {:.60}", input(2));
    output
}

#[tokio::test]
async fn a_damaged_line_costs_its_length_and_nothing_else_of_the_log() {
    let opening = r#"{"tokenclock":1,"x":"#;
    let damaged: [&dyn Fn(usize) -> String; 9] = [
        &|bytes| opening.repeat(bytes / 20),
        &|bytes| r#"{"tokenclock":1,"x":["#.repeat(bytes / 21),
        &|bytes| opening.repeat(100) + "[" + &"0,".repeat(bytes / 2),
        &|bytes| r#"{"tokenclock":1,"attempt":[]}"#.repeat(bytes / 60) + &" ".repeat(bytes / 2),
        &|bytes| r#"{\"tokenclock\":1,\"x\":"#.repeat(bytes / 24) + "\"",
        &|bytes| r#"{""tokenclock"":1,""x"":"#.repeat(bytes / 24) + "\" ",
        &|bytes| r#"{"a":1,"tokenclock":1,"x":"#.repeat(bytes / 26),
        &|bytes| healthy(2).to_json()[..150].repeat(bytes / 150),
        &|bytes| {
            ("{\n\"tokenclock\": 1,\n\"x\": [\n".repeat(1000) + &"}\n]\n".repeat(1000))
                .repeat(bytes / 30_000)
        },
    ];
    for damage in damaged {
        let log = |bytes| lines([healthy(0)]) + &damage(bytes) + "\n" + &lines([healthy(1)]);
        let report = assert_linear("report --json", 1_000_000, log).await.succeeded().json();
        assert_eq!(report["read"]["timelines"], 2, "{:.60}", damage(100));
        assert!(report["read"]["damaged"].as_u64() > Some(0));
    }
}

#[tokio::test]
async fn a_whole_timeline_is_found_after_any_number_of_broken_ones() {
    let log = r#"{"tokenclock":1,"x":"#.repeat(10_000) + &lines([healthy(0)]);
    let report = Folder::new().with("log", log).json("report log").await;
    assert_eq!(
        (&report["read"]["timelines"], &report["read"]["damaged"]),
        (&1.into(), &10_000.into())
    );
}

#[tokio::test]
async fn a_log_costs_its_length_on_many_lines_on_one_or_indented() {
    let timelines = |count| (0..count as u64).map(healthy);
    let forms: [&dyn Fn(usize) -> String; 3] = [
        &|count| lines(timelines(count)),
        &|count| lines(timelines(count)).replace('\n', ","),
        &|count| format!("{:#}", serde_json::json!({"entries": Vec::from_iter(timelines(count))})),
    ];
    for form in forms {
        let report = assert_linear("report --json", 2000, form).await.succeeded().json();
        assert_eq!(report["read"]["timelines"], 2000);
    }
}

#[tokio::test]
async fn a_configuration_costs_its_length() {
    let each = |count, item: fn(usize) -> String| (0..count).map(item).collect::<String>();
    let forms: [&dyn Fn(usize) -> String; 5] = [
        &|count| each(count, |n| format!("k{n}: &a{n} 1\n")),
        &|count| "a: &a {x: 1}\n".to_owned() + &each(count, |n| format!("k{n}: {{<<: *a}}\n")),
        &|count| format!("k: {{{}}}", each(count, |n| format!("k{n}: [1], "))),
        &|count| format!("{{{}\"k\": 1}}", each(count, |n| format!("\"k{n}\": [1], "))),
        &|count| each(count, |n| format!("---\napiVersion: v{n}\n")),
    ];
    for form in forms {
        // Refused for what it says, so only after it was read whole.
        let output = assert_linear("check", 20_000, form).await;
        assert!(
            ["unknown key", "no WasmPlugin"].iter().any(|it| output.stderr.contains(it)),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn the_table_of_settings_costs_their_length() {
    let config = |count| {
        let headers: String = (0..count).map(|n| format!("h{n}: v, ")).collect();
        let model = "m".repeat(10 * count);
        format!("rules: [{{name: r, match: {{model: {model}, headers: {{{headers}}}}}}}]")
    };
    let output = assert_linear("check", 5000, config).await.succeeded();
    output.says("match.headers.h4999 v").says("--json shows it whole");
}
