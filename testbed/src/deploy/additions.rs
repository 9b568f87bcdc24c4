//! What `generate` and `up` add to the filter's configuration, unless the file has it.

use serde_json::{Value, json};
use tokenclock_core::config::{Config, Rule, show_size};

use super::envoy::routes::BODY_LIMIT;
use super::envoy::{Backend, DEFAULT_BUFFER_LIMIT, Setup};

/// `parsed` is `config` as the filter reads it.
pub fn add(config: &mut Value, parsed: &Config, backends: &[Backend], setup: Setup) {
    let fill = |key: &mut Value, value: Value| {
        if key.is_null() {
            *key = value;
        }
    };
    fill(&mut config["routing"]["when_observing"], json!("preferred"));
    for backend in backends.iter().filter(|backend| backend.api_key_env.is_some()) {
        fill(&mut config["backends"][&backend.name]["own_key"], json!(true));
    }
    if !setup.holds_headers() {
        return;
    }
    // Whoever lowers `buffer_limit` wants no more buffered than that.
    if parsed.buffer_limit >= DEFAULT_BUFFER_LIMIT as usize {
        let size = parsed.buffer_limit.max(BODY_LIMIT as usize);
        fill(&mut config["max_request_size"], json!(show_size(size)));
    }
    if let Some(Ok(models)) = models(parsed) {
        fill(&mut config["models"], json!(models));
    }
}

/// Why the list of models is not whole, for a file that has no `models` of its own.
pub fn gaps_in_models(config: &Config) -> Vec<String> {
    const FIX: &str = "write `models` to list them all";
    match models(config) {
        None => Vec::new(),
        Some(Err(backend)) => vec![format!(
            "GET /v1/models lists only the first backend's models, since this file names no model \
             of backend {backend}; {FIX}"
        )],
        Some(Ok(_)) => {
            let patterns = routed_by_model(config).filter(|(_, model)| model.contains('*'));
            let gap = |(rule, model): (&Rule, &str)| {
                format!("GET /v1/models leaves out `{model}` of rule {}; {FIX}", rule.name)
            };
            patterns.map(gap).collect()
        }
    }
}

/// The names to list, where rules route by model. The error is a backend of the default rule whose
/// models are unknown: a list without them would hide what clients can find today.
fn models(config: &Config) -> Option<Result<Vec<&str>, &str>> {
    routed_by_model(config).next()?;
    let named: Vec<_> = by_model(config).filter(|(_, model)| !model.contains('*')).collect();
    let preferred = &config.rules.last()?.routing.prefer;
    let mut models = Vec::new();
    // Without routing, the only backend serves.
    for &id in if preferred.is_empty() { &[0][..] } else { preferred } {
        let backend = config.backends.get(id)?;
        match &backend.model {
            Some(model) => models.push(model.as_str()),
            None if named.iter().any(|(rule, _)| rule.routing.prefer.contains(&id)) => {}
            None => return Some(Err(&backend.name)),
        }
    }
    models.extend(named.iter().map(|(_, model)| model));
    let mut seen = std::collections::HashSet::new();
    models.retain(|model| !model.is_empty() && !model.contains(char::is_control));
    models.retain(|model| seen.insert(*model));
    Some(Ok(models))
}

fn by_model(config: &Config) -> impl Iterator<Item = (&Rule, &str)> {
    config.rules.iter().filter_map(|rule| Some((&**rule, &*rule.matches.model.as_ref()?.0)))
}

fn routed_by_model(config: &Config) -> impl Iterator<Item = (&Rule, &str)> {
    let usual = config.rules.last().map(|default| &default.routing.prefer);
    by_model(config).filter(move |(rule, _)| Some(&rule.routing.prefer) != usual)
}
