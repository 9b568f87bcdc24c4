//! A simulated GPU behind the OpenAI API. [`Engine`] is the model; [`Gpu`] runs it in real time.

mod answer;
mod api;
mod cache;
mod engine;
mod fault;
mod profile;
mod rate_limit;
mod words;

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

pub use cache::Prompt;
pub use engine::{Competitors, Engine, JobId, Stats, Token};
pub use fault::{Fault, Faults};
pub use profile::{Flavor, Profile};
pub(crate) use rate_limit::RateLimit;
pub(crate) use words::answer_to;

use super::prefill::OnPrefill;
use super::server::{FLUSH, Server};

/// Serves HTTP/1.1 and h2c on the caller's runtime, until dropped.
pub struct Gpu {
    server: Arc<Server>,
    shared: Arc<Shared>,
    driver: JoinHandle<()>,
}

impl Gpu {
    /// Starts on a free loopback port.
    pub async fn start(profile: Profile) -> anyhow::Result<Self> {
        Self::start_on((Ipv4Addr::LOCALHOST, 0).into(), profile).await
    }

    pub async fn start_on(address: SocketAddr, profile: Profile) -> anyhow::Result<Self> {
        profile.check()?;
        let shared = Arc::new(Shared::new(profile));
        let state = shared.clone();
        let handler = Arc::new(move |request| api::serve(state.clone(), request).boxed());
        let server = Arc::new(Server::start(address, shared.listens(), handler)?);
        let driver = tokio::spawn(drive(shared.clone(), server.clone()));
        Ok(Self { server, shared, driver })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// `http://127.0.0.1:PORT`. The API is under `/v1`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    pub fn set_fault(&self, faults: impl Into<Faults>) {
        self.shared.set_faults(faults.into());
    }

    pub fn set_competitors(&self, competitors: Competitors) {
        self.shared.set_competitors(competitors);
    }

    /// What it does with a last assistant message.
    pub fn set_on_prefill(&self, on_prefill: OnPrefill) {
        self.shared.set_on_prefill(on_prefill);
    }

    /// Makes it go on from a last assistant message that has `prefix: true`, which vLLM does not.
    pub(crate) fn accept_prefix_mark(&self) {
        self.shared.with(|state, _| state.accepts_prefix_mark = true);
    }

    pub(crate) fn set_rate_limit(&self, limit: RateLimit) {
        self.shared.with(|state, _| state.rate_limit = Some(limit));
    }

    /// Drops every connection and starts to load the model again. It does not wait for the load.
    pub async fn restart(&self) {
        restart(&self.shared, &self.server).await;
    }

    pub fn stats(&self) -> Stats {
        self.shared.stats()
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

struct Shared {
    profile: Profile,
    started: Instant,
    state: Mutex<State>,
    changed: Notify,
    restart_asked: Notify,
}

struct State {
    engine: Engine,
    readers: HashMap<JobId, mpsc::UnboundedSender<Token>>,
    faults: Faults,
    on_prefill: OnPrefill,
    accepts_prefix_mark: bool,
    rate_limit: Option<RateLimit>,
    rng: fastrand::Rng,
    /// The end of the load that follows a start. A load after idling only makes requests wait.
    serves_from: Duration,
    /// Includes the requests that never reach the engine.
    requests: u64,
}

impl State {
    fn advance(&mut self, now: Duration) {
        for token in self.engine.advance(now) {
            if let Some(reader) = self.readers.get(&token.job) {
                // A reader that has left cancels its job itself.
                let _ = reader.send(token);
            }
        }
    }
}

impl Shared {
    fn new(profile: Profile) -> Self {
        let state = State {
            engine: Engine::new(profile.clone()),
            readers: HashMap::new(),
            faults: Faults::default(),
            on_prefill: OnPrefill::default(),
            accepts_prefix_mark: false,
            rate_limit: None,
            rng: fastrand::Rng::with_seed(!profile.seed),
            serves_from: profile.load_time,
            requests: 0,
        };
        Self {
            profile,
            started: Instant::now(),
            state: Mutex::new(state),
            changed: Notify::new(),
            restart_asked: Notify::new(),
        }
    }

    /// Brings the engine up to the present, and calls `read` with that time.
    fn with<T>(&self, read: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let now = self.started.elapsed();
        state.advance(now);
        read(&mut state, now)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State, Duration) -> T) -> T {
        let result = self.with(change);
        self.changed.notify_one();
        result
    }

    fn is_loading(&self) -> bool {
        self.with(|state, now| now < state.serves_from)
    }

    fn listens(&self) -> bool {
        self.profile.flavor != Flavor::Vllm || !self.is_loading()
    }

    fn stats(&self) -> Stats {
        self.with(|state, _| Stats { requests: state.requests, ..state.engine.stats() })
    }

    fn set_faults(&self, faults: Faults) {
        self.change(|state, _| {
            state.faults = faults;
            state.engine.set_frozen(faults.fault == Fault::Freeze);
        });
    }

    fn set_on_prefill(&self, on_prefill: OnPrefill) {
        self.with(|state, _| state.on_prefill = on_prefill);
    }

    fn set_competitors(&self, competitors: Competitors) {
        self.change(|state, _| state.engine.set_competitors(competitors));
    }
}

async fn drive(shared: Arc<Shared>, server: Arc<Server>) {
    loop {
        let wake = shared.with(|state, now| state.engine.next_wake(now));
        server.listen(shared.listens()).await;
        tokio::select! {
            () = sleep_until(shared.started + wake.unwrap_or_default()), if wake.is_some() => {}
            () = shared.changed.notified() => {}
            () = shared.restart_asked.notified() => {
                sleep(FLUSH).await;
                restart(&shared, &server).await;
            }
        }
    }
}

async fn restart(shared: &Shared, server: &Server) {
    shared.change(|state, now| {
        state.engine.restart(now);
        state.readers.clear();
        state.serves_from = now + shared.profile.load_time;
    });
    server.listen(false).await;
    server.listen(shared.listens()).await;
}
