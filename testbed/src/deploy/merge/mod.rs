//! `generate envoy --into`: the filter, added to a bootstrap that someone else wrote.
//!
//! 1. [`undo`] takes out what an earlier run added, which it knows by its [`marks`].
//! 2. [`choice`] finds the routes that carry LLM calls, and [`fit`] adapts the filter's configuration.
//! 3. [`listeners`], [`clusters`] and [`stats`] add the parts that a new Envoy would have.
//! 4. The result is held against the traps of `check --envoy`.

mod backend_routes;
mod choice;
mod clusters;
mod copies;
mod fit;
mod inner;
mod listeners;
mod logs;
mod manager;
mod marks;
mod notes;
mod side_effects;
mod spans;
mod stats;
mod survey;
mod tree;
mod undo;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokenclock_core::config::Config;

use self::choice::Choice;
use self::notes::Notes;
use self::survey::Survey;
use crate::deploy::check::envoy::node::Node;
use crate::deploy::check::envoy::{Proxies, Severity, check};
use crate::deploy::deployment::Deployment;
use crate::deploy::envoy::bootstrap::{self, FILTER};
use crate::deploy::envoy::document::without_comments;
use crate::deploy::envoy::{self, ProxySettings};
use crate::document::{self, Document};
use crate::limits::MIB;

/// Each guarded route is copied for each backend, so a small input could stand for a huge output.
const MOST_COPIES: usize = 10_000;
const MOST_COPIED_BYTES: usize = 16 * MIB;

pub struct Merged {
    /// A commented [document](envoy::document).
    pub bootstrap: Value,
    /// Whether the user's file is. Envoy picks its parser by the file's name.
    pub is_json: bool,
    pub notes: Notes,
}

/// What each step of a merge goes by.
struct Plan<'a> {
    proxy: &'a ProxySettings,
    config: Config,
    idle_timeout: String,
    survey: &'a Survey<'a>,
    choice: &'a Choice<'a>,
}

/// The bootstrap in `existing` with `proxy` in it, whose configuration is fitted to it. `proxy` is
/// made from `file`, and with a `filter_file` its configuration is left for the caller to write there.
pub fn merge(
    existing: &Path,
    file: &Deployment,
    proxy: &mut ProxySettings,
    filter_file: Option<&Path>,
) -> Result<Merged> {
    let mut merge = || {
        let document = Document::read(existing)?;
        let given = document.value_for_envoy()?;
        refuse_other_files(&given)?;
        let mut notes = Notes::default();
        let bootstrap =
            add(&undo::without_our_parts(&given), file, proxy, filter_file, &mut notes)?;
        let plain = without_comments(&bootstrap);
        refuse_traps(&plain, proxy, &mut notes)?;
        compare(&given, &plain, &mut notes);
        anyhow::Ok(Merged { bootstrap, is_json: document.is_json, notes })
    };
    merge().with_context(|| document::name(existing))
}

fn add(
    theirs: &Value,
    file: &Deployment,
    proxy: &mut ProxySettings,
    filter_file: Option<&Path>,
    notes: &mut Notes,
) -> Result<Value> {
    let survey = Survey::of(theirs);
    survey.managers.iter().try_for_each(manager::refuse_other_copies)?;
    let as_written = proxy.clone();
    let choice = Choice::new(&survey, &as_written, notes)?;
    refuse_too_many_copies(&choice, proxy)?;
    fit::configuration(proxy, file, &survey, &choice, notes);
    let plan = Plan {
        config: Config::parse(proxy.config.to_string().as_bytes())?,
        idle_timeout: envoy::listeners::idle_timeout(proxy),
        proxy,
        survey: &survey,
        choice: &choice,
    };

    let mut merged = theirs.clone();
    // Envoy discovers nothing, not even from a file, unless it has these.
    for key in ["node.id", "node.cluster"].into_iter().filter(|_| filter_file.is_some()) {
        if !Node(theirs).at(key).exists() {
            *tree::entry(&mut merged, key)? = json!(FILTER);
            notes.change("node", format!("set `{key}`, which --filter-file needs"));
        }
    }
    let filter = filter_file.map_or_else(|| bootstrap::filter(proxy), bootstrap::discovered_filter);
    listeners::add(&plan, filter, &mut merged, notes)?;
    clusters::add(&plan, &mut merged, notes)?;
    stats::add(&mut merged, notes)?;
    side_effects::warn(&plan, notes);
    Ok(merged)
}

