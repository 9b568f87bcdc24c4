//! A backend that records each request and gives the reply of its case.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::case::{Case, Length, Message};
use super::pace::{self, Body, Wait};
use super::record::{Part, Record, Side};
use super::tunnel;

/// The request header that says which exchange this is.
pub const TICKET: &str = "x-exchange";

/// How long a stream's last byte waits for the client to have the first.
const STREAMS_WITHIN: Duration = Duration::from_secs(20);

type Expected = Mutex<HashMap<u64, (Arc<Case>, Arc<Record>)>>;

/// It speaks HTTP/1.1 and HTTP/2 on one port, until the test's runtime ends.
pub struct Backend {
    pub address: SocketAddr,
    expected: Arc<Expected>,
    tickets: AtomicU64,
}

impl Backend {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let expected = Arc::<Expected>::default();
        tokio::spawn(accept(listener, expected.clone()));
        Self { address, expected, tickets: AtomicU64::new(0) }
    }

    /// Gives the value for the [`TICKET`] header.
    pub fn expect(&self, case: &Arc<Case>, record: &Arc<Record>) -> u64 {
        let ticket = self.tickets.fetch_add(1, Ordering::Relaxed);
        self.expected.lock().unwrap().insert(ticket, (case.clone(), record.clone()));
        ticket
    }

    pub fn forget(&self, ticket: u64) {
        self.expected.lock().unwrap().remove(&ticket);
    }
}

async fn accept(listener: TcpListener, expected: Arc<Expected>) {
    loop {
        let (socket, _) = listener.accept().await.unwrap();
        socket.set_nodelay(true).unwrap();
        let expected = expected.clone();
        tokio::spawn(async move {
            let mut server = auto::Builder::new(TokioExecutor::new());
            server.http1().max_headers(200);
            server.http2().max_header_list_size(128 << 10);
            let service = service_fn(|request| answer(request, expected.clone()));
            _ = server.serve_connection_with_upgrades(TokioIo::new(socket), service).await;
        });
    }
}

async fn answer(
    mut request: Request<Incoming>,
    expected: Arc<Expected>,
) -> Result<Response<Body>, Infallible> {
    let ticket = request.headers_mut().remove(TICKET);
    let ticket = ticket.and_then(|ticket| ticket.to_str().ok()?.parse().ok());
    let known = ticket.and_then(|ticket| expected.lock().unwrap().get(&ticket).cloned());
    let Some((case, record)) = known else {
        let unknown = Message::of("text/plain", "no such exchange");
        return Ok(response(StatusCode::IM_A_TEAPOT, &unknown, None, async {}));
    };

    let upgrade = hyper::upgrade::on(&mut request);
    let (mut head, body) = request.into_parts();
    let target = head.uri.path_and_query().unwrap();
    record.note(Side::Request, Part::Line, format!("{} {target}", head.method));
    if let Some(authority) = head.uri.authority() {
        head.headers.append("host", authority.as_str().parse().unwrap());
    }
    record.note_headers(Side::Request, &head.headers);
    let reply = case.reply_to(&head.headers);
    if case.status == StatusCode::SWITCHING_PROTOCOLS {
        let headers_only = Message { body: None, ..reply };
        tokio::spawn(serve_tunnel(upgrade, case.clone(), record));
        return Ok(response(case.status, &headers_only, None, async {}));
    }
    record.note_body(Side::Request, body, Duration::ZERO).await;

    let client_has_read = async move {
        if timeout(STREAMS_WITHIN, record.first_byte.notified()).await.is_err() {
            record.note(Side::Reply, Part::Mishap, "the stream was kept back until its end");
        }
    };
    let wait = case.must_stream.then_some(Wait::BeforeLastByte);
    Ok(response(case.status, &reply, wait, client_has_read))
}

fn response(
    status: StatusCode,
    reply: &Message,
    wait: Option<Wait>,
    peer: impl Future + Send + 'static,
) -> Response<Body> {
    let mut response = Response::new(pace::body(reply, wait, peer));
    (*response.status_mut(), *response.headers_mut()) = (status, reply.head());
    if reply.length == Length::UntilClose {
        *response.version_mut() = Version::HTTP_10;
    }
    response
}

async fn serve_tunnel(upgrade: OnUpgrade, case: Arc<Case>, record: Arc<Record>) {
    let served = async {
        let mut socket = TokioIo::new(upgrade.await?);
        tunnel::receive(&mut socket, &case.request, &record, Side::Request).await?;
        tunnel::send(&mut socket, &case.reply).await?;
        tunnel::wait_for_close(&mut socket).await;
        anyhow::Ok(())
    };
    if let Err(error) = served.await {
        record.note(Side::Request, Part::Mishap, format!("{error:#}"));
    }
}
