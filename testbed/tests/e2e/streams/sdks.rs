//! The providers' official clients, through Envoy. `make test-sdks` installs them and runs this.

use serde::Deserialize;
use tokenclock::mock::Received;
use tokenclock_core::wire::Operation;
use tokio::process::Command;

use super::samples::{ANSWER, SAMPLES};
use crate::support::*;

const CASES: [&str; 6] = ["healthy", "stall", "mid-event", "truncated", "late", "busy"];

/// Each client's name, what it raises on an error event, and whether it retries by itself.
const CLIENTS: [(&str, &str, bool); 8] = [
    ("openai_chat", "APIError", true),
    ("openai_completions", "APIError", true),
    ("openai_responses", "APIError", true),
    ("anthropic_messages", "APIStatusError", true),
    ("google_genai", "ServerError", false),
    ("ollama_chat", "ResponseError", false),
    ("node_chat", "APIError", true),
    ("node_responses", "APIError", true),
];

#[derive(Debug, Deserialize)]
struct Seen {
    client: String,
    case: String,
    text: String,
    raised: Option<String>,
    message: Option<String>,
}

fn answer(request: &Received) -> Script {
    let dialect = Operation::recognise("POST", &request.path).expect("an LLM call").dialect;
    let sample = SAMPLES.iter().find(|sample| sample.dialect == dialect).unwrap();
    let script = Script::new().header("content-type", sample.content_type);
    let tokens = sample.without_end();
    match request.header("x-case").unwrap() {
        "healthy" => script.raw_in_pieces(sample.body, 97, ms(2)),
        "stall" => script.raw(tokens).hang(),
        "mid-event" => script.raw(&sample.body[..tokens.len() + 20]).hang(),
        "truncated" => script.raw(tokens),
        "late" => script.raw(sample.opening()).hang(),
        // It shows that the clients do retry a 504 that lacks `x-should-retry: false`.
        _ => Script::error(504).header("x-should-retry", "true").header("retry-after-ms", "1"),
    }
}

async fn run(program: &str, script: &str, url: &str) -> Vec<Seen> {
    let mut command = Command::new(program);
    command
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../sdks"))
        .arg(script)
        .arg(url)
        .args(CASES);
    // The clients would otherwise take a proxy, a key or another server from the environment.
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    let output = tokio::time::timeout(secs(300), command.kill_on_drop(true).output()).await;
    let output = output.expect("the clients hang").expect("run `make test-sdks`");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

#[tokio::test]
#[ignore = "needs the official clients: make test-sdks"]
async fn official_clients_finish_healthy_streams_and_raise_on_the_rest() {
    let python = std::env::var("SDK_PYTHON").expect("run `make test-sdks`");
    let late = json!({"name": "late", "match": {"headers": {"x-case": "late"}}, "deadlines": {"total": "2200ms"}});
    let busy = json!({"name": "busy", "match": {"headers": {"x-case": "busy"}}, "retry": {"max_attempts": 1}});
    let config = json!({"routing": {"signals": []}, "rules": [late, busy]});
    let rig = Scenario::new(healthy()).config(config).alone().start().await;
    rig.a.play_with(answer);
    rig.b.play_with(answer);
    let url = rig.envoy.url();
    let (python, node) =
        tokio::join!(run(&python, "clients.py", url), run("node", "clients.mjs", url));
    assert_eq!(python.len() + node.len(), CLIENTS.len() * CASES.len());

    let requests = [rig.a.requests(), rig.b.requests()].concat();
    for seen in python.iter().chain(&node) {
        println!("{seen:?}");
        let (_, raises, retries) = CLIENTS.iter().find(|(name, ..)| *name == seen.client).unwrap();
        let is_own = |it: &&Received| {
            (it.header("x-client"), it.header("x-case")) == (Some(&seen.client), Some(&seen.case))
        };
        let sent = requests.iter().filter(is_own).count();
        assert_eq!(sent, if seen.case == "busy" && *retries { 3 } else { 1 }, "{seen:?}");

        let (text, raised) = (seen.text.as_str(), seen.raised.as_deref());
        let names =
            |reason: Outcome| seen.message.as_ref().is_some_and(|it| it.contains(reason.as_str()));
        let is_right = match seen.case.as_str() {
            "healthy" => (text, raised) == (ANSWER, None),
            "stall" | "mid-event" => {
                (text, raised) == (ANSWER, Some(raises)) && names(Outcome::StallTimeout)
            }
            "truncated" => (text, raised) == (ANSWER, Some(raises)) && names(Outcome::Truncated),
            "late" => text.is_empty() && names(Outcome::FirstTokenTimeout),
            _ => text.is_empty() && raised.is_some(),
        };
        assert!(is_right, "{seen:?}");
    }
}