fn refuse_other_files(given: &Value) -> Result<()> {
    let file = Node(given);
    ensure!(
        file.exists(),
        "the file is empty. If the output went to the same file, the shell has emptied it first"
    );
    ensure!(
        !file.at("configs").exists(),
        "this is a config dump; --into needs the bootstrap that Envoy is started with"
    );
    ensure!(
        !file.at("api_version").exists(),
        "this is a Kubernetes manifest; --into needs the bootstrap itself. For a mesh, see \
         `generate istio` and `generate envoy-gateway`"
    );
    ensure!(
        file.at("static_resources").or(file.at("dynamic_resources")).exists(),
        "this is no Envoy bootstrap: it has no `static_resources`"
    );
    match key_like_a_comment(given) {
        Some(path) => bail!("{path}: a key that starts with # cannot be written again; rename it"),
        None => Ok(()),
    }
}

/// The path of a key that a commented document would take for a comment.
fn key_like_a_comment(value: &Value) -> Option<String> {
    match value {
        Value::Object(fields) => {
            fields.iter().find_map(|(key, inner)| match key.starts_with('#') {
                true => Some(key.clone()),
                false => Some(format!("{key}.{}", key_like_a_comment(inner)?)),
            })
        }
        Value::Array(items) => {
            let mut items = items.iter().enumerate();
            items.find_map(|(index, item)| Some(format!("{index}.{}", key_like_a_comment(item)?)))
        }
        _ => None,
    }
}

fn refuse_too_many_copies(choice: &Choice, proxy: &ProxySettings) -> Result<()> {
    let (routes, backends) = (choice.guarded.len(), proxy.backends.len());
    let what = format!("{routes} guarded routes, copied for each of {backends} backends, are over");
    ensure!(routes * backends <= MOST_COPIES, "{what} {MOST_COPIES} copies, which is the limit");
    let bytes: usize = choice.guarded.iter().map(|it| it.route.node.0.to_string().len()).sum();
    let most = MOST_COPIED_BYTES / MIB;
    ensure!(bytes * backends <= MOST_COPIED_BYTES, "{what} {most} MiB, which is the limit");
    Ok(())
}

/// What is left after a merge are settings that the user chose, and only they can change.
fn refuse_traps(merged: &Value, proxy: &ProxySettings, notes: &mut Notes) -> Result<()> {
    let filter = without_comments(&bootstrap::filter(proxy));
    let mut errors = Vec::new();
    for finding in check(&Proxies::of_static_resources(merged, &filter), FILTER)?.findings {
        let places = survey::some_of(finding.places.iter().map(String::as_str), "; ");
        let text = format!("{places}: {} {}", finding.problem, finding.fix);
        match finding.severity {
            Severity::Error => errors.push(text),
            // The file of backends has had its own warnings.
            Severity::Warning if finding.trap == "configuration" => {}
            Severity::Warning => notes.warn(text),
        }
    }
    ensure!(
        errors.is_empty(),
        "with the filter in it, this would not work:\n{}",
        errors.join("\n")
    );
    Ok(())
}

/// The notes are about the user's own bootstrap. This adds how the result differs from an earlier one.
fn compare(given: &Value, merged: &Value, notes: &mut Notes) {
    if given == merged {
        return notes.forget_changes();
    }
    for (path, place) in
        [("static_resources.listeners", "listeners"), ("static_resources.clusters", "clusters")]
    {
        for earlier in Node(given).list(path).filter(|it| marks::is_added(*it)) {
            let name = earlier.at("name").text();
            if Node(merged).list(path).all(|it| it.at("name").text() != name) {
                notes.change(place, format!("removed {name}, which an earlier run had added"));
            }
        }
    }
}
