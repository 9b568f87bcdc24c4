//! What a call costs once, and how costs grow with sizes.

use std::path::Path;

use anyhow::Result;

use super::rig::{self, USUAL_PROMPT};
use crate::diagnose::report::stats::median;
use crate::lab::bench::figures::{Row, interleave};
use crate::lab::bench::proxy::Proxy;
use crate::lab::client::{Call, Client};
use crate::lab::harness::{Setup, Spec};
use crate::lab::mock::{Backend, Script, ms};

/// Ten times the size may cost this much more and still count as linear. A square would give 100.
const LINEAR: f64 = 15.0;

/// In one round.
pub const SHORT_CALLS: usize = 1000;

/// It answers at once, with one token.
pub async fn instant_backend() -> Result<Backend> {
    rig::backend(Script::healthy(1, ms(0))).await
}

/// For each proxy, the median microseconds to the first token and of CPU, over `count` calls.
/// A call takes so little time that the proxies can take turns call by call.
pub async fn call_by_call<const N: usize>(
    client: &Client,
    proxies: &[Proxy; N],
    call: &Call,
    count: usize,
) -> Result<[[f64; 2]; N]> {
    let (mut calls, mut rng) = ([const { Vec::new() }; N], fastrand::Rng::with_seed(0));
    let mut order: [usize; N] = std::array::from_fn(|index| index);
    for _ in 0..count {
        // In a fixed order, a proxy would gain from always following one that runs the same code.
        rng.shuffle(&mut order);
        for index in order {
            let proxy = &proxies[index];
            let (seconds, reply) = proxy.cpu_during(rig::complete(client, proxy, call)).await?;
            let delay = reply.first_token.unwrap_or(reply.total);
            calls[index].push([delay.as_secs_f64() * 1e6, seconds * 1e6]);
        }
    }
    Ok(calls.map(|calls| columns(&calls).map(|values| median(values).unwrap_or(f64::NAN))))
}

/// The same for each round, with the usual prompt.
async fn short_calls<const N: usize>(
    rounds: usize,
    proxies: &[Proxy; N],
) -> Result<[[Vec<f64>; 2]; N]> {
    let (client, call) = (Client::loopback()?, rig::call(USUAL_PROMPT));
    let round = async |_: &()| call_by_call(&client, proxies, &call, SHORT_CALLS).await;
    round(&()).await?;
    let [medians] = interleave(rounds, &[()], round).await?;
    Ok(columns(&medians).map(|rounds| columns(&rounds)))
}

pub async fn first_token(rounds: usize, floor: Option<&Path>) -> Result<Vec<Row>> {
    let backend = instant_backend().await?;
    let spec = |setup| rig::spec(setup, &backend);
    let all: Vec<_> = match floor {
        Some(floor) => short_calls(rounds, &rig::with_floors(floor, spec).await?).await?.into(),
        None => short_calls(rounds, &rig::all(spec).await?).await?.into(),
    };
    let ([bare, bare_cpu], own, floors) = (&all[0], &all[1..4], &all[4..]);
    let mut rows = vec![
        Row::new("bare Envoy", "µs", bare),
        Row::new("one hop", "µs", &own[0][0]).versus("bare", bare).at_most(1.3),
        Row::new("two hops", "µs", &own[1][0]).versus("bare", bare).at_most(2.0),
        Row::new("relay", "µs", &own[2][0]).versus("bare", bare),
    ];
    for (name, [floor, _]) in rig::GUARDED.into_iter().zip(floors) {
        rows.push(Row::new(format!("{name}: the floor"), "µs", floor).versus("bare", bare));
    }
    rows.push(Row::new("bare Envoy: CPU per call", "µs", bare_cpu));
    for (name, [_, cpu]) in rig::GUARDED.into_iter().zip(own) {
        rows.push(Row::new(format!("{name}: CPU per call"), "µs", cpu).versus("bare", bare_cpu));
    }
    Ok(rows)
}

/// Over its buffer limit the filter would not read a request, which costs less.
pub fn roomy_spec(setup: Setup, backend: &Backend) -> Spec {
    Spec { buffer_limit: 16 << 20, ..rig::spec(setup, backend) }
}

