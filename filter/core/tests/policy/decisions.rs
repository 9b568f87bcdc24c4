//! Holds the core to a record of what it decides in seeded worlds, so that a change of structure
//! cannot change behaviour unnoticed.
//!
//! `decisions.txt` has a line for each world, with a digest of every action, timeline, status and
//! metric in it. After a deliberate change, write it again with `make record`. To see what changed,
//! set `TRACE` to a file, run this test before and after, and compare the two files.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::hash::Hasher;

use tokenclock_core::names::{Cause, Choice, Outcome, ReplicaChoice, Signal, Verdict};

use crate::prelude::{test, *};
use crate::worlds::{self, Kind};

const WORLDS: u64 = 400;
const RECORD: &str = include_str!("decisions.txt");

/// All that can be seen of a world from outside.
fn trace(sim: &mut Sim) -> String {
    let mut text = String::new();
    for (index, call) in sim.calls.iter().enumerate() {
        writeln!(text, "call {index} edited {}", call.edited_body.is_some()).unwrap();
        call.actions.iter().for_each(|(ms, action)| writeln!(text, "{ms} {action:?}").unwrap());
        call.relayed.iter().for_each(|(ms, body)| writeln!(text, "{ms} {body}").unwrap());
        call.timelines.iter().for_each(|it| writeln!(text, "{}", it.to_json()).unwrap());
    }
    sim.run(200);
    writeln!(text, "{:?}", sim.status().backends).unwrap();
    sim.memory.all_metrics().iter().for_each(|it| writeln!(text, "{it:?}").unwrap());
    text
}

fn digest(text: &str) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(text.as_bytes());
    hasher.finish()
}

fn write_if_asked(variable: &str, text: &str) {
    if let Some(path) = std::env::var_os(variable) {
        std::fs::write(path, text).unwrap();
    }
}

#[test]
fn the_core_decides_as_recorded() {
    let (mut lines, mut traces, mut words) = (String::new(), String::new(), BTreeSet::new());
    for (seed, setup) in
        (0..WORLDS).zip([Setup::DropIn, Setup::Held, Setup::TwoHops].into_iter().cycle())
    {
        let setup = if seed < 340 { setup } else { Setup::Relay };
        let kind = match seed {
            ..200 | 340..370 => Kind::Servers,
            200..300 | 370..390 => Kind::Pool,
            _ => Kind::Providers,
        };
        let mut sim = worlds::run(seed, setup, kind);
        let trace = trace(&mut sim);
        let timelines = || sim.calls.iter().flat_map(|call| &call.timelines);
        let (attempts, digest) = (timelines().count(), digest(&trace));
        let ok = timelines().filter(|timeline| timeline.outcome == "ok").count();
        writeln!(lines, "{seed} {setup:?}: {ok} of {attempts} attempts ok, {digest:016x}").unwrap();
        for it in timelines() {
            let said = [&it.cause, &it.choice, &it.signal, &it.retry, &Some(it.outcome.clone())];
            words.extend(said.into_iter().chain([&it.replica_choice]).flatten().cloned());
        }
        if std::env::var_os("TRACE").is_some() {
            write!(traces, "world {seed}\n{trace}").unwrap();
        }
    }
    write_if_asked("TRACE", &traces);
    write_if_asked("RECORD", &lines);

    let known = (Outcome::ALL.iter().map(|it| it.as_str()))
        .chain(Cause::ALL.iter().map(|it| it.as_str()))
        .chain(Choice::ALL.iter().map(|it| it.as_str()))
        .chain(ReplicaChoice::ALL.iter().map(|it| it.as_str()))
        .chain(Signal::ALL.iter().map(|it| it.as_str()))
        .chain(Verdict::ALL.iter().map(|it| it.as_str()));
    // A drained backend is only ever a fallback here, and a signal describes a preferred one.
    let unseen: Vec<_> = known.filter(|word| !words.contains(*word)).collect();
    assert_eq!(unseen, ["drained"], "the worlds are too tame");
    if std::env::var_os("RECORD").is_none() {
        let changed = lines.lines().zip(RECORD.lines()).filter(|(now, then)| now != then);
        assert_eq!(changed.take(3).collect::<Vec<_>>(), [], "the first worlds that differ");
        assert_eq!(lines.len(), RECORD.len());
    }
}
