//! What the status path answers.

use serde::{Deserialize, Serialize};

/// The state of one proxy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The filter's release.
    pub version: String,
    /// Requests that wait for a slot or a model.
    pub queued: u32,
    pub backends: Vec<BackendStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BackendStatus {
    pub name: String,
    pub in_flight: u32,
    pub max_concurrent: Option<u32>,
    /// One entry for each rule that has used the backend, and always one for `default`.
    pub health: Vec<HealthStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_concurrent_per_replica: Option<u32>,
    /// For a pool: the hosts in Envoy's cluster, with those that are unhealthy or draining.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hosts: Option<u32>,
    /// For a pool: the hosts that calls have reached, and that still take any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<ReplicaStatus>,
}

/// A replica under the rule that it does worst in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ReplicaStatus {
    pub address: String,
    pub in_flight: u32,
    #[serde(flatten)]
    pub health: HealthStatus,
    /// Why it is not healthy, in words and figures.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HealthStatus {
    pub rule: String,
    /// `healthy`, `loaded`, `returning`, `loading` or `drained`.
    pub state: String,
    /// The signal behind a state other than `healthy`.
    pub signal: Option<String>,
    /// The share of its traffic that the backend gets, from 0 to 1.
    pub share: f64,
    pub gap_cv: Option<f64>,
    pub gap_mean_ms: Option<f64>,
    pub gap_baseline_ms: Option<f64>,
    pub first_token_ms: Option<f64>,
    /// The first token as a multiple of the baseline for its input size.
    pub first_token_slowdown: Option<f64>,
}
