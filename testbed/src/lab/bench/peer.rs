//! LiteLLM, smg and vllm-router, each as one process whose ports are all on loopback.

use std::fs::File;
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};

use crate::deploy::envoy::document::extend;
use crate::lab::client::Client;

const PATIENCE: Duration = Duration::from_secs(180);

/// Stops when dropped.
pub struct Peer {
    pub url: String,
    pub pid: u32,
    child: Child,
    _folder: TempDir,
}

impl Peer {
    /// Each model is its name, its backend's URL and further `litellm_params`.
    pub async fn litellm(models: &[(&str, &str, &Value)], router: &Value) -> Result<Self> {
        let models = models.iter().map(|&(name, url, more)| {
            let mut params =
                json!({ "model": "hosted_vllm/mock", "api_base": format!("{url}/v1"), "api_key": "none" });
            extend(&mut params, more.clone());
            let info = json!({ "supports_assistant_prefill": true });
            json!({ "model_name": name, "litellm_params": params, "model_info": info })
        });
        let config = json!({
            "model_list": models.collect::<Vec<_>>(),
            "router_settings": router,
            "litellm_settings": { "telemetry": false },
        });
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("config.yaml"), config.to_string())?;
        let mut command = program("LITELLM", "litellm");
        command.args(["--config", "config.yaml"]).env("LITELLM_LOG", "ERROR");
        command.env("LITELLM_MASTER_KEY", key()?);
        // Otherwise it downloads each of these as it starts.
        for list in [
            "MODEL_COST_MAP",
            "AUTOROUTER_PRESETS",
            "ANTHROPIC_BETA_HEADERS",
            "BLOG_POSTS",
            "POLICY_TEMPLATES",
        ] {
            command.env(format!("LITELLM_LOCAL_{list}"), "True");
        }
        Self::start(command, folder, "/health/liveliness").await
    }

    pub async fn vllm_router(backend_url: &str) -> Result<Self> {
        let mut command = program("VLLM_ROUTER", "vllm-router");
        command
            .args(["--worker-urls", backend_url, "--policy", "round_robin", "--log-level", "error"])
            .args(["--prometheus-host", "127.0.0.1", "--prometheus-port", &free_port()?]);
        Self::start(command, tempfile::tempdir()?, "/health").await
    }

    pub async fn smg(urls: &[String], flags: &[String]) -> Result<Self> {
        let mut command = program("SMG", "smg");
        command.args(["launch", "--backend", "vllm", "--log-level", "error"]).args(flags);
        // Otherwise it looks for the model's tokenizer online.
        command.arg("--disable-tokenizer-autoload").arg("--worker-urls").args(urls);
        command.args(["--prometheus-host", "127.0.0.1", "--prometheus-port", &free_port()?]);
        Self::start(command, tempfile::tempdir()?, "/readiness").await
    }

    async fn start(mut command: Command, folder: TempDir, health: &str) -> Result<Self> {
        let name = command.as_std().get_program().display().to_string();
        let port = free_port()?;
        let log_path = folder.path().join("log");
        let log = File::create(&log_path)?;
        command.args(["--host", "127.0.0.1", "--port", &port]).current_dir(folder.path());
        command.env("NO_PROXY", "127.0.0.1").kill_on_drop(true);
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        let child = child.with_context(|| {
            format!("cannot run {name}; `make bench` and `make bench-tail` install it")
        })?;
        let (url, pid) = (format!("http://127.0.0.1:{port}"), child.id().unwrap_or_default());
        let mut peer = Self { url, pid, child, _folder: folder };
        let client = crate::http::loopback_builder().timeout(PATIENCE).build()?;
        let deadline = Instant::now() + PATIENCE;
        while peer.child.try_wait()?.is_none() && Instant::now() < deadline {
            let answer = client.get(format!("{}{health}", peer.url)).send().await;
            if answer.is_ok_and(|answer| answer.status().is_success()) {
                return Ok(peer);
            }
            sleep(Duration::from_millis(200)).await;
        }
        let log = std::fs::read_to_string(log_path)?;
        let lines: Vec<_> = log.lines().collect();
        bail!("{name} did not start:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"))
    }
}

/// LiteLLM does not start without a key. This one is new for each run.
fn key() -> Result<&'static str> {
    static KEY: OnceLock<String> = OnceLock::new();
    let mut random = [0; 32];
    File::open("/dev/urandom")?.read_exact(&mut random)?;
    Ok(KEY.get_or_init(|| format!("sk-{}", hex::encode(random))))
}

/// A client that sends LiteLLM's key. It sends it to every proxy, so that all get the same request.
pub fn client() -> Result<Client> {
    let headers = HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {}", key()?).parse()?)]);
    Ok(crate::http::loopback_builder().default_headers(headers).build()?.into())
}

/// The program that an environment variable names, else the one on the PATH.
fn program(variable: &str, name: &str) -> Command {
    let path = std::env::var_os(variable).and_then(|path| std::path::absolute(path).ok());
    Command::new(path.unwrap_or(name.into()))
}

fn free_port() -> Result<String> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port().to_string())
}
