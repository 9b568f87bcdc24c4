//! The HTTP/1.1 and h2c listener under both mocks.

use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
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
    /// Bound but never listening, so that nobody else is given the port while it is closed.
    _anchor: TcpSocket,
    /// Locked until an order has been carried out, so that the next cannot overtake it.
    wanted: Mutex<watch::Sender<bool>>,
    listening: watch::Receiver<bool>,
}

impl Server {
    pub fn start(address: SocketAddr, listen: bool, handler: Handler) -> anyhow::Result<Self> {
        let unusable = || format!("cannot listen on {address}");
        let anchor = bind(address).with_context(unusable)?;
        let address = anchor.local_addr()?;
        let listener = listen.then(|| open(address)).transpose().with_context(unusable)?;
        let (wanted, orders) = watch::channel(listen);
        let (state, listening) = watch::channel(listen);
        tokio::spawn(async move {
            if let Err(error) = serve(address, listener, handler, orders, state).await {
                eprintln!("the mock on {address} lost its port: {error}");
            }
        });
        Ok(Self { address, _anchor: anchor, wanted: Mutex::new(wanted), listening })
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

fn bind(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn open(address: SocketAddr) -> std::io::Result<TcpListener> {
    bind(address)?.listen(BACKLOG)
}

/// Dropping is not enough: a child that another thread has just forked holds a copy of the socket,
/// which would go on listening and keep the port from being opened again.
fn close(listener: TcpListener) -> std::io::Result<()> {
    let socket = std::net::TcpStream::from(OwnedFd::from(listener.into_std()?));
    // Only Linux can shut a listener down.
    let _ = socket.shutdown(Shutdown::Both);
    Ok(())
}

async fn serve(
    address: SocketAddr,
    mut listener: Option<TcpListener>,
    handler: Handler,
    mut orders: watch::Receiver<bool>,
    state: watch::Sender<bool>,
) -> std::io::Result<()> {
    loop {
        let is_open = listener.is_some();
        state.send_replace(is_open);
        let change = async { orders.wait_for(|&listen| listen != is_open).await.is_ok() };
        listener = match listener {
            None => {
                if !change.await {
                    return Ok(());
                }
                Some(open(address)?)
            }
            Some(listener) => {
                let mut connections = JoinSet::new();
                tokio::select! {
                    () = accept(&listener, &handler, &mut connections) => {}
                    changed = change => if !changed { return Ok(()) },
                }
                close(listener)?;
                connections.shutdown().await;
                None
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[tokio::test]
    async fn a_port_opens_again_although_a_copy_of_its_listener_is_left() {
        let anchor = bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = anchor.local_addr().unwrap();
        let listener = open(address).unwrap();
        let _copy = listener.as_fd().try_clone_to_owned().unwrap();

        close(listener).unwrap();

        assert!(std::net::TcpStream::connect(address).is_err());
        open(address).unwrap();
    }
}
