//! Each case makes one mistake in a generated bootstrap, and must get exactly the findings named.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tokenclock::check::envoy::{Proxies, Report, Severity, check};
use tokenclock::envoy::{Backend, Setup, Spec, bootstrap, document};

pub const FRONT: &str = "/static_resources/listeners/0";
pub const INNER: &str = "/static_resources/listeners/1";
pub const MANAGER: &str = "/filter_chains/0/filters/0/typed_config";
pub const HOST: &str = "/route_config/virtual_hosts/0";
const PLUGIN: &str = "/http_filters/0/typed_config/config";
const TO_INNER: &str = "/static_resources/clusters/0";
const TO_A: &str = "/static_resources/clusters/1";
const TO_B: &str = "/static_resources/clusters/2";

pub fn config() -> Value {
    json!({
        "backends": {"a": {"max_concurrent": 2000}, "b": {}},
        "routing": {"prefer": ["a"], "fallback": ["b"]},
        "deadlines": {"first_token": "10s", "total": "10m"},
        "retry": {"max_attempts": 3},
    })
}

fn two_hops() -> Value {
    let backends = [Backend::new("a", "http://a"), Backend::new("b", "http://b").with_http2()];
    document::without_comments(
        &bootstrap::bootstrap(&Spec::new(Setup::TwoHops, backends, config())).unwrap(),
    )
}

/// Sets the keys of `change` at a JSON pointer; `null` removes one.
pub fn changed(mut bootstrap: Value, place: &[&str], change: Value) -> Value {
    document::extend(bootstrap.pointer_mut(&place.concat()).expect("the place exists"), change);
    bootstrap
}

fn configured(bootstrap: Value, change: Value) -> Value {
    let value = changed(config(), &[], change).to_string();
    changed(bootstrap, &[INNER, MANAGER, PLUGIN, "/configuration"], json!({"value": value}))
}

pub fn report(bootstrap: &Value) -> Report {
    check(&Proxies::from_values(&[bootstrap]).unwrap(), "tokenclock").unwrap()
}

/// Each expected finding is `severity[trap] text`, with text from its problem or its fix.
#[track_caller]
pub fn assert_finds(bootstrap: &Value, expected: &[&str]) {
    for spelling in [bootstrap.clone(), camel_cased(bootstrap)] {
        let report = report(&spelling);
        assert_eq!(report.findings.len(), expected.len(), "expected {expected:?} in:\n{report}");
        for (finding, expected) in report.findings.iter().zip(expected) {
            let severity = if finding.severity == Severity::Error { "error" } else { "warning" };
            let text = expected.strip_prefix(&format!("{severity}[{}] ", finding.trap));
            let said = format!("{} {}", finding.problem, finding.fix);
            assert!(
                text.is_some_and(|text| said.contains(text)),
                "expected {expected} in:\n{report}"
            );
        }
    }
}

#[track_caller]
fn assert_change_finds(place: &[&str], change: Value, expected: &[&str]) {
    assert_finds(&changed(two_hops(), place, change), expected);
}

/// As istioctl and egctl print it.
fn camel_cased(value: &Value) -> Value {
    let camel = |key: &str| {
        let words = key.split('_').enumerate();
        words
            .map(
                |(at, word)| {
                    if at == 0 { word.into() } else { word[..1].to_uppercase() + &word[1..] }
                },
            )
            .collect::<String>()
    };
    match value {
        Value::Object(keys) => keys.iter().map(|(key, it)| (camel(key), camel_cased(it))).collect(),
        Value::Array(items) => items.iter().map(camel_cased).collect(),
        scalar => scalar.clone(),
    }
}

#[test]
fn the_filter_itself() {
    assert_finds(&two_hops(), &[]);
    let plugin = [INNER, MANAGER, PLUGIN];
    let option = json!({"allow_on_headers_stop_iteration": null});
    assert_change_finds(&plugin, option, &["error[hold-option] retry.max_attempts"]);

    let short_hold = json!({"deadlines": {"first_token": "32s", "hold": "30s", "total": "10m"}});
    assert_finds(&configured(two_hops(), short_hold), &["warning[configuration] hold"]);

    let mut as_struct = two_hops();
    as_struct.pointer_mut(&plugin.concat()).unwrap()["configuration"] =
        json!({"@type": "type.googleapis.com/google.protobuf.Struct", "value": config()});
    assert!(report(&as_struct).passes(true));
    assert!(report(&as_struct).sites[0].contains("two-hops"));

    let renamed = serde_json::from_str(
        &two_hops()
            .to_string()
            .replace("\"tokenclock\"", "\"guard\"")
            .replace("tokenclock.wasm", "guard.wasm"),
    )
    .unwrap();
    let proxies = Proxies::from_values(&[&renamed]).unwrap();
    assert!(check(&proxies, "tokenclock").unwrap_err().to_string().ends_with("there are: guard"));
    assert!(check(&proxies, "guard").unwrap().passes(true));
}

