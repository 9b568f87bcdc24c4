//! `tokenclock up`: Envoy with the filter in front of real servers, and a line per attempt.

mod lines;
mod options;
mod pools;

use std::fs::File;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
pub use options::Args;
use tokio::signal::unix::{SignalKind, signal};

use crate::deploy::envoy::{ProxySettings, RunningEnvoy, bootstrap, process, relay, removal};

const POLL: Duration = Duration::from_millis(100);

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut config_saved = args.config.as_deref().and_then(modified);
    // Looked up once, so that a pool that shrinks does not stand in the way of a reload.
    let pool_urls = args.pool_urls().await;
    let proxy = args.settings(&pool_urls)?;
    check_port(proxy.listen, "--listen")?;
    check_port(proxy.admin, "--admin")?;
    let open_log = |path| File::options().create(true).append(true).open(path);
    let log = args
        .log
        .as_ref()
        .map(|path| open_log(path).with_context(|| format!("cannot write {}", path.display())));
    let log = log.transpose()?;

    let command = process::command(args.workers.get(), POLL).await?;
    let bootstrap = |filter_path: &Path| bootstrap::reloadable(&proxy, filter_path);
    let filter_file = bootstrap::filter_file(&proxy);
    let envoy =
        RunningEnvoy::start(command, process::Logs::Memory, &filter_file, bootstrap).await?;
    let mut printer = Printer { log, json: args.json, proxy: &proxy };
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    eprint!("{}", lines::greeting(&proxy, &envoy, &pools::hosts(&envoy).await?));

    let mut stopping = false;
    while !stopping {
        tokio::select! {
            _ = interrupt.recv() => stopping = true,
            _ = terminate.recv() => stopping = true,
            () = tokio::time::sleep(POLL) => {}
        }
        if stopping {
            // Attempts that have just ended are still on their way to the log.
            tokio::time::sleep(2 * POLL).await;
        }
        let ended = envoy.exit_status();
        stopping |= !printer.print_news(&envoy)?;
        if let Some(status) = ended {
            bail!("Envoy stopped ({status})");
        }
        let saved = args.config.as_deref().and_then(modified);
        if saved.is_some() && std::mem::replace(&mut config_saved, saved) != saved {
            match async { reload(&args.settings(&pool_urls)?, &proxy, &envoy).await }.await {
                Ok(()) => eprintln!("Reloaded the configuration."),
                Err(error) => eprintln!("Keeping the running configuration: {error:#}"),
            }
        }
    }
    drop(envoy);
    eprintln!("Stopped.");
    Ok(ExitCode::SUCCESS)
}

async fn reload(
    proxy: &ProxySettings,
    running: &ProxySettings,
    envoy: &RunningEnvoy,
) -> Result<()> {
    let envoy_part = |proxy: &ProxySettings| {
        let mut backends = proxy.backends.clone();
        backends.sort_by(|a, b| a.name.cmp(&b.name));
        (backends, proxy.listen, proxy.admin, proxy.on_failure, proxy.buffer_limit)
    };
    let is_new = |name: &&String| running.backends.iter().all(|known| known.name != **name);
    if let Some(name) = proxy.backends.iter().map(|backend| &backend.name).find(is_new) {
        bail!("backend {name} is new, which needs a restart");
    }
    if envoy_part(proxy) != envoy_part(running) {
        bail!(
            "a change to how backends are reached, to `proxy` or to `buffer_limit` needs a restart"
        );
    }
    if proxy.holding_limit() > running.holding_limit() {
        bail!("a larger `max_request_size` needs a restart");
    }
    if proxy.backends.iter().any(|it| removal::names(proxy, it) != removal::names(running, it)) {
        bail!("a new `tenant_header` needs a restart, to be kept from backends with their own key");
    }
    if proxy.steers() && !running.steers() {
        bail!("turning `steer_replicas` on needs a restart");
    }
    if running.parsed_config().is_some_and(|config| relay::outgrows_idle_timeout(proxy, &config)) {
        eprintln!("warning: until a restart, Envoy cuts streams before this `total`");
    }
    envoy.replace_filter(&bootstrap::filter_file(proxy)).await
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok().filter(|file| file.is_file() && file.len() > 0)?.modified().ok()
}

/// Envoy would silently share its port with another Envoy.
fn check_port(address: SocketAddr, option: &str) -> Result<()> {
    let bound = TcpListener::bind(address).map(drop);
    bound.with_context(|| {
        format!("cannot listen on {address} (choose another address with {option})")
    })
}

struct Printer<'a> {
    proxy: &'a ProxySettings,
    log: Option<File>,
    json: bool,
}

impl Printer<'_> {
    /// Returns whether anyone still reads standard output.
    fn print_news(&mut self, envoy: &RunningEnvoy) -> Result<bool> {
        let (envoy_log, access_log) = (envoy.take_log(), envoy.take_access_log());
        for (dropped, log) in
            [(envoy_log.dropped, "Envoy's log"), (access_log.dropped, "the access log")]
        {
            if dropped > 0 {
                eprintln!(
                    "warning: {dropped} lines of {log} are lost, since nothing read this output for so long"
                );
            }
        }
        for notice in envoy_log.text.lines().filter_map(lines::notice) {
            eprintln!("{notice}");
        }
        let mut text = String::new();
        for line in access_log.text.lines() {
            let Ok(timeline) = serde_json::from_str(line) else { continue };
            if let Some(log) = &mut self.log {
                log.write_all(format!("{line}\n").as_bytes()).context("cannot write to --log")?;
            }
            let backends = &self.proxy.backends;
            text += &if self.json { line.to_owned() } else { lines::attempt(&timeline, backends) };
            text.push('\n');
        }
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            written => Ok(written.map(|()| true)?),
        }
    }
}
