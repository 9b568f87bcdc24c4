//! The filter's labels and buckets, beside those that the user's `stats_config` has.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::notes::Notes;
use super::tree;
use crate::deploy::check::envoy::node::Node;
use crate::deploy::envoy::metrics::{self, LABELS};

const TAGS: &str = "stats_config.stats_tags";
const BUCKETS: &str = "stats_config.histogram_bucket_settings";

fn ours(path: &str) -> Vec<Value> {
    let bootstrap = serde_json::json!({ "stats_config": metrics::stats_config() });
    Node(&bootstrap).list(path).map(|item| item.0.clone()).collect()
}

pub fn add(bootstrap: &mut Value, notes: &mut Notes) -> Result<()> {
    for tag in Node(bootstrap).list(TAGS).filter(|tag| tag.at("fixed_value").exists()) {
        let name = tag.at("tag_name").text();
        ensure!(
            !LABELS.contains(&name),
            "{TAGS}: every metric gets the label `{name}`, which the filter's metrics have too. \
             Rename that tag"
        );
    }
    let matcher = Node(bootstrap).at("stats_config.stats_matcher");
    let included = matcher.at("inclusion_list");
    if matcher.at("reject_all").is_true() || (included.exists() && !included.mentions("wasmcustom"))
    {
        notes.warn("stats_config.stats_matcher hides the filter's metrics; let `wasmcustom.` pass");
    }
    tree::list(bootstrap, TAGS)?.extend(ours(TAGS));
    // The first match counts. So ours go first, but for those that the user has edited.
    let (theirs, mut buckets) = (tree::list(bootstrap, BUCKETS)?, ours(BUCKETS));
    buckets.retain(|ours| theirs.iter().all(|it| it["match"] != ours["match"]));
    theirs.splice(0..0, buckets);
    notes.change("stats_config", "added the labels and buckets of the filter's metrics");
    Ok(())
}

/// These can have neither a name nor metadata, so they are known by their content.
pub fn remove(bootstrap: &mut Value) {
    for path in [TAGS, BUCKETS] {
        let ours = ours(path);
        tree::remove_items(bootstrap, path, |item| ours.contains(item.0));
    }
}
