//! The user's own configuration, with each rule's deadlines fitted to that rule's timelines.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokenclock_core::config::{Config, Match, Rule};
use tokenclock_core::names::Task;
use tokenclock_core::telemetry::timeline::Timeline;
use tokenclock_core::time::to_ms;

use super::deadlines::{Deadlines, duration};
use super::{FEWEST_FOR_RULE, MOST_RULES, yaml};
use crate::deploy::deployment::{Deployment, read_file};
use crate::diagnose::report::attempt::Attempt;
use crate::diagnose::report::format::{self, counted};
use crate::document::{self, Document};

pub struct FilledFile {
    pub value: Value,
    pub text: String,
    pub notes: Vec<String>,
    /// As the user wrote it.
    config: Config,
    /// For each of its rules that had enough timelines. The last rule is the top level.
    fitted: Vec<Option<Deadlines>>,
}

impl FilledFile {
    pub fn fit(path: &Path, healthy: &[&Timeline]) -> Result<Self> {
        let mut value = read_file(path)?;
        let name = document::name(path);
        ensure!(path.is_file(), "--config needs a file, and {name} is a pipe");
        ensure!(!value.is_null(), "{name} is empty. Was the output redirected to it?");
        let config = parse(&value).context(name.clone())?;
        let (fitted, mut notes) = fit_each_rule(&config, healthy);
        ensure!(
            fitted.iter().any(Option::is_some),
            "no rule of {name} has enough timelines. {}",
            format::printable(&notes.join(" "))
        );

        let top = fitted.last().copied().flatten();
        let top_waits = value["deadlines"].clone();
        for (index, (rule, own)) in config.rules.iter().zip(&fitted).enumerate() {
            let is_top = index + 1 == fitted.len();
            let level = if is_top { &mut value } else { &mut value["rules"][index] };
            let inherits = if is_top { None } else { top };
            let kept = fill(level, rule, own.unwrap_or_default(), inherits, &top_waits);
            if !kept.is_empty() {
                notes.push(format!(
                    "Rule {} would inherit deadlines that fit other calls, so it now states those \
                     that it had: {}.",
                    rule.name,
                    kept.join(", ")
                ));
            }
        }
        let filled = parse(&value).context("these measurements give no valid configuration")?;
        notes.extend(filled.warnings());

        let document = Document::read(path).context(name.clone())?;
        let text = if document.is_json {
            format!("{value:#}\n")
        } else if let Some(text) = yaml::edit(&document.text, &value) {
            text
        } else {
            notes.push(format!(
                "{name} could not be edited line by line. The output has all its settings, but \
                 not its comments or anchors."
            ));
            serde_norway::to_string(&value)?
        };
        Ok(Self { value, text, notes, config, fitted })
    }

    pub fn deadlines_for(&self, t: &Timeline) -> Option<Deadlines> {
        self.fitted[rule_of(&self.config, t)?]
    }
}

fn parse(file: &Value) -> Result<Config> {
    ensure!(
        file["apiVersion"].is_null() && file["static_resources"].is_null(),
        "--config takes the filter's configuration or a file of backends, not what `generate` \
         makes of them"
    );
    let mut backends = file["backends"].as_object().into_iter().flatten();
    let config = if backends.any(|(_, it)| !it["url"].is_null() || !it["urls"].is_null()) {
        Deployment::from_value(file.clone())?.config
    } else {
        file.clone()
    };
    Ok(Config::parse(config.to_string().as_bytes())?)
}

/// A probe's timeline names no rule, so it counts under the first that asks only for its model.
fn rule_of(config: &Config, t: &Timeline) -> Option<usize> {
    let by_model = |Match { model, path, host, class, headers, .. }: &Match| {
        (path.is_none() && host.is_none() && class.is_none() && headers.is_empty())
            && model
                .as_ref()
                .is_none_or(|it| t.model.as_ref().is_some_and(|own| it.matches(own.as_bytes())))
    };
    config.rules.iter().position(|rule| match &t.rule {
        Some(name) => rule.name == *name,
        None => by_model(&rule.matches),
    })
}

