//! The set-up of one test.

use tokenclock::envoy::{self, Spec};

use super::loans::{Loan, stand_in_url};
use super::*;

/// The deadlines of every scenario that does not set its own. `total` is 30 s.
pub const FIRST_TOKEN: Duration = secs(2);
pub const STALL: Duration = secs(1);

/// The length of a [`healthy`] answer.
pub const TOKENS: usize = 5;

pub fn healthy() -> Script {
    Script::healthy(TOKENS, ms(10))
}

/// The relay must do all that two hops do, so with `E2E_SETUP=relay` it takes their place.
pub fn two_hops() -> Setup {
    match std::env::var("E2E_SETUP").as_deref() {
        Ok("relay") => Setup::Relay,
        Ok("two-hops" | "") | Err(_) => Setup::TwoHops,
        Ok(other) => panic!("E2E_SETUP is `{other}`; expected `relay` or `two-hops`"),
    }
}

type Adjust = Box<dyn FnOnce(&mut Spec)>;

/// Backend `a` is preferred and `b`, which is healthy, is the fallback, behind two hops.
pub struct Scenario {
    a: Script,
    b: Script,
    replicas: usize,
    setup: Setup,
    changes: Vec<Value>,
    http2: bool,
    alone: bool,
    fresh: bool,
    adjustments: Vec<Adjust>,
}

impl Scenario {
    /// `a` is what the preferred backend does.
    pub fn new(a: Script) -> Self {
        Self {
            a,
            b: healthy(),
            replicas: 0,
            setup: two_hops(),
            changes: Vec::new(),
            http2: false,
            alone: false,
            fresh: false,
            adjustments: Vec::new(),
        }
    }

    pub fn b(self, b: Script) -> Self {
        Self { b, ..self }
    }

    /// Makes `a` a steered pool of the mocks `r0`, `r1` and so on, which all play its script.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    pub fn without_fallback(self) -> Self {
        self.config(json!({"routing": {"fallback": null}}))
    }

    /// Only [`two_hops`] and the relay get `retry.max_attempts`, which is 3.
    pub fn setup(self, setup: Setup) -> Self {
        Self { setup: if setup == Setup::TwoHops { two_hops() } else { setup }, ..self }
    }

    /// For a test of what is true only of two hops.
    pub fn never_relayed(self) -> Self {
        Self { setup: if self.setup == Setup::Relay { Setup::TwoHops } else { self.setup }, ..self }
    }

    /// Changes the filter's configuration key by key, at any depth. `null` removes a key.
    pub fn config(mut self, change: Value) -> Self {
        self.changes.push(change);
        self
    }

    pub fn workers(self, workers: usize) -> Self {
        self.spec(move |spec| spec.launch.workers = workers)
    }

    /// HTTP/2 on both sides of Envoy.
    pub fn http2(self, http2: bool) -> Self {
        Self { http2, ..self }
    }

    /// See [`seats::all`].
    pub fn alone(self) -> Self {
        Self { alone: true, ..self }
    }

    /// An Envoy that no other test has used, for a test of its start, its metrics or its memory.
    pub fn fresh(self) -> Self {
        Self { fresh: true, ..self }
    }

    /// Has the last word on the proxy.
    pub fn spec(mut self, adjust: impl FnOnce(&mut Spec) + 'static) -> Self {
        self.adjustments.push(Box::new(adjust));
        self
    }

    pub async fn start(self) -> Rig {
        self.try_start().await.unwrap()
    }

    pub async fn try_start(self) -> anyhow::Result<Rig> {
        let seat = if self.alone { seats::all().await } else { seats::one().await };
        let replicas = (0..self.replicas).map(|index| format!("r{index}"));
        let mut backends = ["a", "b"].map(|name| envoy::Backend::new(name, stand_in_url(name)));
        if self.replicas > 0 {
            backends[0] = envoy::Backend::pool("a", replicas.clone().map(|it| stand_in_url(&it)));
        }
        backends.iter_mut().for_each(|backend| backend.http2 = self.http2);
        let mut config = usual_config(self.setup);
        self.changes.into_iter().for_each(|change| merge(&mut config, change));
        let mut spec = Spec::new(self.setup, backends, config);
        self.adjustments.into_iter().for_each(|adjust| adjust(&mut spec));
        let mut mocks = vec![("a".into(), self.a.clone()), ("b".into(), self.b)];
        mocks.extend(replicas.map(|name| (name, self.a.clone())));
        let envoy = Loan::take(&mut spec, mocks, self.fresh).await?;
        let mut replicas = envoy.backends();
        let (a, b) = (replicas.remove(0), replicas.remove(0));
        let client = if self.http2 { Client::loopback_http2() } else { Client::loopback() }?;
        Ok(Rig { envoy, a, b, replicas, client, spec, _seat: seat })
    }
}

fn usual_config(setup: Setup) -> Value {
    let spell = |span| humantime::format_duration(span).to_string();
    json!({
        "status_path": rig::STATUS_PATH,
        "backends": {"a": {}, "b": {}},
        // The scripts' jitter is far above this CV, and too close to the default for a busy machine.
        "routing": {"prefer": ["a"], "fallback": ["b"], "max_observed_cv": 0.5},
        "deadlines": {"first_token": spell(FIRST_TOKEN), "stall": spell(STALL), "total": "30s"},
        "retry": {"max_attempts": if matches!(setup, Setup::TwoHops | Setup::Relay) { 3 } else { 1 }},
    })
}

pub(super) fn merge(target: &mut Value, change: Value) {
    match (target, change) {
        (Value::Object(target), Value::Object(change)) => {
            for (key, value) in change {
                if value.is_null() {
                    target.shift_remove(&key);
                } else {
                    merge(target.entry(key).or_insert(json!({})), value);
                }
            }
        }
        (target, change) => *target = change,
    }
}
