//! The JSON Schema of what `check` reads: the filter's keys, and those that a file of backends adds.

use serde_json::{Value, json};
use tokenclock_core::config;

use crate::deploy::envoy::document::extend;

pub fn schema() -> Value {
    let mut schema = config::schema().to_value();
    let text = || json!({ "type": "string" });
    let url = || json!({ "type": "string", "format": "uri" });
    let urls = json!({ "type": "array", "items": url(), "minItems": 1, "uniqueItems": true });
    let headers = json!({ "type": "object", "additionalProperties": text() });
    let backend = &mut schema["$defs"]["Backend"];
    backend["not"] = json!({ "type": "object", "required": ["url", "urls"] });
    let keys = [
        ("url", url(), "where the backend is"),
        ("urls", urls, "a fixed list of replicas, in place of `url`"),
        ("resolve", json!({ "enum": ["all"] }), "every address of the URL's name is a replica"),
        ("http2", json!({ "type": "boolean" }), "speak HTTP/2 to it"),
        ("api_key_env", text(), "the variable in Envoy's environment that holds the API key"),
        ("api_key_header", text(), "the header that carries the bare key"),
        ("headers", headers, "headers to set on every request"),
        (
            "remove_headers",
            json!({ "type": "array", "items": text() }),
            "request headers that it does not get; a name may end in `*`",
        ),
        ("ca_file", text(), "the certificates to trust"),
    ];
    extend(&mut backend["properties"], described(keys));
    let cluster = &mut backend["properties"]["cluster"]["description"];
    *cluster = json!(format!(
        "{} For `generate envoy --into`: a cluster of the existing Envoy, in place of `url`.",
        cluster.as_str().unwrap_or_default()
    ));
    let sections = [
        ("proxy", json!({ "type": "object" }), "settings for plain Envoy"),
        ("mesh", json!({ "type": "object" }), "settings for Istio and Envoy Gateway"),
    ];
    extend(&mut schema["properties"], described(sections));
    schema
}

fn described<const N: usize>(keys: [(&str, Value, &str); N]) -> Value {
    let describe = |(key, mut schema, meaning): (&str, Value, &str)| {
        schema["description"] = json!(format!("Only in a file of backends: {meaning}."));
        (key.to_owned(), schema)
    };
    keys.into_iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::deploy::envoy::Backend;

    #[test]
    fn a_backend_has_envoys_keys_beside_the_filters() {
        let schema = schema();
        for key in Backend::KEYS.iter().chain(&["max_concurrent_per_replica"]) {
            assert!(schema["$defs"]["Backend"]["properties"][key].is_object(), "{key}");
        }
    }
}