#[test]
fn filter_order() {
    let with = |filter: Value, listener, position| {
        let mut bootstrap = two_hops();
        let filters = bootstrap.pointer_mut(&[listener, MANAGER, "/http_filters"].concat());
        filters.unwrap().as_array_mut().unwrap().insert(position, filter);
        bootstrap
    };
    let gzip = bootstrap::extension("gzip", "filters.http.compressor.v3.Compressor", json!({}));
    let jwt = bootstrap::extension("jwt", "filters.http.jwt_authn.v3.JwtAuthentication", json!({}));
    let own = |position: &str| {
        two_hops().pointer(&[INNER, MANAGER, "/http_filters/", position].concat()).unwrap().clone()
    };
    assert_finds(&with(gzip.clone(), INNER, 0), &[]);
    assert_finds(&with(gzip, INNER, 1), &["warning[filter-order] List gzip before"]);
    assert_finds(&with(jwt, INNER, 1), &["warning[filter-order] taken a slot"]);
    assert_finds(&with(own("1"), INNER, 0), &["error[filter-order] after the router"]);
    assert_finds(&with(own("0"), INNER, 0), &["error[filter-order] twice"]);
}

#[test]
fn timeouts() {
    for listener in [FRONT, INNER] {
        let (manager, action) = ([listener, MANAGER], [listener, MANAGER, HOST, "/routes/0/route"]);
        for (change, expected) in [
            (
                json!({"timeout": null}),
                &["error[route-timeout] default route `timeout` is 15s"][..],
            ),
            (json!({"timeout": {"seconds": 60}}), &["error[route-timeout] is 1m"]),
            (json!({"timeout": "600s"}), &[]),
            (
                json!({"max_stream_duration": {"max_stream_duration": "60s"}}),
                &["error[route-timeout] max_stream_duration: 0s"],
            ),
            (json!({"idle_timeout": "30.5s"}), &["error[idle-timeout] silent stream"]),
        ] {
            assert_change_finds(&action, change, expected);
        }
        let idle = json!({"stream_idle_timeout": null});
        assert_change_finds(&manager, idle, &["warning[idle-timeout] non-streaming call"]);
        let limit = json!({"common_http_protocol_options": {"max_stream_duration": "60s"}});
        assert_change_finds(&manager, limit, &["error[route-timeout] max_stream_duration"]);
    }
    let policy = [FRONT, MANAGER, HOST, "/routes/0/route/retry_policy"];
    assert_change_finds(
        &policy,
        json!({"per_try_timeout": "5s"}),
        &["error[route-timeout] per_try_timeout"],
    );
}

#[test]
fn retry_policy() {
    let policy = [FRONT, MANAGER, HOST, "/routes/0/route/retry_policy"];
    for (change, expected) in [
        (json!({"retriable_headers": null}), &["error[retry-policy] nothing fails over"][..]),
        (
            json!({"retry_on": "5xx"}),
            &["error[retry-policy] nothing fails over", "error[retry-policy] Take 5xx"],
        ),
        (json!({"retry_on": "retriable-headers,connect-failure"}), &[]),
        (json!({"num_retries": null}), &["error[retry-policy] too few for 3 attempts"]),
        (json!({"num_retries": "5"}), &["warning[retry-policy] loading model"]),
        (json!({"retry_back_off": null}), &["warning[retry-policy] 25ms"]),
    ] {
        assert_change_finds(&policy, change, expected);
    }
    let behind = json!({"retry_policy": {"retry_on": "gateway-error"}});
    assert_change_finds(
        &[INNER, MANAGER, HOST],
        behind,
        &["warning[retry-policy] Take gateway-error"],
    );
    assert_change_finds(
        &[INNER, MANAGER],
        json!({"local_reply_config": null}),
        &["warning[retry-policy] resets"],
    );
    assert_change_finds(
        &[FRONT],
        json!({"filter_chains": []}),
        &["error[retry-policy] no front hop"],
    );
    assert_finds(
        &configured(two_hops(), json!({"retry": null})),
        &["warning[retry-policy] max_attempts: 3"],
    );

    let by_status =
        json!({"retry_on": "retriable-status-codes", "retriable_status_codes": [510, 503]});
    let marked = configured(
        changed(two_hops(), &policy, by_status),
        json!({"retry": {"max_attempts": 3, "mark_status": 510}}),
    );
    assert_finds(&marked, &["error[retry-policy] Take 503 out", "warning[retry-policy] resets"]);
}

