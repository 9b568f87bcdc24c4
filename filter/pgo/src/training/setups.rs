//! The configurations that are trained, from the plainest to the fullest.

use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    OneHop,
    TwoHops,
    Relay,
}

pub struct Setup {
    pub route: Route,
    pub config: Value,
    /// How many hosts Envoy has for a backend.
    pub hosts: u64,
}

pub fn all() -> [Setup; 4] {
    [
        Setup { route: Route::OneHop, config: json!({}), hosts: 1 },
        Setup { route: Route::OneHop, config: with_fallback(1), hosts: 1 },
        Setup { route: Route::TwoHops, config: with_fallback(3), hosts: 1 },
        Setup { route: Route::Relay, config: pool(), hosts: 4 },
    ]
}

fn with_fallback(max_attempts: u32) -> Value {
    json!({
        "backends": { "local": { "max_concurrent": 200 }, "spare": { "max_concurrent": 200 } },
        "routing": { "prefer": ["local"], "fallback": ["spare"] },
        "deadlines": {
            "first_token": "10s", "first_token_per_1k_input": "250ms", "stall": "5s",
            "min_tokens_per_second": 3,
        },
        "retry": { "max_attempts": max_attempts },
        "admission": { "tenant_header": "x-tenant", "max_per_tenant": 100 },
        "max_output_tokens": 8192,
        "rules": [{ "name": "slow", "match": { "model": "large-*" }, "deadlines": { "stall": "1m" } }],
    })
}

fn pool() -> Value {
    let method = "continue_final_message";
    json!({
        "backends": {
            "local": { "max_concurrent_per_replica": 12, "continuation": method },
            "spare": { "continuation": method },
        },
        "routing": { "prefer": ["local"], "fallback": ["spare"], "steer_replicas": true },
        "deadlines": { "first_token": "5s", "first_token_per_1k_input": "250ms" },
        "retry": { "max_attempts": 3 },
        "hedge": { "after": "auto" },
        "max_request_size": "32MiB",
    })
}
