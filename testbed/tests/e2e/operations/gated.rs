//! A backend whose streams each last until the test ends them, in whatever order they arrive.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::channel::Channel;
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::support::*;

const TOKEN: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{\"content\":\"word \"}}]}\n\n";
const END: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n\
                   data: [DONE]\n\n";
const PATIENCE: Duration = secs(60);

pub struct Gated {
    port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The calls that have not arrived yet, by their request id.
    expected: HashMap<String, Gate>,
    running: u32,
    most_at_once: u32,
}

/// The backend's side of an [`Open`] call.
struct Gate {
    tokens_sent: watch::Sender<usize>,
    end: oneshot::Receiver<()>,
}

/// A call that is waiting in the proxy, or streaming.
pub struct Open {
    id: String,
    tokens_sent: watch::Receiver<usize>,
    end: oneshot::Sender<()>,
    client: JoinHandle<Reply>,
}

impl Gated {
    pub async fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let backend = Self { port: listener.local_addr()?.port(), state: Arc::default() };
        let state = Arc::clone(&backend.state);
        tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                let state = Arc::clone(&state);
                let service =
                    hyper::service::service_fn(move |request| answer(request, Arc::clone(&state)));
                let server = hyper::server::conn::http1::Builder::new();
                tokio::spawn(server.serve_connection(TokioIo::new(connection), service));
            }
        });
        Ok(backend)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn most_at_once(&self) -> u32 {
        self.state.lock().unwrap().most_at_once
    }

    /// Sends a call with this request id to `proxy`, on a connection of its own.
    pub fn call(&self, proxy: &str, id: &str) -> Result<Open> {
        let ((counter, tokens_sent), (end, told)) = (watch::channel(0), oneshot::channel());
        let gate = Gate { tokens_sent: counter, end: told };
        self.state.lock().unwrap().expected.insert(id.into(), gate);
        let (http, proxy) = (Client::loopback()?, proxy.to_owned());
        let call = Call::chat().header("x-request-id", id);
        let client = tokio::spawn(async move { http.send(proxy, &call).await });
        Ok(Open { id: id.into(), tokens_sent, end, client })
    }
}

async fn answer(
    request: Request<Incoming>,
    state: Arc<Mutex<State>>,
) -> Result<Response<Channel<Bytes>>> {
    let id = request.headers()["x-request-id"].to_str()?;
    let Gate { tokens_sent, mut end } = {
        let mut state = state.lock().unwrap();
        state.running += 1;
        state.most_at_once = state.most_at_once.max(state.running);
        state.expected.remove(id).context("the call came twice")?
    };
    let (mut body, response) = Channel::new(1);
    tokio::spawn(async move {
        while body.send_data(TOKEN.into()).await.is_ok() {
            tokens_sent.send_modify(|count| *count += 1);
            if timeout(ms(50), &mut end).await.is_ok() {
                break;
            }
        }
        // Before the end is sent, since the proxy may then give the slot away at once.
        state.lock().unwrap().running -= 1;
        body.send_data(END.into()).await
    });
    Ok(Response::builder().header("content-type", "text/event-stream").body(response)?)
}

impl Open {
    /// Waits until the backend is streaming its answer.
    pub async fn started(&self) -> Result<()> {
        let mut tokens_sent = self.tokens_sent.clone();
        let started = timeout(PATIENCE, tokens_sent.wait_for(|&count| count > 0)).await;
        started.with_context(|| format!("{} never reached the backend", self.id))??;
        Ok(())
    }

    /// Ends the answer properly, and checks that the client got every byte of it.
    pub async fn finish(self) -> Result<()> {
        let _ = self.end.send(());
        let reply = timeout(PATIENCE, self.client).await??;
        assert!(reply.is_complete(), "{}: {reply:?}", self.id);
        assert_eq!(reply.text(), TOKEN.repeat(*self.tokens_sent.borrow()) + END, "{}", self.id);
        Ok(())
    }
}