#[test]
fn the_connection_between_the_hops() {
    const OPTIONS: &str =
        "/typed_extension_protocol_options/envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
    let unguarded = || json!({"override_stream_error_on_invalid_http_message": null});
    let by_listener =
        changed(two_hops(), &[INNER, MANAGER, "/http2_protocol_options"], unguarded());
    assert_finds(&by_listener, &[]);
    assert_finds(
        &changed(
            by_listener,
            &[INNER, MANAGER],
            json!({"stream_error_on_invalid_http_message": null}),
        ),
        &["error[inner-hop] One invalid request"],
    );
    assert_change_finds(
        &[INNER, MANAGER, "/http2_protocol_options"],
        json!({"override_stream_error_on_invalid_http_message": false}),
        &["error[inner-hop] One invalid request"],
    );
    assert_change_finds(
        &[TO_INNER, OPTIONS, "/explicit_http_config/http2_protocol_options"],
        unguarded(),
        &["error[inner-hop] One invalid reply"],
    );
    for limit in [json!(null), json!(0), json!(1000)] {
        assert_change_finds(
            &[TO_INNER, OPTIONS, "/common_http_protocol_options"],
            json!({"max_requests_per_connection": limit}),
            &["error[inner-hop] `max_requests_per_connection: 200`"],
        );
    }
    // Over HTTP/1.1 no calls share a connection.
    assert_change_finds(&[TO_INNER], json!({"typed_extension_protocol_options": null}), &[]);
}

#[test]
fn causes_come_before_their_consequences() {
    let unseen = || json!({"route_config": null, "rds": {"route_config_name": "r", "config_source": {"ads": {}}}});
    assert_finds(
        &changed(changed(two_hops(), &[FRONT, MANAGER], unseen()), &[INNER, MANAGER], unseen()),
        &["warning[backend-route] not in the file", "error[retry-policy] no front hop"],
    );

    // The timeout is too short only for the default `total`, which a rejected configuration leaves.
    let timed =
        changed(two_hops(), &[INNER, MANAGER, HOST, "/routes/0/route"], json!({"timeout": "600s"}));
    let report = report(&configured(timed, json!({"mod": 1})));
    let traps = Vec::from_iter(report.findings.iter().map(|finding| finding.trap));
    assert_eq!(traps[..2], ["configuration", "route-timeout"], "{report}");
}

#[test]
fn circuit_breakers() {
    let defaults = || json!({"circuit_breakers": null});
    assert_change_finds(
        &[TO_INNER],
        defaults(),
        &["error[circuit-breaker] `max_retries` is 3", "warning[circuit-breaker] 1024 streams"],
    );
    assert_change_finds(&[TO_A], defaults(), &["error[circuit-breaker] admits 2000"]);
    assert_change_finds(&[TO_B], defaults(), &["warning[circuit-breaker] has no limit"]);
    let budget = json!({"retry_budget": {}});
    assert_change_finds(
        &[TO_INNER, "/circuit_breakers/thresholds/0"],
        budget,
        &["error[circuit-breaker] retry_budget"],
    );
}

