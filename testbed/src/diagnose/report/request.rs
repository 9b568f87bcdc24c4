//! One call, across its attempts.

use tokenclock_core::names::Limit;
use tokenclock_core::telemetry::timeline::Timeline;

use super::attempt::{Attempt, Stage, ends_call, number_and_kind};
use super::calls::Call;
use super::cohort::UNOBSERVED;
use super::diagnosis::Examiner;
use super::format::{self, observed_time};
use super::meanings;
use super::render::{Block, Waterfall};

/// A client may send the same id every time.
pub const MOST_ATTEMPTS: usize = 200;

pub fn has_id(t: &Timeline, id: &str) -> bool {
    [&t.request_id, &t.call_id, &t.trace_id].into_iter().any(|own| own.as_deref() == Some(id))
}

pub fn describe<'a>(call: &'a Call, examiner: &Examiner<'a>) -> Vec<Block> {
    let mut blocks = vec![Block::heading("Call"), Block::Waterfalls(vec![Waterfall::of(call)])];
    blocks.extend(call.0.iter().map(|t| attempt(t, examiner)));
    if call.last().retried() {
        blocks.push(Block::Text(
            "The last attempt here was retried, but the next one is not in these files.".into(),
        ));
    } else if !ends_call(call.last()) {
        blocks.push(Block::Text(
            "The attempt that ran beside this one is not in these files.".into(),
        ));
    }
    blocks
}

/// The facts that are present, each after its words.
fn present<const N: usize>(facts: [(&str, Option<String>); N]) -> String {
    let facts: Vec<_> =
        facts.into_iter().filter_map(|(words, fact)| Some(format!("{words} {}", fact?))).collect();
    facts.join(", ")
}

fn meaning(t: &Timeline) -> String {
    let mut words = format!("{} {}", t.outcome, t.cause.as_deref().unwrap_or(""));
    // The other limits share their names with outcomes that mean something else.
    if t.limited.iter().any(|limit| limit == Limit::NotRelayed.as_str()) {
        words += &format!(" {}", Limit::NotRelayed);
    }
    let verdict = t.retry.as_deref().and_then(meanings::of_verdict);
    let not_continued = t.not_continued.as_deref().and_then(meanings::of_not_continued);
    meanings::of(&words).chain(verdict).chain(not_continued).collect::<Vec<_>>().join(" ")
}

fn attempt<'a>(t: &'a Timeline, examiner: &Examiner<'a>) -> Block {
    let word = |word: &Option<String>| word.as_deref().map(format::name);
    let time = |ms: Option<f64>| ms.map(format::time);
    let tokens =
        |count: Option<u64>, estimated| {
            let about = if estimated { "about " } else { "" };
            Some(count.map_or_else(
                || UNOBSERVED.into(),
                |count| format!("{about}{}", format::count(count)),
            ))
        };
    let relevant = |stage: &Stage| match stage {
        Stage::EarlierAttempts | Stage::Backoff | Stage::ModelLoad => {
            stage.of(t).is_some_and(|ms| ms > 0.0)
        }
        Stage::Unanswered => t.unanswered_ms.is_some(),
        _ => true,
    };
    let stages = Stage::ALL
        .into_iter()
        .filter(relevant)
        .map(|stage| format!("{}: {}", stage.name(), observed_time(stage.of(t))));
    let abnormal = examiner
        .blame(t)
        .into_iter()
        .map(|blame| format!("{} ({} lost)", blame.cause.title(), format::time(blame.lost_ms)));
    let limits = t.deadlines.unwrap_or_default();
    let facts = vec![
        ("Started", t.start_unix_ms.map(format::date).unwrap_or_default()),
        (
            "Request",
            present([
                ("task", word(&t.task)),
                ("model", word(&t.model)),
                ("served as", word(&t.backend_model)),
                ("tenant", word(&t.tenant)),
                ("class", word(&t.class)),
                ("rule", word(&t.rule)),
                ("mode", word(&t.mode)),
                ("trace", word(&t.trace_id)),
            ]),
        ),
        (
            "Routing",
            present([
                ("backend", word(&t.backend)),
                ("region", word(&t.region)),
                ("chosen as", word(&t.choice)),
                ("on the signal", word(&t.signal)),
                ("continuing by", word(&t.continuation)),
                ("replica", word(&t.replica)),
                ("picked by", word(&t.replica_choice)),
                ("enforcing would route to", word(&t.would_route_to)),
                ("its request id", word(&t.backend_request_id)),
            ]),
        ),
        ("Stages", stages.collect::<Vec<_>>().join("; ")),
        (
            "Gaps",
            present([
                ("mean", Some(observed_time(t.gap_mean_ms))),
                ("CV", Some(format::cv(t.gap_cv))),
                ("longest", time(t.gap_max_ms)),
            ]),
        ),
        (
            "Tokens",
            present([
                ("input", tokens(t.input_tokens, t.input_tokens_estimated)),
                ("cached", t.cached_tokens.map(format::count)),
                ("output", tokens(t.output_tokens, t.output_tokens_estimated)),
                ("output cap", t.output_cap.map(format::count)),
                ("reasoning", t.reasoning_tokens.map(format::count)),
            ]),
        ),
        (
            "Deadlines",
            present([
                ("queue", time(limits.queue_ms)),
                ("first token", time(limits.first_token_ms)),
                ("response", time(limits.response_ms)),
                ("stall", time(limits.stall_ms)),
                ("total", time(limits.total_ms)),
                ("left at the end", time(t.budget_left_ms)),
            ]),
        ),
        (
            "Ending",
            present([
                ("status", t.status.map(|status| status.to_string())),
                ("cause", word(&t.cause)),
                ("retry", word(&t.retry)),
                ("to", word(&t.retry_to)),
                ("not continued for", word(&t.not_continued)),
                (
                    "enforcing would give",
                    (t.outcome != t.ending()).then(|| format::name(&t.outcome)),
                ),
            ]),
        ),
        ("Meaning", meaning(t)),
        ("Limited", t.limited.join(", ")),
        ("Abnormal", abnormal.collect::<Vec<_>>().join("; ")),
    ];
    let title = format!(
        "Attempt {}: {}, {}",
        number_and_kind(t),
        format::name(t.ending()),
        observed_time(t.total_ms)
    );
    Block::Card(title, facts.into_iter().filter(|(_, text)| !text.is_empty()).collect())
}
