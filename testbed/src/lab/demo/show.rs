//! The demo's text: two columns that fit in 80 characters.

use std::collections::BTreeMap;
use std::time::Duration;

use console::{Alignment, pad_str, style};
use tokenclock_core::names::Kind;
use tokenclock_core::telemetry::timeline::Timeline;
use tokenclock_core::time::from_ms;

use super::acts::Act;
use super::stage::{FIRST_TOKEN, STALL, TOTAL};
use crate::diagnose::report::attempt::ends_call;
use crate::lab::client::{Ending, Reply};

const COLUMN: usize = 40;

/// The time that one character of a strip stands for.
const CELL: Duration = Duration::from_millis(125);

/// The lines of each column, and the expectations that did not come true.
pub struct Scene {
    pub plain: Vec<String>,
    pub guarded: Vec<String>,
    pub unmet: Vec<&'static str>,
}

impl Scene {
    pub fn new(plain: Vec<String>, guarded: Vec<String>) -> Self {
        Self { plain, guarded, unmet: Vec::new() }
    }

    pub fn expect(mut self, what: &'static str, met: bool) -> Self {
        self.unmet.extend((!met).then_some(what));
        self
    }
}

pub fn prologue() -> String {
    let (first_token, stall, total) = (time(FIRST_TOKEN), time(STALL), time(TOTAL));
    format!(
        "Two real Envoys get the same calls and the same faults, from simulated GPUs.\n\
         Plain Envoy sends to backend a, with one timeout of {total} around each call.\n\
         tokenclock adds {first_token} for the first token, {stall} for a stall, and a fallback b,\n\
         which can also take up an answer that has broken.\n\
         In a strip, · is {} with no token and █ is the same with tokens.\n",
        time(CELL)
    )
}

pub fn heading(number: usize, of: usize, act: Act) -> String {
    format!("\n{}\n{}\n", style(format!("{number}/{of} {}", act.title())).bold(), act.plot())
}

pub fn scene(scene: &Scene) -> String {
    let row = |left: &str, right: &str| {
        let line = format!("  {}{right}", pad_str(left, COLUMN, Alignment::Left, None));
        format!("{}\n", line.trim_end())
    };
    let title = |text| style(text).underlined().to_string();
    let mut text = format!("\n{}", row(&title("plain Envoy"), &title("with tokenclock")));
    for index in 0..scene.plain.len().max(scene.guarded.len()) {
        let line = |column| <[String]>::get(column, index).map_or("", String::as_str);
        text += &row(line(&scene.plain), line(&scene.guarded));
    }
    for expected in &scene.unmet {
        text += &format!("  {} expected {expected}\n", style("WRONG:").red().bold());
    }
    text
}

pub fn epilogue(wrong: &[&str]) -> String {
    if wrong.is_empty() {
        "\nEvery outcome was right. To guard your own server:\n\n  \
         tokenclock up --prefer http://127.0.0.1:8000 --first-token 5s --stall 3s\n"
            .into()
    } else {
        format!("\n{} {}\n", style("Wrong outcomes in:").red().bold(), wrong.join(", "))
    }
}

/// One call: its strip, its ending and its figures.
pub fn call(reply: &Reply) -> Vec<String> {
    let figures = match reply.first_token {
        Some(first) => format!("{} tokens, the first after {}", reply.tokens, time(first)),
        None => "no token".into(),
    };
    let ending = format!("{} after {}", ending(reply), time(reply.total));
    vec![strip(reply), paint(reply, ending), figures]
}

/// Calls over time: who served each, and how the `last` ones felt.
pub fn run(replies: &[Reply], last: usize) -> Vec<String> {
    let server = |reply: &Reply| match reply.backend().unwrap_or("a") {
        _ if !reply.is_complete() => style("✗".to_owned()).red().to_string(),
        "a" => "a".into(),
        other => style(other).cyan().to_string(),
    };
    let mut recent: Vec<_> = replies.iter().rev().take(last).collect();
    recent.sort_by_key(|reply| reply.total);
    // The lower median, so that a few probes of a loaded backend do not stand for all.
    let typical = recent[(recent.len() - 1) / 2];
    let cv = typical.gaps.cv().map_or("-".into(), |cv| format!("{cv:.2}"));
    let longest = typical.gaps.longest().map_or("-".into(), time);
    vec![
        format!("{} calls, each by its backend:", replies.len()),
        replies.iter().map(server).collect(),
        format!("the median of the last {last}:"),
        strip(typical),
        format!("{}, gap CV {cv}, longest {longest}", time(typical.total)),
    ]
}

