//! A page that could have read the backend's response can read the error that replaces it.

use crate::support::*;

const CORS: [(&str, &str); 4] = [
    ("access-control-allow-origin", "https://app.test"),
    ("access-control-allow-credentials", "true"),
    ("access-control-expose-headers", "x-request-id"),
    ("vary", "origin"),
];

fn allowing(script: Script) -> Script {
    CORS.iter().fold(script, |script, (name, value)| script.header(name, value))
}

async fn assert_page_can_read(rig: &Rig, status: u16, reason: Outcome) {
    let reply = rig.call(&Call::chat().header("origin", CORS[0].1)).await;
    assert_refused(&reply, status, reason);
    for (name, value) in CORS {
        assert_eq!(reply.header(name), Some(value), "{:?}: {reply:?}", rig.spec.setup);
    }
}

#[tokio::test]
async fn an_error_in_place_of_a_held_response_keeps_its_cors_headers() {
    let failures = [
        (Script::new().role().hang(), 504, Outcome::FirstTokenTimeout),
        (Script::new().role(), 502, Outcome::Truncated),
    ];
    for setup in [Setup::Held, Setup::TwoHops] {
        for (script, status, reason) in &failures {
            let script = allowing(script.clone());
            let scenario = Scenario::new(script.clone()).b(script).setup(setup);
            let rig = scenario.config(json!({"deadlines": {"first_token": "1s"}})).start().await;

            assert_page_can_read(&rig, *status, *reason).await;
        }
    }
}

#[tokio::test]
async fn no_origin_is_allowed_that_the_backend_did_not_allow() {
    let rig = Scenario::new(Script::new().role()).setup(Setup::Held).start().await;

    let reply = rig.call(&Call::chat().header("origin", CORS[0].1)).await;

    assert_refused(&reply, 502, Outcome::Truncated);
    assert_eq!(reply.header(CORS[0].0), None);
}

#[tokio::test]
async fn so_does_the_error_of_a_later_attempt_that_got_no_response() {
    let rig = Scenario::new(allowing(Script::new().role().hang()))
        .b(Script::silent())
        .config(json!({"deadlines": {"first_token": "1s"}}))
        .start()
        .await;
    assert_page_can_read(&rig, 504, Outcome::FirstTokenTimeout).await;
}

#[tokio::test]
async fn so_does_the_end_of_a_wait_for_a_model() {
    let rig = Scenario::new(allowing(Script::loading()))
        .without_fallback()
        .config(json!({"deadlines": {"model_load": "500ms"}}))
        .start()
        .await;
    assert_page_can_read(&rig, 503, Outcome::ModelLoadTimeout).await;
}
