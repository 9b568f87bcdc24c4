//! Reloads, a new module, and the death of the VM, with relayed streams open.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tempfile::NamedTempFile;
use tokenclock::envoy::{OnFailure, module};

use super::*;

fn saved(module: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, module).unwrap();
    file
}

/// The real module, but a request's trailers go to a callback that panics for any stream.
fn module_that_dies_of_trailers() -> NamedTempFile {
    let mut module = module::bytes().unwrap().into_owned();
    // An export is its name, a zero for a function, and that function's number in LEB128.
    let number = |module: &[u8], name: &str| {
        let export = [&[name.len() as u8], name.as_bytes(), &[0]].concat();
        let start = memchr::memmem::find(module, &export).unwrap() + export.len();
        start..=start + module[start..].iter().position(|byte| byte & 0x80 == 0).unwrap()
    };
    let from = number(&module, "proxy_on_configure");
    let to = number(&module, "proxy_on_request_trailers");
    assert_eq!(from.clone().count(), to.clone().count());
    module.copy_within(from, *to.start());
    saved(&module)
}

async fn send_trailers(rig: &Rig) {
    let socket = tokio::net::TcpStream::connect(rig.envoy.url().trim_start_matches("http://"));
    let io = TokioIo::new(socket.await.unwrap());
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), io).await.unwrap();
    tokio::spawn(connection);
    let trailers = [("x-sum".parse().unwrap(), "1".parse().unwrap())].into_iter().collect();
    let body = Full::new(Bytes::from("x")).with_trailers(std::future::ready(Some(Ok(trailers))));
    _ = sender.send_request(hyper::Request::post(rig.envoy.url()).body(body).unwrap()).await;
}

#[tokio::test]
async fn an_answer_that_began_before_a_reload_is_continued_after_it() {
    let stalls = story().breaks_after(3, Break::Stall);
    let mut rig = relay(stalls).config(json!({ "deadlines": { "stall": "5s" } })).start().await;
    let stream = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.a, 1).await;

    rig.reload(json!({ "mode": "observe", "max_output_tokens": 500 })).await.unwrap();

    assert_whole(&stream.await.unwrap());
    assert_nothing_is_left(&rig).await;
}

#[tokio::test]
async fn under_a_new_module_open_streams_end_well_and_new_calls_take_two_hops() {
    let patient = json!({ "deadlines": { "stall": "20s", "total": "1m" } });
    let mut rig = relay(story()).config(patient).fresh().start().await;
    rig.a.play_once(Script::new().role().tokens(3, ms(5)).hang());
    let broken = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.a, 1).await;

    // A custom section makes it another module to Envoy.
    let other = saved(&[&module::bytes().unwrap()[..], &[0, 2, 1, b'x']].concat());
    rig.envoy.upgrade(other.path()).await.unwrap();
    assert_whole(&rig.chat().await);
    assert_eq!(rig.timeline(0).await.limited, ["not_relayed"]);
    rig.a.stop().await;

    assert_error_event(&broken.await.unwrap(), Outcome::UpstreamError);
    assert_served_by(&rig.chat().await, "b");
    assert_nothing_is_left(&rig).await;
    rig.stop();
}

#[tokio::test]
async fn after_the_vm_dies_no_client_hangs_past_total_and_later_answers_are_continued() {
    let total = secs(4);
    let module = module_that_dies_of_trailers();
    let path = module.path().to_owned();
    let mut rig = relay(Script::continuable(1000, ms(50)))
        .config(json!({ "deadlines": { "total": "4s" } }))
        .spec(|spec| (spec.module, spec.on_failure) = (Some(path), OnFailure::Reload))
        .fresh()
        .start()
        .await;
    rig.a.play_once(Script::silent());
    let streams = [(); 2].map(|()| rig.spawn(&Call::chat()));
    wait_for_in_flight(&rig.a, 2).await;
    sleep(ms(200)).await;

    send_trailers(&rig).await;
    let died = Instant::now();

    for reply in join_all(streams).await {
        let reply = reply.unwrap();
        assert!(!matches!(reply.ending, Ending::Complete | Ending::SilentCut), "{reply:?}");
    }
    // The route allows two seconds over `total`.
    assert!(died.elapsed() < total + secs(2) + SLACK, "it took {:?}", died.elapsed());
    assert!(rig.envoy.log().contains("invalid context_id"), "the VM did not die as planned");
    wait_for_in_flight(&rig.a, 0).await;
    rig.a.play(story().breaks_after(3, Break::Reset));
    assert_whole(rig.call_until("a new VM relays", Reply::is_complete).await.last().unwrap());
    rig.envoy.stop();
}
