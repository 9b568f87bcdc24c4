//! A backend that plays a script for each request and records what it saw.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::Request;
use hyper::body::Incoming;

use super::play::play;
use super::record::{Counts, OpenRequest, Received, SharedRecord};
use super::script::Script;
use super::server::{Reply, Reset, Server};

/// How long a `wait_*` method waits before it gives up.
const PATIENCE: Duration = Duration::from_secs(30);

/// Serves HTTP/1.1 and h2c on a free loopback port, on the caller's runtime, until dropped.
pub struct Backend {
    server: Server,
    state: Arc<State>,
}

struct State {
    name: Arc<str>,
    playlist: Mutex<Playlist>,
    record: SharedRecord,
}

type Choose = Box<dyn FnMut(&Received) -> Script + Send>;

struct Playlist {
    next: VecDeque<Script>,
    default: Choose,
}

impl Backend {
    /// `name` starts every content token, so that a client can tell who answered.
    pub async fn start(name: &str, script: Script) -> anyhow::Result<Self> {
        let playlist =
            Playlist { next: VecDeque::new(), default: Box::new(move |_| script.clone()) };
        let state = Arc::new(State {
            name: name.into(),
            playlist: Mutex::new(playlist),
            record: SharedRecord::default(),
        });
        let shared = state.clone();
        let handler = Arc::new(move |request| shared.clone().answer(request).boxed());
        Ok(Self { server: Server::start((Ipv4Addr::LOCALHOST, 0).into(), true, handler)?, state })
    }

    pub fn name(&self) -> &str {
        &self.state.name
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// `http://127.0.0.1:PORT`. Every path is answered.
    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// The content of an answer of this many tokens: `a0 a1 a2 `.
    pub fn text(&self, tokens: usize) -> String {
        (0..tokens).map(|index| format!("{}{index} ", self.name())).collect()
    }

    /// Replaces the default script. Open responses keep theirs.
    pub fn play(&self, script: Script) {
        self.play_with(move |_| script.clone());
    }

    /// Replaces the default script with one chosen for each request.
    pub fn play_with(&self, choose: impl FnMut(&Received) -> Script + Send + 'static) {
        self.state.playlist().default = Box::new(choose);
    }

    /// Queues a script for one request. The queue goes before the default.
    pub fn play_once(&self, script: Script) {
        self.state.playlist().next.push_back(script);
    }

    /// Plays `script` for `duration`, counted from the next request, and `then` afterwards.
    pub fn play_for(&self, duration: Duration, script: Script, then: Script) {
        let mut first = None;
        self.play_with(move |request| {
            let since = request.arrived - *first.get_or_insert(request.arrived);
            if since < duration { script.clone() } else { then.clone() }
        });
    }

    /// Drops every connection and refuses new ones.
    pub async fn stop(&self) {
        self.server.listen(false).await;
    }

    /// Serves again after [`stop`](Self::stop), on the same port.
    pub async fn restart(&self) {
        self.server.listen(true).await;
    }

    /// Becomes as new, on the same port: no connection, no record, and only this script.
    pub async fn renew(&self, script: Script) -> anyhow::Result<()> {
        self.stop().await;
        self.wait_until(|counts| counts.in_flight == 0).await?;
        self.state.record.send_replace(Default::default());
        self.state.playlist().next.clear();
        self.play(script);
        self.restart().await;
        Ok(())
    }

    pub fn counts(&self) -> Counts {
        self.state.record.borrow().counts
    }

    /// Every request so far, in order of arrival.
    pub fn requests(&self) -> Vec<Received> {
        self.state.record.borrow().requests.values().cloned().collect()
    }

    /// Keeps only [`counts`](Self::counts) from now on, so that a long run does not fill memory.
    pub fn count_only(&self) {
        self.state.record.send_modify(|record| record.counts_only = true);
    }

    /// Waits for a condition such as `|counts| counts.cancelled == 1`.
    pub async fn wait_until(&self, holds: impl Fn(&Counts) -> bool) -> anyhow::Result<Counts> {
        let mut record = self.state.record.subscribe();
        let wait =
            async { anyhow::Ok(record.wait_for(|record| holds(&record.counts)).await?.counts) };
        tokio::time::timeout(PATIENCE, wait).await.with_context(|| {
            format!("backend {} still has {:?} after {PATIENCE:?}", self.name(), self.counts())
        })?
    }

    /// Waits until at least `count` requests have ended, and returns all requests.
    pub async fn wait_for_ended(&self, count: usize) -> anyhow::Result<Vec<Received>> {
        self.wait_until(|counts| counts.requests - counts.in_flight >= count).await?;
        Ok(self.requests())
    }
}

impl State {
    fn playlist(&self) -> MutexGuard<'_, Playlist> {
        self.playlist.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(|_| Reset)?.to_bytes();
        let mut request = Received {
            number: 0,
            method: head.method,
            path: head.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
            version: head.version,
            headers: head.headers,
            body,
            arrived: Instant::now(),
            ended: None,
        };
        let (open, script) = {
            // Locked first, or a test that has seen the request counted could still change its script.
            let mut playlist = self.playlist();
            let open = OpenRequest::begin(self.record.clone(), &mut request);
            (open, playlist.next.pop_front().unwrap_or_else(|| (playlist.default)(&request)))
        };
        play(script, self.name.clone(), &request, open).await
    }
}
