//! What the client gains when the filter owns its stream.

use super::*;
use crate::streams::samples::CHAT;

fn tokens_of_4_kb(count: usize) -> String {
    let token = json!({ "choices": [{ "delta": { "content": "word ".repeat(790) } }] });
    format!("data: {token}\n\n").repeat(count)
}

async fn open(rig: &Rig) -> reqwest::Response {
    let request = rig.request(reqwest::Method::POST, CHAT.path).body(Call::chat().payload());
    request.send().await.unwrap()
}

#[tokio::test]
async fn a_client_that_reads_nothing_for_longer_than_stall_gets_all_of_12_mb() {
    let answer = tokens_of_4_kb(3000) + CHAT.body;
    let rig = relay(Script::new().raw(answer.clone())).start().await;
    let response = open(&rig).await;

    assert_eq!(rig.timeline(0).await.outcome, "ok");
    sleep(STALL * 2).await;
    assert!(response.text().await.unwrap() == answer);
}

#[tokio::test]
async fn an_endless_answer_ends_at_max_answer_size_and_its_backend_is_closed() {
    let endless = Script::new().raw_for_ever(tokens_of_4_kb(16), ms(0));
    let rig = relay(endless).config(json!({ "max_answer_size": "4MiB" })).start().await;
    let reply = rig.chat().await;

    assert_eq!(reply.ending, Ending::ErrorEvent(Some(Outcome::AnswerTooLarge)));
    assert!(reply.body.len().abs_diff(4 << 20) < 100_000, "{} bytes", reply.body.len());
    assert_nothing_is_left(&rig).await;
}

#[tokio::test]
async fn a_silent_stream_gets_its_headers_and_keep_alives_and_still_fails_over() {
    let config = json!({ "keep_alive": "200ms", "deadlines": { "hold": "300ms" } });
    let rig = relay(Script::new().role().hang()).config(config).start().await;
    let reply = rig.chat().await;

    assert_took(reply.headers_at.unwrap(), ms(300));
    assert_took(reply.first_token.unwrap(), FIRST_TOKEN);
    assert!(reply.text().starts_with(&": keep-alive\n\n".repeat(3)), "{reply:?}");
    assert_whole(&reply);
    assert_eq!(
        attempts(rig.timelines(2).await),
        ["first first_token_timeout failover", "retry ok"]
    );
}

#[tokio::test]
async fn a_burst_and_a_large_event_fit_a_front_listener_of_32_kib() {
    let large = Script::new().role().text("x".repeat(2 << 20)).raw(tokens_of_4_kb(500)).finish();
    let rig = relay(large).spec(|spec| spec.buffer_limit = 32 << 10).start().await;
    let reply = rig.chat().await;

    assert!(reply.is_complete(), "{reply:?}");
    assert_eq!(content(&reply).len(), (2 << 20) + 500 * 5 * 790);
}

#[tokio::test]
async fn no_client_can_pose_as_an_attempt() {
    let rig = relay(story().breaks_after(3, Break::Reset)).start().await;
    assert_whole(&rig.call(&Call::chat().header(header::RELAY, "-/1-2-1")).await);
}
