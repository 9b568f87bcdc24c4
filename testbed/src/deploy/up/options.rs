//! From the command line and the configuration file to a proxy.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokenclock_core::names::Continuation;

use super::pools;
use crate::deploy::deployment::{self, Deployment};
use crate::deploy::envoy::document::extend;
use crate::deploy::envoy::{ProxySettings, Setup};

const STATUS_PATH: &str = "/tokenclock/status";
const SYSTEM_CA_FILES: [&str; 4] = [
    ProxySettings::USUAL_CA_FILE,
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[derive(clap::Args, Debug)]
#[command(after_help = "\
A backend without NAME= takes the name that --config has in its place, else a, b, c and so on.
An http name that has several addresses is a pool, with a replica at each. For a list of replicas,
or an https name, give `urls` or `resolve: all` in --config.

--continuation METHOD is for the preferred backends, and for the others unless --config gives them a
`model`, an `api_key_env` or a `continuation`. NAME=METHOD is for that backend alone.
`tokenclock probe --continuation` finds the method that a server takes.

Example:
  tokenclock up --prefer http://127.0.0.1:8000 --fallback http://127.0.0.1:8001 --first-token 5s --stall 3s")]
pub struct Args {
    /// A backend that serves while it is healthy; may be repeated
    #[arg(long, value_name = "[NAME=]URL", required_unless_present = "config")]
    prefer: Vec<String>,
    /// A backend that serves when no preferred one can; may be repeated
    #[arg(long, value_name = "[NAME=]URL", requires = "prefer")]
    fallback: Vec<String>,
    /// The filter's configuration, or a file for `generate`, in JSON or YAML. Saving it reloads it
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// Sets deadlines.first_token, such as 5s
    #[arg(long, value_name = "TIME")]
    first_token: Option<String>,
    /// Sets deadlines.stall
    #[arg(long, value_name = "TIME")]
    stall: Option<String>,
    /// Sets deadlines.response, for calls that do not stream
    #[arg(long, value_name = "TIME")]
    response: Option<String>,
    /// Sets deadlines.total
    #[arg(long, value_name = "TIME")]
    total: Option<String>,
    /// How a backend takes up an answer that has broken: continue_final_message (vLLM, SGLang and
    /// llama.cpp), assistant_message, prefix, partial or replay; may be repeated
    #[arg(long, value_name = "[NAME=]METHOD", value_parser = continuation)]
    continuation: Vec<(Option<String>, Continuation)>,
    /// Sets hedge.after: start a second attempt when the first token is this late
    #[arg(long, value_name = "TIME|auto")]
    hedge: Option<String>,
    /// Where clients connect; port 0 takes a free one [default: 127.0.0.1:10000]
    #[arg(long, value_name = "[IP:]PORT", value_parser = address)]
    listen: Option<SocketAddr>,
    /// Envoy's admin port, which has the metrics [default: a free one]
    #[arg(long, value_name = "[IP:]PORT", value_parser = address)]
    admin: Option<SocketAddr>,
    /// How the filter is installed
    #[arg(long, value_enum, default_value = "relay")]
    setup: Setup,
    /// Envoy's worker threads
    #[arg(long, value_name = "N", default_value = "2")]
    pub(super) workers: NonZeroUsize,
    /// Also append each timeline to this file, for `tokenclock report`
    #[arg(long, value_name = "FILE")]
    pub(super) log: Option<PathBuf>,
    /// Print timelines as JSON
    #[arg(long)]
    pub(super) json: bool,
}

impl Args {
    /// The URLs on the command line that stand for several replicas.
    pub(super) async fn pool_urls(&self) -> Vec<&str> {
        let mut found = Vec::new();
        for (_, url) in self.prefer.iter().chain(&self.fallback).map(|given| split(given)) {
            if pools::names_replicas(url).await {
                found.push(url);
            }
        }
        found
    }

    pub(super) fn settings(&self, pool_urls: &[&str]) -> Result<ProxySettings> {
        let file =
            self.config.as_deref().map(deployment::read_file).transpose()?.unwrap_or_default();
        let sets_admin = !file["proxy"]["admin"].is_null();
        let sets_status_path = !file["status_path"].is_null();
        let deployment = self.merged_into(file, pool_urls).and_then(Deployment::from_value);
        let mut deployment = match &self.config {
            Some(path) => deployment.with_context(|| crate::document::name(path))?,
            None => deployment?,
        };
        self.set_continuations(&mut deployment)?;
        deployment.warn(self.setup);

        let mut proxy = deployment.settings(self.setup)?;
        proxy.module = None;
        proxy.listen = self.listen.unwrap_or(proxy.listen);
        proxy.admin =
            self.admin.unwrap_or(if sets_admin { proxy.admin } else { ([127, 0, 0, 1], 0).into() });
        if proxy.has_pool() && !sets_status_path && !proxy.listen.ip().is_loopback() {
            eprintln!(
                "warning: {STATUS_PATH} shows the replicas' addresses to whoever reaches {}. \
                 Set `status_path` in --config to a path that clients cannot guess",
                proxy.listen
            );
        }
        for backend in &proxy.backends {
            if let Some(variable) = &backend.api_key_env {
                let is_set = std::env::var_os(variable).is_some_and(|key| !key.is_empty());
                ensure!(
                    is_set,
                    "backend {}: the variable that `api_key_env` names is not set",
                    backend.name
                );
            }
            match &backend.ca_file {
                Some(path) => ensure!(
                    path.is_file(),
                    "backend {}: there is no file {}",
                    backend.name,
                    path.display()
                ),
                None if backend.address()?.tls => proxy.ca_file = system_ca_file()?,
                None => {}
            }
        }
        proxy.make_paths_absolute()?;
        Ok(proxy)
    }

    /// The command line has the last word.
    fn merged_into(&self, mut file: Value, pool_urls: &[&str]) -> Result<Value> {
        let mut taken: Vec<String> =
            self.prefer.iter().chain(&self.fallback).filter_map(|given| split(given).0).collect();
        let mut named = Vec::new();
        for (list, backends) in [("prefer", &self.prefer), ("fallback", &self.fallback)] {
            for given in backends {
                let (name, url) = split(given);
                let name = name.unwrap_or_else(|| free_name(&file, list, &taken));
                ensure!(
                    named.iter().all(|(_, known, _)| *known != name),
                    "two backends are named `{name}`"
                );
                taken.push(name.clone());
                named.push((list, name, url));
            }
        }
        for (_, name, url) in &named {
            set(&mut file, &["backends", name, "url"], json!(url))?;
            let resolve = pool_urls.contains(url).then_some(("resolve", json!("all")));
            let replaced = [("urls", Value::Null)].into_iter().chain(resolve);
            extend(&mut file["backends"][name], replaced.collect());
        }
        for list in ["prefer", "fallback"] {
            let names: Vec<_> =
                named.iter().filter(|(of, ..)| *of == list).map(|(_, name, _)| name).collect();
            if !names.is_empty() {
                set(&mut file, &["routing", list], json!(names))?;
            }
        }
        for (key, time) in [
            ("first_token", &self.first_token),
            ("stall", &self.stall),
            ("response", &self.response),
            ("total", &self.total),
        ] {
            if let Some(time) = time {
                set(&mut file, &["deadlines", key], json!(time))?;
            }
        }
        if let Some(after) = &self.hedge {
            set(&mut file, &["hedge", "after"], json!(after))?;
        }
        if file["status_path"].is_null() {
            set(&mut file, &["status_path"], json!(STATUS_PATH))?;
        }
        Ok(file)
    }

    /// A method that suits one kind of server may give a wrong answer on another. So one without a
    /// name passes over the fallbacks that the file shows to be of another kind.
    fn set_continuations(&self, deployment: &mut Deployment) -> Result<()> {
        let Deployment { backends, config, .. } = deployment;
        let for_all = self.continuation.iter().rfind(|(name, _)| name.is_none());
        if let Some((_, method)) = for_all {
            let preferred = config["routing"]["prefer"].as_array().cloned();
            for backend in backends.iter() {
                let keys = &mut config["backends"][&backend.name];
                let is_preferred =
                    preferred.as_ref().is_none_or(|it| it.contains(&json!(backend.name)));
                let is_alike = backend.api_key_env.is_none()
                    && keys["model"].is_null()
                    && keys["continuation"].is_null();
                if is_preferred || is_alike {
                    keys["continuation"] = json!(method.as_str());
                }
            }
        }
        for (name, method) in &self.continuation {
            let Some(name) = name else { continue };
            let keys = config["backends"].get_mut(name);
            let keys =
                keys.with_context(|| format!("--continuation: no backend is named `{name}`"))?;
            keys["continuation"] = json!(method.as_str());
        }
        Ok(())
    }
}

/// Takes `NAME=URL` apart. A URL has a colon or a slash before any equals sign.
fn split(given: &str) -> (Option<String>, &str) {
    match given.split_once('=') {
        Some((name, url)) if !name.contains([':', '/']) => (Some(name.to_owned()), url),
        _ => (None, given),
    }
}

/// The next name in the file's own list, else of a backend that it gives no URL and no other place,
/// else the next letter.
fn free_name(file: &Value, list: &str, taken: &[String]) -> String {
    let listed = |list: &str| {
        file["routing"][list].as_array().into_iter().flatten().filter_map(Value::as_str)
    };
    let is_placed =
        |name: &str| listed("prefer").chain(listed("fallback")).any(|placed| placed == name);
    let described =
        file["backends"].as_object().into_iter().flatten().map(|(name, _)| name.clone());
    let made_up =
        ('a'..='z').map(String::from).chain((27..).map(|number| format!("backend-{number}")));
    let has_url =
        |name: &str| ["url", "urls"].iter().any(|key| !file["backends"][name][key].is_null());
    let unplaced = described.chain(made_up).filter(|name| !is_placed(name) && !has_url(name));
    listed(list)
        .map(str::to_owned)
        .chain(unplaced)
        .find(|name| !taken.contains(name))
        .unwrap_or_default()
}

fn set(mut place: &mut Value, path: &[&str], value: Value) -> Result<()> {
    for (depth, key) in path.iter().enumerate() {
        let parent = if depth == 0 { "the top level".into() } else { path[..depth].join(".") };
        ensure!(place.is_object() || place.is_null(), "{parent}: expected an object");
        place = &mut place[key];
    }
    *place = value;
    Ok(())
}

fn continuation(text: &str) -> Result<(Option<String>, Continuation), String> {
    let (name, word) = split(text);
    let method = Continuation::parse(word).ok_or_else(|| {
        let methods: Vec<_> = Continuation::ALL.iter().map(|method| method.as_str()).collect();
        format!("expected one of: {}", methods.join(", "))
    })?;
    Ok((name, method))
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = text
        .strip_prefix("localhost:")
        .unwrap_or(text)
        .parse()
        .map(|port| ([127, 0, 0, 1], port).into());
    on_loopback
        .or_else(|_| text.parse())
        .map_err(|_| "expected a port, or an address such as 0.0.0.0:10000")
}

fn system_ca_file() -> Result<PathBuf> {
    let named = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    let found = named
        .into_iter()
        .chain(SYSTEM_CA_FILES.map(PathBuf::from))
        .find(|path| Path::is_file(path));
    found.context("found no certificates to verify HTTPS backends with; set SSL_CERT_FILE")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: Args,
    }

    fn merged(line: &str, file: Value) -> Result<Value> {
        Command::try_parse_from(line.split(' '))?.args.merged_into(file, &["http://many"])
    }

    #[test]
    fn backends_are_lettered_unless_named() {
        let file = merged(
            "up --prefer http://p --fallback a=http://f --fallback http://g/x=y",
            Value::Null,
        )
        .unwrap();
        assert_eq!(file["routing"], json!({ "prefer": ["b"], "fallback": ["a", "c"] }));
        assert_eq!(file["backends"]["c"]["url"], "http://g/x=y");
    }

    #[test]
    fn backends_take_the_names_that_the_file_has_for_them() {
        let file = json!({
            "backends": { "hosted": { "model": "m" }, "gpu": {} },
            "routing": { "fallback": ["hosted"], "max_slowdown": 3 },
            "deadlines": { "stall": "9s", "total": "1m" },
        });
        let file =
            merged("up --prefer http://p --fallback http://f --stall 2s --response 30s", file)
                .unwrap();
        assert_eq!(
            file["backends"],
            json!({ "hosted": { "model": "m", "url": "http://f" }, "gpu": { "url": "http://p" } })
        );
        assert_eq!(
            file["routing"],
            json!({ "prefer": ["gpu"], "fallback": ["hosted"], "max_slowdown": 3 })
        );
        assert_eq!(file["deadlines"], json!({ "stall": "2s", "total": "1m", "response": "30s" }));
    }

    #[test]
    fn a_url_replaces_a_list_and_a_name_with_several_addresses_is_a_pool() {
        let file =
            json!({ "backends": { "a": { "urls": ["http://x"] }, "b": { "urls": ["http://y"] } } });
        let file = merged("up --prefer a=http://p --prefer http://many", file).unwrap();
        let expected = json!({
            "a": { "url": "http://p" },
            "b": { "urls": ["http://y"] },
            "c": { "url": "http://many", "resolve": "all" },
        });
        assert_eq!(file["backends"], expected);
    }

    #[test]
    fn a_continuation_passes_over_fallbacks_of_another_kind_unless_it_names_them() {
        let file = json!({ "backends": {
            "a": { "url": "http://a", "model": "m", "continuation": "replay" },
            "alike": { "url": "http://b" },
            "keyed": { "url": "http://c", "api_key_env": "KEY" },
            "other-model": { "url": "http://d", "model": "n" },
            "own": { "url": "http://e", "continuation": "replay" },
        } });
        let methods = |options: &str| {
            let args = Command::try_parse_from(format!("up --config f {options}").split(' '))?.args;
            let mut deployment = Deployment::from_value(file.clone())?;
            args.set_continuations(&mut deployment)?;
            let backends = deployment.config["backends"].as_object().into_iter().flatten();
            anyhow::Ok(backends.map(|(_, keys)| keys["continuation"].clone()).collect::<Value>())
        };
        assert_eq!(
            methods("--continuation prefix").unwrap(),
            json!(["prefix", "prefix", null, null, "replay"])
        );
        assert_eq!(
            methods("--continuation keyed=partial --continuation a=partial --continuation prefix")
                .unwrap(),
            json!(["partial", "prefix", "partial", null, "replay"])
        );
        let refusal = |options| methods(options).unwrap_err().to_string();
        assert!(refusal("--continuation z=prefix").contains("no backend is named `z`"));
        assert!(refusal("--continuation prefill").contains("one of: continue_final_message, "));
    }

    #[test]
    fn what_cannot_be_merged_is_named() {
        for (line, file, expected) in [
            (
                "up --prefer x=http://p --fallback x=http://f",
                Value::Null,
                "two backends are named `x`",
            ),
            ("up --prefer http://p", json!({ "backends": [] }), "backends: expected an object"),
            ("up --prefer http://p", json!("text"), "the top level: expected an object"),
        ] {
            assert_eq!(merged(line, file).unwrap_err().to_string(), expected);
        }
    }
}
