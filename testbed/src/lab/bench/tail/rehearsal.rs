//! The workload on a simulated clock, over many seeds that the published runs do not use.

use std::time::Duration;

use serde_json::json;
use tokenclock_core::sim::{Ask, Cluster, Setup, Sim, Story};

use super::contenders::{self, Contender, Settings};
use super::score::{self, Entry, Run};
use super::sdk::{Fate, Seen};
use super::workload::troubles::{self, CALM, Change, LONG_PROMPTS};
use super::workload::{self, Arrival, FALLBACK};
use super::{Job, kept};
use crate::lab::bench::rehearsal::Gpus;
use crate::lab::bench::trace::Trace;
use crate::lab::mock::gpu::{Fault, Stats};

const GPUS: [&str; 5] = ["10.0.0.1:80", "10.0.0.2:80", "10.0.0.3:80", "10.0.0.4:80", "b"];

/// A reader notices a pause of this many seconds.
const NOTICED_S: f64 = 0.5;

/// What befalls the GPUs in a run.
#[derive(Clone, Copy, PartialEq)]
enum Weather {
    Calm,
    Troubles,
    /// One replica has the workload's uneven gaps from the end of the calm, and nothing else happens.
    /// One in this many conversations takes place.
    Uneven(u64),
}

/// Clients do not retry here.
fn play(
    contender: &Contender,
    seed: u64,
    weather: Weather,
    trace: Option<&Trace>,
) -> (Run, Vec<Story>) {
    let Settings::Tokenclock { config, relay } = &contender.proxy else { panic!("it is a peer") };
    let setup = if *relay { Setup::Relay } else { Setup::TwoHops };
    let profiles = workload::gpus(seed);
    let load_time = profiles[0].load_time;
    let mut sim = Sim::with_servers(setup, Gpus::new(GPUS.into_iter().zip(profiles), seed));
    sim.servers.door(GPUS[FALLBACK]).rate_limit = Some(workload::FALLBACK_LIMIT);
    sim.clusters.insert("a".into(), Cluster::of(&GPUS[..FALLBACK]));
    let mut config = config.clone();
    config["routing"]["steer_replicas"] = json!(true);
    sim.start_worker(&config, seed);

    let mut arrivals = workload::arrivals(seed, weather == Weather::Troubles, trace).unwrap();
    if let Weather::Uneven(one_in) = weather {
        arrivals.retain(|arrival| arrival.session.is_multiple_of(one_in));
    }
    let changes = match weather {
        Weather::Calm => Vec::new(),
        Weather::Troubles => troubles::changes(seed),
        Weather::Uneven(_) => {
            vec![(Duration::from_secs(CALM.until), 0, Change::Competitors(LONG_PROMPTS))]
        }
    };
    let mut changes = changes.into_iter().peekable();
    for arrival in &arrivals {
        while let Some((at, gpu, change)) = changes.next_if(|(at, ..)| *at <= arrival.at) {
            sim.run_until(at);
            befall(&mut sim.servers, GPUS[gpu], change, load_time);
        }
        sim.run_until(arrival.at);
        sim.servers.expect(arrival.prompt.clone(), arrival.output_tokens);
        sim.send(0, Ask::posting(arrival.body.clone()));
    }
    sim.settle();

    let after = GPUS.map(|gpu| {
        let stats = sim.servers.engine(gpu).stats();
        Stats { requests: stats.requests + sim.servers.door(gpu).errors, ..stats }
    });
    let calls = arrivals.iter().zip(&sim.servers.work).map(|(call, work)| seen(call, &work.tokens));
    (Run::new(calls.collect(), &[Stats::default(); 5], &after), sim.calls)
}

fn befall(gpus: &mut Gpus, gpu: &str, change: Change, load_time: Duration) {
    match change {
        Change::Competitors(others) => gpus.engine(gpu).set_competitors(others),
        Change::Fault(faults) => {
            gpus.engine(gpu).set_frozen(faults.fault == Fault::Freeze);
            gpus.door(gpu).faults = faults;
        }
        Change::Restart => gpus.restart(gpu, load_time),
    }
    gpus.advance();
}

