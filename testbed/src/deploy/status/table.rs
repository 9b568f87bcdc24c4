//! The status as a table: one row for each backend and rule, and one for each replica.

use comfy_table::{Table, presets};
use tokenclock_core::names::Signal;
use tokenclock_core::telemetry::status::{BackendStatus, HealthStatus, Status};

use crate::diagnose::report::format::printable;

const COLUMNS: [&str; 8] =
    ["BACKEND", "SLOTS", "RULE", "STATE", "SHARE", "CV", "GAP", "FIRST TOKEN"];
const UNMEASURED: &str = "-";
/// As long as the longest name of a backend or a rule.
const WIDEST_CELL: usize = 128;

pub fn render(status: &Status) -> String {
    let heading = format!("tokenclock {}, {} queued", shown(status.version.clone()), status.queued);
    if status.backends.is_empty() {
        return format!("{heading}\nNo backend is configured or has been used yet.\n");
    }
    let mut table = Table::new();
    let mut replicas = status.backends.iter().flat_map(|backend| &backend.replicas);
    let reason = replicas.any(|replica| replica.reason.is_some()).then_some("REASON");
    table.load_preset(presets::NOTHING).set_header(COLUMNS.into_iter().chain(reason));
    for backend in &status.backends {
        // Slots belong to the backend, so they stand in its first row only.
        let mut lead = [backend.name.clone(), slots(backend.in_flight, backend.max_concurrent)];
        if backend.health.is_empty() {
            table.add_row(std::mem::take(&mut lead).map(shown));
        }
        for health in &backend.health {
            table.add_row(std::mem::take(&mut lead).into_iter().chain(cells(health)).map(shown));
        }
        for replica in &backend.replicas {
            let limit = backend.max_concurrent_per_replica;
            let lead = [format!("  {}", replica.address), slots(replica.in_flight, limit)];
            let row = lead.into_iter().chain(cells(&replica.health)).chain(replica.reason.clone());
            table.add_row(row.map(shown));
        }
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    let notes = status.backends.iter().flat_map(|it| [rejected_key(it), unlisted_hosts(it)]);
    let notes: String = notes.flatten().collect();
    format!("{heading}\n{}\n{notes}", table.trim_fmt())
}

fn rejected_key(backend: &BackendStatus) -> Option<String> {
    let mut signals = backend.health.iter().filter_map(|health| health.signal.as_deref());
    signals.any(|signal| signal == Signal::KeyRejected.as_str()).then(|| {
        format!(
            "Backend {} is out: it refused the proxy's API key with a 401 or 402. Renew the key or its credit.\n",
            shown(backend.name.clone())
        )
    })
}

fn unlisted_hosts(backend: &BackendStatus) -> Option<String> {
    let hosts = backend.hosts?;
    let unlisted = (hosts as usize).saturating_sub(backend.replicas.len());
    (unlisted > 0).then(|| {
        format!(
            "Not listed: {unlisted} of the {hosts} hosts of {}, which no call has reached or Envoy no longer uses.\n",
            shown(backend.name.clone())
        )
    })
}

/// Every row is padded to the widest cell, and the text is whatever the URL answered.
fn shown(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(WIDEST_CELL));
    printable(&text)
}

fn slots(in_flight: u32, limit: Option<u32>) -> String {
    match limit {
        Some(limit) => format!("{in_flight}/{limit}"),
        None => in_flight.to_string(),
    }
}

fn cells(health: &HealthStatus) -> [String; 6] {
    let state = match &health.signal {
        Some(signal) if *signal != health.state => format!("{}: {signal}", health.state),
        _ => health.state.clone(),
    };
    let usual_gap = health.gap_baseline_ms.map(|ms| format!("usual {}", time(ms)));
    let slowdown = health.first_token_slowdown.map(|times| format!("{times:.1}× usual"));
    [
        health.rule.clone(),
        state,
        format!("{:.0}%", health.share * 100.0),
        health.gap_cv.map_or(UNMEASURED.into(), |cv| format!("{cv:.2}")),
        compared(health.gap_mean_ms, usual_gap),
        compared(health.first_token_ms, slowdown),
    ]
}

fn compared(ms: Option<f64>, with: Option<String>) -> String {
    match (ms, with) {
        (None, _) => UNMEASURED.into(),
        (Some(ms), None) => time(ms),
        (Some(ms), Some(with)) => format!("{} ({with})", time(ms)),
    }
}

fn time(ms: f64) -> String {
    match ms {
        ..9.95 => format!("{ms:.1} ms"),
        ..999.5 => format!("{ms:.0} ms"),
        _ => format!("{:.1} s", ms / 1e3),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pool_has_a_row_for_each_replica() {
        let status = json!({"version": "0.1.0", "backends": [{
            "name": "a", "in_flight": 3, "max_concurrent_per_replica": 8, "hosts": 3,
            "health": [{"rule": "default", "state": "healthy", "share": 1}],
            "replicas": [
                {"address": "10.0.0.1:80", "in_flight": 3, "rule": "default", "state": "healthy", "share": 1},
                {"address": "[::1]:80", "rule": "think", "state": "loaded", "signal": "cv",
                 "gap_cv": 1.3, "reason": "cv 1.30\u{1b}"},
            ],
        }]});
        let expected = "\
tokenclock 0.1.0, 0 queued
BACKEND        SLOTS  RULE     STATE       SHARE  CV    GAP  FIRST TOKEN  REASON
a              3      default  healthy     100%   -     -    -
  10.0.0.1:80  3/8    default  healthy     100%   -     -    -
  [::1]:80     0/8    think    loaded: cv  0%     1.30  -    -            cv 1.30\\u{1b}
Not listed: 1 of the 3 hosts of a, which no call has reached or Envoy no longer uses.
";
        assert_eq!(render(&serde_json::from_value(status).unwrap()), expected);
    }

    #[test]
    fn a_rejected_key_is_explained() {
        let health = json!({"rule": "default", "state": "loaded", "signal": "key_rejected"});
        let status = json!({"version": "0.1.0", "backends": [{"name": "b", "health": [health]}]});
        let table = render(&serde_json::from_value(status).unwrap());
        assert!(table.contains("\nBackend b is out: it refused the proxy's API key"), "{table}");
    }

    #[test]
    fn each_rule_has_a_row_and_unmeasured_figures_are_dashes() {
        let status = json!({"version": "0.1.0", "queued": 3, "backends": [
            {"name": "a", "in_flight": 32, "max_concurrent": 32, "health": [
                {"rule": "default", "state": "loaded", "signal": "cv", "share": 0, "gap_cv": 0.912,
                 "gap_mean_ms": 48.2, "gap_baseline_ms": 2.14, "first_token_ms": 410,
                 "first_token_slowdown": 1.21},
                {"rule": "think", "state": "returning", "share": 0.5, "first_token_ms": 61400},
            ]},
            {"name": "b", "health": [{"rule": "default", "state": "drained", "signal": "drained"}]},
        ]});
        let expected = "\
tokenclock 0.1.0, 3 queued
BACKEND  SLOTS  RULE     STATE       SHARE  CV    GAP                   FIRST TOKEN
a        32/32  default  loaded: cv  0%     0.91  48 ms (usual 2.1 ms)  410 ms (1.2× usual)
                think    returning   50%    -     -                     61.4 s
b        0      default  drained     0%     -     -                     -
";
        assert_eq!(render(&serde_json::from_value(status).unwrap()), expected);
    }
}
