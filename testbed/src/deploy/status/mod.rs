//! `tokenclock status`: what one running proxy thinks of its backends.

mod table;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenclock_core::telemetry::status::Status;
use url::{Host, Url};

use crate::document::json;
use crate::limits;

/// The `status_path` of the shipped configurations.
const USUAL_PATH: &str = "/tokenclock/status";
const TIMEOUT: Duration = Duration::from_secs(5);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The proxy and its `status_path`; with no path, /tokenclock/status
    #[arg(value_parser = parse_url)]
    url: Url,
    /// Keep showing it, until Ctrl-C
    #[arg(short, long)]
    watch: bool,
    /// How often --watch asks
    #[arg(long, default_value = "1s", value_parser = parse_interval, requires = "watch")]
    interval: Duration,
    /// Print the status as JSON; with --watch, a line for each change
    #[arg(long)]
    json: bool,
    /// A request header that the proxy needs, such as 'host: llm.example.com'
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE", value_parser = parse_header)]
    headers: Vec<(HeaderName, HeaderValue)>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let builder = if is_plain_loopback(&args.url) {
        crate::http::loopback_builder()
    } else {
        crate::http::builder()
    };
    let headers = HeaderMap::from_iter(args.headers.clone());
    let client = builder.default_headers(headers).timeout(TIMEOUT).build()?;

    // The first answer must be good even when watching: a wrong URL will not get better.
    let first = frame(&client, &args).await?;
    if args.watch {
        tokio::select! {
            () = watch(&client, &args, first) => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    } else {
        show(&first);
    }
    Ok(ExitCode::SUCCESS)
}

/// Asks once. JSON keeps what a newer filter says and this command does not know.
async fn frame(client: &reqwest::Client, args: &Args) -> anyhow::Result<String> {
    let (status, json) = fetch(client, &args.url).await?;
    Ok(match (args.json, args.watch) {
        (false, _) => table::render(&status),
        (true, false) => format!("{json:#}\n"),
        (true, true) => format!("{json}\n"),
    })
}

/// Redraws a table on a terminal. Otherwise it appends, and only what has changed.
async fn watch(client: &reqwest::Client, args: &Args, mut latest: String) {
    let redraws = !args.json && std::io::stdout().is_terminal();
    let start = if redraws { CLEAR_SCREEN } else { "" };
    let mut shown = String::new();
    loop {
        if redraws || latest != shown {
            let now = humantime::format_rfc3339_seconds(SystemTime::now());
            let text = if args.json { latest.clone() } else { format!("{start}{now}\n{latest}\n") };
            if !show(&text) {
                return;
            }
            shown = latest;
        }
        tokio::time::sleep(args.interval).await;
        // A proxy that restarts is worth watching through.
        latest = match frame(client, args).await {
            Ok(frame) => frame,
            Err(error) if args.json => format!("{}\n", json!({ "error": format!("{error:#}") })),
            Err(error) => format!("error: {error:#}\n"),
        };
    }
}

/// Returns whether anybody still reads the output.
fn show(text: &str) -> bool {
    let mut stdout = std::io::stdout();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).is_ok()
}

async fn fetch(client: &reqwest::Client, url: &Url) -> anyhow::Result<(Status, Value)> {
    let unreachable = |error: reqwest::Error| {
        let error = anyhow::Error::from(error);
        anyhow::anyhow!("no answer from {url}: {}", error.root_cause())
    };
    let response = client.get(url.clone()).send().await.map_err(unreachable)?;
    let code = response.status();
    if matches!(code.as_u16(), 401 | 403) {
        bail!("{url} answered {code}. Pass what the proxy asks for with --header");
    }
    let body = crate::http::body(response, &limits::STATUS).await;
    let body = body.and_then(|body| json::check_size(&body, &limits::STATUS).map(|()| body));
    let body = body.with_context(|| format!("cannot read the answer of {url}"))?;
    let json = serde_json::from_slice(&body).unwrap_or_default();
    match Status::deserialize(&json) {
        Ok(status) if code.is_success() && is_from_filter(&json) => Ok((status, json)),
        _ => bail!(
            "{url} answered {code}, but not with the filter's status. Is \"status_path\": \"{}\" \
             in the filter's configuration, and is this the listener that clients use?",
            url.path()
        ),
    }
}

/// Every field of [`Status`] has a default, so a backend's answer to an unknown path parses too.
fn is_from_filter(json: &Value) -> bool {
    json["version"].is_string() && json["backends"].is_array()
}

fn is_plain_loopback(url: &Url) -> bool {
    url.scheme() == "http"
        && match url.host() {
            Some(Host::Domain(name)) => name == "localhost",
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            None => false,
        }
}

fn parse_url(text: &str) -> anyhow::Result<Url> {
    let text = text.trim();
    let mut url = if text.contains("://") {
        Url::parse(text)
    } else {
        Url::parse(&format!("http://{text}"))
    }?;
    if !matches!(url.scheme(), "http" | "https") {
        bail!("expected an http or https address");
    }
    if url.path() == "/" {
        url.set_path(USUAL_PATH);
    }
    Ok(url)
}

fn parse_interval(text: &str) -> anyhow::Result<Duration> {
    let interval = humantime::parse_duration(text)?;
    anyhow::ensure!(interval >= Duration::from_millis(10), "expected at least 10ms");
    Ok(interval)
}

fn parse_header(text: &str) -> anyhow::Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').context("expected NAME: VALUE")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_needs_no_scheme_or_path() {
        for (typed, meant) in [
            ("localhost:8080", "http://localhost:8080/tokenclock/status"),
            ("https://llm.example/", "https://llm.example/tokenclock/status"),
            ("[::1]:8080/state", "http://[::1]:8080/state"),
        ] {
            assert_eq!(parse_url(typed).unwrap().as_str(), meant);
        }
        assert!(parse_url("ftp://llm.example").is_err());
    }
}
