//! Runs the command in a folder of its own, and makes timelines.

use std::path::Path;
use std::process::Stdio;

use serde_json::Value;
use tempfile::TempDir;
use tokenclock_core::telemetry::timeline::Timeline;
use tokio::process::{Child, Command};

pub const START_UNIX_MS: u64 = 1_800_000_000_000;

/// A healthy attempt. Each number gives another, one second after the one before.
pub fn healthy(number: u64) -> Timeline {
    paced(number, 200.0, 100)
}

pub fn paced(number: u64, first_token_ms: f64, output_tokens: u64) -> Timeline {
    let stream_ms = 20.0 * output_tokens as f64;
    Timeline {
        request_id: Some(format!("r{number}")),
        start_unix_ms: Some(START_UNIX_MS + number * 1000),
        backend: Some("a".into()),
        model: Some("m".into()),
        streaming: Some(true),
        outcome: "ok".into(),
        first_token_ms: Some(first_token_ms),
        stream_ms: Some(stream_ms),
        total_ms: Some(first_token_ms + stream_ms),
        gap_mean_ms: Some(20.0),
        gap_cv: Some(0.1),
        gap_max_ms: Some(30.0),
        input_tokens: Some(100),
        output_tokens: Some(output_tokens),
        ..Timeline::new()
    }
}

/// A healthy call that did not stream.
pub fn whole(number: u64, took_ms: f64) -> Timeline {
    Timeline { streaming: Some(false), ..failed(number, "ok", took_ms) }
}

/// An attempt that got no token.
pub fn failed(number: u64, outcome: &str, after_ms: f64) -> Timeline {
    let Timeline { request_id, start_unix_ms, backend, model, streaming, input_tokens, .. } =
        healthy(number);
    let (outcome, unanswered_ms, total_ms) = (outcome.into(), Some(after_ms), Some(after_ms));
    Timeline {
        request_id,
        start_unix_ms,
        backend,
        model,
        streaming,
        input_tokens,
        outcome,
        unanswered_ms,
        total_ms,
        ..Timeline::new()
    }
}

pub fn lines(timelines: impl IntoIterator<Item = Timeline>) -> String {
    timelines.into_iter().map(|timeline| timeline.to_json() + "\n").collect()
}

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.path().join(name), content).unwrap();
        self
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path().join(name)).unwrap_or_default()
    }

    pub fn timelines(&self, name: &str) -> Vec<Timeline> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// `tokenclock` with the words of `arguments`.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tokenclock"));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.path())
            .env_remove("OPENAI_API_KEY");
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        command
    }

    pub async fn run(&self, arguments: &str) -> Output {
        Output::of(&mut self.command(arguments)).await
    }

    /// The output of a run with `--json` that has to succeed.
    pub async fn json(&self, arguments: &str) -> Value {
        self.run(&format!("{arguments} --json")).await.succeeded().json()
    }
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub async fn of(command: &mut Command) -> Self {
        Self::wait_for(command.spawn().unwrap()).await
    }

    pub async fn wait_for(child: Child) -> Self {
        let output = child.wait_with_output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:?}"))
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    /// Line breaks and runs of spaces count as one space.
    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        let all: Vec<_> =
            self.stdout.split_whitespace().chain(self.stderr.split_whitespace()).collect();
        assert!(all.join(" ").contains(words), "no {words:?} in:\n{}{}", self.stdout, self.stderr);
        self
    }

    /// It failed with a message, not with a panic or a result.
    #[track_caller]
    pub fn refuses(&self, words: &str) -> &Self {
        assert!(matches!(self.code, Some(1 | 2)) && self.stdout.is_empty(), "{self:?}");
        self.says(words)
    }
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}
