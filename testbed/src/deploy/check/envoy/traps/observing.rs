//! Without these the filter works, but nobody can see it.

use tokenclock_core::config::LogTimelines;

use super::clusters;
use crate::deploy::check::envoy::Report;
use crate::deploy::check::envoy::hops::Site;
use crate::deploy::check::envoy::node::Node;
use crate::deploy::envoy::listeners::TIMELINE_FORMAT;
use crate::deploy::envoy::metrics::LABELS;

pub fn metric_labels(site: &Site, report: &mut Report) {
    let bootstrap = Node(&site.hop.proxy.bootstrap);
    let tags = bootstrap.list("stats_config.stats_tags");
    let is_tag = |label| {
        tags.clone().any(|tag| tag.at("tag_name").is(label) && tag.at("regex").mentions("="))
    };
    let has_pool = site.config.steers_replicas()
        || site.routes.iter().flat_map(|route| route.clusters()).any(clusters::is_pool);
    // Only the gauge of replicas has `state`, and only the counters of extra attempts have `kind`.
    let used = LABELS.into_iter().filter(|&label| match label {
        "state" => has_pool,
        "kind" => site.config.has_front_hop() || site.has_relay,
        _ => true,
    });
    let missing: Vec<_> = used.filter(|label| !is_tag(label)).collect();
    if bootstrap.exists() && !missing.is_empty() {
        report.at("metric-labels", "the bootstrap's stats_config".into()).warning(
            format!("These labels stay inside the metrics' names, where the dashboard and alerts miss them: {}.", missing.join(", ")),
            "Copy the `stats_config` that `tokenclock generate` writes. In Istio, list them in the \
             pod annotation sidecar.istio.io/extraStatTags.",
        );
    }
}

pub fn access_log(site: &Site, report: &mut Report) {
    let logged = site.hop.manager.at("access_log").mentions("wasm.tokenclock");
    if !logged && site.config.log_timelines == LogTimelines::Off {
        report.at("access-log", site.hop.place()).warning(
            "No log gets the timelines, so a stalled stream looks like any other 200.",
            format!(
                "Add {} to this listener's access log, or set `log.timelines` in the filter's configuration.",
                TIMELINE_FORMAT.trim_end()
            ),
        );
    }
}
