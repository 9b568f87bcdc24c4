//! Envoy tells the filter how many hosts a cluster has from a gauge, which a stats matcher can drop.

use regex_lite::RegexBuilder;

use super::clusters;
use crate::deploy::check::envoy::Report;
use crate::deploy::check::envoy::hops::Site;
use crate::deploy::check::envoy::node::Node;

pub fn gauge_is_kept(site: &Site, report: &mut Report) {
    let matcher = Node(&site.hop.proxy.bootstrap).at("stats_config.stats_matcher");
    let pools = site.routes.iter().flat_map(|it| it.clusters()).filter(|it| clusters::is_pool(*it));
    for pool in pools {
        let name = pool.at("alt_stat_name").or(pool.at("name")).text().replace(':', "_");
        if drops(matcher, &format!("cluster.{name}.membership_total")) {
            report.at("pool-size", format!("cluster {}", pool.at("name").text())).warning(
                "The `stats_matcher` drops the gauge `membership_total`, so the filter takes this \
                 pool for one server, and one bad replica moves all of its calls.",
                "Keep the stats that end in `.membership_total`. In Istio, add that suffix to \
                 `proxyStatsMatcher.inclusionSuffixes`, and restart the pod.",
            );
        }
    }
}

fn drops(matcher: Node, stat: &str) -> bool {
    let lists = |list| matcher.at(list).list("patterns").any(|pattern| matches(pattern, stat));
    matcher.at("reject_all").is_true()
        || lists("exclusion_list")
        || (matcher.at("inclusion_list").exists() && !lists("inclusion_list"))
}

/// `pattern` is one of Envoy's string matchers.
fn matches(pattern: Node, stat: &str) -> bool {
    let literal = |key| Some(regex_lite::escape(pattern.at(key).0.as_str()?));
    let regex = (literal("exact"))
        .or_else(|| Some(literal("prefix")? + ".*"))
        .or_else(|| Some(format!(".*{}", literal("suffix")?)))
        .or_else(|| Some(format!(".*{}.*", literal("contains")?)))
        .unwrap_or_else(|| pattern.at("safe_regex.regex").text().to_owned());
    let mut whole = RegexBuilder::new(&format!("^(?:{regex})$"));
    whole.case_insensitive(pattern.at("ignore_case").is_true());
    whole.build().is_ok_and(|regex| regex.is_match(stat))
}
