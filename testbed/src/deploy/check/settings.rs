//! The effective settings as tables, with a column for each backend and for each rule.

use std::collections::{HashMap, HashSet};

use comfy_table::{Table, presets};
use serde_json::Value;
use tokenclock_core::config::{Affinity, Config};

use super::input::Input;
use crate::deploy::deployment::relay_keys;
use crate::deploy::envoy::{Backend, removal, steering};

/// More columns than this wrap in a terminal, so the rest go into further tables.
const COLUMNS: usize = 4;
/// Every row is padded to the widest cell, so one huge cell would make the whole table huge.
const WIDEST_CELL: usize = 500;

pub fn render(Input { config, proxy: generated, .. }: &Input) -> String {
    let mut top = config.effective();
    for (index, rule) in config.rules.iter().enumerate() {
        // A number would read as one that can be copied, and a written `hold` no longer follows.
        if !rule.deadlines.hold_is_written {
            top["rules"][index]["deadlines"]["hold"] = "follows first_token".into();
        }
        if rule.routing.affinity == Affinity::Prefix && !rule.routing.steer_replicas {
            top["rules"][index]["routing"]["affinity"] = "prefix (needs steer_replicas)".into();
        }
    }
    if let Some(proxy) = generated {
        for backend in &proxy.backends {
            top["backends"][&backend.name]["remove_headers"] =
                removal::names(proxy, backend).into();
        }
    }
    let mut take = |key| top.as_object_mut().and_then(|top| top.shift_remove(key));
    let (backends, rules) =
        (take("backends").unwrap_or_default(), take("rules").unwrap_or_default());
    let backends = backends.as_object().into_iter().flatten();
    let backends: Vec<_> = backends.map(|(name, keys)| Column::new(name, keys)).collect();
    let rules = rules.as_array().into_iter().flatten();
    let mut rules: Vec<_> = rules.map(|rule| Column::new(&text(&rule["name"]), rule)).collect();

    let held = config.needs_held_headers();
    let mut out = match (config.has_front_hop(), held.is_empty()) {
        _ if let Some(proxy) = generated => {
            format!(
                "This is what runs in the {} set-up; --setup shows another.\n",
                proxy.setup.as_str()
            )
        }
        _ if config.needs_relay() => {
            format!("It needs the relay set-up, for {}.\n", relay_keys(config).join(" and "))
        }
        (true, _) => "It needs the two-hops set-up, for retry.max_attempts.\n".into(),
        (false, false) => format!("It needs the held set-up, for {}.\n", held.join(", ")),
        (false, true) => String::new(),
    };
    let reached = generated.as_ref().map_or(&[][..], |proxy| &proxy.backends);
    for backend in reached.iter().filter(|backend| backend.cluster.is_some()) {
        out += &format!(
            "Backend {} is the cluster {} of an existing Envoy, so it needs `generate envoy --into`.\n",
            backend.name,
            backend.cluster_name()
        );
    }
    out += &pools(config, reached);
    let shared = take_shared(&mut rules);
    let proxy = vec![Column::new("", &top)];
    let tables = [("PROXY", proxy), ("BACKEND", backends), ("RULE", rules), ("EVERY RULE", shared)];
    for (title, columns) in tables {
        out.extend(columns.chunks(COLUMNS).map(|columns| table(title, columns)));
    }
    out
}

/// Which backends are pools, and what the filter can do in them.
fn pools(config: &Config, backends: &[Backend]) -> String {
    let describe = |backend: &Backend| match &backend.urls {
        Some(urls) => format!("Backend {} is a pool of {}.\n", backend.name, urls.len()),
        None => format!("Backend {} is a pool of every address of its name.\n", backend.name),
    };
    let mut out: String = backends.iter().filter(|it| it.is_pool()).map(describe).collect();
    if config.steers_replicas() {
        out += "routing.steer_replicas needs Envoy's session filter, which `generate` and `up` set up.\n";
    } else if !out.is_empty() {
        out += "Without routing.steer_replicas Envoy picks the replica, so there is no affinity among them.\n";
    }
    // A file of backends can be generated for any set-up.
    let may_drop_in = (!backends.is_empty() || !config.has_front_hop()) && !config.needs_relay();
    if may_drop_in && let Some(lost) = steering::lost_without_the_body(config) {
        out += &format!("In the drop-in set-up {lost}.\n");
    }
    out
}

/// Moves what several rules agree on into one column, so that their differences stand out.
fn take_shared(rules: &mut [Column]) -> Vec<Column> {
    let [_, .., default] = &*rules else { return Vec::new() };
    let mut cells = default.cells.clone();
    for rule in &*rules {
        let own: HashSet<_> = rule.cells.iter().collect();
        cells.retain(|cell| own.contains(cell));
    }
    let shared: HashSet<_> = cells.iter().collect();
    rules.iter_mut().for_each(|rule| rule.cells.retain(|cell| !shared.contains(cell)));
    vec![Column { name: String::new(), cells }]
}

struct Column {
    name: String,
    /// Dotted keys, and their values.
    cells: Vec<(String, String)>,
}

impl Column {
    fn new(name: &str, settings: &Value) -> Self {
        let mut column = Self { name: name.into(), cells: Vec::new() };
        column.add("", settings);
        column.cells.retain(|(key, _)| key != "name");
        column
    }

    fn add(&mut self, path: &str, value: &Value) {
        match value.as_object() {
            Some(keys) => keys.iter().for_each(|(key, value)| {
                self.add(format!("{path}.{key}").trim_start_matches('.'), value);
            }),
            None => self.cells.push((path.into(), text(value))),
        }
    }
}

fn table(title: &str, columns: &[Column]) -> String {
    let (mut keys, mut rows) = (Vec::new(), HashMap::new());
    for (place, column) in columns.iter().enumerate() {
        for (key, value) in &column.cells {
            let row = rows.entry(key.as_str()).or_insert_with(|| {
                keys.push(key.as_str());
                vec!["-"; columns.len()]
            });
            row[place] = value;
        }
    }
    keys.sort_by_key(|key| !key.starts_with("match."));
    let mut table = Table::new();
    let names = columns.iter().map(|column| column.name.as_str());
    table.load_preset(presets::NOTHING).set_header(std::iter::once(title).chain(names));
    for key in keys {
        table.add_row(std::iter::once(key).chain(rows[key].iter().copied()).map(clipped));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    format!("\n{}\n", table.trim_fmt())
}

fn clipped(cell: &str) -> String {
    match cell.char_indices().nth(WIDEST_CELL) {
        Some((end, _)) => format!("{}… (--json shows it whole)", &cell[..end]),
        None => cell.into(),
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
        Value::Object(keys) => keys.values().map(text).collect::<Vec<_>>().join(" is "),
        Value::String(text) => text.clone(),
        Value::Number(number) => number.as_f64().unwrap_or_default().to_string(),
        Value::Bool(flag) => flag.to_string(),
    }
}
