//! Rules that no call reaches, and calls that reach no backend.

use tokenclock_core::config::{Backend, Config, EMBEDDINGS, Match, Pattern, RERANK, Rule};
use tokenclock_core::names::Class;
use tokenclock_core::wire::{Api, Operation};

/// A warning names no more APIs than this.
const MOST_APIS: usize = 4;

pub fn warnings(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    for (place, rule) in config.rules.iter().enumerate() {
        let earlier = &config.rules[..place];
        let taker = |calls: &Match| earlier.iter().find(|it| covers(&it.matches, calls));
        let of_class = |class| Match { class: Some(class), ..rule.matches.clone() };
        let mut classes = rule.matches.class.map_or(Class::ALL.to_vec(), |class| vec![class]);
        let first_taker = classes.iter().find_map(|class| taker(&of_class(*class)));
        classes.retain(|class| taker(&of_class(*class)).is_none());
        match first_taker.filter(|_| classes.is_empty()) {
            // Rules may well leave nothing to the default one.
            Some(_) if place + 1 == config.rules.len() => {}
            Some(first) => warnings.push(format!(
                "rule {} never applies: the earlier rule {} shadows it. Move it up, or narrow that one",
                rule.name, first.name
            )),
            None => warnings.extend(unserved(config, rule, &classes)),
        }
    }
    warnings.extend(config.models.iter().filter_map(|model| unserved_model(config, model)));
    warnings
}

/// Whether `wide` matches every call that `narrow` does.
fn covers(wide: &Match, narrow: &Match) -> bool {
    // A star in the narrow pattern, read as text, can only be matched by a star in the wide one.
    let includes = |wide: &Pattern, narrow: &Pattern| wide.matches(narrow.0.as_bytes());
    let key = |wide: &Option<Pattern>, narrow: &Option<Pattern>| {
        wide.as_ref().is_none_or(|wide| narrow.as_ref().is_some_and(|it| includes(wide, it)))
    };
    let header = |(name, wide): &(String, Pattern)| {
        narrow.headers.iter().any(|(own, narrow)| own == name && includes(wide, narrow))
    };
    key(&wide.model, &narrow.model)
        && key(&wide.path, &narrow.path)
        && key(&wide.host, &narrow.host)
        && wide.class.is_none_or(|class| narrow.class == Some(class))
        && wide.headers.iter().all(header)
}

/// The calls of these classes that all of a rule's backends skip.
fn unserved(config: &Config, rule: &Rule, classes: &[Class]) -> Vec<String> {
    let backends = rule.routing.backends().map(|id| &config.backends[id]);
    let backends: Vec<_> = backends.filter(|backend| !backend.drain).collect();
    if backends.is_empty() {
        return Vec::new();
    }
    let mut skipped = Vec::new();
    for &class in classes {
        let takes_class = |it: &&Backend| it.classes.as_ref().is_none_or(|it| it.contains(&class));
        if !backends.iter().any(takes_class) {
            skipped.push(format!("the class {class}"));
            continue;
        }
        let mut apis = expected_apis(config, rule, &backends);
        apis.retain(|api| !backends.iter().any(|backend| backend.takes(api, class)));
        let more = if apis.len() > MOST_APIS { " and others" } else { "" };
        let is_of_class = apis.iter().any(|api| backends.iter().any(|it| speaks(it, api)));
        let of_class = if is_of_class { format!(" in the class {class}") } else { String::new() };
        apis.truncate(MOST_APIS);
        if !apis.is_empty() {
            skipped.push(format!("the API {}{more}{of_class}", apis.join(", ")));
        }
    }
    skipped.dedup();
    let name = &rule.name;
    let warn = |what| format!("no backend of rule {name} takes {what}, so such calls get a 503");
    skipped.into_iter().map(warn).collect()
}

