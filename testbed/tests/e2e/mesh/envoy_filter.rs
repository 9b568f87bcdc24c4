//! How istiod applies an EnvoyFilter. It skips a patch that matches nothing; here that is a failure.

use serde_json::Value;

use super::model::{MANAGER, Manifests, Resources, items, manager_of, merge, text};

/// istiod goes from the outside in, whatever the order of the patches. Listeners and clusters are
/// added last, so no patch reaches those.
const ORDER: [(&str, &[&str]); 8] = [
    ("LISTENER", &["MERGE"]),
    ("NETWORK_FILTER", &["MERGE"]),
    ("HTTP_FILTER", &["INSERT_FIRST", "INSERT_BEFORE", "REMOVE"]),
    ("VIRTUAL_HOST", &["MERGE", "REPLACE"]),
    ("HTTP_ROUTE", &["MERGE"]),
    ("HTTP_ROUTE", &["INSERT_BEFORE"]),
    ("CLUSTER", &["MERGE"]),
    ("", &["ADD"]),
];

pub fn apply(manifests: &Manifests, context: &str, resources: &mut Resources) {
    let stage = |patch: &&Value| {
        let fits = |(kind, operations): &(&str, &[&str])| {
            (kind.is_empty() || patch["applyTo"] == *kind) && operations.contains(&operation(patch))
        };
        ORDER.iter().position(fits).unwrap_or_else(|| panic!("the stand-in does not know {patch}"))
    };
    // Several EnvoyFilters apply in the order of their creation, on which none of ours may count.
    let specs = Vec::from_iter(manifests.specs("EnvoyFilter"));
    let all = specs.into_iter().rev().flat_map(|spec| items(&spec["configPatches"]));
    let mut patches = Vec::from_iter(all.filter(|patch| patch["match"]["context"] == context));
    patches.sort_by_key(stage);
    patches.into_iter().for_each(|patch| apply_one(patch, resources));
}

/// The filters that a proxy can discover by their names.
pub fn extension_configs(manifests: &Manifests) -> impl Iterator<Item = &Value> {
    let all = manifests.specs("EnvoyFilter").flat_map(|spec| items(&spec["configPatches"]));
    let added = all.filter(|it| it["applyTo"] == "EXTENSION_CONFIG" && operation(it) == "ADD");
    added.map(|patch| &patch["patch"]["value"])
}

fn operation(patch: &Value) -> &str {
    text(&patch["patch"]["operation"])
}

fn apply_one(patch: &Value, resources: &mut Resources) {
    let (matched, value) = (&patch["match"], &patch["patch"]["value"]);
    let (filter, host) =
        (&matched["listener"]["filterChain"]["filter"], &matched["routeConfiguration"]["vhost"]);
    assert!(filter.is_null() || filter["name"] == MANAGER, "{patch}");
    let listener = &mut resources.listeners[0];
    let hosts = resources.tables[0]["virtual_hosts"].as_array_mut().unwrap();
    match (text(&patch["applyTo"]), operation(patch)) {
        ("LISTENER", "ADD") => resources.listeners.push(value.clone()),
        ("CLUSTER", "ADD") => resources.clusters.push(value.clone()),
        ("LISTENER", _) => merge(listener, value),
        ("NETWORK_FILTER", _) => merge(manager_of(listener), &value["typed_config"]),
        ("HTTP_FILTER", _) => {
            let filters = manager_of(listener)["http_filters"].as_array_mut().unwrap();
            change(filters, &filter["subFilter"]["name"], patch);
        }
        ("VIRTUAL_HOST", _) => change(hosts, &host["name"], patch),
        ("HTTP_ROUTE", _) => {
            assert!(host["name"].is_null() || host["name"] == hosts[0]["name"], "{patch}");
            change(hosts[0]["routes"].as_array_mut().unwrap(), &host["route"]["name"], patch);
        }
        ("CLUSTER", _) => change(&mut resources.clusters, &matched["cluster"]["name"], patch),
        _ => panic!("the stand-in does not know {patch}"),
    }
}

/// With no `name`, a patch matches every item.
fn change(list: &mut Vec<Value>, name: &Value, patch: &Value) {
    let value = &patch["patch"]["value"];
    let matches = |item: &Value| name.is_null() || item["name"] == *name;
    let first = list.iter().position(matches).unwrap_or_else(|| panic!("nothing matches {patch}"));
    match operation(patch) {
        "INSERT_FIRST" => list.insert(0, value.clone()),
        "INSERT_BEFORE" => list.insert(first, value.clone()),
        "REMOVE" => list.retain(|item| !matches(item)),
        "REPLACE" => list.iter_mut().filter(|it| matches(it)).for_each(|it| *it = value.clone()),
        _ => list.iter_mut().filter(|it| matches(it)).for_each(|it| merge(it, value)),
    }
}
