//! A client that falls behind holds its stream up, which looks like a stall but is not the backend's.

use super::{assert_nobody_is_blamed, is_limited};
use crate::streams::samples::CHAT;
use crate::support::*;

/// Three failures in a row would mark a backend as failing.
const CLIENTS: usize = 3;

fn token_of_4_kb() -> String {
    format!("data: {}\n\n", json!({"choices": [{"delta": {"content": "word ".repeat(790)}}]}))
}

async fn open(rig: &Rig) -> reqwest::Response {
    let request = rig.request(reqwest::Method::POST, CHAT.path).timeout(secs(120));
    request.body(Call::chat().payload()).send().await.unwrap()
}

#[track_caller]
fn assert_tells_of_the_bare_reset(timeline: &Timeline) {
    assert_eq!(timeline.outcome, Outcome::StallTimeout.as_str(), "{timeline:?}");
    assert!(is_limited(timeline, "slow_reader"), "{timeline:?}");
    assert!(is_limited(timeline, "no_error_event"), "{timeline:?}");
}

#[tokio::test]
async fn clients_that_stop_reading_get_no_backend_blamed() {
    for setup in Setup::GUARDED {
        let endless = Script::new().raw_for_ever(token_of_4_kb().repeat(16), ms(0));
        let rig = Scenario::new(endless).setup(setup).never_relayed().start().await;

        let unread = join_all((0..CLIENTS).map(|_| open(&rig))).await;

        rig.timelines(CLIENTS).await.iter().for_each(assert_tells_of_the_bare_reset);
        for response in unread {
            assert!(response.bytes().await.is_err(), "{setup:?}: a cut stream ended cleanly");
        }
        rig.a.play(healthy());
        assert_served_by(&rig.chat().await, "a");
        assert_nobody_is_blamed(&rig).await;
    }
}

mod volume {
    use super::*;

    #[tokio::test]
    #[ignore = "takes up to a minute: run `make soak`"]
    async fn nor_do_clients_that_read_12_mb_at_200_kb_a_second() {
        let rig = Scenario::new(Script::new().raw(token_of_4_kb().repeat(3000)).raw(CHAT.body))
            .never_relayed()
            .config(json!({"deadlines": {"stall": "3s", "total": "2m"}}))
            .start()
            .await;
        let read_slowly = async |_| {
            let mut response = open(&rig).await;
            while let Some(chunk) = response.chunk().await? {
                sleep(secs(1).mul_f64(chunk.len() as f64 / 200e3)).await;
            }
            reqwest::Result::Ok(())
        };

        let endings = join_all((0..CLIENTS).map(read_slowly)).await;

        let mut cut = rig.timelines(CLIENTS).await;
        cut.retain(|timeline| timeline.outcome != "ok");
        println!("{} of {CLIENTS} streams were cut", cut.len());
        assert_eq!(cut.len(), endings.iter().filter(|ending| ending.is_err()).count());
        cut.iter().for_each(assert_tells_of_the_bare_reset);
        assert_nobody_is_blamed(&rig).await;
    }
}
