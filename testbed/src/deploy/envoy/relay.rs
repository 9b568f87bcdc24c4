//! What the relay adds to two hops: two more places for the module, and a route that ends silent calls.
//!
//! The client's request stays open on the inner listener, where the *holder* keeps it from ending.
//! Attempts run beside it, and the *writer* on the front listener puts their events into the
//! client's stream. The three find each other only if they share a VM.

use serde_json::{Value, json};
use tokenclock_core::config::Config;
use tokenclock_core::names::{header, root_id};

use super::document::extend;
use super::{ProxySettings, Setup, bootstrap, listeners};

/// The HTTP filter that stands before the front listener's router.
pub fn writer(proxy: &ProxySettings) -> Value {
    let comment = "Writes the answer into the client's stream. It needs the same `vm_config` as the \
                   filter. A compressor must come before it.";
    entry(proxy, root_id::WRITER, comment)
}

/// The HTTP filter that stands directly before ours on the inner listener.
pub fn holder(proxy: &ProxySettings) -> Value {
    let comment = "Keeps the client's stream open while attempts come and go. It needs the same \
                   `vm_config` as the filter, and must come directly before it.";
    entry(proxy, root_id::HOLDER, comment)
}

fn entry(proxy: &ProxySettings, role: &str, comment: &str) -> Value {
    let mut plugin = json!({ "name": role, "root_id": role });
    extend(&mut plugin, bootstrap::vm(proxy));
    let mut entry = json!({ "#": comment });
    extend(&mut entry, bootstrap::extension(role, bootstrap::WASM, json!({ "config": plugin })));
    entry
}

/// Whether `proxy` allows calls that the idle timeout of an Envoy started with `running` would cut.
/// On the inner listener, a relayed call is idle from its first token to its end.
pub fn outgrows_idle_timeout(proxy: &ProxySettings, running: &Config) -> bool {
    let totals = running.rules.iter().map(|rule| rule.deadlines.total);
    let allowed = totals.fold(listeners::LONG_TOTAL, std::time::Duration::max);
    proxy.setup == Setup::Relay && listeners::longest_call(proxy) > allowed
}

/// A copy of the front's `general` route that ends a call once it has been silent for longer than
/// the filter would allow. `None` if the configuration sets no such limit.
///
/// After the VM has crashed, nothing else ends the streams that it was writing. The writer names the
/// limit in a header, so that a reload with a longer `total` cannot have its calls cut by this route.
pub fn route_with_silence_limit(proxy: &ProxySettings, general: &Value) -> Option<Value> {
    let seconds = proxy.parsed_config()?.longest_silence()?;
    let mut route = json!({
        "#": "Ends the calls that would hang if the filter crashed. It matches only while the longest \
              `total` is the one that this was written for. Other calls take the next route.",
    });
    extend(&mut route, general.clone());
    let limit = json!({ "prefix": format!("{seconds}s/") });
    route["match"]["headers"] = json!([{ "name": header::RELAY, "string_match": limit }]);
    let timeouts = json!({
        "idle_timeout": format!("{seconds}s"),
        "# flush": "How long a client may take to read a complete answer. Envoy may otherwise take `idle_timeout` for it.",
        "flush_timeout": listeners::idle_timeout(proxy),
    });
    extend(&mut route["route"], timeouts);
    Some(route)
}
