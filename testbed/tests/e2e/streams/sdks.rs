//! The providers' official clients, through Envoy. `make test-sdks` installs them and runs this.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenclock::mock::Received;
use tokenclock_core::wire::{Api, Operation};
use tokio::process::Command;

use super::samples::{ANSWER, SAMPLES};
use super::{frames, signature};
use crate::support::*;

const CASES: [&str; 6] = ["healthy", "stall", "mid-event", "truncated", "late", "busy"];

/// Each client's name, what it raises on an error event, and whether it retries by itself.
const CLIENTS: [(&str, &str, bool); 12] = [
    ("openai_chat", "APIError", true),
    ("openai_completions", "APIError", true),
    ("openai_responses", "APIError", true),
    ("anthropic_messages", "APIStatusError", true),
    ("google_genai", "ServerError", false),
    ("google_interactions", "YieldedError", false),
    ("bedrock_converse", "EventStreamError", false),
    ("bedrock_invoke", "EventStreamError", false),
    ("anthropic_bedrock", "APIStatusError", true),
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

/// A sample answer: its content type, its opening, all but its end, and the whole of it.
fn sample(dialect: Api, path: &str) -> (&'static str, [Vec<u8>; 3]) {
    if let Some(it) = SAMPLES.iter().find(|sample| sample.dialect == dialect) {
        return (it.content_type, [it.opening(), it.without_end(), it.body].map(Vec::from));
    }
    let it = if path.ends_with("/converse-stream") { frames::converse() } else { frames::invoke() };
    (frames::CONTENT_TYPE, [it.opening.clone(), it.without_end(), it.body()])
}

fn answer(request: &Received) -> Script {
    let dialect = Operation::recognise("POST", &request.path).expect("an LLM call").dialect;
    if dialect == Api::Bedrock && !signature::is_valid(request) {
        let refusal = json!({"message": "The signature does not match"});
        return Script::new().status(403).json(&refusal);
    }
    let (content_type, [opening, tokens, body]) = sample(dialect, &request.path);
    let script = Script::new().header("content-type", content_type);
    match request.header("x-case").unwrap() {
        "healthy" => script.raw_in_pieces(body, 97, ms(2)),
        "stall" => script.raw(tokens).hang(),
        "mid-event" => script.raw(body[..tokens.len() + 20].to_vec()).hang(),
        "truncated" => script.raw(tokens),
        "late" => script.raw(opening).hang(),
        // It shows that the clients do retry a 504 that lacks `x-should-retry: false`.
        _ => Script::error(504).header("x-should-retry", "true").header("retry-after-ms", "1"),
    }
}

/// Runs a program of `sdks/`, and reads the lines of JSON that it prints.
pub async fn run<T: DeserializeOwned>(program: &str, arguments: &[&str]) -> Vec<T> {
    let mut command = Command::new(program);
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../sdks")).args(arguments);
    // The clients would otherwise take a proxy, a key or another server from the environment.
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("AWS_EC2_METADATA_DISABLED", "true");
    let output = tokio::time::timeout(secs(300), command.kill_on_drop(true).output()).await;
    let output = output.expect("the clients hang").expect("run `make test-sdks`");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

#[tokio::test]
#[ignore = "needs the official clients: make test-sdks"]
async fn official_clients_finish_healthy_streams_and_raise_on_the_rest() {
    let python = std::env::var("SDK_PYTHON").expect("run `make test-sdks`");
    // Running out of `total` always gives a 504 with `x-should-retry: false`, and no second attempt.
    let late = json!({"name": "late", "match": {"headers": {"x-case": "late"}}, "deadlines": {"first_token": "2s", "total": "2s"}});
    let busy = json!({"name": "busy", "match": {"headers": {"x-case": "busy"}}, "retry": {"max_attempts": 1}});
    let config = json!({"routing": {"signals": []}, "rules": [late, busy]});
    let rig = Scenario::new(healthy()).config(config).alone().start().await;
    rig.a.play_with(answer);
    rig.b.play_with(answer);
    let url = rig.envoy.url();
    let backend = rig.a.url();
    let for_python =
        [&["clients.py", url, backend.trim_start_matches("http://")][..], &CASES].concat();
    let for_node = [&["clients.mjs", url][..], &CASES].concat();
    let (python, node): (Vec<Seen>, Vec<Seen>) =
        tokio::join!(run(&python, &for_python), run("node", &for_node));
    assert_eq!(python.len() + node.len(), CLIENTS.len() * CASES.len());

    let requests = [rig.a.requests(), rig.b.requests()].concat();
    // The mock would notice the change that the filter makes to calls that are not signed.
    let is_signed = |it: &&Received| it.header("x-client") == Some("anthropic_bedrock");
    let mut changed = requests.iter().find(is_signed).unwrap().clone();
    changed.headers.insert("accept-encoding", "identity".parse().unwrap());
    assert!(!signature::is_valid(&changed));

    python.iter().chain(&node).for_each(|seen| println!("{seen:?}"));
    for seen in python.iter().chain(&node) {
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
            "late" => text.is_empty() && names(Outcome::TotalTimeout),
            _ => text.is_empty() && raised.is_some(),
        };
        assert!(is_right, "{seen:?}");
    }
}
