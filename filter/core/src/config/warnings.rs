//! Settings that are valid, but will probably not do what their author wants.

use super::{Config, Rule, show_duration};
use crate::names::Mode;

pub(super) fn all(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    // The last rule is `default`. A rule that only inherits its warning does not repeat it.
    for (place, rule) in config.rules.iter().rev().enumerate() {
        match short_hold(config, rule) {
            Some(warning) if place == 0 => warnings.push(warning),
            Some(warning) if !warnings.contains(&warning) => {
                warnings.push(format!("rule {}: {warning}", rule.name));
            }
            _ => {}
        }
    }
    warnings
}

fn short_hold(config: &Config, rule: &Rule) -> Option<String> {
    let limits = &rule.deadlines;
    let routes = !rule.routing.prefer.is_empty();
    let used = |(id, _): &(usize, _)| !routes || rule.routing.backends().any(|own| own == *id);
    let own = config.backends.iter().enumerate().filter(used).filter_map(|(_, it)| it.first_token);
    let first_token = limits.first_token_for(0, own.max());
    let is_short =
        limits.hold_is_written && limits.hold <= first_token && limits.hold < limits.total;
    (is_short && rule.mode == Mode::Enforce).then(|| {
        format!(
            "deadlines.hold ({}) is not longer than the first_token deadline ({}). Once it has passed, the client has the backend's headers, so a missed first token cannot fail over or become a 504 (only the relay still fails over). Leave `hold` out, or make it cover the queue and first_token",
            show_duration(limits.hold),
            show_duration(first_token),
        )
    })
}
