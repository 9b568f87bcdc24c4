//! Failures whose status is not an error's.

use tokenclock_core::wire::Dialect;

use crate::support::*;

const ANSWER: &str = r#"{"id":"1","error":null,"output":[{"text":"{\"error\":{\"code\":429}}"}]}"#;

const ERRORS: [(&str, &str); 5] = [
    ("/v1/chat/completions", r#"{"error":{"code":429}}"#),
    ("/v1/completions", r#"{"error":{"message":"Provider returned error","code":502}}"#),
    ("/v1/responses", r#"{"id":"1","status":"failed","error":{"code":"server_error"}}"#),
    ("/v1/messages", r#"{"type":"error","error":{"type":"overloaded_error"}}"#),
    ("/v1/models/m:generateContent", r#"{"error":{"code":503,"status":"UNAVAILABLE"}}"#),
];

fn whole(path: &str) -> Call {
    Call::new(Dialect::Opaque, path, json!({"model": "m", "stream": false}))
}

fn json_200() -> Script {
    Script::new().header("content-type", "application/json")
}

/// Keeps the preferred backend preferred, however often it fails.
fn stubborn(setup: Setup) -> Scenario {
    Scenario::new(healthy()).setup(setup).config(json!({"routing": {"signals": []}}))
}

#[tokio::test]
async fn an_error_in_a_200_that_does_not_stream_fails_over() {
    for (path, error) in ERRORS {
        let rig = stubborn(Setup::TwoHops).b(json_200().body(ANSWER)).start().await;
        // OpenRouter keeps the line open with spaces until it knows the answer.
        let in_pieces = json_200().raw("\n  \n").wait(ms(50)).raw_in_pieces(error, 7, ms(2));
        for script in [json_200().body(error), in_pieces] {
            rig.a.play(script);

            let reply = rig.call(&whole(path)).await;

            assert_eq!((reply.backend(), &*reply.text()), (Some("b"), ANSWER), "{path}");
        }
        assert_eq!(rig.a.counts().requests, 2, "{path}");
    }
}

#[tokio::test]
async fn where_it_cannot_fail_over_it_is_passed_on_but_is_not_ok() {
    for setup in [Setup::DropIn, Setup::Held] {
        let rig = stubborn(setup).start().await;
        for (index, (path, error)) in ERRORS.into_iter().enumerate() {
            rig.a.play(json_200().body(error));

            assert_eq!(rig.call(&whole(path)).await.text(), error);

            assert_eq!(rig.timeline(index).await.outcome, "upstream_error", "{setup:?} {path}");
        }
    }
}

#[tokio::test]
async fn an_answer_that_only_mentions_an_error_is_an_answer() {
    let rig = Scenario::new(json_200().body(ANSWER)).start().await;
    for (index, (path, _)) in ERRORS.into_iter().enumerate() {
        let reply = rig.call(&whole(path)).await;

        assert_eq!((reply.backend(), &*reply.text()), (Some("a"), ANSWER), "{path}");
        assert_eq!(rig.timeline(index).await.outcome, "ok", "{path}");
    }
}

#[tokio::test]
async fn a_redirect_is_passed_on_but_is_not_ok() {
    let client = tokenclock::http::loopback_builder().redirect(reqwest::redirect::Policy::none());
    let client = Client::from(client.build().unwrap());
    let redirects = [
        (308, Call::chat(), ""),
        (307, Call::chat().path("/v1/messages"), "Temporary Redirect"),
        (301, Call::chat().non_streaming(), "<html>Moved</html>"),
    ];
    for setup in Setup::GUARDED {
        let rig = Scenario::new(healthy()).setup(setup).start().await;
        for (index, (status, call, body)) in redirects.iter().enumerate() {
            let moved = Script::new().status(*status).header("location", "/moved");
            rig.a.play(moved.header("content-type", "text/html").body(*body));

            let reply = client.send(rig.envoy.url(), &call.clone().leave_after(secs(30))).await;

            let got = (reply.status, reply.header("location"), &*reply.text());
            assert_eq!(got, (Some(*status), Some("/moved"), *body), "{setup:?}");
            let timeline = rig.timeline(index).await;
            assert_eq!((&*timeline.outcome, timeline.status), ("upstream_error", Some(*status)));
        }
        assert_eq!(rig.b.counts().requests, 0);
    }
}
