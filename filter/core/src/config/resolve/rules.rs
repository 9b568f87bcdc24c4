//! Lays the top level over the defaults, and each rule over the top level.

use super::{AT_LEAST_ONE, At, MOST_NAMES, PERCENT, POSITIVE, Range, Result, open};
use crate::config::error::unknown;
use crate::config::values::{Object, Span};
use crate::config::{
    Admission, Backend, BackendId, Config, Deadlines, Hedge, HedgeAfter, Match, Pattern, Retry,
    Routing, Rule, USUAL_HOLD, show_duration, written,
};

struct Resolver<'a> {
    config: &'a mut Config,
    /// With no `backends`, routing may name any. With some, another name is a slip.
    declared: bool,
}

pub(super) fn add_all(config: &mut Config, written: written::Config) -> Result<()> {
    let mut resolver = Resolver { declared: !config.backends.is_empty(), config };
    let top_level = written::Rule {
        name: None,
        r#match: None,
        mode: written.mode,
        enforce_percent: written.enforce_percent,
        max_output_tokens: written.max_output_tokens,
        error_events: written.error_events,
        keep_alive: written.keep_alive,
        max_answer_size: written.max_answer_size,
        routing: written.routing,
        deadlines: written.deadlines,
        retry: written.retry,
        hedge: written.hedge,
        admission: written.admission,
    };
    let top = At::default();
    let default = resolver.overlay(&top, Rule::default(), top_level)?;
    let rules = written.rules.unwrap_or_default();
    top.require("rules", rules.len() <= MOST_NAMES, "expected at most 256")?;
    for (index, Object(mut written)) in rules.into_iter().enumerate() {
        let at = top.inside(&format!("rules[{index}]"));
        let name = written.name.take().unwrap_or_else(|| format!("rule-{}", index + 1));
        at.name("name", &name)?;
        let taken = name == default.name || resolver.config.rules.iter().any(|it| it.name == name);
        at.require("name", !taken, &format!("another rule is named `{name}`"))?;
        let matches = matches(&at.inside("match"), open(written.r#match.take()))?;
        let rule = resolver.overlay(&at, Rule { name, matches, ..default.clone() }, written)?;
        resolver.config.rules.push(rule.into());
    }
    config.rules.push(default.into());
    Ok(())
}

fn set<T>(setting: &mut T, given: Option<T>) {
    if let Some(given) = given {
        *setting = given;
    }
}

impl Resolver<'_> {
    fn overlay(&mut self, at: &At, mut rule: Rule, written: written::Rule) -> Result<Rule> {
        set(&mut rule.mode, written.mode);
        set(&mut rule.error_events, written.error_events);
        let percent = at.number("enforce_percent", written.enforce_percent, PERCENT)?;
        set(&mut rule.enforce_percent, percent);
        let cap = at.count("max_output_tokens", written.max_output_tokens, AT_LEAST_ONE)?;
        set(&mut rule.max_output_tokens, cap.map(Some));
        let keep_alive = written.keep_alive.map(|interval| interval.0);
        at.span("keep_alive", keep_alive.flatten().map(Span))?;
        set(&mut rule.keep_alive, keep_alive);
        set(&mut rule.max_answer_size, written.max_answer_size.map(|size| size.0));
        at.require("max_answer_size", rule.max_answer_size >= 1 << 10, "expected at least 1KiB")?;
        hedge(&at.inside("hedge"), &mut rule.hedge, open(written.hedge))?;
        self.routing(&at.inside("routing"), &mut rule.routing, open(written.routing))?;
        deadlines(&at.inside("deadlines"), &mut rule.deadlines, open(written.deadlines))?;
        retry(&at.inside("retry"), &mut rule.retry, open(written.retry))?;
        self.admission(&at.inside("admission"), &mut rule.admission, open(written.admission))?;
        Ok(rule)
    }

    fn routing(&mut self, at: &At, to: &mut Routing, given: written::Routing) -> Result<()> {
        let prefer = given.prefer.map(|names| self.ids(at, "prefer", names)).transpose()?;
        let fallback = given.fallback.map(|names| self.ids(at, "fallback", names)).transpose()?;
        if let (Some(prefer), None) = (&prefer, &fallback) {
            // A rule may promote a backend that it inherits as a fallback, or turn routing off.
            to.fallback.retain(|id| !prefer.is_empty() && !prefer.contains(id));
        }
        set(&mut to.prefer, prefer);
        set(&mut to.fallback, fallback);
        let routes = !to.prefer.is_empty();
        at.require("fallback", routes || to.fallback.is_empty(), "needs `prefer` beside it")?;
        let backend = |id: BackendId| self.config.backends.get(id);
        if let Some(both) = to.fallback.iter().find(|id| to.prefer.contains(id)) {
            let name = backend(*both).map_or("", |backend| &backend.name);
            return Err(at.error("fallback", &format!("`{name}` is in `prefer` too")));
        }
        let serves = to.backends().filter_map(backend).any(|backend| !backend.drain);
        at.require("prefer", !routes || serves, "every backend here and in `fallback` is drained")?;

        const MULTIPLE: Range = Range(1.0 + f64::EPSILON..=f64::MAX, "more than 1");
        set(
            &mut to.max_observed_cv,
            at.number("max_observed_cv", given.max_observed_cv, POSITIVE)?,
        );
        to.max_cv_is_written |= given.max_observed_cv.is_some();
        set(&mut to.max_slowdown, at.number("max_slowdown", given.max_slowdown, MULTIPLE)?);
        set(
            &mut to.max_first_token_slowdown,
            at.number("max_first_token_slowdown", given.max_first_token_slowdown, MULTIPLE)?,
        );
        set(&mut to.signals, given.signals);
        set(&mut to.probe_interval, at.span("probe_interval", given.probe_interval)?);
        set(&mut to.allow_client_directive, given.allow_client_directive);
        set(&mut to.steer_replicas, given.steer_replicas);
        set(&mut to.affinity, given.affinity);
        let header = given.affinity_header.map(|name| at.header_name("affinity_header", &name));
        set(&mut to.affinity_header, header.transpose()?.map(Some));
        set(&mut to.shared_state, given.shared_state);
        set(&mut to.when_observing, given.when_observing);
        Ok(())
    }

    fn ids(&mut self, at: &At, key: &str, names: Vec<String>) -> Result<Vec<BackendId>> {
        let mut ids = Vec::new();
        for (index, name) in names.into_iter().enumerate() {
            let key = format!("{key}[{index}]");
            at.name(&key, &name)?;
            let id = self.config.backend_named(&name);
            let backends = &mut self.config.backends;
            if id.is_none() && self.declared {
                let known: Vec<&str> = backends.iter().map(|backend| &*backend.name).collect();
                return Err(at.error(&key, &unknown("backend", &name, &known)));
            }
            let id = id.unwrap_or(backends.len());
            at.require(&key, id < MOST_NAMES, "expected at most 256 backends")?;
            at.require(&key, !ids.contains(&id), &format!("`{name}` is listed twice"))?;
            if id == backends.len() {
                backends.push(Backend { name, ..Backend::default() });
            }
            ids.push(id);
        }
        Ok(ids)
    }

    fn admission(&self, at: &At, to: &mut Admission, given: written::Admission) -> Result<()> {
        at.require("tenant_header", given.tenant_header.is_none(), "belongs at the top level")?;
        let has_tenants = given.max_per_tenant.is_none() || self.config.tenant_header.is_some();
        at.require("max_per_tenant", has_tenants, "needs `admission.tenant_header`")?;
        let queued = at.count("max_queued", given.max_queued, Range(0.0..=1e4, "0 to 10000"))?;
        set(&mut to.max_queued, queued);
        set(&mut to.max_queued_size, given.max_queued_size.map(|size| size.0));
        let per_tenant = at.count("max_per_tenant", given.max_per_tenant, AT_LEAST_ONE)?;
        set(&mut to.max_per_tenant, per_tenant.map(Some));
        let share = Range(f64::MIN_POSITIVE..=1.0, "more than 0 and at most 1");
        set(&mut to.batch_share, at.number("batch_share", given.batch_share, share)?);
        Ok(())
    }
}

fn matches(at: &At, given: written::Match) -> Result<Match> {
    if let Some(path) = &given.path {
        at.path("path", &path.0)?;
    }
    let headers = given.headers.into_iter().flat_map(|headers| headers.0);
    let header = |(name, value): (String, Pattern)| {
        Ok((at.header_name(&format!("headers.{name}"), &name)?, value))
    };
    Ok(Match {
        model: given.model,
        path: given.path,
        host: given.host.map(|host| Pattern(host.0.to_ascii_lowercase())),
        class: given.class,
        headers: headers.map(header).collect::<Result<_>>()?,
    })
}

fn deadlines(at: &At, to: &mut Deadlines, given: written::Deadlines) -> Result<()> {
    for (key, setting, given) in [
        ("upload", &mut to.upload, given.upload),
        ("queue", &mut to.queue, given.queue),
        ("model_load", &mut to.model_load, given.model_load),
        ("first_token", &mut to.first_token, given.first_token),
        ("stall", &mut to.stall, given.stall),
        ("tool_call_stall", &mut to.tool_call_stall, given.tool_call_stall),
        ("rate_window", &mut to.rate_window, given.rate_window),
        ("hold", &mut to.hold, given.hold),
        ("total", &mut to.total, given.total),
    ] {
        set(setting, at.span(key, given)?);
    }
    to.hold_is_written |= given.hold.is_some();
    if !to.hold_is_written {
        to.hold = to.first_token.max(USUAL_HOLD);
    }
    set(&mut to.first_token_per_1k_input, given.first_token_per_1k_input.map(|span| span.0));
    set(&mut to.response, at.span("response", given.response)?.map(Some));
    set(&mut to.response_per_1k_output, given.response_per_1k_output.map(|span| span.0));
    let has_base = to.response.is_some() || to.response_per_1k_output.is_zero();
    at.require("response_per_1k_output", has_base, "needs `response` beside it")?;
    let floor = given.min_tokens_per_second.map(|rate| (rate.0 > 0.0).then_some(rate.0));
    set(&mut to.min_tokens_per_second, floor);

    // Only what is written can contradict: a default or inherited limit gives way.
    for (key, given) in [("first_token", given.first_token), ("response", given.response)] {
        if given.is_some_and(|span| span.0 > to.total) {
            let total = show_duration(to.total);
            let message = format!("is longer than `total` ({total}), which would always end first");
            return Err(at.error(key, &message));
        }
    }
    if given.tool_call_stall.is_some() && to.tool_call_stall < to.stall && given.stall.is_some() {
        let stall = show_duration(to.stall);
        let message = format!("is shorter than `stall` ({stall}), but is meant to allow more");
        return Err(at.error("tool_call_stall", &message));
    }
    if given.tool_call_stall.is_none() && given.stall.is_some() {
        to.tool_call_stall = to.tool_call_stall.max(to.stall);
    }
    Ok(())
}

fn retry(at: &At, to: &mut Retry, given: written::Retry) -> Result<()> {
    at.require("mark_status", given.mark_status.is_none(), "belongs at the top level")?;
    let attempts = at.count("max_attempts", given.max_attempts, Range(1.0..=16.0, "1 to 16"))?;
    set(&mut to.max_attempts, attempts);
    set(&mut to.backoff, given.backoff.map(|span| span.0));
    set(&mut to.max_wait, given.max_wait.map(|span| span.0));
    let ratio = at.number("budget_ratio", given.budget_ratio, Range(0.0..=1.0, "0 to 1"))?;
    set(&mut to.budget_ratio, ratio);
    set(&mut to.same_backend_first, given.same_backend_first);
    set(&mut to.early_failover, given.early_failover);
    set(&mut to.continuation, given.continuation);
    Ok(())
}

fn hedge(at: &At, to: &mut Hedge, given: written::Hedge) -> Result<()> {
    set(&mut to.after, given.after.map(|after| after.0));
    if let HedgeAfter::Fixed(after) = to.after {
        at.span("after", Some(Span(after)))?;
    }
    let ratio = at.number("budget_ratio", given.budget_ratio, Range(0.0..=1.0, "0 to 1"))?;
    set(&mut to.budget_ratio, ratio);
    Ok(())
}
