//! `tokenclock check --envoy`: the Envoy settings that undo the filter, each with its fix.
//!
//! The files become [`Proxies`]; each listener with the filter becomes a `Site`; and each function
//! in `traps::ALL` looks at a site.

mod hops;
pub(crate) mod node;
mod proxies;
mod report;
mod traps;

use anyhow::{Result, bail};
use tokenclock_core::config::Config;

pub(crate) use self::hops::{DEFAULT_BUFFER, DEFAULT_WINDOW, plugin_configuration};
use self::hops::{Hop, Site, WASM};
use self::node::Node;
use self::proxies::Kind;
pub use self::proxies::Proxies;
pub use self::report::{Finding, Report, Severity};
pub(crate) use self::traps::is_pool;
use crate::deploy::blanks;
use crate::deploy::envoy::steering::lost_without_the_body;

/// Checks each listener that has a wasm filter with `name` in its names or its module's.
pub fn check(proxies: &Proxies, name: &str) -> Result<Report> {
    let hops = hops::all(proxies);
    let mut report = Report::default();
    for &hop in &hops {
        for (position, filter) in hop.filters().enumerate() {
            if let Some(plugin) = our_plugin(filter, name) {
                let config = configuration(filter, hop, &mut report);
                let site = Site::new(hop, position, plugin, config, &hops);
                traps::ALL.iter().for_each(|trap| trap(&site, &mut report));
                traps::only_once(&site, |other| our_plugin(other, name).is_some(), &mut report);
                report.has_drop_in |= !site.holds_headers();
                let described = describe(&site);
                if !report.sites.contains(&described) {
                    report.sites.push(described);
                }
            }
        }
    }
    if report.sites.is_empty() {
        bail!(explain_absence(proxies, &hops, name));
    }
    Ok(report)
}

fn our_plugin<'a>(filter: Node<'a>, name: &str) -> Option<Node<'a>> {
    let plugin = filter.extension(WASM)?.at("config");
    if hops::is_part_of_relay(plugin) {
        return None;
    }
    let names =
        [filter.at("name"), plugin.at("name"), plugin.at("root_id"), plugin.at("vm_config")];
    names.iter().any(|node| node.mentions(name)).then_some(plugin)
}

/// A rejected configuration is reported, and Envoy's settings are then held against the defaults.
fn configuration(filter: Node, hop: Hop, report: &mut Report) -> Config {
    let json = plugin_configuration(filter.0).unwrap_or_else(|| Ok(String::new()));
    if let Some(blank) = json.as_ref().ok().and_then(|json| blanks::refuse_in_json(json).err()) {
        report.at("configuration", hop.place()).error(
            format!("In the filter's configuration, {blank}."),
            "Correct it. The filter takes a key with no value for one that is left out.",
        );
    }
    json.and_then(|json| Ok(Config::parse(json.as_bytes())?)).unwrap_or_else(|error| {
        report.at("configuration", hop.place()).error(
            format!("The filter rejects its configuration: {error}"),
            "Correct it and check again. The findings here assume the default configuration.",
        );
        Config::parse(b"").expect("no configuration is a valid one")
    })
}

fn describe(site: &Site) -> String {
    let setup = match (site.holds_headers(), site.config.has_front_hop() && !site.fronts.is_empty())
    {
        (true, _) if site.has_relay => "relay set-up",
        (true, true) => "two-hops set-up",
        (true, false) => "held set-up",
        (false, _) => "drop-in set-up",
    };
    let place = format!("The filter is on the {}, in the {setup}.", site.hop.place());
    match lost_without_the_body(&site.config) {
        Some(lost) if !site.holds_headers() => format!("{place} There, {lost}."),
        _ => place,
    }
}

fn explain_absence(proxies: &Proxies, hops: &[Hop], name: &str) -> String {
    let filters = || hops.iter().flat_map(|hop| hop.filters());
    let names = |keep: fn(Node) -> bool| {
        let kept = filters().filter(|filter| keep(*filter)).map(|filter| filter.at("name").text());
        kept.collect::<std::collections::BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(", ")
    };
    let undiscovered = names(|filter| filter.at("config_discovery").exists());
    let other_wasm = names(|filter| filter.extension(WASM).is_some());
    let clusters = proxies.0.iter().flat_map(|proxy| proxy.all(Kind::Cluster));
    let is_upstream = |node: Node| ["UpstreamCodec", WASM, name].iter().all(|it| node.mentions(it));
    if clusters.chain(filters()).any(is_upstream) {
        "the filter is an upstream filter, where its replies are never retried. Move it to the \
         listener's `http_filters`"
            .into()
    } else if hops.is_empty() {
        "found no HTTP listener. If listeners come from a management server, check Envoy's \
         /config_dump"
            .into()
    } else if !other_wasm.is_empty() {
        format!("no wasm filter is named `{name}`. Name it with --filter; there are: {other_wasm}")
    } else if !undiscovered.is_empty() {
        format!(
            "the settings of these filters are not in the file: {undiscovered}. Check the \
                 /config_dump of an Envoy that has loaded them"
        )
    } else {
        "no listener has a wasm filter. With two proxies, give the files of both".into()
    }
}
