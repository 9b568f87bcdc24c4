//! The relay's traps. Each case makes one mistake in a generated bootstrap.

use serde_json::{Value, json};
use tokenclock::envoy::{Backend, Setup, Spec, bootstrap, document};

use super::traps::{FRONT, HOST, INNER, MANAGER, assert_finds, changed, config, report};

const PLUGIN: &str = "/typed_config/config";

fn generated(setup: Setup, change: Value) -> Value {
    let backends = [Backend::new("a", "http://a"), Backend::new("b", "http://b")];
    let spec = Spec::new(setup, backends, changed(config(), &[], change));
    document::without_comments(&bootstrap::bootstrap(&spec).unwrap())
}

/// In front are the writer and the router, and inside the holder, the filter and the router.
fn relay() -> Value {
    generated(Setup::Relay, json!({"hedge": {"after": "auto"}}))
}

fn with_filters(listener: &str, change: impl FnOnce(&mut Vec<Value>)) -> Value {
    let mut bootstrap = relay();
    let filters = bootstrap.pointer_mut(&[listener, MANAGER, "/http_filters"].concat());
    change(filters.unwrap().as_array_mut().unwrap());
    bootstrap
}

#[test]
fn the_writer_and_the_holder_are_not_the_filter_again() {
    assert_finds(&relay(), &[]);
    assert_eq!(
        report(&relay()).sites,
        ["The filter is on the listener tokenclock_inner, in the relay set-up."]
    );
    let twice = with_filters(INNER, |filters| filters.insert(2, filters[1].clone()));
    assert!(report(&twice).to_string().contains("passes the filter twice"));
}

#[test]
fn a_hedge_or_a_continuation_with_no_relay() {
    let hedges = generated(Setup::TwoHops, json!({"hedge": {"after": "2s"}}));
    assert_finds(&hedges, &["error[relay] hedge.after has no effect"]);
    let backends = json!({"backends": {"a": {}, "b": {"continuation": "replay"}}});
    assert_finds(
        &generated(Setup::TwoHops, backends),
        &["error[relay] continuation has no effect"],
    );
}

#[test]
fn a_writer_or_a_holder_that_is_missing_or_misplaced() {
    let without_first = |listener| with_filters(listener, |filters| drop(filters.remove(0)));
    assert_finds(&without_first(FRONT), &["error[relay] has no writer"]);
    assert_finds(&without_first(INNER), &["error[relay] has no holder"]);
    let swapped = |listener| with_filters(listener, |filters| filters.swap(0, 1));
    assert_finds(&swapped(FRONT), &["error[relay] writer is listed after the router"]);
    assert_finds(&swapped(INNER), &["error[relay] holder is listed after the filter"]);
    let lua = bootstrap::extension("lua", "filters.http.lua.v3.Lua", json!({}));
    assert_finds(&with_filters(INNER, |filters| filters.insert(0, lua.clone())), &[]);
    assert_finds(
        &with_filters(INNER, |filters| filters.insert(1, lua)),
        &["warning[relay] between the holder and the filter"],
    );

    let port = json!({"socket_address": {"address": "127.0.0.1", "port_value": 9}});
    let on_a_port = changed(relay(), &[INNER], json!({"internal_listener": null, "address": port}));
    assert_finds(&on_a_port, &["error[relay] not on an internal listener"]);
}

#[test]
fn two_vms() {
    let vm = |listener, position, change| {
        changed(
            relay(),
            &[listener, MANAGER, "/http_filters/", position, PLUGIN, "/vm_config"],
            change,
        )
    };
    assert_finds(
        &vm(FRONT, "0", json!({"vm_id": "front"})),
        &["error[relay] The writer and the filter differ in `vm_config.vm_id`"],
    );
    assert_finds(
        &vm(INNER, "1", json!({"code": {"local": {"filename": "tokenclock-2.wasm"}}})),
        &[
            "error[relay] holder and the filter differ in `vm_config.code`",
            "error[relay] The writer",
        ],
    );
}

#[test]
fn a_compressor_behind_the_writer() {
    let gzip = bootstrap::extension("gzip", "filters.http.compressor.v3.Compressor", json!({}));
    let at = |listener, position| with_filters(listener, |it| it.insert(position, gzip.clone()));
    assert_finds(&at(FRONT, 0), &[]);
    for (listener, position) in [(FRONT, 1), (INNER, 0), (INNER, 2)] {
        assert_finds(&at(listener, position), &["error[filter-order] before the writer"]);
    }
}

#[test]
fn timeouts_to_which_a_relayed_stream_looks_idle() {
    let inner = |limit| changed(relay(), &[INNER, MANAGER], json!({"stream_idle_timeout": limit}));
    assert_finds(&inner("600s"), &["error[idle-timeout] looks idle"]);
    assert_finds(&inner("601s"), &[]);
    assert_finds(&inner("0s"), &[]);
    let policy = [FRONT, MANAGER, HOST, "/routes/0/route/retry_policy"];
    assert_finds(
        &changed(relay(), &policy, json!({"per_try_idle_timeout": "60s"})),
        &["error[idle-timeout] per_try_idle_timeout"],
    );
}

#[test]
fn the_route_that_ends_calls_after_a_crash_is_only_for_the_total_that_it_was_written_for() {
    let reloaded = |change| {
        let value = changed(config(), &[], change).to_string();
        let filter = [INNER, MANAGER, "/http_filters/1", PLUGIN, "/configuration"];
        changed(relay(), &filter, json!({"value": value}))
    };
    assert_finds(
        &reloaded(json!({"deadlines": {"total": "20m"}})),
        &["warning[idle-timeout] `idle_timeout: 1202s`"],
    );
    assert_finds(&reloaded(json!({"mode": "observe"})), &[]);
}

#[test]
fn a_relay_header_that_a_client_can_set() {
    let strip = [FRONT, MANAGER, "/early_header_mutation_extensions/0/typed_config"];
    let others = json!({"mutations": [{"remove": "x-tokenclock-backend"}]});
    assert_finds(&changed(relay(), &strip, others), &["error[headers] x-tokenclock-relay"]);
}
