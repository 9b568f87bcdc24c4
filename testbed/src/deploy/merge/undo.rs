//! Takes out what an earlier run put in, so that every run starts from the user's own bootstrap.

use serde_json::Value;

use super::marks::{self, Replaced};
use super::survey::Survey;
use super::{stats, tree};

const LISTENERS: &str = "static_resources.listeners";
const CLUSTERS: &str = "static_resources.clusters";

pub fn without_our_parts(bootstrap: &Value) -> Value {
    let mut theirs = bootstrap.clone();
    let survey = Survey::of(bootstrap);
    for manager in &survey.managers {
        restore(manager.listener.within(&mut theirs));
        let Some(replaced) = Replaced::take_from(manager.chain.within(&mut theirs)) else {
            continue;
        };
        for host in &manager.hosts {
            let host = host.within(&mut theirs);
            restore(host);
            tree::remove_items(host, "routes", marks::is_added);
        }
        let settings = manager.part.within(&mut theirs);
        replaced.restore(settings);
        for list in ["http_filters", "early_header_mutation_extensions", "access_log"] {
            tree::remove_items(settings, list, marks::has_our_name);
        }
        tree::remove_items(settings, "local_reply_config.mappers", |mapper| {
            let mut conditions = mapper.list("filter.and_filter.filters");
            conditions.any(|condition| marks::has_our_name(condition.at("extension_filter")))
        });
    }
    for cluster in &survey.clusters {
        restore(cluster.within(&mut theirs));
    }
    for list in [LISTENERS, CLUSTERS] {
        tree::remove_items(&mut theirs, list, marks::is_added);
    }
    tree::remove_items(&mut theirs, "bootstrap_extensions", marks::has_our_name);
    stats::remove(&mut theirs);
    theirs
}

fn restore(message: &mut Value) {
    if let Some(replaced) = Replaced::take_from(message) {
        replaced.restore(message);
    }
}