#[test]
fn buffer_limits() {
    let small = || json!({"per_connection_buffer_limit_bytes": 32768});
    assert_change_finds(&[INNER], small(), &["error[buffer-limit] `buffer_limit` to 32KiB"]);
    assert_finds(
        &configured(changed(two_hops(), &[INNER], small()), json!({"buffer_limit": "32KiB"})),
        &[],
    );
    let window = json!({"http2_protocol_options": {"initial_stream_window_size": 65536}});
    assert_change_finds(
        &[INNER, MANAGER],
        window,
        &["error[buffer-limit] initial_stream_window_size` is 64 KiB"],
    );

    let large_reads =
        changed(two_hops(), &[TO_A], json!({"per_connection_buffer_limit_bytes": null}));
    assert_finds(&large_reads, &["warning[buffer-limit] Set it to 32768"]);
    assert_finds(&configured(large_reads, json!({"error_events": false})), &[]);
    let default_window =
        json!({"typed_extension_protocol_options": null, "http2_protocol_options": {}});
    assert_change_finds(&[TO_B], default_window, &["warning[buffer-limit] Set it to 65536"]);
    let body = json!({"request_body_buffer_limit": null});
    assert_change_finds(
        &[FRONT, MANAGER, HOST, "/routes/0"],
        body,
        &["warning[buffer-limit] loses its retries"],
    );
}

#[test]
fn headers_that_clients_could_set() {
    let unstripped = || {
        changed(two_hops(), &[FRONT, MANAGER], json!({"early_header_mutation_extensions": null}))
    };
    assert_finds(&unstripped(), &[]);
    let route = [FRONT, MANAGER, HOST, "/routes/0"].concat();
    for (place, change, expected) in [
        (
            "",
            json!({"request_headers_to_add": null}),
            &[
                "error[headers] not set x-tokenclock-call",
                "error[headers] not set x-tokenclock-start",
            ][..],
        ),
        ("", json!({"response_headers_to_remove": null}), &["warning[headers] x-tokenclock-retry"]),
        (
            "/request_headers_to_add/0",
            json!({"append_action": null}),
            &["error[headers] keeps a client's"],
        ),
        (
            "/request_headers_to_add/0/header",
            json!({"value": "%STREAM_ID%"}),
            &["error[headers] a client can choose"],
        ),
        (
            "/request_headers_to_add/1/header",
            json!({"value": "%START_TIME(%s)%"}),
            &["error[headers] milliseconds"],
        ),
    ] {
        assert_finds(&changed(unstripped(), &[&route, place], change), expected);
    }
    let count = json!({"include_request_attempt_count": null});
    assert_change_finds(&[FRONT, MANAGER, HOST], count, &["error[headers] x-envoy-attempt-count"]);

    let open = || json!({"failure_policy": "FAIL_OPEN"});
    assert_change_finds(&[INNER, MANAGER, PLUGIN], open(), &[]);
    assert_finds(
        &changed(unstripped(), &[INNER, MANAGER, PLUGIN], open()),
        &["warning[headers] fails open"],
    );
    let off = json!({"typed_per_filter_config": {"tokenclock": {"disabled": true}}});
    assert_finds(
        &changed(unstripped(), &[INNER, MANAGER, HOST, "/routes/0"], off),
        &["error[headers] disabled on this route"],
    );
}

#[test]
fn routes_to_backends() {
    let host = [INNER, MANAGER, HOST];
    let routes = two_hops().pointer(&host.concat()).unwrap()["routes"].clone();
    let (to_b, rest) = (&routes[0], &routes[2]);
    let by_header = json!({"match": {"prefix": "/"}, "route": {"cluster_header": "x-tokenclock-backend", "timeout": "0s"}});
    let health = json!({"match": {"path": "/health"}, "route": {"cluster": "a"}});
    let other_peoples = json!({"match": {"prefix": "/shop"}, "route": {"cluster": "shop"}});
    for (routes, expected) in [
        (json!([rest]), &["error[backend-route] Backend b has no route"][..]),
        (json!([routes[1], rest]), &["error[backend-route] Backend b has no route"]),
        (json!([rest, to_b]), &["error[backend-route] earlier route 1"]),
        (
            json!([to_b]),
            &[
                "error[backend-route] Backend a has no route",
                "warning[backend-route] GET /v1/models",
            ],
        ),
        (json!([by_header]), &["warning[backend-route] GET /v1/models"]),
        (json!([other_peoples, health, to_b, rest]), &[]),
        (json!([]), &["error[backend-route] No route takes"]),
    ] {
        assert_change_finds(&host, json!({"routes": routes}), expected);
    }
    // A route for one path is checked only if that path is an LLM call's.
    for (path, dialect, expected) in [
        ("/ask", "cohere", &["error[route-timeout] 15s"][..]),
        ("/v1/chat/completions", "none", &[]),
    ] {
        let timed = json!({"match": {"path": path}, "route": {"cluster": "a"}});
        let bootstrap = changed(two_hops(), &host, json!({"routes": [to_b, timed, rest]}));
        let paths = json!({"paths": [{"match": path, "dialect": dialect}]});
        assert_finds(&configured(bootstrap, paths), expected);
    }
    assert_change_finds(&[TO_B], json!({"name": "c"}), &["error[backend-route] no cluster b"]);
    let unseen = json!({"route_config": null, "rds": {"route_config_name": "r", "config_source": {"ads": {}}}});
    assert_change_finds(&[INNER, MANAGER], unseen, &["warning[backend-route] not in the file"]);
    let unrouted = json!({"routing": null, "backends": {"gpu": {"max_concurrent": 4}}});
    assert_finds(
        &configured(two_hops(), unrouted),
        &["warning[backend-route] `backends.gpu.cluster` to one of: a, b"],
    );
}

