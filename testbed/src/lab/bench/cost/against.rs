//! `bench cost --against`: this program's module beside another, such as the last release's.
//!
//! Both run in the same Envoy configuration and take turns within each round, so that a ratio
//! between them holds even when the machine's speed drifts.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{requests, rig, streams, tokens};
use crate::deploy::envoy::module;
use crate::lab::bench::figures::{Row, interleave};
use crate::lab::bench::proxy::Proxy;
use crate::lab::harness::{Setup, Spec};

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
        let proxies = self.start(|setup| rig::spec(setup, &backend)).await?;
        Ok(rows("", "µs", tokens::per_token(self.rounds, &proxies, tokens::STREAMS).await?))
    }

    pub async fn first_token(&self) -> Result<Vec<Row>> {
        let backend = requests::instant_backend().await?;
        let proxies = self.start(|setup| rig::spec(setup, &backend)).await?;
        let results = requests::short_calls(self.rounds, &proxies).await?;
        let mut all = rows("", "µs", results.clone().map(|[delay, _]| delay));
        all.extend(rows(": CPU per call", "µs", results.map(|[_, cpu]| cpu)));
        Ok(all)
    }

    pub async fn prompt(&self) -> Result<Vec<Row>> {
        let backend = requests::instant_backend().await?;
        let proxies = self.start(|setup| requests::roomy_spec(setup, &backend)).await?;
        let call = rig::call(1_000_000);
        let measure = async |proxy: &Proxy| requests::cpu_per_call(proxy, &call, 100).await;
        Ok(rows(": 1 MB", "ms", interleave(self.rounds, &proxies, measure).await?))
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

    async fn start(&self, spec: impl Fn(Setup) -> Spec) -> Result<[Proxy; 4]> {
        let [a, b, c, d] =
            CASES.map(|(setup, module)| Proxy::envoy(self.with(module, spec(setup))));
        Ok(tokio::try_join!(a, b, c, d)?.into())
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
