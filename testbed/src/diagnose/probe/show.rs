//! The probe's results for a terminal, and as JSON.

use serde_json::{Value, json};

use super::compare::Comparison;
use super::results::{Round, Summary, Verdict};
use crate::diagnose::report::attempt::{FEWEST_PACED_TOKENS, LOADED_CV, STABLE_CV};
use crate::diagnose::report::cohort::UNOBSERVED;
use crate::diagnose::report::format::{self, counted, observed_time};
use crate::diagnose::report::render::Block;
use crate::diagnose::report::summary::card;

fn word(verdict: Verdict) -> String {
    json!(verdict).as_str().unwrap_or_default().to_owned()
}

fn comparison(summaries: &[Summary]) -> Option<Comparison> {
    Some(Comparison::of(summaries.first()?, summaries.get(1)?))
}

/// The first URL's figures are at the top level, whether or not there is a second.
pub fn json(summaries: &[Summary], model: &str, interrupted: bool) -> Value {
    let mut json = json!(summaries[0]);
    json["model"] = model.into();
    json["interrupted"] = interrupted.into();
    if let Some(comparison) = comparison(summaries) {
        json["second"] = json!(summaries[1]);
        json["comparison"] = json!(comparison);
    }
    json
}

pub fn round(name: &str, Round { start, figures }: &Round) -> String {
    format!(
        "{start}  {name}  CV {}  {:10}  gap {:>7}  first token {:>7}  {} of {} completed\n",
        format::cv(figures.gap_cv),
        word(figures.verdict),
        observed_time(figures.gap_mean_ms),
        observed_time(figures.first_token_p50_ms),
        figures.completed,
        figures.requests
    )
}

pub fn blocks(summaries: &[Summary], sweep: bool) -> Vec<Block> {
    let row = |name: &str, cell: fn(&Summary) -> String| {
        [name.into()].into_iter().chain(summaries.iter().map(cell)).collect()
    };
    fn number(number: Option<f64>) -> String {
        number.map_or_else(
            || UNOBSERVED.into(),
            |number| format!("{}", (number * 10.0).round() / 10.0),
        )
    }
    let mut rows: Vec<Vec<String>> = vec![
        row("", |s| s.name.clone()),
        row("completed", |s| format!("{} of {}", s.figures.completed, s.figures.requests)),
        row("tokens in, out", |s| {
            format!("{}, {}", number(s.input_tokens), number(s.output_tokens))
        }),
        row("first token p50", |s| observed_time(s.figures.first_token_p50_ms)),
        row("first token p95", |s| observed_time(s.figures.first_token_p95_ms)),
        row("duration p50", |s| observed_time(s.figures.duration_p50_ms)),
        row("mean gap", |s| observed_time(s.figures.gap_mean_ms)),
        row("CV", |s| format::cv(s.figures.gap_cv)),
    ];
    if summaries.len() > 1 {
        rows.push(row("tokens per arrival", |s| number(s.tokens_per_arrival)));
    }
    if summaries.iter().any(|s| s.cold.is_some()) {
        rows.push(row("cold first token", |s| {
            observed_time(s.cold.as_ref().and_then(|cold| cold.first_token_ms))
        }));
        rows.push(row("  of which model load", |s| {
            observed_time(s.cold.as_ref().and_then(|cold| cold.model_load_ms))
        }));
    }
    if sweep || summaries.iter().any(|s| s.first_token_fit.is_some()) {
        rows.push(row("first token per 1k input", |s| {
            observed_time(s.first_token_fit.map(|line| line.ms_per_1k_input))
        }));
    }
    rows.push(row("verdict", |s| word(s.figures.verdict)));

    let mut blocks = vec![Block::Table(rows)];
    blocks.extend(
        comparison(summaries)
            .into_iter()
            .flat_map(|c| [Block::heading("Side by side"), Block::Text(c.explanation)]),
    );
    for summary in summaries {
        blocks.extend([
            Block::heading(if summaries.len() > 1 { &summary.name } else { "Verdict" }),
            Block::Text(verdict(summary)),
        ]);
        blocks.push(Block::List(notes(summary)));
        blocks.extend(
            summary.findings.iter().enumerate().map(|(index, finding)| card(finding, index == 0)),
        );
    }
    blocks
}

fn verdict(summary: &Summary) -> String {
    let over = format!(
        "{} of {} had a CV over {LOADED_CV}.",
        summary.loaded_requests,
        counted(summary.figures.requests, "request")
    );
    match summary.figures.verdict {
        Verdict::Stable => format!(
            "Stable: the median CV is under {STABLE_CV}. {over} A full batch is steady too, so \
             also compare the mean gap with the idle server's."
        ),
        Verdict::Borderline => {
            format!("Borderline: the median CV is between {STABLE_CV} and {LOADED_CV}. {over}")
        }
        Verdict::Loaded => format!("Loaded: tokens come unevenly. {over}"),
        Verdict::Buffered => {
            "Buffered: tokens come in batches, so their gaps say nothing about the model.".into()
        }
        Verdict::Unknown => "Unknown: no stream had the three arrivals that a CV takes.".into(),
    }
}

fn notes(summary: &Summary) -> Vec<String> {
    let failures = summary
        .failures
        .iter()
        .map(|(why, count)| format!("{} failed: {why}", counted(*count, "request")));
    let other_model =
        summary.answered_as.iter().map(|name| format!("The answers name another model: {name}."));
    let short = summary.output_tokens.filter(|tokens| *tokens < FEWEST_PACED_TOKENS as f64);
    failures
        .chain(other_model)
        .chain(
            short.map(|tokens| {
                format!("The answers are short ({tokens} tokens), so the CV is rough.")
            }),
        )
        .collect()
}
