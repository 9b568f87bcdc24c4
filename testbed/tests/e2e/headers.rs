//! What clients may say in headers, and what neither they nor backends may.

use crate::support::*;

#[tokio::test]
async fn a_callers_budget_shortens_total_and_goes_upstream_reduced() {
    let rig = Scenario::new(healthy()).start().await;
    let within = |budget| Call::chat().header(header::BUDGET, budget);
    let forwarded = |backend: &Backend| {
        let request = backend.requests().pop().unwrap();
        humantime::parse_duration(request.header(header::BUDGET).unwrap()).unwrap()
    };

    rig.a.play_once(Script::silent());
    assert_served_by(&rig.call(&within("8s")).await, "b");
    assert_took(secs(8) - forwarded(&rig.a), ms(0));
    assert_took(secs(8) - forwarded(&rig.b), FIRST_TOKEN);

    rig.a.play_once(Script::silent());
    let reply = rig.call(&within("700ms")).await;
    assert_refused(&reply, 504, Outcome::TotalTimeout);
    assert_took(reply.total, ms(700));

    assert_served_by(&rig.call(&within("2h")).await, "a");
    assert!(forwarded(&rig.a) <= secs(30));
    assert_eq!(rig.timeline(3).await.deadlines.unwrap().total_ms, Some(30_000.0));
}

#[tokio::test]
async fn a_malformed_header_gets_a_400_that_names_it() {
    let rig = Scenario::new(healthy())
        .config(json!({"backends": {"c": {}}, "routing": {"allow_client_directive": true}}))
        .start()
        .await;
    let cases: [(&str, &[u8]); 9] = [
        (header::BUDGET, b"8"),
        (header::BUDGET, b"-1s"),
        (header::BUDGET, b"\xff\xfes"),
        (header::CLASS, b"urgent"),
        (header::ROUTING, b"b"),
        (header::ROUTING, br#"{"prefer": ["nowhere"]}"#),
        (header::ROUTING, br#"{"prefer": ["c"]}"#),
        (header::ROUTING, br#"{"probe_interval": "1ms"}"#),
        (header::ROUTING, br#"{"max_observed_cv": -1}"#),
    ];
    for (name, value) in cases {
        let reply = rig.call(&Call::chat().header(name, value)).await;

        assert_refused(&reply, 400, Outcome::InvalidHeader);
        assert!(reply.json()["error"]["message"].as_str().unwrap().contains(name), "{reply:?}");
    }
    assert_eq!(rig.a.counts().requests + rig.b.counts().requests, 0);
}

#[tokio::test]
async fn a_routing_directive_counts_only_where_allowed_and_only_for_its_call() {
    let uneven = Script::new().uneven_tokens(9, &[ms(40), ms(60)]).finish();
    let mut rig = Scenario::new(uneven).b(Script::healthy(9, ms(50))).start().await;
    let directed = |directive: Value| Call::chat().header(header::ROUTING, directive.to_string());
    let to_b = json!({"prefer": ["b"], "fallback": ["a"]});
    assert_eq!(count_served_by(&rig.calls(&directed(to_b.clone()), 6, 3).await, "a"), 6);

    rig.reload(json!({"routing": {"allow_client_directive": true}})).await.unwrap();

    assert_served_by(&rig.call(&directed(json!({"max_observed_cv": 0.1}))).await, "b");
    assert_served_by(&rig.call(&directed(to_b.clone())).await, "b");
    assert_served_by(&rig.call(&directed(json!({"routing": to_b}))).await, "b");
    assert_served_by(&rig.chat().await, "a");
    assert_eq!(rig.load_reports(), [""; 0]);
}

#[tokio::test]
async fn responses_say_who_served_them_and_other_headers_pass_both_ways() {
    let rig = Scenario::new(healthy().header("x-cache", "hit")).start().await;
    let call = Call::chat().header("x-cache-key", "k").header("accept-encoding", "gzip");
    let reply = rig.call(&call).await;

    assert_eq!((reply.backend(), reply.attempts()), (Some("a"), Some(1)));
    assert!(reply.header("server-timing").unwrap().contains(";dur="), "{reply:?}");
    assert_eq!(reply.header("x-cache"), Some("hit"));
    let request = &rig.a.requests()[0];
    assert_eq!(request.header("x-cache-key"), Some("k"));
    assert_eq!(request.header("accept-encoding"), Some("identity"));
}

/// Envoy is told to strip nothing here, so that the filter's own defence is what is tested.
#[tokio::test]
async fn no_client_can_choose_a_backend_in_any_mode() {
    for setup in Setup::GUARDED {
        let rules = json!([
            {"name": "watched", "match": {"path": "/watched/*"}, "mode": "observe"},
            {"name": "unrouted", "match": {"path": "/unrouted/*"}, "routing": {"prefer": [], "fallback": []}},
        ]);
        let rig = Scenario::new(healthy())
            .setup(setup)
            .config(json!({"rules": rules}))
            .spec(|spec| spec.strip_client_headers = false)
            .start()
            .await;

        for prefix in ["/v1", "/watched", "/unrouted"] {
            let call = Call::chat().header(header::BACKEND, "b").header(header::BACKEND, "b");
            let reply = rig.call(&call.path(format!("{prefix}/chat/completions"))).await;
            assert_eq!(content(&reply), rig.a.text(TOKENS), "{setup:?} {prefix}");
        }
        let other = rig.request(reqwest::Method::GET, "/v1/models").header(header::BACKEND, "b");
        assert_eq!(other.send().await.unwrap().status(), 200);
        assert_eq!(rig.b.counts().requests, 0, "{setup:?}");
    }
}

#[tokio::test]
async fn no_client_can_pose_as_the_front_hop() {
    let posing = Call::chat()
        .header(header::CALL, "chosen")
        .header(header::START, "1000")
        .header(header::ENVOY_ATTEMPT_COUNT, "9");
    for setup in [Setup::Held, Setup::TwoHops] {
        let rig = Scenario::new(healthy())
            .setup(setup)
            .spec(|spec| spec.strip_client_headers = false)
            .start()
            .await;

        for reply in rig.calls(&posing, 2, 1).await {
            assert_served_by(&reply, "a");
            assert_eq!(reply.attempts(), Some(1), "{setup:?}");
        }
        for timeline in rig.timelines(2).await {
            assert_ne!(timeline.call_id.as_deref(), Some("chosen"), "{setup:?}");
        }
    }
}

#[tokio::test]
async fn no_backend_can_force_a_retry_or_speak_for_the_filter() {
    let forging = |script: Script| {
        script.header(header::RETRY, "1").header(header::BACKEND, "b").header(header::ATTEMPTS, "7")
    };
    let watched = json!({"name": "watched", "match": {"model": "watched"}, "mode": "observe"});
    let rig = Scenario::new(forging(healthy())).config(json!({"rules": [watched]})).start().await;

    let reply = rig.chat().await;
    assert_served_by(&reply, "a");
    assert_eq!(reply.attempts(), Some(1));
    assert_eq!(reply.headers.get_all(header::BACKEND).iter().count(), 1);

    assert!(rig.call(&Call::chat().model("watched")).await.is_complete());
    assert!(rig.call(&Call::chat().non_streaming()).await.is_complete());
    assert_eq!(rig.request(reqwest::Method::GET, "/v1/models").send().await.unwrap().status(), 200);
    rig.a.play(forging(Script::error(400)));
    assert_eq!(rig.chat().await.status, Some(400));

    assert_eq!((rig.a.counts().requests, rig.b.counts().requests), (5, 0));
}
