//! Time in which the client is not sending counts against no backend.

use futures_util::{StreamExt, stream};
use tokenclock::client::time;

use super::assert_nobody_is_blamed;
use crate::support::*;

const FOR_EVER: Duration = secs(3600);

#[derive(Clone, Copy, Debug)]
enum Framing {
    Length,
    Chunked,
    Http2,
}

#[derive(Clone, Copy, Debug)]
struct Upload {
    bytes: usize,
    framing: Framing,
}

/// The filter waits for a small body, may wait for a larger one, and cannot hold the largest.
fn uploads() -> Vec<Upload> {
    let framings = [Framing::Length, Framing::Chunked, Framing::Http2];
    let both = |framing| [1000, 100_000].map(|bytes| Upload { bytes, framing });
    let too_large = Upload { bytes: 1_200_000, framing: Framing::Length };
    framings.into_iter().flat_map(both).chain([too_large]).collect()
}

impl Upload {
    /// Sends a chat call in equal pieces, with one of `pauses` between each two.
    async fn send(self, rig: &Rig, pauses: &[Duration]) -> Reply {
        let call = Call::chat().prompt("word ".repeat(self.bytes / 5)).leave_after(secs(60));
        let body = call.payload();
        let pieces = body.chunks(body.len().div_ceil(pauses.len() + 1)).map(Vec::from);
        let pieces: Vec<_> = [Duration::ZERO].iter().chain(pauses).copied().zip(pieces).collect();
        let pieces = stream::iter(pieces).then(async |(pause, piece)| {
            sleep(pause).await;
            std::io::Result::Ok(piece)
        });
        let client = match self.framing {
            Framing::Http2 => tokenclock::http::loopback_builder().http2_prior_knowledge(),
            _ => tokenclock::http::loopback_builder(),
        };
        let url = format!("{}/v1/chat/completions", rig.envoy.url());
        let mut request = client.build().unwrap().post(url);
        if !matches!(self.framing, Framing::Chunked) {
            request = request.header("content-length", body.len());
        }
        time(request.body(reqwest::Body::wrap_stream(pieces)), &call).await
    }
}

async fn send_all(rig: &Rig, pauses: &[Duration]) -> Vec<Reply> {
    join_all(uploads().into_iter().map(|upload| upload.send(rig, pauses))).await
}

async fn assert_paused_uploads_are_served(config: Value) {
    for setup in Setup::GUARDED {
        let rig = Scenario::new(healthy()).setup(setup).config(config.clone()).start().await;

        for reply in send_all(&rig, &[FIRST_TOKEN + secs(1)]).await {
            assert_served_by(&reply, "a");
        }

        assert_eq!(rig.a.counts().requests, uploads().len(), "{setup:?}");
        assert_nobody_is_blamed(&rig).await;
    }
}

#[tokio::test]
async fn an_upload_may_pause_for_longer_than_the_first_token_deadline() {
    assert_paused_uploads_are_served(json!({})).await;
}

#[tokio::test]
async fn so_may_one_whose_body_is_to_be_changed() {
    assert_paused_uploads_are_served(json!({"max_output_tokens": 64})).await;
}

#[tokio::test]
async fn a_backend_that_is_silent_after_a_paused_upload_gets_its_whole_deadline_and_no_more() {
    let rig = Scenario::new(Script::silent()).start().await;
    let upload = Upload { bytes: 100_000, framing: Framing::Length };
    let allowance = async { span(rig.timeline(0).await.deadlines.unwrap().first_token_ms) };

    let reply = upload.send(&rig, &[secs(2)]).await;

    assert_served_by(&reply, "b");
    assert_took(reply.total, secs(2) + allowance.await);
}

#[tokio::test]
async fn stalled_uploads_hold_no_slot() {
    let one_slot = json!({"backends": {"a": {"max_concurrent": 1}}, "deadlines": {"queue": "20s"}});
    let stalled =
        [1000, 100_000, 1_200_000].map(|it| Upload { bytes: it, framing: Framing::Length });
    for setup in Setup::GUARDED {
        let scenario = Scenario::new(healthy()).setup(setup).without_fallback();
        let rig = scenario.config(one_slot.clone()).start().await;
        let stalled = stalled.map(|upload| Box::pin(upload.send(&rig, &[FOR_EVER])));
        let others = async {
            sleep(ms(500)).await;
            assert_served_by(&rig.chat().await, "a");
            rig.wait_until_idle().await;
        };

        tokio::select! {
            (reply, ..) = futures_util::future::select_all(stalled) => panic!("{setup:?}: {reply:?}"),
            () = others => {}
        }
    }
}

#[tokio::test]
async fn an_upload_that_has_stopped_ends_with_a_408_and_nobody_is_blamed() {
    for setup in Setup::GUARDED {
        let config = json!({"deadlines": {"upload": "1500ms"}});
        let rig = Scenario::new(healthy()).setup(setup).config(config).start().await;

        for reply in send_all(&rig, &[FOR_EVER]).await {
            assert_refused(&reply, 408, Outcome::UploadTimeout);
            assert!((ms(1500)..secs(5)).contains(&reply.total), "{setup:?}: {reply:?}");
        }

        let timelines = rig.timelines(uploads().len()).await;
        assert!(timelines.iter().all(|it| it.outcome == "upload_timeout"), "{timelines:?}");
        assert_nobody_is_blamed(&rig).await;
        rig.wait_until_idle().await;
    }
}

#[tokio::test]
async fn the_upload_deadline_limits_each_pause_and_not_their_sum() {
    for setup in Setup::GUARDED {
        let config = json!({"deadlines": {"upload": "2s"}, "max_output_tokens": 64});
        let rig = Scenario::new(healthy()).setup(setup).config(config).start().await;

        assert_all_served(&send_all(&rig, &[ms(300); 9]).await);
    }
}

#[tokio::test]
async fn observing_ends_no_upload() {
    let config = json!({"mode": "observe", "deadlines": {"upload": "300ms"}});
    let rig = Scenario::new(healthy()).config(config).start().await;

    assert_all_served(&send_all(&rig, &[secs(1)]).await);
}
