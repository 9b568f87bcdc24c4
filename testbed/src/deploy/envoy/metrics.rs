//! What Envoy must be told so that the filter's metrics have labels and useful buckets.

use serde_json::{Value, json};

/// The labels that the filter writes into its metrics' names.
pub const LABELS: [&str; 12] = [
    "backend",
    "rule",
    "input_band",
    "token_type",
    "reason",
    "mode",
    "verdict",
    "signal",
    "state",
    "kind",
    "result",
    "tier",
];

const WAIT_MS: &[u32] = &[
    5, 25, 50, 100, 250, 500, 1_000, 2_000, 3_000, 5_000, 10_000, 20_000, 30_000, 60_000, 120_000,
    300_000,
];

/// Bucket bounds, by the start of the metric's name in Envoy.
pub const BUCKETS: [(&str, &[u32]); 7] = [
    ("wasmcustom.tokenclock_queue_wait_ms", WAIT_MS),
    ("wasmcustom.gen_ai_server_time_to_first_token_ms", WAIT_MS),
    ("wasmcustom.tokenclock_longest_gap_ms", WAIT_MS),
    (
        "wasmcustom.gen_ai_server_time_per_output_token_ms",
        &[5, 10, 15, 20, 30, 40, 50, 75, 100, 150, 200, 300, 500, 1_000, 2_500],
    ),
    (
        "wasmcustom.tokenclock_gap_cv_percent",
        &[5, 10, 20, 30, 40, 50, 60, 80, 100, 150, 200, 300, 500],
    ),
    (
        "wasmcustom.gen_ai_server_request_duration_ms",
        &[
            100, 250, 500, 1_000, 2_500, 5_000, 10_000, 20_000, 40_000, 80_000, 160_000, 320_000,
            900_000, 3_600_000,
        ],
    ),
    (
        "wasmcustom.gen_ai_client_token_usage",
        &[
            4, 16, 64, 256, 512, 1_024, 2_048, 4_096, 8_192, 16_384, 32_768, 65_536, 131_072,
            262_144, 1_048_576,
        ],
    ),
];

/// The bootstrap's `stats_config`.
pub fn stats_config() -> Value {
    let tags = LABELS
        .map(|label| json!({ "tag_name": label, "regex": format!(r"({label}=\.=(.*?);\.;)") }));
    let buckets = BUCKETS
        .map(|(prefix, buckets)| json!({ "match": { "prefix": prefix }, "buckets": buckets }));
    json!({
        "# tags": "A wasm filter can put labels only into a metric's name. These take them out again.",
        "stats_tags": tags,
        "# buckets": "Envoy's default buckets are too coarse for token gaps, and do not suit counts.",
        "histogram_bucket_settings": buckets,
    })
}
