//! `bench cost --against`: this program's module beside another, such as the last release's.
//!
//! The two differ by far less than the machine's speed drifts. So both run in the same Envoy
//! configuration, either at the same time or taking turns call by call.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{requests, rig, streams, tokens};
use crate::deploy::envoy::module;
use crate::lab::bench::figures::{Row, interleave};
use crate::lab::bench::proxy::Proxy;
use crate::lab::client::Client;
use crate::lab::harness::{Setup, Spec};
use crate::lab::mock::Backend;

#[derive(Clone, Copy)]
enum Module {
    Own,
    Other,
}

const CASES: [(Setup, Module); 4] = [
    (Setup::Held, Module::Other),
    (Setup::Held, Module::Own),
    (Setup::TwoHops, Module::Other),
    (Setup::TwoHops, Module::Own),
];

pub struct Comparison {
    other: PathBuf,
    rounds: usize,
}

impl Comparison {
    pub fn new(other: &Path, rounds: usize) -> Result<Self> {
        let file = other.metadata().with_context(|| format!("cannot read {}", other.display()))?;
        ensure!(
            file.is_file(),
            "--against needs a wasm module, and {} is no file",
            other.display()
        );
        Ok(Self { other: other.into(), rounds })
    }

    pub async fn tokens(&self) -> Result<Vec<Row>> {
        let backend = tokens::backend().await?;
        let round = async |proxies: &[Proxy; 4]| {
            tokens::warm_up(proxies).await?;
            let share = |index: usize| tokens::measure(&proxies[index], tokens::STREAMS / 2);
            let one_hop = tokio::try_join!(share(0), share(1))?;
            let two_hops = tokio::try_join!(share(2), share(3))?;
            Ok([one_hop.0, one_hop.1, two_hops.0, two_hops.1])
        };
        Ok(rows("", "µs", self.rounds(|setup| rig::spec(setup, &backend), round).await?))
    }

    pub async fn first_token(&self) -> Result<Vec<Row>> {
        let [delays, cpu] = self.calls(rig::spec, rig::USUAL_PROMPT, requests::SHORT_CALLS).await?;
        Ok(rows("", "µs", delays).into_iter().chain(rows(": CPU per call", "µs", cpu)).collect())
    }

    pub async fn prompt(&self) -> Result<Vec<Row>> {
        let [_, cpu] = self.calls(requests::roomy_spec, 1_000_000, 200).await?;
        Ok(rows(": 1 MB", "µs", cpu))
    }

    pub async fn memory(&self) -> Result<Vec<Row>> {
        let results = interleave(self.rounds, &CASES, async |&(setup, module)| {
            streams::kib_per_stream(|backend| self.with(module, rig::quiet_spec(setup, backend)))
                .await
        });
        Ok(rows("", "KiB", results.await?))
    }

    pub fn size(&self) -> Result<Vec<Row>> {
        let other = [self.other.metadata()?.len() as f64 / 1e3];
        let own = [module::bytes()?.len() as f64 / 1e3];
        Ok(vec![
            Row::new("other module", "KB", &other),
            Row::new("this module", "KB", &own).versus("the other", &other),
        ])
    }

    fn with(&self, module: Module, spec: Spec) -> Spec {
        match module {
            Module::Own => spec,
            Module::Other => Spec { module: Some(self.other.clone()), ..spec },
        }
    }

    /// The time to the first token, and the CPU per call.
    async fn calls(
        &self,
        spec: fn(Setup, &Backend) -> Spec,
        prompt_bytes: usize,
        count: usize,
    ) -> Result<[[Vec<f64>; 4]; 2]> {
        let (backend, call) = (requests::instant_backend().await?, rig::call(prompt_bytes));
        let round = async |proxies: &[Proxy; 4]| {
            let client = Client::loopback()?;
            requests::call_by_call(&client, proxies, &call, count / 4).await?;
            requests::call_by_call(&client, proxies, &call, count).await
        };
        let results = self.rounds(|setup| spec(setup, &backend), round).await?;
        Ok(std::array::from_fn(|figure| {
            results.each_ref().map(|rounds| rounds.iter().map(|round| round[figure]).collect())
        }))
    }

    /// Each round has new proxies. Of two Envoys with the same module, one stays a percent or two
    /// faster for as long as they run.
    async fn rounds<T: Copy>(
        &self,
        spec: impl Fn(Setup) -> Spec,
        round: impl AsyncFn(&[Proxy; 4]) -> Result<[T; 4]>,
    ) -> Result<[Vec<T>; 4]> {
        let mut results = Vec::new();
        for _ in 0..self.rounds {
            let [a, b, c, d] =
                CASES.map(|(setup, module)| Proxy::envoy(self.with(module, spec(setup))));
            results.push(round(&tokio::try_join!(a, b, c, d)?.into()).await?);
        }
        Ok(requests::columns(&results))
    }
}

/// `results` are in the order of [`CASES`].
fn rows(figure: &str, unit: &'static str, results: [Vec<f64>; 4]) -> Vec<Row> {
    let [other_one, own_one, other_two, own_two] = results;
    let pair = |hops: &str, other: &[f64], own: &[f64]| {
        [
            Row::new(format!("{hops}, other module{figure}"), unit, other),
            Row::new(format!("{hops}, this module{figure}"), unit, own)
                .versus("the other", other)
                .at_most(1.0),
        ]
    };
    pair("one hop", &other_one, &own_one)
        .into_iter()
        .chain(pair("two hops", &other_two, &own_two))
        .collect()
}
