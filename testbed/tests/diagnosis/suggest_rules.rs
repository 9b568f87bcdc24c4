//! `tokenclock report --suggest --config`.

use serde_json::{Value, json};
use tokenclock_core::telemetry::timeline::Timeline;

use crate::support::{Folder, Output, healthy, lines, paced, whole};

fn under(rule: &str, timelines: impl Iterator<Item = Timeline>) -> String {
    lines(timelines.map(|t| Timeline { rule: Some(rule.into()), ..t }))
}

/// Calls of 4 s under the rule `code`, which get a `response` of 12 s and a `total` of 28 s.
fn code() -> String {
    under("code", (0..30).map(|n| whole(n, 4e3)))
}

/// The command's output, and the rules that `check` finds in it.
async fn fill(name: &str, file: &str, log: String) -> (Output, Value) {
    let folder = Folder::new().with("log", log).with(name, file);
    let output = folder.run(&format!("report log --suggest --config {name}")).await.succeeded();
    let checked = folder.with(name, &output.stdout).json(&format!("check {name}")).await;
    (output, checked["rules"].clone())
}

#[tokio::test]
async fn a_file_of_backends_keeps_its_comments_and_each_rule_gets_its_own_deadlines() {
    let file = "\
# Zürich
backends:
  a: { url: 'http://127.0.0.1:8000' }  # ours
rules:
  - name: code
    match: { model: coder }
    deadlines:
      response: 5m  # a guess
      upload: 2m    # slow clients

  # The rest
  - name: chat
    match: { model: 'chat-*' }  # any size
  - { name: rare, match: { model: r1 } }
";
    let log = code()
        + &under("chat", (30..60).map(healthy))
        + &under("rare", (60..63).map(healthy))
        + &under("gone", (70..75).map(healthy));

    let (output, _) = fill("estate.yaml", file, log).await;

    let chat = "size\n    deadlines:\n      first_token: 1s\n      stall: 2s\n      total: 170s\n";
    let expected = file
        .replace("5m", "12s")
        .replace("clients\n", "clients\n      total: 28s\n")
        .replace("size\n", chat);
    assert_eq!(output.stdout, expected);
    output.says("Rule rare keeps its deadlines: it has 3 completed calls, and needs 20");
    output.says("has no rule gone, which leaves out 5 completed calls").says("(0 of 60");
}

#[tokio::test]
async fn a_rule_without_figures_does_not_inherit_the_top_levels_new_deadlines() {
    let file = json!({"rules": [{"match": {"model": "r1"}, "deadlines": {"total": "2m"}}]});
    let log = under("default", (0..30).map(healthy).chain((30..60).map(|n| whole(n, 4e3))));

    let (output, rules) = fill("filter.json", &file.to_string(), log).await;

    let limits = |rule: &Value| {
        json!(["first_token", "response", "stall", "total"].map(|key| &rule["deadlines"][key]))
    };
    assert_eq!(limits(&rules[0]), json!(["2m", "2m", "2m", "2m"]));
    assert_eq!(output.json()["deadlines"]["response"], "12s");
    assert_eq!(output.json()["rules"][0]["match"], file["rules"][0]["match"]);
    output.says("Rule rule-1 would inherit deadlines that fit other calls");
}

#[tokio::test]
async fn the_users_other_deadlines_still_fit_in() {
    let file = "rules:\n- name: code\n  match: { model: coder }\n  \
                deadlines: { queue: 100s, first_token: 200s }\n\
                deadlines: { stall: 1s, tool_call_stall: 1s, hold: 2s }";
    let log = code() + &under("default", (30..60).map(|n| paced(n, 2e3, 100)));

    let (output, _) = fill("filter.yaml", file, log).await;

    output.says("first_token: 200s, response: 12s, total: 300s").says("tool_call_stall: 2s");
    output.says("deadlines.hold (2s) is not longer than");
}

#[tokio::test]
async fn a_rule_that_shares_its_deadlines_through_an_anchor_changes_alone() {
    let rule = |name, deadlines| {
        format!("- name: {name}  # why\n  match: {{ model: {name} }}\n  deadlines: {deadlines}\n")
    };
    for (first, second) in [("code", "other"), ("other", "code")] {
        let file =
            format!("rules:\n{}{}", rule(first, "&usual { total: 9m }"), rule(second, "*usual"));

        let (output, rules) = fill("filter.yaml", &file, code()).await;

        let total = |name| rules[usize::from(name == second)]["deadlines"]["total"].clone();
        assert_eq!([total("code"), total("other")], ["28s", "9m"]);
        assert_eq!(output.stdout.matches("# why").count(), 2);
    }
}

#[tokio::test]
async fn yaml_that_cannot_be_edited_keeps_its_settings_and_says_what_is_lost() {
    let file =
        "rules:\n- &base { name: code, match: { model: a } }  # why\n- { <<: *base, name: b }\n";

    let (output, rules) = fill("filter.yaml", file, code()).await;

    assert_eq!(
        [0, 1].map(|at| rules[at]["deadlines"]["response"].clone()),
        [json!("12s"), json!(null)]
    );
    output.says("but not its comments or anchors");
}

#[tokio::test]
async fn a_probes_timelines_count_under_the_rule_for_their_model() {
    let file = "rules:\n- match: { class: batch }\n- match: { model: 'm*' }\n";
    let (_, rules) = fill("filter.yaml", file, lines((0..30).map(healthy))).await;
    let first_token = [0, 1, 2].map(|at| rules[at]["deadlines"]["first_token"].clone());
    assert_eq!(first_token, ["5m", "1s", "5m"]);
}

#[tokio::test]
async fn a_file_that_cannot_be_filled_is_refused_with_the_cause() {
    for (file, cause) in [
        ("", "file is empty"),
        ("deadlines: { totl: 5s }", "totl"),
        ("deadlines:\n", "it has no value"),
        ("apiVersion: v1", "not what `generate` makes"),
        ("mode: observe", "The file has no rule code"),
    ] {
        let folder = Folder::new().with("log", code()).with("file", file);
        folder.run("report log --suggest --config file").await.refuses(cause);
    }
}