fn seen(arrival: &Arrival, tokens: &[Duration]) -> Seen {
    let gap = tokens.windows(2).map(|pair| pair[1] - pair[0]).max();
    match (tokens.first(), tokens.last()) {
        (Some(first), Some(last)) if tokens.len() >= arrival.output_tokens as usize => {
            let (first, total) = (*first - arrival.at, *last - arrival.at);
            Seen::answered(arrival, first, gap.unwrap_or_default(), total)
        }
        _ => Seen {
            at_s: arrival.at.as_secs_f64(),
            fate: Fate::Failed,
            first_token_s: tokens.first().map(|first| (*first - arrival.at).as_secs_f64()),
            longest_gap_s: gap.map(|gap| gap.as_secs_f64()),
        },
    }
}

fn rehearse(contender: Contender, seeds: u64, weather: Weather) -> Entry {
    rehearse_with(contender, seeds, weather, None)
}

fn rehearse_with(
    contender: Contender,
    seeds: u64,
    weather: Weather,
    trace: Option<&Trace>,
) -> Entry {
    let runs = (201..201 + seeds).map(|seed| {
        let (run, stories) = play(&contender, seed, weather, trace);
        if let Some(folder) = std::env::var_os("TIMELINES")
            .filter(|it| !it.is_empty() && !matches!(weather, Weather::Uneven(_)))
        {
            let timelines = stories.iter().flat_map(|story| &story.timelines);
            let lines: String = timelines.map(|timeline| timeline.to_json() + "\n").collect();
            let job = Job { contender: &contender, seed, troubled: weather == Weather::Troubles };
            kept::write_file(folder.as_ref(), &job, "access.log", &lines).unwrap();
        }
        run
    });
    let runs = runs.collect();
    Entry { contender, runs }
}

fn shipped(name: &str) -> Contender {
    contenders::load(None).unwrap().into_iter().find(|it| it.name == name).unwrap()
}

#[test]
fn with_no_fault_the_defaults_cut_nothing_and_reroute_under_1_percent() {
    let run = rehearse(shipped("tokenclock, defaults"), 10, Weather::Calm).total();
    assert_eq!(run.failed_or_late(), 0.0);
    assert!(run.percent_to_fallback() < 1.0, "{}", run.percent_to_fallback());
}

#[test]
fn through_all_the_troubles_no_answer_is_lost_and_few_are_late() {
    let run = rehearse(shipped("tokenclock"), 3, Weather::Troubles).total();
    assert_eq!(run.count(Fate::Failed), 0.0);
    assert!(run.per_call(run.failed_or_late()) < 0.05, "{}", run.failed_or_late());
}

#[test]
fn with_room_to_spare_only_the_cv_takes_calls_off_an_uneven_replica() {
    let paused = |contender| percent_paused(&rehearse(contender, 4, Weather::Uneven(2)));
    let without_cv = shipped("tokenclock").ablations().pop().unwrap();
    let (with, without) = (paused(shipped("tokenclock")), paused(without_cv));
    assert!(with < without * 0.6, "{with}% against {without}%");
}

fn percent_paused(entry: &Entry) -> f64 {
    let run = entry.total().during(|phase| phase != CALM);
    let paused = run.calls.iter().filter(|call| call.longest_gap_s > Some(NOTICED_S));
    100.0 * run.per_call(paused.count() as f64)
}

#[test]
#[ignore = "prints figures, and needs an optimised build: make bench-rehearsal"]
fn figures() {
    let file = std::env::var_os("CONTENDERS").filter(|it| !it.is_empty());
    let mut all = contenders::load(file.as_deref().map(AsRef::as_ref)).unwrap();
    all.extend(all.iter().flat_map(Contender::ablations).collect::<Vec<_>>());
    all.retain(Contender::is_ours);
    let trace = std::env::var_os("TRACE").filter(|it| !it.is_empty());
    let trace = trace.map(|file| Trace::read(file.as_ref()).unwrap());
    let all = |weather| {
        Vec::from_iter(all.iter().map(|it| rehearse_with(it.clone(), 10, weather, trace.as_ref())))
    };
    for entries in [all(Weather::Calm), all(Weather::Troubles)] {
        let (answers, costs) = (score::answers(&entries), score::costs(&entries));
        println!("\n{answers}\n\n{costs}\n\n{}", score::phases(&entries));
    }
    for (load, one_in) in [(70, 1), (35, 2)] {
        println!("\nOne uneven replica, at {load}% load: the answers that pause for half a second");
        for entry in all(Weather::Uneven(one_in)) {
            println!("{:5.1}%  {}", percent_paused(&entry), entry.contender.name);
        }
    }
}