/// The APIs in which calls can be expected under a rule.
fn expected_apis(config: &Config, rule: &Rule, backends: &[&Backend]) -> Vec<&'static str> {
    if let Some(Pattern(path)) = &rule.matches.path {
        let own = [EMBEDDINGS, RERANK].into_iter().find(|api| path.ends_with(api));
        let dialect = || Operation::recognise("POST", path).map(|it| it.dialect.as_str());
        return own.or_else(dialect).into_iter().collect();
    }
    let dialects = || Api::ALL.iter().map(|api| api.as_str());
    let writes_text = dialects().any(|api| backends.iter().any(|backend| speaks(backend, api)));
    if rule.matches.model.is_some() && !writes_text {
        // A model for embeddings or reranking.
        return Vec::new();
    }
    // A dialect that no backend speaks is not in use here.
    dialects().filter(|api| config.backends.iter().any(|backend| speaks(backend, api))).collect()
}

fn speaks(backend: &Backend, api: &str) -> bool {
    backend.apis.as_ref().is_none_or(|apis| apis.contains(&api))
}

/// A listed model that no rule knows, where the default rule's backends all answer as other models.
fn unserved_model(config: &Config, model: &str) -> Option<String> {
    let mut patterns = config.rules.iter().filter_map(|rule| rule.matches.model.as_ref());
    if patterns.any(|pattern| pattern.matches(model.as_bytes())) {
        return None;
    }
    let preferred = &config.rules.last()?.routing.prefer;
    let own_models = preferred.iter().map(|id| config.backends[*id].model.as_deref());
    let own_models = own_models.collect::<Option<Vec<_>>>()?;
    let other = own_models.first().filter(|_| !own_models.contains(&model))?;
    Some(format!(
        "no backend serves the listed model `{model}`: no rule matches it, so `{other}` answers in its place"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn warned(config: Value) -> String {
        warnings(&Config::parse(config.to_string().as_bytes()).unwrap()).join("\n")
    }

    #[test]
    fn only_a_rule_that_can_never_match_is_shadowed() {
        let tenant = json!({"headers": {"x-tenant": "a"}});
        for (first, second, shadowed) in [
            (json!({"model": "code*"}), json!({"model": "coder"}), true),
            (json!({"model": "code*"}), json!({"model": "coder-*", "class": "batch"}), true),
            (json!({"headers": {"X-Tenant": "*"}}), tenant.clone(), true),
            (json!({"model": "coder"}), json!({"model": "code*"}), false),
            (json!({"model": "coder", "class": "batch"}), json!({"model": "coder"}), false),
            (tenant, json!({"model": "coder"}), false),
        ] {
            let said = warned(json!({"rules": [{"match": first}, {"match": second}]}));
            let expected = "rule rule-2 never applies: the earlier rule rule-1 shadows it";
            assert_eq!(said.starts_with(expected), shadowed, "{first} {second}: {said}");
            assert_eq!(said.is_empty(), !shadowed, "{said}");
        }
    }

    #[test]
    fn calls_that_no_backend_takes_are_named() {
        let with = |rules: Value, models: Value| {
            warned(json!({
                "backends": {
                    "a": {"apis": ["chat", "anthropic"], "model": "big"},
                    "chat": {"apis": ["chat"]},
                    "people": {"apis": ["chat", "anthropic"], "classes": ["interactive"]},
                    "embed": {"apis": ["embeddings"]},
                },
                "routing": {"prefer": ["a"]}, "rules": rules, "models": models,
            }))
        };
        let rule =
            |matches: Value, to: &str| json!({"match": matches, "routing": {"prefer": [to]}});
        let m = || json!({"model": "m"});
        for (rules, expected) in [
            (json!([rule(m(), "chat")]), "the API anthropic"),
            (json!([rule(m(), "people")]), "the class batch"),
            (json!([rule(json!({"path": "/v1/embeddings"}), "chat")]), "the API embeddings"),
        ] {
            let said = with(rules, json!([]));
            assert_eq!(
                said,
                format!("no backend of rule rule-1 takes {expected}, so such calls get a 503")
            );
        }
        assert_eq!(with(json!([rule(m(), "embed")]), json!(["m", "big"])), "");
        let batch_first = json!([rule(json!({"class": "batch"}), "a"), rule(m(), "people")]);
        assert_eq!(with(batch_first, json!([])), "");
        assert!(with(json!([]), json!(["m"])).contains("listed model `m`"));
    }
}