/// Two hops whose inner filters are a header mutation, ours, the session filter and the router.
fn pool() -> Value {
    let backends = [Backend::pool("a", ["http://a1", "http://a2"]), Backend::new("b", "http://b")];
    document::without_comments(
        &bootstrap::bootstrap(&Spec::new(Setup::TwoHops, backends, config())).unwrap(),
    )
}

/// The pool with these of its inner filters, in this order.
fn pool_with_filters(order: &[usize]) -> Value {
    let filters = pool().pointer(&[INNER, MANAGER].concat()).unwrap()["http_filters"].clone();
    let filters = Value::from_iter(order.iter().map(|&place| filters[place].clone()));
    changed(pool(), &[INNER, MANAGER], json!({"http_filters": filters}))
}

#[test]
fn the_session_filter() {
    const SESSION: &str = "/http_filters/2/typed_config";
    assert_finds(&pool(), &[]);
    assert_finds(&pool_with_filters(&[0, 2, 1, 3]), &["error[steering] listed before the filter"]);
    assert_finds(&pool_with_filters(&[0, 1, 3]), &["error[steering] no session filter"]);
    assert_finds(
        &changed(pool(), &[INNER, MANAGER, SESSION], json!({"strict": true})),
        &["error[steering] Remove `strict`"],
    );
    let state = [INNER, MANAGER, SESSION, "/session_state/typed_config"];
    assert_finds(&changed(pool(), &state, json!({"name": "X-Tokenclock-Replica"})), &[]);
    assert_finds(
        &changed(pool(), &state, json!({"name": "x-host"})),
        &["error[steering] `x-host`"],
    );
    let too_late = changed(
        pool_with_filters(&[1, 0, 2, 3]),
        &[INNER, MANAGER, "/http_filters/1/typed_config/mutations"],
        json!({"request_mutations": [{"remove": "x-tokenclock-replica"}]}),
    );
    assert_finds(&too_late, &["error[steering] List that mutation before"]);

    let sources = json!({"override_host_sources": [{"header": "x-tokenclock-replica"}]});
    let policy =
        bootstrap::extension("o", "load_balancing_policies.override_host.v3.OverrideHost", sources);
    let balancer =
        json!({"load_balancing_policy": {"policies": [{"typed_extension_config": policy}]}});
    let by_balancer = changed(pool_with_filters(&[1, 3]), &[TO_A], balancer);
    assert_finds(&by_balancer, &["warning[steering] draining"]);

    // As a control plane writes it: an empty filter, and its settings on the routes that want it.
    let settings = pool().pointer(&[INNER, MANAGER, SESSION].concat()).unwrap().clone();
    let empty = changed(pool(), &[INNER, MANAGER, SESSION], json!({"session_state": null}));
    let empty = changed(empty, &[INNER, MANAGER, "/http_filters/2"], json!({"name": "session"}));
    let on = json!({"typed_per_filter_config": {"session": {"stateful_session": settings}}});
    let on_route = |route| changed(empty.clone(), &[INNER, MANAGER, HOST, route], on.clone());
    assert_finds(&on_route("/routes/2"), &[]);
    assert_finds(&on_route("/routes/0"), &["error[steering] no session filter"]);
}

