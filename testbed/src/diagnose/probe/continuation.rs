//! `probe --continuation`: finds out how a server takes up an answer that has broken.
//!
//! It cuts one greedy answer at several points, and has the filter's own seam ask for the rest.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use tokenclock_core::names::{Continuation, NotContinued};
use tokenclock_core::wire::{
    Api, Dialect, ErrorKind, Operation, RequestFacts, RequestScanner, Seam, Splitter, StreamReader,
    Unit, apply_edits,
};

use super::explain;
use super::target::Target;
use crate::diagnose::report::render::{Block, terminal};
use crate::diagnose::timing::{self, Call, Ending, Reply};

const CUTS: usize = 8;
/// A server may round differently when it reads a token than when it writes it, and so now and
/// then choose another word.
const ALLOWED_MISSES: usize = 2;
/// For the same reason, only this many bytes after a cut are compared.
const COMPARED: usize = 32;
const FEWEST_TOKENS: usize = 3 * (CUTS + 1);

/// In the order of preference. A replay waits for the whole text again, so it comes last.
const METHODS: [Continuation; 5] = [
    Continuation::ContinueFinalMessage,
    Continuation::AssistantMessage,
    Continuation::Prefix,
    Continuation::Partial,
    Continuation::Replay,
];

struct Event {
    bytes: Vec<u8>,
    unit: Unit,
}

#[derive(Serialize)]
struct Trial {
    method: Continuation,
    cuts: usize,
    reproduced: usize,
    /// What went wrong at the first cut that was not reproduced.
    problem: Option<String>,
}

impl Trial {
    fn may_pass(&self) -> bool {
        self.cuts - self.reproduced <= ALLOWED_MISSES
    }
}

struct Probe<'a> {
    target: &'a Target,
    call: Call,
    facts: RequestFacts,
    /// The unbroken answer.
    events: Vec<Event>,
}

pub async fn run(
    target: &Target,
    body: Value,
    timeout: Duration,
    as_json: bool,
) -> Result<ExitCode> {
    let call = Call::new(Dialect::Chat, "", body).leave_after(timeout).limit_reply();
    let probe = Probe::start(target, call).await?;
    let cuts = probe.cuts()?;
    let (mut trials, mut found) = (Vec::new(), None);
    for method in METHODS {
        let trial = probe.try_method(method, &cuts).await?;
        found = trial.may_pass().then_some(method);
        trials.push(trial);
        if found.is_some() {
            break;
        }
    }
    terminal::print(&match as_json {
        true => format!("{:#}\n", json!({ "continuation": found, "methods": trials })),
        false => describe(&trials, found),
    })?;
    ensure!(
        found.is_some(),
        "no method reproduces the answer of {}. Leave `continuation` out for this backend: its \
         answers could be joined wrongly.",
        target.name
    );
    Ok(ExitCode::SUCCESS)
}

impl<'a> Probe<'a> {
    async fn start(target: &'a Target, call: Call) -> Result<Self> {
        let mut scanner = RequestScanner::new(Operation::of(Api::Chat));
        scanner.push(&call.payload());
        let facts = scanner.finish();
        Seam::new(&facts).map_err(cannot_continue)?;
        let reply = send(target, &call).await;
        if !reply.is_complete() || !explain::is_stream(&reply) {
            bail!("{}", explain::hopeless(&reply, target).await);
        }
        Ok(Self { target, call, facts, events: events_of(&reply) })
    }

    /// How many events come before each cut.
    fn cuts(&self) -> Result<Vec<usize>> {
        let is_token = |event: &Event| matches!(event.unit, Unit::Output | Unit::Repeat { .. });
        let tokens: Vec<_> =
            (0..self.events.len()).filter(|at| is_token(&self.events[*at])).collect();
        ensure!(
            tokens.len() >= FEWEST_TOKENS,
            "the answer came in {} pieces, and {FEWEST_TOKENS} are needed to cut it. Raise \
             --max-tokens, or ask for a longer answer with --prompts.",
            tokens.len()
        );
        Ok((1..=CUTS).map(|cut| tokens[cut * tokens.len() / (CUTS + 1)]).collect())
    }

    async fn try_method(&self, method: Continuation, cuts: &[usize]) -> Result<Trial> {
        let mut trial = Trial { method, cuts: 0, reproduced: 0, problem: None };
        for cut in cuts {
            let problem = self.try_cut(method, *cut).await?;
            trial.cuts += 1;
            trial.reproduced += usize::from(problem.is_none());
            trial.problem = trial.problem.or(problem);
            if !trial.may_pass() {
                break;
            }
        }
        Ok(trial)
    }

