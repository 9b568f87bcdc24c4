//! The HTTP/1.1 and h2c listener under both mocks.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");
pub const EVENT_STREAM: HeaderValue = HeaderValue::from_static("text/event-stream; charset=utf-8");

/// hyper drops what it has not yet written when a body fails, so a reset waits this long first.
pub const FLUSH: Duration = Duration::from_millis(20);

/// Closes an HTTP/1.1 connection, or resets an HTTP/2 stream.
#[derive(Debug)]
pub struct Reset;

impl std::fmt::Display for Reset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("reset by the mock")
    }
}

impl std::error::Error for Reset {}

pub type Body = UnsyncBoxBody<Bytes, Reset>;
pub type Reply = Result<Response<Body>, Reset>;
pub type Handler = Arc<dyn Fn(Request<Incoming>) -> BoxFuture<'static, Reply> + Send + Sync>;

pub fn reply(status: StatusCode, content_type: HeaderValue, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

pub fn json_reply(status: StatusCode, body: &serde_json::Value) -> Response<Body> {
    reply(status, JSON, full(body.to_string()))
}

pub fn full(body: String) -> Body {
    Full::new(Bytes::from(body)).map_err(|never| match never {}).boxed_unsync()
}

/// A port that either serves or refuses connections, and stays ours in both states.
pub struct Server {
    address: SocketAddr,
    /// Locked until an order has been carried out, so that the next cannot overtake it.
    wanted: Mutex<watch::Sender<bool>>,
    listening: watch::Receiver<bool>,
}

impl Server {
    pub fn start(address: SocketAddr, listen: bool, handler: Handler) -> anyhow::Result<Self> {
        let socket = bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let address = socket.local_addr()?;
        let port = if listen { Port::Open(socket.listen(BACKLOG)?) } else { Port::Held(socket) };
        let (wanted, orders) = watch::channel(listen);
        let (state, listening) = watch::channel(listen);
        tokio::spawn(async move {
            if let Err(error) = serve(address, port, handler, orders, state).await {
                eprintln!("the mock on {address} lost its port: {error}");
            }
        });
        Ok(Self { address, wanted: Mutex::new(wanted), listening })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Opens the port, or closes it together with every connection.
    pub async fn listen(&self, listen: bool) {
        let wanted = self.wanted.lock().await;
        wanted.send_if_modified(|wanted| std::mem::replace(wanted, listen) != listen);
        // An error means that the port is lost, which the serving task has reported.
        let _ = self.listening.clone().wait_for(|&listening| listening == listen).await;
    }
}

const BACKLOG: u32 = 4096;

enum Port {
    Open(TcpListener),
    /// Bound but not listening: connections are refused, and no other test is given the port.
    Held(TcpSocket),
}

fn bind(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

async fn serve(
    address: SocketAddr,
    mut port: Port,
    handler: Handler,
    mut orders: watch::Receiver<bool>,
    state: watch::Sender<bool>,
) -> std::io::Result<()> {
    loop {
        let is_open = matches!(port, Port::Open(_));
        state.send_replace(is_open);
        let change = async { orders.wait_for(|&listen| listen != is_open).await.is_ok() };
        port = match port {
            Port::Held(socket) => {
                if !change.await {
                    return Ok(());
                }
                Port::Open(socket.listen(BACKLOG)?)
            }
            Port::Open(listener) => {
                let mut connections = JoinSet::new();
                tokio::select! {
                    () = accept(&listener, &handler, &mut connections) => {}
                    changed = change => if !changed { return Ok(()) },
                }
                drop(listener);
                let held = bind(address)?;
                connections.shutdown().await;
                Port::Held(held)
            }
        };
    }
}

async fn accept(listener: &TcpListener, handler: &Handler, connections: &mut JoinSet<()>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely: let some connections end.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        // Nagle's algorithm would merge tokens and invent jitter.
        let _ = stream.set_nodelay(true);
        while connections.try_join_next().is_some() {}
        let handler = handler.clone();
        connections.spawn(async move {
            let mut http = auto::Builder::new(TokioExecutor::new());
            http.http2().max_concurrent_streams(None).max_pending_accept_reset_streams(1 << 16);
            let service = service_fn(move |request| handler(request));
            // Peers that leave and scripted resets both end here, and neither is news.
            let _ = http.serve_connection(TokioIo::new(stream), service).await;
        });
    }
}
