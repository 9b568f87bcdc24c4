//! `tokenclock generate envoy --into`, on the bootstraps in `testdata/bootstraps`.

mod again;
mod edge;
mod gateway;
mod refusals;
mod spans;
mod teams;

use std::fs;

use anyhow::Result;
use tempfile::TempDir;
use tokenclock::envoy::{Envoy, Launch};
use tokio::process::Command;

use super::generate::generate;
use super::{finished, printed, tokenclock};
use crate::support::*;

/// Where a bootstrap of ours has its first listener's settings.
const MANAGER: &str = "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config";

fn sample(name: &str) -> String {
    let path = format!("{}/../testdata/bootstraps/{name}", env!("CARGO_MANIFEST_DIR"));
    fs::read_to_string(path).unwrap()
}

/// A folder with someone's bootstrap in it.
struct Existing {
    folder: TempDir,
    /// Envoy picks its parser by this.
    extension: &'static str,
}

struct Merged {
    bootstrap: String,
    notes: String,
}

impl Existing {
    fn new(text: &str) -> Result<Self> {
        let extension = if text.starts_with('{') { "json" } else { "yaml" };
        let existing = Self { folder: tempfile::tempdir()?, extension };
        existing.write(&existing.name(), text)?;
        Ok(existing)
    }

    /// A sample whose listeners take free ports, and whose other ports are those of these servers.
    fn serving(name: &str, servers: &[(u16, &Backend)]) -> Result<Self> {
        let mut text = sample(name);
        for port in 27011..=27013 {
            text = text.replace(&port.to_string(), "0");
        }
        // In two steps, since a server may have got one of the sample's own ports.
        for (port, server) in servers {
            text = text.replace(&port.to_string(), &format!("<{}>", server.name()));
        }
        for (_, server) in servers {
            text =
                text.replace(&format!("<{}>", server.name()), &server.address().port().to_string());
        }
        Self::new(&text)
    }

    fn name(&self) -> String {
        format!("existing.{}", self.extension)
    }

    fn write(&self, name: &str, content: &str) -> Result<()> {
        Ok(fs::write(self.folder.path().join(name), content)?)
    }

    /// Writes a file that the bootstrap names. Envoy runs in another folder, so it gets the whole path.
    fn supply(&self, name: &str, content: &str) -> Result<()> {
        self.write(name, content)?;
        let text = fs::read_to_string(self.folder.path().join(self.name()))?;
        let path = json!(self.folder.path().join(name)).to_string();
        self.write(&self.name(), &text.replace(name, &path))
    }

    fn command(&self, file: &Value, options: &[&str]) -> Result<Command> {
        generate(self.folder.path(), file, &[&["--into", &self.name()], options].concat())
    }

    async fn merge(&self, file: &Value, options: &[&str]) -> Result<Merged> {
        let output = finished(&mut self.command(file, options)?).await?;
        let notes = String::from_utf8(output.stderr)?;
        assert!(output.status.success(), "{notes}");
        Ok(Merged { bootstrap: String::from_utf8(output.stdout)?, notes })
    }

    /// Runs it as it is. Envoy reads the text, so that our own reader has no part in it.
    async fn start_unchanged(&self) -> Result<Envoy> {
        self.start_file(&self.name()).await
    }

    /// Merges it, has `check --envoy` look at the result, and runs that.
    async fn start(&self, file: &Value, setup: Setup, options: &[&str]) -> Result<Envoy> {
        let always = ["--setup", setup.as_str(), "--write-module", "filter.wasm"];
        let merged = self.merge(file, &[&always, options].concat()).await?;
        let name = format!("merged.{}", self.extension);
        self.write(&name, &merged.bootstrap)?;
        let mut check = tokenclock(["check", "--envoy", &name]);
        // Without a front hop, the user's own retries stay, and get a warning.
        check.args(setup.has_two_hops().then_some("--strict")).current_dir(&self.folder);
        let said = printed(&mut check).await?;
        assert!(said.contains(&format!("in the {} set-up", setup.as_str())), "{said}");
        assert_eq!(said.matches("warning[").count(), said.matches("[retry-policy]").count());
        self.start_file(&name).await
    }

    /// Envoy merges `--config-yaml` into the harness's own bootstrap, which has only the admin port.
    async fn start_file(&self, name: &str) -> Result<Envoy> {
        let text = fs::read_to_string(self.folder.path().join(name))?;
        let launch = Launch {
            args: vec!["--config-yaml".into(), text.replace("port_value: 27911", "port_value: 0")],
            env: vec![("SPARE_KEY".into(), "spare-key".into())],
            ..Launch::default()
        };
        seats::in_turn(Envoy::start_raw(&json!({}), &launch)).await
    }
}

fn web_page() -> Script {
    Script::new().json(&json!({ "page": "word ".repeat(100) }))
}

/// The lines of the user's own access log, once there are `count`. No line of the output is empty.
async fn their_log(envoy: &Envoy, count: usize) -> Vec<Value> {
    let deadline = Instant::now() + secs(30);
    loop {
        let log = envoy.access_log();
        let parse = |line| serde_json::from_str::<Value>(line).unwrap_or_else(|_| panic!("{log}"));
        let lines: Vec<_> =
            log.lines().map(parse).filter(|it| it["tokenclock"].is_null()).collect();
        if lines.len() >= count {
            return lines;
        }
        assert!(Instant::now() < deadline, "expected {count} lines in: {log}");
        sleep(ms(20)).await;
    }
}

/// Headers, without those that differ from one request to the next.
fn steady(headers: &hyper::HeaderMap) -> Vec<String> {
    let changing = ["date", "host", "x-request-id", "x-envoy-upstream-service-time"];
    let kept = headers.iter().filter(|(name, _)| !changing.contains(&name.as_str()));
    let mut lines: Vec<_> = kept.map(|(name, value)| format!("{name}: {value:?}")).collect();
    lines.sort();
    lines
}

/// What a client and the `server` behind the proxy see of a request for another route.
async fn exchange(request: reqwest::RequestBuilder, server: &Backend) -> Result<Value> {
    let before = server.counts().requests;
    let reply = request.send().await?;
    let (status, headers) = (reply.status().as_u16(), steady(reply.headers()));
    let body = reply.bytes().await?.to_vec();
    let mut received = Vec::new();
    for mut request in server.requests().split_off(before) {
        // A virtual host can send this only for all of its routes, and the front hop needs it.
        request.headers.remove(header::ENVOY_ATTEMPT_COUNT);
        received.push(json!([request.path, steady(&request.headers)]));
    }
    Ok(json!({ "status": status, "headers": headers, "body": body, "received": received }))
}

fn plain_client() -> Result<reqwest::Client> {
    Ok(tokenclock::http::loopback_builder().redirect(reqwest::redirect::Policy::none()).build()?)
}