pub async fn prompt(rounds: usize) -> Result<Vec<Row>> {
    let backend = instant_backend().await?;
    let proxies = rig::all(|setup| roomy_spec(setup, &backend)).await?;
    let (small, large) = (rig::call(1_000_000), rig::call(10_000_000));
    let results = interleave(rounds, &proxies, async |proxy| {
        Ok([cpu_per_call(proxy, &small, 50).await?, cpu_per_call(proxy, &large, 10).await?])
    });
    let [[bare, bare_10], [one, one_10], [two, two_10], [relay, relay_10]] =
        results.await?.map(|rounds| columns(&rounds));
    Ok(vec![
        Row::new("bare Envoy, 1 MB", "ms", &bare),
        Row::new("one hop, 1 MB", "ms", &one).versus("bare", &bare).at_most(2.0),
        Row::new("two hops, 1 MB", "ms", &two).versus("bare", &bare).at_most(2.0),
        Row::new("relay, 1 MB", "ms", &relay).versus("bare", &bare),
        Row::new("bare Envoy, 10 MB", "ms", &bare_10).versus("1 MB", &bare),
        Row::new("one hop, 10 MB", "ms", &one_10).versus("1 MB", &one).at_most(LINEAR),
        Row::new("two hops, 10 MB", "ms", &two_10).versus("1 MB", &two).at_most(LINEAR),
        Row::new("relay, 10 MB", "ms", &relay_10).versus("1 MB", &relay).at_most(LINEAR),
    ])
}

/// Milliseconds per call, one call at a time, after one that opens the connections.
async fn cpu_per_call(proxy: &Proxy, call: &Call, count: u32) -> Result<f64> {
    let client = Client::loopback()?;
    rig::complete(&client, proxy, call).await?;
    let calls = async {
        for _ in 0..count {
            rig::complete(&client, proxy, call).await?;
        }
        Ok(())
    };
    Ok(proxy.cpu_during(calls).await?.0 * 1e3 / f64::from(count))
}

#[derive(Clone, Copy)]
struct Shape {
    event_bytes: usize,
    prompt_bytes: usize,
    events: usize,
}

pub async fn linearity(rounds: usize) -> Result<Vec<Row>> {
    let usual = Shape { event_bytes: 200, prompt_bytes: USUAL_PROMPT, events: 100 };
    let shapes = [
        usual,
        Shape { event_bytes: 2000, ..usual },
        Shape { prompt_bytes: 10 * USUAL_PROMPT, ..usual },
        Shape { events: 1000, ..usual },
    ];
    let results = interleave(rounds, &shapes, async |&shape| cpu_and_memory(shape).await).await?;
    let [[cpu, memory], larger @ ..] = results.map(|rounds| columns(&rounds));
    let mut rows = vec![
        Row::new("usual: CPU per call", "ms", &cpu),
        Row::new("usual: memory", "KiB", &memory),
    ];
    for (name, [more_cpu, more_memory]) in ["event", "prompt", "stream"].iter().zip(larger) {
        let cpu_row = Row::new(format!("10 × {name}: CPU per call"), "ms", &more_cpu);
        let memory_row = Row::new(format!("10 × {name}: memory"), "KiB", &more_memory);
        rows.push(cpu_row.versus("usual", &cpu).at_most(LINEAR));
        rows.push(memory_row.versus("usual", &memory).at_most(LINEAR));
    }
    Ok(rows)
}

/// For each of 200 streams through a new Envoy, measured while they are still open after their
/// last token.
async fn cpu_and_memory(shape: Shape) -> Result<[f64; 2]> {
    const STREAMS: usize = 200;
    const FRAMING_BYTES: usize = 195;
    let padding = "w".repeat(shape.event_bytes - FRAMING_BYTES);
    let event = |script: Script, index| script.text(format!("{padding}{index}")).wait(ms(8));
    let script = (1..shape.events).fold(Script::new().role(), event).text("the end").hang();
    let backend = rig::backend(script).await?;
    let proxy = Proxy::envoy(rig::quiet_spec(Setup::Held, &backend)).await?;
    let call = rig::call(shape.prompt_bytes);
    backend.play_once(Script::healthy(100, ms(0)));
    rig::complete(&Client::loopback()?, &proxy, &call).await?;
    let before = proxy.resident_kib()?;
    let (seconds, _open) = proxy.cpu_during(rig::open(&proxy, &call, STREAMS, "the end")).await?;
    Ok([seconds * 1e3, proxy.resident_kib()? - before].map(|total| total / STREAMS as f64))
}

pub fn columns<T: Copy, const N: usize>(rounds: &[[T; N]]) -> [Vec<T>; N] {
    std::array::from_fn(|column| rounds.iter().map(|round| round[column]).collect())
}
