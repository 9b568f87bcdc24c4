//! Plays a call and its answer through Envoy once for each pair of HTTP versions.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokenclock::mock::Received;
use tokenclock_core::wire::{Dialect, Endpoint};

use super::samples::Sample;
use crate::support::*;

/// Backend `a` speaks HTTP/1.1 and `b` HTTP/2. A header chooses one, and neither has a fallback.
pub fn scenario(setup: Setup) -> Scenario {
    let http2 =
        json!({"name": "http2", "match": {"headers": {"x-to": "b"}}, "routing": {"prefer": ["b"]}});
    Scenario::new(healthy())
        .setup(setup)
        .without_fallback()
        .config(json!({"routing": {"signals": []}, "rules": [http2]}))
        .spec(|spec| spec.backends[1] = spec.backends[1].clone().with_http2())
}

/// For streams that should never meet a deadline, however busy the machine.
pub fn patient(setup: Setup) -> Scenario {
    scenario(setup)
        .config(json!({"deadlines": {"first_token": "1m", "stall": "1m", "total": "1m"}}))
}

/// A streaming call in the dialect of `path`.
pub fn call_to(path: &str) -> Call {
    let dialect = Endpoint::recognise("POST", path).map_or(Dialect::Opaque, |it| it.dialect);
    Call::new(dialect, path, json!({"model": "m", "stream": true}))
}

pub struct Case {
    pub name: String,
    pub call: Call,
    pub script: Script,
    /// What the client should get from the backend.
    pub body: Bytes,
}

impl Case {
    /// A chat call that is answered with `body` in one piece.
    pub fn new(name: impl Into<String>, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        Self {
            name: name.into(),
            call: Call::chat(),
            script: Script::new().raw(body.clone()),
            body,
        }
    }

    /// A call in the sample's dialect that is answered with `body`.
    pub fn of(sample: &Sample, body: impl Into<Bytes>) -> Self {
        Self::at(sample.path, sample.content_type, body)
    }

    /// A streaming call to `path` that is answered with `body`.
    pub fn at(path: &str, content_type: &str, body: impl Into<Bytes>) -> Self {
        let case = Self::new(path, body).call(call_to(path));
        case.then(|script| script.header("content-type", content_type))
    }

    pub fn call(self, call: Call) -> Self {
        Self { call, ..self }
    }

    pub fn then(self, change: impl FnOnce(Script) -> Script) -> Self {
        Self { script: change(self.script), ..self }
    }
}

/// What the client, the filter and the backend saw of one call.
pub struct Exchange {
    /// The place of its case in the list.
    pub index: usize,
    label: String,
    expected: Bytes,
    pub reply: Reply,
    /// That of the last attempt.
    pub timeline: Timeline,
    pub received: Received,
}

impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{:?}\n{}", self.label, self.reply, self.timeline.to_json())
    }
}

impl Exchange {
    /// The client got exactly the backend's bytes, and a clean end.
    #[track_caller]
    pub fn assert_intact(&self) {
        let (got, sent) = (self.reply.body.len(), self.expected.len());
        assert!(self.reply.body == self.expected, "got {got} bytes for {sent}: {self}");
        assert!(!matches!(self.reply.ending, Ending::Reset(_)), "{self}");
    }

    #[track_caller]
    pub fn assert_outcome(&self, outcome: Outcome) {
        assert_eq!(self.timeline.outcome, outcome.as_str(), "{self}");
    }

    #[track_caller]
    pub fn assert_healthy(&self) {
        self.assert_intact();
        self.assert_outcome(Outcome::Ok);
    }

    /// The client got the expected bytes, then our error event and nothing else.
    #[track_caller]
    pub fn assert_cut(&self, reason: Outcome) {
        let added = self.reply.body.strip_prefix(&*self.expected);
        let added =
            String::from_utf8_lossy(added.unwrap_or_else(|| panic!("bytes were lost: {self}")));
        assert!(added.contains(reason.as_str()) && !added.contains("[DONE]"), "{self}");
        // The test client reads the newer dialects as bytes, and so cannot tell their error events.
        if self.reply.dialect != Dialect::Opaque {
            assert!(matches!(self.reply.ending, Ending::ErrorEvent(_)), "{self}");
        }
        self.assert_outcome(reason);
    }

    pub fn is_limited(&self, by: &str) -> bool {
        self.timeline.limited.iter().any(|word| word == by)
    }
}

/// Plays each case four times, with up to `at_once` calls under way.
pub async fn play(rig: &Rig, cases: &[Case], at_once: usize) -> Vec<Exchange> {
    static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
    let scripts: Arc<[Script]> = cases.iter().map(|case| case.script.clone()).collect();
    for backend in [&rig.a, &rig.b] {
        let scripts = scripts.clone();
        backend.play_with(move |request| {
            scripts[request.header("x-case").unwrap().parse::<usize>().unwrap()].clone()
        });
    }
    let clients = [("1.1", Client::loopback().unwrap()), ("2", Client::loopback_http2().unwrap())];
    let mut calls = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        for ((front, client), (to, back)) in
            clients.iter().flat_map(|it| [(it, ("a", "1.1")), (it, ("b", "2"))])
        {
            let id = format!("call-{}", NEXT_ID.fetch_add(1, Ordering::Relaxed));
            let call = case.call.clone().header("x-case", index.to_string()).header("x-to", to);
            let call = call.header("x-request-id", &id).leave_after(secs(90));
            let label =
                format!("{}, {}, HTTP/{front} to HTTP/{back}", case.name, rig.spec.setup.as_str());
            calls
                .push(async move { (index, id, label, client.send(rig.envoy.url(), &call).await) });
        }
    }
    let replies: Vec<_> = stream::iter(calls).buffer_unordered(at_once).collect().await;

    let mut timelines = last_timelines(rig, replies.iter().map(|(_, id, ..)| id).collect()).await;
    let requests = rig.a.requests().into_iter().chain(rig.b.requests());
    let mut requests: HashMap<_, _> =
        requests.filter_map(|it| Some((it.header("x-request-id")?.to_owned(), it))).collect();
    let exchange = |(index, id, label, reply): (usize, String, String, Reply)| Exchange {
        index,
        expected: cases[index].body.clone(),
        timeline: timelines.remove(&id).unwrap(),
        received: requests
            .remove(&id)
            .unwrap_or_else(|| panic!("no backend got {label}: {reply:?}")),
        label,
        reply,
    };
    replies.into_iter().map(exchange).collect()
}

async fn last_timelines(rig: &Rig, ids: Vec<&String>) -> HashMap<String, Timeline> {
    let mut logged = 0;
    loop {
        let timelines = rig.timelines(logged + 1).await;
        logged = timelines.len();
        let is_last = |it: &Timeline| {
            !it.retry.as_deref().and_then(Verdict::parse).is_some_and(Verdict::retries)
        };
        let last: HashMap<_, _> = timelines
            .into_iter()
            .filter(is_last)
            .filter_map(|it| Some((it.request_id.clone()?, it)))
            .collect();
        if ids.iter().all(|id| last.contains_key(*id)) {
            return last;
        }
    }
}
