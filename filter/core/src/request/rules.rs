//! Finds a request's rule, in two steps: by its headers, and then by the model in its body.

use std::sync::Arc;

use crate::config::{Config, Match, Pattern, Rule};
use crate::headers::Headers;
use crate::names::Class;

/// The rules that a request's headers leave possible. The last needs no model to match.
pub struct PossibleRules(Vec<Arc<Rule>>);

impl PossibleRules {
    pub fn new(config: &Config, headers: &Headers, class: Class) -> Self {
        let mut rules = Vec::new();
        for rule in config.rules.iter().filter(|rule| allows(&rule.matches, headers, class)) {
            rules.push(rule.clone());
            if rule.matches.model.is_none() {
                break;
            }
        }
        Self(rules)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rule> {
        self.0.iter().map(|rule| &**rule)
    }

    /// Whether the model decides which backends a call goes to.
    pub fn route_by_model(&self) -> bool {
        self.0.last().is_some_and(|last| self.iter().any(|rule| rule.routes_apart_from(last)))
    }

    /// The first rule that matches. While the model is unknown, rules by model do not.
    pub fn first_for(&self, model: Option<&str>) -> Option<&Arc<Rule>> {
        self.0.iter().find(|rule| match (&rule.matches.model, model) {
            (None, _) => true,
            (Some(pattern), model) => model.is_some_and(|model| pattern.matches(model.as_bytes())),
        })
    }
}

/// Whether everything but the model matches.
fn allows(matches: &Match, headers: &Headers, class: Class) -> bool {
    let host = |pattern: &Pattern| {
        let host = headers.text(":authority").unwrap_or("").to_ascii_lowercase();
        let bare = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
        pattern.matches(host.as_bytes()) || bare.is_some_and(|it| pattern.matches(it.0.as_bytes()))
    };
    matches.class.is_none_or(|wanted| wanted == class)
        && matches.path.as_ref().is_none_or(|path| path.matches(headers.path()))
        && matches.host.as_ref().is_none_or(host)
        && matches.headers.iter().all(|(name, value)| headers.all(name).any(|it| value.matches(it)))
}