fn fit_each_rule(config: &Config, healthy: &[&Timeline]) -> (Vec<Option<Deadlines>>, Vec<String>) {
    let mut by_rule = vec![Vec::new(); config.rules.len()];
    let mut unknown: BTreeMap<&str, u64> = BTreeMap::new();
    for t in healthy {
        match rule_of(config, t) {
            Some(index) => by_rule[index].push(*t),
            None => *unknown.entry(t.rule.as_deref().unwrap_or_default()).or_default() += 1,
        }
    }
    let mut notes = Vec::new();
    let fit = |(rule, own): (&Rule, Vec<&Timeline>)| {
        let count = own.iter().filter(|t| !t.is_task(Task::TokenCount)).count();
        if count < FEWEST_FOR_RULE {
            notes.push(format!(
                "Rule {} keeps its deadlines: it has {}, and needs {FEWEST_FOR_RULE}.",
                rule.name,
                counted(count as u64, "completed call")
            ));
            return None;
        }
        Some(Deadlines::fit(&own))
    };
    let fitted = config.rules.iter().map(|rule| &**rule).zip(by_rule).map(fit).collect();
    notes.extend(unknown.into_iter().take(MOST_RULES).map(|(rule, count)| {
        let (rule, calls) = (format::name(rule), counted(count, "completed call"));
        format!("The file has no rule {rule}, which leaves out {calls}.")
    }));
    (fitted, notes)
}

/// Writes a rule's `own` deadlines into its `level` of the file. It also writes down each old one
/// that the `new_top` would replace, and returns their keys.
fn fill(
    level: &mut Value,
    rule: &Rule,
    mut own: Deadlines,
    new_top: Option<Deadlines>,
    old_top: &Value,
) -> Vec<String> {
    let old = &rule.deadlines;
    let is_written = |key: &str| !level["deadlines"][key].is_null();
    // `total` has to cover what the user has allowed and the data do not show.
    let allowed = |key, fitted: Option<f64>, span| {
        let stays = fitted.is_none() && (is_written(key) || !old_top[key].is_null());
        if stays { to_ms(span) } else { 0.0 }
    };
    let waits = allowed("queue", own.queue, old.queue)
        + allowed("model_load", own.model_load, old.model_load);
    let attempt = allowed("first_token", own.first_token, old.first_token).max(allowed(
        "response",
        own.response,
        old.response.unwrap_or_default(),
    ));
    own.total = own.total.map(|total| waits + total.max(attempt));

    // No limit may be written longer than `total`, and `response` cannot be turned off.
    let total = own.total.unwrap_or(to_ms(old.total));
    let before = Deadlines {
        queue: Some(to_ms(old.queue)),
        model_load: Some(to_ms(old.model_load)),
        first_token: Some(to_ms(old.first_token).min(total)),
        per_1k_input: Some(to_ms(old.first_token_per_1k_input)),
        response: Some(old.response.map_or(total, to_ms).min(total)),
        per_1k_output: Some(to_ms(old.response_per_1k_output)),
        stall: Some(to_ms(old.stall)),
        total: Some(total),
    };
    let (mut new, before) = (own.to_json(), before.to_json());
    let changed = new_top.unwrap_or_default().to_json();
    let kept = changed.as_object().into_iter().flatten().map(|(key, _)| key.clone());
    let kept: Vec<_> = kept.filter(|key| new[key].is_null() && !is_written(key)).collect();
    kept.iter().for_each(|key| new[key] = before[key].clone());
    if let Some(stall) = own.stall
        && is_written("tool_call_stall")
        && stall > to_ms(old.tool_call_stall)
    {
        new["tool_call_stall"] = duration(stall).into();
    }
    for (key, value) in new.as_object().into_iter().flatten() {
        level["deadlines"][key] = value.clone();
    }
    kept
}
