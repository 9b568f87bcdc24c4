//! Pins the bytes of `tokenclock/1`. During an upgrade two releases share them in one proxy, so a
//! change that fails here needs a new layout name, not a new fixture.

#![allow(clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use super::calls::{self, CallRecord, Entry};
use super::keys::{CallKey, key_of};
use super::ledger::Table;
use super::{Namespace, Store};
use crate::config::Config;
use crate::fleet::health::ServerHealth;
use crate::guard::Guard;
use crate::names::{Class, Signal, Verdict};
use crate::sim::{Memory, Metrics};
use crate::time::Instant;

/// The shared data of release 0.1.0 in mid-traffic, and the status that it showed at that moment.
fn released() -> Value {
    serde_json::from_str(include_str!("../../../../testdata/released/shared-data.json")).unwrap()
}

fn released_memory() -> Rc<Memory> {
    let memory = Rc::new(Memory::default());
    for (key, hex) in released()["values"].as_object().unwrap() {
        let pairs = hex.as_str().unwrap().as_bytes().chunks(2);
        let bytes =
            pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap());
        memory.swap(key, &bytes.collect::<Vec<_>>(), 0);
    }
    memory
}

fn written_again<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Vec<u8> {
    postcard::to_allocvec(&postcard::from_bytes::<T>(bytes).unwrap()).unwrap()
}

#[test]
fn every_released_value_is_written_again_byte_for_byte() {
    for (key, (bytes, _)) in released_memory().values.borrow().iter() {
        let again = match key.strip_prefix("tokenclock/1/sim/").unwrap().split('/').next().unwrap()
        {
            "calls" => written_again::<Vec<Entry<CallRecord>>>(bytes),
            "clusters" => written_again::<Vec<String>>(bytes),
            "health" => written_again::<ServerHealth>(bytes),
            "ledger" => written_again::<Table>(bytes),
            "owners" | "warned" => written_again::<u64>(bytes),
            other => panic!("{other} has no type"),
        };
        assert_eq!(&again, bytes, "{key}");
    }
}

#[test]
fn released_slots_and_health_give_the_status_that_the_release_gave() {
    let config = json!({
        "backends": { "a": { "max_concurrent": 2 }, "b": { "max_concurrent": 2 }, "c": { "max_concurrent": 1 } },
        "rules": [{ "name": "third", "match": { "model": "third" } }],
    });
    let (config, memory) =
        (Config::parse(config.to_string().as_bytes()).unwrap(), released_memory());
    let mut guard = Guard::new(config, "sim", memory.clone(), Box::new(Metrics(memory)), 1);
    let mut status = guard.status(Instant::from_millis(released()["now_ms"].as_u64().unwrap()));

    // The release met this cluster just after it gave its status.
    assert_eq!(status.backends.pop().unwrap().name, "outbound|80||llm");
    assert_eq!(
        json!({ "queued": status.queued, "backends": status.backends }),
        released()["status"]
    );
}

#[test]
fn a_retry_finds_the_history_that_the_release_left() {
    let expected = CallRecord {
        arrived: Instant::from_millis(1),
        failed: 2,
        tried: vec![key_of(b"a"), key_of(b"b")],
        barred: vec![key_of(b"a")],
        failed_over: true,
        awaits_model_since: Some(Instant::from_millis(3)),
        verdict: Some(Verdict::SameBackend),
        next: Some(key_of(b"b")),
        not_before: Instant::from_millis(4),
    };
    let namespace = Namespace::new(released_memory(), "sim");
    assert_eq!(calls::RECORDS.take(&namespace, CallKey::of("call-1")), Some(expected));
}

#[test]
fn stored_words_keep_their_places() {
    fn list<T: ToString>(words: &[T]) -> String {
        words.iter().map(T::to_string).collect::<Vec<_>>().join(" ")
    }
    assert!(list(Class::ALL).starts_with("interactive batch"));
    assert!(
        list(Signal::ALL)
            .starts_with("cv mean_gap first_token failures throttled loading full drained")
    );
    let verdicts =
        "failover same_backend await_model committed not_retriable no_backend does_not_fit";
    assert!(list(Verdict::ALL).starts_with(&format!("{verdicts} max_attempts budget_exhausted")));
}