/// Calls sent at once, grouped by how they ended.
pub fn burst(replies: &[Reply]) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for reply in replies {
        groups.entry((!reply.is_complete(), ending(reply))).or_default().push(reply);
    }
    let lines = |((_, ending), mut group): ((bool, String), Vec<&Reply>)| {
        group.sort_by_key(|reply| reply.total);
        let median = group[group.len() / 2];
        paint(median, format!("{} × {ending}, {}", group.len(), time(median.total)))
    };
    groups.into_iter().map(lines).collect()
}

/// What the client never saw of an attempt: that it failed or lost, and how it came in.
pub fn unseen(timeline: &Timeline) -> Vec<String> {
    let backend = timeline.backend.as_deref().unwrap_or_default();
    let after = |ms: Option<f64>| time(from_ms(ms.unwrap_or_default()));
    let mut notes = Vec::new();
    match timeline.kind.as_deref().and_then(Kind::parse) {
        Some(Kind::Hedge) => {
            notes.push(format!("{backend}: hedge at {}", after(timeline.earlier_attempts_ms)));
        }
        Some(Kind::Continuation) => {
            let tokens = timeline.output_tokens.unwrap_or_default();
            notes.push(format!("{backend}: continued it with {tokens} tokens"));
        }
        _ => {}
    }
    if !ends_call(timeline) {
        notes.push(format!("{backend}: {} after {}", timeline.outcome, after(timeline.total_ms)));
    }
    notes.into_iter().map(note).collect()
}

/// The headers of a continued answer name only the backend that began it.
pub fn continued_ending(reply: &Reply) -> String {
    let ending = if reply.is_complete() { "one whole answer".into() } else { ending(reply) };
    paint(reply, format!("{ending} after {}", time(reply.total)))
}

/// Something that the filter's timelines say.
pub fn note(text: String) -> String {
    style(text).cyan().to_string()
}

fn ending(reply: &Reply) -> String {
    let status = reply.status.unwrap_or_default();
    match (&reply.ending, reply.backend()) {
        (Ending::Complete, Some(backend)) => format!("whole answer from {backend}"),
        (Ending::Complete, None) => "whole answer".into(),
        (Ending::HttpError(Some(reason)), _) => format!("{status} {reason}"),
        (Ending::HttpError(None), _) => format!("HTTP {status}"),
        (Ending::ErrorEvent(Some(reason)), _) => format!("error {reason}"),
        (Ending::Reset(_), _) => format!("{status}, then a bare reset"),
        (other, _) => other.to_string(),
    }
}

fn strip(reply: &Reply) -> String {
    let cell = |at: Duration| at.div_duration_f64(CELL) as usize;
    let has_tokens = |index| reply.arrivals.iter().any(|arrival| cell(arrival.at) == index);
    let cells = 0..=cell(reply.total).min(COLUMN - 5);
    let strip: String = cells.map(|index| if has_tokens(index) { '█' } else { '·' }).collect();
    strip + &paint(reply, if reply.is_complete() { " ✓" } else { " ✗" }.into())
}

/// Green for an answer, yellow for an error that has a reason, and red for the rest.
fn paint(reply: &Reply, text: String) -> String {
    let text = style(text);
    match (reply.is_complete(), reply.reason()) {
        (true, _) => text.green(),
        (false, Some(_)) => text.yellow(),
        (false, None) => text.red(),
    }
    .to_string()
}

fn time(span: Duration) -> String {
    match span.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        _ => format!("{:.1} s", span.as_secs_f64()),
    }
}
