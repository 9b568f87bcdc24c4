//! examples/estate.yaml, rolled out under the official clients. `make test-sdks` runs this.

use std::collections::BTreeSet;

use anyhow::Result;
use tokenclock::envoy::document::extend;
use tokenclock::envoy::{Envoy, Spec};
use tokenclock::generate::Deployment;
use tokio::process::Command;

use super::printed;
use crate::support::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// Of five calls each. That none of them is among the enforced 5% happens once in 200 million runs.
const ROUNDS: usize = 75;

/// A server that has one model, and answers with that model's name.
async fn serving(model: &'static str) -> Result<Backend> {
    let server = Backend::start(model, healthy()).await?;
    server.play_with(move |request| {
        if request.method != "POST" || request.json()["model"] != model {
            return Script::error(404);
        }
        if request.path == "/v1/embeddings" {
            let vector = json!({"object": "embedding", "index": 0, "embedding": [0.5]});
            return Script::new()
                .json(&json!({"object": "list", "model": model, "data": [vector]}));
        }
        Script::new().role().text(model).finish()
    });
    Ok(server)
}

#[tokio::test]
#[ignore = "needs the official clients: make test-sdks"]
async fn the_right_model_of_the_estate_answers_at_each_step_of_a_rollout() -> Result<()> {
    let _seat = seats::one().await;
    let chat = [serving("chat-70b").await?, serving("chat-70b").await?];
    let code = [serving("coder-32b").await?, serving("coder-32b").await?];
    let (embed, hosted) = (serving("embed-small").await?, serving("hosted-70b").await?);
    let mut file = tokenclock::document::read(format!("{ROOT}/examples/estate.yaml").as_ref())?;
    file["backends"]["chat"]["urls"] = chat.iter().map(Backend::url).collect();
    file["backends"]["code"]["urls"] = code.iter().map(Backend::url).collect();
    file["backends"]["embed"]["url"] = json!(embed.url());
    file["backends"]["hosted"]["url"] = json!(hosted.url());
    let step = |keys: Value| {
        let mut file = file.clone();
        extend(&mut file, keys);
        Deployment::from_value(file)?.spec(Setup::TwoHops)
    };
    let free = ([127, 0, 0, 1], 0).into();
    let mut spec =
        Spec { module: None, listen: free, admin: free, ..step(json!({"mode": "observe"}))? };
    spec.launch.env.push(("HOSTED_API_KEY".into(), "key".into()));
    let mut envoy = seats::in_turn(Envoy::start(spec)).await?;

    let models = ["chat-70b", "coder-32b", "embed-small"];
    for (next, rounds, modes) in [
        (None, 4, &["observe"][..]),
        (Some(json!({"enforce_percent": 5})), ROUNDS, &["enforce", "observe"]),
        (Some(json!({})), 4, &["enforce"]),
    ] {
        if let Some(keys) = next {
            envoy.reload(step(keys)?.config).await?;
        }
        let before = envoy.timelines().len();
        let mut clients = Command::new(std::env::var("SDK_PYTHON").expect("run `make test-sdks`"));
        clients.arg(format!("{ROOT}/sdks/estate.py")).args([envoy.url(), &rounds.to_string()]);
        // The clients would otherwise take a proxy, a key or another server from the environment.
        let seen = printed(clients.env_clear().kill_on_drop(true)).await?;
        let expected = json!({
            "answers": {
                "chat-70b streamed by chat-70b": rounds,
                "chat-70b answered by chat-70b": rounds,
                "coder-32b streamed by coder-32b": rounds,
                "coder-32b answered by coder-32b": rounds,
                "embed-small answered by embed-small": rounds,
            },
            "openai_models": models,
            "anthropic_models": models,
        });
        assert_eq!(serde_json::from_str::<Value>(&seen)?, expected, "{modes:?}");
        let timelines = envoy.wait_for_timelines(before + 5 * rounds).await?;
        let used =
            BTreeSet::from_iter(timelines[before..].iter().map(|it| it.mode.as_deref().unwrap()));
        assert_eq!(Vec::from_iter(used), modes);
    }
    assert_eq!(hosted.counts().requests, 0);

    // With the chat pool down, only the product's interactive calls leave the network.
    chat.iter().for_each(|replica| replica.play(Script::error(500)));
    let client = Client::loopback()?;
    for (tenant, class, leaves) in [
        ("product", "interactive", true),
        ("product", "batch", false),
        ("research", "interactive", false),
    ] {
        let call = Call::chat().model("chat-70b").header("x-tenant", tenant);
        let call = call.header(header::CLASS, class).header(header::BUDGET, "5s");
        let reply = client.send(envoy.url(), &call).await;
        assert_eq!(reply.is_complete(), leaves, "{tenant} {class}: {reply:?}");
    }
    assert_eq!(hosted.counts().requests, 1);
    Ok(())
}