#[test]
fn a_replica_header_that_leaks() {
    let removed = |list: &str| json!({list: ["x-tokenclock-replica"]});
    let front = [FRONT, MANAGER, HOST];
    let unstripped =
        changed(pool(), &[FRONT, MANAGER], json!({"early_header_mutation_extensions": null}));
    assert_finds(&unstripped, &["error[replica-header] a client can pick"]);
    assert_finds(&changed(unstripped, &front, removed("request_headers_to_remove")), &[]);

    let shown = ["error[replica-header] clients get the replica's address"];
    let unhidden = |place| {
        changed(pool_with_filters(&[1, 2, 3]), place, removed("response_headers_to_remove"))
    };
    assert_finds(&pool_with_filters(&[1, 2, 0, 3]), &shown);
    assert_finds(&unhidden(&[INNER, MANAGER, HOST]), &shown);
    assert_finds(&unhidden(&front), &[]);

    assert_finds(
        &changed(pool(), &[INNER, MANAGER, HOST], json!({"request_headers_to_remove": null})),
        &["warning[replica-header] Backends get"],
    );
}

#[test]
fn only_a_pool_needs_the_state_label() {
    let without = |mut bootstrap: Value| {
        let tags = bootstrap["stats_config"]["stats_tags"].as_array_mut().unwrap();
        tags.retain(|tag| tag["tag_name"] != "state");
        bootstrap
    };
    assert_finds(&without(two_hops()), &[]);
    assert_finds(&without(pool()), &["warning[metric-labels] them: state."]);
}

#[test]
fn a_stats_matcher_must_keep_the_size_of_a_pool() {
    let list =
        |kind: &str, pattern| json!({ kind: { "patterns": [{ "prefix": "wasm" }, pattern] } });
    for (matcher, hides) in [
        (json!({ "reject_all": true }), true),
        (list("inclusion_list", json!({ "prefix": "cluster_manager" })), true),
        (list("exclusion_list", json!({ "prefix": "cluster." })), true),
        (list("exclusion_list", json!({ "safe_regex": { "regex": ".*membership.*" } })), true),
        (list("exclusion_list", json!({ "safe_regex": { "regex": "membership" } })), false),
        (list("inclusion_list", json!({ "suffix": ".membership_total" })), false),
    ] {
        let with = |it| changed(it, &["/stats_config"], json!({ "stats_matcher": matcher }));
        assert_finds(&with(two_hops()), &[]);
        assert_finds(
            &with(pool()),
            if hides { &["warning[pool-size] membership_total"] } else { &[] },
        );
    }
}

#[test]
fn metrics_and_timelines() {
    assert_change_finds(
        &[],
        json!({"stats_config": null}),
        &["warning[metric-labels] backend, rule"],
    );
    let unlogged = changed(two_hops(), &[INNER, MANAGER], json!({"access_log": null}));
    assert_finds(&unlogged, &["warning[access-log] %FILTER_STATE(wasm.tokenclock:PLAIN)%"]);
    assert_finds(&configured(unlogged, json!({"log": {"timelines": "failures"}})), &[]);
}

#[test]
fn no_part_of_a_bootstrap_can_make_the_check_panic() {
    fn pointers(value: &Value, path: String, all: &mut BTreeSet<String>) {
        let keys = value.as_object().into_iter().flatten().map(|(key, it)| (key.clone(), it));
        let items =
            value.as_array().into_iter().flatten().enumerate().map(|(at, it)| (at.to_string(), it));
        keys.chain(items).for_each(|(key, child)| pointers(child, format!("{path}/{key}"), all));
        all.insert(path);
    }
    let (good, mut all) = (changed(pool(), &[], json!({"stats_config": null})), BTreeSet::new());
    pointers(&good, String::new(), &mut all);
    let mut reports = 0;
    for pointer in &all {
        for wrong in [json!(u64::MAX), json!(["-1e400s"])] {
            let mut bootstrap = good.clone();
            *bootstrap.pointer_mut(pointer).unwrap() = wrong;
            let checked =
                Proxies::from_values(&[&bootstrap]).and_then(|it| check(&it, "tokenclock"));
            reports += usize::from(checked.is_ok());
        }
    }
    assert!(reports > all.len(), "most damage leaves something to check");
}
