//! The right model answers at each step of a roll-out, and one model's trouble is its own.

use super::*;

/// As a real server does, it knows only its own model.
fn serve_only(backend: &Backend, model: &'static str) {
    let script = move |it: &Received| match it.json()["model"] == model {
        true => healthy(),
        false => Script::error(404),
    };
    backend.play_with(script);
}

async fn assert_each_model_answers(step: Value) {
    for setup in [Setup::Held, Setup::TwoHops] {
        let mut file = coder_on_b(step.clone());
        file["backends"] = json!({"b": {"model": "coder-32b"}});
        let rig = generated(healthy(), file).setup(setup).start().await;
        serve_only(&rig.a, "mock");
        serve_only(&rig.b, "coder-32b");

        let coder = Call::chat().model("coder");
        for (call, backend) in
            [(Call::chat(), &rig.a), (coder.clone(), &rig.b), (coder.non_streaming(), &rig.b)]
        {
            for reply in rig.calls(&call, 30, 10).await {
                assert!(reply.is_complete(), "{setup:?}: {reply:?}");
                assert!(reply.text().contains(&backend.text(1)), "{setup:?}: {reply:?}");
            }
        }

        assert_eq!([rig.a.counts().requests, rig.b.counts().requests], [30, 60]);
        let timelines = rig.timelines(90).await;
        assert!(timelines.iter().filter(|it| it.observed_outcome.is_some()).count() > 60);
    }
}

#[tokio::test]
async fn each_model_answers_in_observe_mode() {
    assert_each_model_answers(json!({"mode": "observe"})).await;
}

#[tokio::test]
async fn each_model_answers_with_five_percent_enforced() {
    assert_each_model_answers(json!({"enforce_percent": 5})).await;
}

#[tokio::test]
async fn an_observed_call_is_not_capped_and_stays_with_its_failing_backend() {
    let file = json!({"mode": "observe", "max_output_tokens": 10});
    let rig = generated(Script::error(500), file).start().await;

    let replies = rig.calls(&Call::chat(), 8, 1).await;

    assert!(replies.iter().all(|reply| reply.status == Some(500)), "{replies:?}");
    assert_eq!([rig.a.counts().requests, rig.b.counts().requests], [8, 0]);
    assert_eq!(last_request(&rig.a).body, Call::chat().payload());
}

#[tokio::test]
async fn a_model_that_loads_does_not_delay_its_neighbour() {
    let rig = generated(healthy(), json!({"routing": {"prefer": ["a"]}})).start().await;
    rig.a.play_with(|it| if it.json()["model"] == "cold" { Script::loading() } else { healthy() });
    let cold: Vec<_> = (0..5).map(|_| rig.spawn(&Call::chat().model("cold"))).collect();
    rig.wait_for_status(|status| status.queued >= 4).await;

    for reply in rig.paced_calls(&Call::chat(), 20, ms(100)).await {
        assert_served_by(&reply, "a");
        assert_took(reply.first_token.unwrap(), ms(0));
    }

    assert!(cold.iter().all(|call| !call.is_finished()));
    rig.a.play(healthy());
    for call in cold {
        assert_served_by(&call.await.unwrap(), "a");
    }
}
