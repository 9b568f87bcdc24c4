//! The relay: its writer and its holder, where they stand, and what lets them find the filter.

use std::time::Duration;

use tokenclock_core::config::show_duration;
use tokenclock_core::names::{header, root_id};

use super::timeouts;
use crate::deploy::check::envoy::Report;
use crate::deploy::check::envoy::hops::{Hop, Route, Site};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::deployment::relay_keys;

const TRAP: &str = "relay";
pub const COMPRESSOR: &str = ".http.compressor.";
const AS_GENERATED: &str = "as `tokenclock generate envoy --setup relay` does";
/// Envoy gives two plugins one VM only if these keys of `vm_config` agree.
const VM_KEYS: [(&str, &str); 6] = [
    ("vm_id", "vm_id"),
    ("code", "code.local.filename"),
    ("code", "code.local.inline_bytes"),
    ("code", "code.local.inline_string"),
    ("code", "code.remote.sha256"),
    ("configuration", "configuration.value"),
];
/// An idle timeout this far above the longest legal silence still ends a hung call in good time.
const SILENCE_MARGIN: Duration = Duration::from_secs(60);

pub fn is_installed(site: &Site, report: &mut Report) {
    let keys = relay_keys(&site.config);
    if !site.has_relay && !keys.is_empty() {
        report.at(TRAP, site.hop.place()).error(
            format!("This is not the relay set-up, so {} has no effect.", keys.join(" or ")),
            "Use `tokenclock generate envoy --setup relay`, or remove that from the filter's \
             configuration.",
        );
    }
}

pub fn holder(site: &Site, report: &mut Report) {
    if !site.has_relay {
        return;
    }
    let at = report.at(TRAP, site.hop.place());
    let fix = format!(
        "List the module with `root_id: {}` directly before the filter, {AS_GENERATED}.",
        root_id::HOLDER
    );
    let Some((position, plugin)) = site.hop.plugin_with_root_id(root_id::HOLDER) else {
        return at.error("The relay has no holder, so no call is relayed.", fix);
    };
    if position > site.position {
        at.error("The holder is listed after the filter, so no call is relayed.", fix);
    } else if position + 1 < site.position {
        at.warning(
            "Another filter stands between the holder and the filter. If it holds back or changes \
             a response, relayed calls hang or end early.",
            fix,
        );
    }
    shared_vm(site, site.hop, "holder", plugin, report);
}

pub fn writer(site: &Site, report: &mut Report) {
    if !site.has_relay {
        return;
    }
    let is_internal = site.hop.listener.at("internal_listener").exists();
    if !is_internal || site.fronts.is_empty() {
        return report.at(TRAP, site.hop.place()).error(
            "The filter is not on an internal listener behind a front listener, so it is on no \
             worker with the writer, and no call is relayed.",
            format!("Put both hops into one Envoy, {AS_GENERATED}."),
        );
    }
    for hop in site.fronts.iter().map(|front| front.hop) {
        let at = report.at(TRAP, hop.place());
        let fix = format!(
            "List the module with `root_id: {}` on the front listener, before the router, \
             {AS_GENERATED}.",
            root_id::WRITER
        );
        let Some((position, plugin)) = hop.plugin_with_root_id(root_id::WRITER) else {
            at.error("The front listener has no writer, so no call is relayed.", fix);
            continue;
        };
        if hop.filters().take(position).any(|filter| has_type(filter, ".http.router.")) {
            at.error("The writer is listed after the router, so no call is relayed.", fix);
        }
        shared_vm(site, hop, "writer", plugin, report);
        if !hop.strips(header::RELAY) {
            report.at("headers", hop.place()).error(
                "Envoy lets x-tokenclock-relay in, so a client can set it wherever the writer does \
                 not, as when the filter is down.",
                "Remove it in the connection manager's `early_header_mutation_extensions`.",
            );
        }
    }
}

fn shared_vm(site: &Site, hop: Hop, role: &str, plugin: Node, report: &mut Report) {
    let (own, filters) = (plugin.at("vm_config"), site.plugin.at("vm_config"));
    if let Some((key, _)) = VM_KEYS.iter().find(|(_, path)| own.at(path).0 != filters.at(path).0) {
        report.at(TRAP, hop.place()).error(
            format!(
                "The {role} and the filter differ in `vm_config.{key}`, so they run in two VMs, and \
                 no call is relayed."
            ),
            "Give the writer, the holder and the filter the same `vm_config`. After a new module was \
             loaded by a reload, restart Envoy with the new bootstrap.",
        );
    }
}

/// The writer puts plain events into the response, so only a compressor before it sees them.
pub fn compressors(site: &Site, report: &mut Report) {
    if !site.has_relay {
        return;
    }
    let behind_writer = |front: &Route| {
        front.hop.plugin_with_root_id(root_id::WRITER).map(|(position, _)| position)
    };
    let on_fronts = site.fronts.iter().filter_map(|front| Some((*front, behind_writer(front)?)));
    for (route, from) in on_fronts.chain(site.routes.iter().map(|route| (*route, 0))) {
        let filters = route.hop.filters().skip(from);
        for filter in filters.filter(|it| has_type(*it, COMPRESSOR) && route.runs(*it)) {
            let name = filter.at("name").text();
            report.at("filter-order", route.hop.place()).error(
                format!(
                    "{name} stands between the writer and the backends. It marks the response as \
                     compressed, and the writer then fills it with plain text."
                ),
                format!("List {name} on the front listener, before the writer."),
            );
        }
    }
}

fn has_type(filter: Node, part: &str) -> bool {
    filter.at("typed_config").unpack().0.contains(part)
}

/// After a crash of the VM nothing writes to its streams again, or ends them.
pub fn silence_limit(site: &Site, report: &mut Report) {
    let Some(seconds) = site.config.longest_silence() else { return };
    // The calls that the writer has marked take the first route that matches the mark.
    let marked = site.fronts.iter().find(|front| front.relay_matcher().is_some());
    let Some(&front) = marked.or(site.fronts.first()).filter(|_| site.has_relay) else { return };
    let (_, _, limit) = timeouts::idle_limit(front);
    if limit.is_zero() || limit > Duration::from_secs(seconds) + SILENCE_MARGIN {
        let wait = if limit.is_zero() { "ever".into() } else { show_duration(limit) };
        report.at("idle-timeout", front.hop.place()).warning(
            format!("If the filter crashes, the clients of its open streams wait for {wait}."),
            format!(
                "Add a first route that matches x-tokenclock-relay by the prefix `{seconds}s/` and \
                 has `idle_timeout: {seconds}s`, {AS_GENERATED}."
            ),
        );
    }
}