    /// Gives what went wrong, unless the answer goes on as the unbroken one does.
    async fn try_cut(&self, method: Continuation, cut: usize) -> Result<Option<String>> {
        let (before, after) = self.events.split_at(cut);
        let mut seam = Seam::new(&self.facts).map_err(cannot_continue)?;
        join(&mut seam, before);
        if let Some(obstacle) = seam.obstacle() {
            return Err(cannot_continue(obstacle));
        }
        let edits = seam.resume(method, &self.facts, None, None, None);
        let call = self.call.clone().raw_body(apply_edits(&self.call.payload(), &edits));
        let reply = send(self.target, &call).await;
        // Some servers answer 500 when their chat template raises an error.
        if explain::error_kind(&reply) == Some(ErrorKind::Rejected) || reply.status == Some(500) {
            let (status, said) =
                (reply.status.unwrap_or_default(), explain::quote(&reply, self.target));
            return Ok(Some(format!("It refused the request ({status}).{said}")));
        }
        match reply.ending {
            Ending::Complete => {}
            Ending::ErrorEvent(_) => return Ok(Some(explain::failure(&reply, self.target))),
            _ => bail!("{}", explain::failure(&reply, self.target)),
        }
        let events = events_of(&reply);
        if method != Continuation::Replay && writes_again(&text_of(before), &events) {
            return Ok(Some("It began the answer again.".into()));
        }
        let expected = text_of(after);
        let expected = &expected.as_bytes()[..expected.len().min(COMPARED)];
        let fits =
            join(&mut seam, &events).is_some_and(|text| text.as_bytes().starts_with(expected));
        Ok((!fits).then(|| "It wrote other text.".into()))
    }
}

async fn send(target: &Target, call: &Call) -> Reply {
    let reply = timing::time(target.post().body(call.payload()), call).await;
    if explain::met_closed_connection(&reply) {
        return timing::time(target.post().body(call.payload()), call).await;
    }
    reply
}

fn cannot_continue(why: NotContinued) -> anyhow::Error {
    anyhow!(
        "the filter would not continue this answer ({why}). Try other --prompts, or change the \
         request with --extra-body."
    )
}

fn events_of(reply: &Reply) -> Vec<Event> {
    let mut reader = StreamReader::new(Api::Chat, true, reply.header("content-type"), None);
    reader.note_units();
    reader.read(&reply.body);
    let mut events = Vec::new();
    Splitter::default().split(&reader, &reply.body, &mut |bytes, unit| {
        events.push(Event { bytes: bytes.into(), unit: unit.clone() });
    });
    events
}

/// The text that a client would get of these events, unless the seam rejects them.
fn join(seam: &mut Seam, events: &[Event]) -> Option<String> {
    let mut out = Vec::new();
    events.iter().try_for_each(|event| seam.pass(&event.bytes, &event.unit, &mut out)).ok()?;
    Some(content(&out))
}

/// A server that ignores the text so far may well write it again, at temperature 0. The seam drops
/// that like an echo, but a sampled answer would differ. An echo comes in one piece.
fn writes_again(delivered: &str, events: &[Event]) -> bool {
    let mut pieces = events.iter().map(|event| content(&event.bytes));
    let first = pieces.find(|piece| !piece.trim().is_empty()).unwrap_or_default();
    let repeats = |text: &str| text.trim_start().starts_with(delivered.trim());
    repeats(&text_of(events)) && !repeats(&first)
}

fn text_of(events: &[Event]) -> String {
    events.iter().map(|event| content(&event.bytes)).collect()
}

fn content(stream: &[u8]) -> String {
    let text = |data: &str| {
        let event: Value = serde_json::from_str(data).ok()?;
        Some(event["choices"][0]["delta"]["content"].as_str()?.to_owned())
    };
    String::from_utf8_lossy(stream)
        .lines()
        .filter_map(|line| text(line.strip_prefix("data:")?))
        .collect()
}

fn describe(trials: &[Trial], found: Option<Continuation>) -> String {
    let rows = trials.iter().map(|trial| {
        vec![trial.method.to_string(), format!("{} of {}", trial.reproduced, trial.cuts)]
    });
    let mut text = terminal::render(&[Block::table(&["method", "cuts reproduced"], rows)]);
    for Trial { method, problem, .. } in trials {
        text.extend(problem.iter().map(|problem| format!("{method}: {problem}\n")));
    }
    if let Some(method) = found {
        if method == Continuation::Replay {
            text += "\nOnly a replay works. It mends answers at temperature 0, or with a seed.\n";
        }
        text += &format!(
            "\nAdd this to the backend in the configuration, or give `up` --continuation {method}:\n\n    \
             continuation: {method}\n"
        );
    }
    text
}
