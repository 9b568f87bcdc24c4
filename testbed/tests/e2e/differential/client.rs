//! A client that sends a case's request on a connection of its own, and records the reply.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpSocket;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::backend::{Backend, TICKET};
use super::case::{Case, Kind, Message};
use super::pace::{self, Body, Wait};
use super::record::{Part, Record, Side};
use super::tunnel;

const HANG: Duration = Duration::from_secs(90);

/// What a slow reader lets pile up, in its socket and in its HTTP/2 window.
const SMALL_BUFFER: u32 = 256 << 10;

/// Plays a case through the proxy at this address.
pub async fn play(case: &Arc<Case>, proxy: SocketAddr, backend: &Backend) -> Arc<Record> {
    let record = Arc::<Record>::default();
    let ticket = backend.expect(case, &record);
    match timeout(HANG, exchange(case, proxy, ticket, &record)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => record.note(Side::Reply, Part::Mishap, format!("{error:#}")),
        Err(_) => record.note(Side::Reply, Part::Mishap, "a hang"),
    }
    backend.forget(ticket);
    record
}

async fn exchange(case: &Case, proxy: SocketAddr, ticket: u64, record: &Arc<Record>) -> Result<()> {
    let mut request = request(case, record)?;
    request.headers_mut().insert(TICKET, ticket.into());
    // Dropping this closes the connection.
    let mut connection = JoinSet::new();
    let response = send(case, request, proxy, &mut connection).await?;
    record.note(Side::Reply, Part::Line, response.status().to_string());
    record.note_headers(Side::Reply, response.headers());
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let mut socket = TokioIo::new(hyper::upgrade::on(response).await?);
        tunnel::send(&mut socket, &case.request).await?;
        tunnel::receive(&mut socket, &case.reply, record, Side::Reply).await?;
    } else {
        record.note_body(Side::Reply, response.into_body(), case.reader_rests).await;
    }
    Ok(())
}

fn request(case: &Case, record: &Arc<Record>) -> Result<Request<Body>> {
    let mut message = case.request.clone();
    if case.kind == Kind::WebSocket {
        message = Message { body: None, ..message };
    }
    let (mut headers, mut target) = (message.head(), case.target.clone());
    if case.client_version == Version::HTTP_2 {
        target = format!("http://{}{target}", headers.remove("host").unwrap().to_str()?);
    }

    // hyper reports an interim status only over HTTP/1.1.
    let awaits_continue = headers.contains_key("expect") && case.client_version == Version::HTTP_11;
    let continued = Arc::new(Notify::new());
    let (waiter, record) = (continued.clone(), record.clone());
    let wait = awaits_continue.then_some(Wait::BeforeBody);
    let body = pace::body(&message, wait, async move { waiter.notified().await });
    let request = Request::builder().method(&case.method).uri(target).version(case.client_version);
    let mut request = request.body(body)?;
    *request.headers_mut() = headers;
    hyper::ext::on_informational(&mut request, move |interim| {
        record.note(Side::Reply, Part::Line, interim.status().to_string());
        continued.notify_one();
    });
    Ok(request)
}

async fn send(
    case: &Case,
    request: Request<Body>,
    proxy: SocketAddr,
    tasks: &mut JoinSet<hyper::Result<()>>,
) -> Result<Response<Incoming>> {
    let (socket, is_slow) = (TcpSocket::new_v4()?, !case.reader_rests.is_zero());
    socket.set_nodelay(true)?;
    if is_slow {
        socket.set_recv_buffer_size(SMALL_BUFFER)?;
    }
    let socket = TokioIo::new(socket.connect(proxy).await?);
    if case.client_version == Version::HTTP_2 {
        let mut client = http2::Builder::new(TokioExecutor::new());
        client.max_header_list_size(128 << 10);
        client.initial_stream_window_size(is_slow.then_some(SMALL_BUFFER));
        let (mut sender, connection) = client.handshake(socket).await?;
        tasks.spawn(connection);
        Ok(sender.send_request(request).await?)
    } else {
        let mut client = http1::Builder::new();
        let (mut sender, connection) = client.max_headers(200).handshake(socket).await?;
        tasks.spawn(connection.with_upgrades());
        Ok(sender.send_request(request).await?)
    }
}
