//! How Envoy Gateway applies an EnvoyPatchPolicy: each patch alone, and one that fails is skipped.

use serde_json::Value;

use super::model::{Manifests, Resources, items, text};

/// Returns the policy's name and the cause, for each patch that failed.
pub fn apply(manifests: &Manifests, resources: &mut Resources) -> Vec<(String, String)> {
    let mut failures = Vec::new();
    for policy in manifests.all("EnvoyPatchPolicy") {
        for patch in items(&policy["spec"]["jsonPatches"]) {
            if let Err(why) = apply_one(patch, resources) {
                failures.push((text(&policy["metadata"]["name"]).to_owned(), why));
            }
        }
    }
    failures
}

fn apply_one(patch: &Value, resources: &mut Resources) -> Result<(), String> {
    let list = match text(&patch["type"]).strip_prefix("type.googleapis.com/envoy.config.") {
        Some("listener.v3.Listener") => &mut resources.listeners,
        Some("route.v3.RouteConfiguration") => &mut resources.tables,
        Some("cluster.v3.Cluster") => &mut resources.clusters,
        _ => panic!("the stand-in does not know {patch}"),
    };
    let operation = &patch["operation"];
    let (json_path, path) = (text(&operation["jsonPath"]), text(&operation["path"]));
    if operation["op"] == "add" && json_path.is_empty() && path.is_empty() {
        list.push(operation["value"].clone());
        return Ok(());
    }
    let resource = list.iter_mut().find(|it| it["name"] == patch["name"]);
    let resource = resource.ok_or(format!("{} was not found", patch["name"]))?;
    let places = match json_path.strip_prefix('$') {
        Some(steps) => locate(resource, steps, String::new()),
        None if json_path.is_empty() => vec![String::new()],
        None => panic!("the stand-in does not know {json_path}"),
    };
    if places.is_empty() {
        return Err(format!("nothing is at {json_path}"));
    }
    let mut patched = resource.clone();
    for place in places {
        let pointer = format!("{place}/{}", path.trim_start_matches('/'));
        change(&mut patched, pointer.trim_end_matches('/'), operation);
    }
    // The result is read back as protobuf, where a route has one action.
    let has_two =
        |route: &Value| route["route"].is_object() && route["direct_response"].is_object();
    if items(&patched["virtual_hosts"]).flat_map(|host| items(&host["routes"])).any(has_two) {
        return Err(format!("{json_path} has a fixed response"));
    }
    *resource = patched;
    Ok(())
}

fn change(resource: &mut Value, pointer: &str, operation: &Value) {
    let value = operation["value"].clone();
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    match (text(&operation["op"]), resource.pointer_mut(parent).unwrap()) {
        ("add", Value::Array(list)) => list.insert(key.parse().unwrap(), value),
        ("add", parent) => parent[key] = value,
        ("replace", Value::Array(list)) => list[key.parse::<usize>().unwrap()] = value,
        _ => panic!("the stand-in does not know {operation}"),
    }
}

/// The JSON pointers of what these steps of a JSONPath find. A step is `.key`, or
/// `[?(@.key[0].key == 'text' && ...)]`.
fn locate(value: &Value, steps: &str, pointer: String) -> Vec<String> {
    if let Some(steps) = steps.strip_prefix('.') {
        let (key, rest) = steps.split_at(steps.find(['.', '[']).unwrap_or(steps.len()));
        let found = value.get(key).map(|child| locate(child, rest, format!("{pointer}/{key}")));
        return found.unwrap_or_default();
    }
    let Some(steps) = steps.strip_prefix("[?(") else {
        assert_eq!(steps, "", "the stand-in does not know this step");
        return vec![pointer];
    };
    let (tests, rest) = steps.split_once(")]").unwrap();
    let passes = |item: &Value, test: &str| {
        let (path, literal) = test.split_once(" == ").unwrap();
        let literal: Value = serde_json::from_str(&literal.replace('\'', "\"")).unwrap();
        item.pointer(&path.replace(['@', ']'], "").replace(['.', '['], "/")) == Some(&literal)
    };
    let kept =
        items(value).enumerate().filter(|(_, it)| tests.split(" && ").all(|t| passes(it, t)));
    kept.flat_map(|(index, item)| locate(item, rest, format!("{pointer}/{index}"))).collect()
}
