//! Embeddings, reranking, token counts, compaction and the list of models follow the rules for chat.

use reqwest::Method;

use super::*;

fn answer() -> Value {
    json!({"object": "list", "data": [], "input_tokens": 7})
}

/// Each call's path, body and `task`, for a model.
fn calls(model: &str) -> Vec<(String, Value, &'static str)> {
    let input = json!({"input": "Hello", "model": model});
    let ranking = json!({"query": "Hello", "documents": ["Hi"], "model": model});
    let messages = json!({"messages": [{"role": "user", "content": "Hello"}], "model": model});
    let contents = json!({"contents": [{"parts": [{"text": "Hello"}]}]});
    vec![
        ("/v1/embeddings".into(), input.clone(), "embeddings"),
        ("/api/embed".into(), input.clone(), "embeddings"),
        (format!("/v1beta/models/{model}:embedContent"), json!({"content": {}}), "embeddings"),
        ("/v1/rerank".into(), ranking.clone(), "rerank"),
        ("/v2/rerank".into(), ranking, "rerank"),
        ("/tokenize".into(), messages.clone(), "token_count"),
        ("/v1/messages/count_tokens".into(), messages, "token_count"),
        ("/v1/responses/input_tokens".into(), input.clone(), "token_count"),
        (format!("/v1beta/models/{model}:countTokens"), contents, "token_count"),
        (format!("/model/{model}/count-tokens"), json!({"input": {}}), "token_count"),
        ("/v1/responses/compact".into(), input, "compaction"),
    ]
}

/// Sends each call for `coder`, and checks that `b` gets it for `coder-32b` with no other change.
async fn assert_b_serves_each(rig: &Rig) {
    for ((path, body, _), (new_path, new_body, _)) in calls("coder").iter().zip(calls("coder-32b"))
    {
        let reply = rig.call(&post(path, body)).await;

        assert_eq!((reply.status, reply.json()), (Some(200), answer()), "{path}: {reply:?}");
        let got = last_request(&rig.b);
        assert_eq!((got.json(), got.path), (new_body, new_path));
    }
}

fn renaming_b() -> Value {
    json!({"backends": {"b": {"model": "coder-32b"}}, "max_output_tokens": 100})
}

#[tokio::test]
async fn each_is_routed_by_its_model_and_renamed() {
    for (setup, mode) in
        [(Setup::Held, "enforce"), (Setup::TwoHops, "enforce"), (Setup::TwoHops, "observe")]
    {
        let mut file = coder_on_b(renaming_b());
        file["mode"] = json!(mode);
        let scenario = generated(Script::error(404), file).b(Script::new().json(&answer()));
        let rig = scenario.setup(setup).start().await;

        assert_b_serves_each(&rig).await;

        let calls = calls("coder");
        for (timeline, (path, _, task)) in rig.timelines(calls.len()).await.iter().zip(&calls) {
            let got = (timeline.task.as_deref(), &*timeline.outcome);
            assert_eq!(got, (Some(*task), "ok"), "{path}");
        }
    }
}

#[tokio::test]
async fn each_fails_over() {
    let mut file = renaming_b();
    file["rules"] = json!([{"match": {"model": "coder"}, "routing": {"signals": []}}]);
    let rig = generated(Script::error(500), file).b(Script::new().json(&answer())).start().await;

    assert_b_serves_each(&rig).await;

    assert_eq!(rig.a.counts().requests, calls("coder").len());
}

#[tokio::test]
async fn embeddings_that_no_rule_names_do_not_get_the_chat_models_name() {
    let file = coder_on_b(json!({"backends": {"a": {"model": "chat-70b"}}}));
    let rig = generated(Script::new().json(&answer()), file).start().await;

    for (path, body, task) in calls("other") {
        assert_eq!(rig.call(&post(&path, &body)).await.json(), answer(), "{path}");

        let got = last_request(&rig.a);
        let is_renamed = format!("{} {}", got.path, got.json()).contains("chat-70b");
        assert_eq!(is_renamed, !["embeddings", "rerank"].contains(&task), "{path}");
    }
}

#[tokio::test]
async fn every_model_is_listed() {
    for (setup, mode) in [(Setup::Held, "enforce"), (Setup::TwoHops, "observe")] {
        let file = coder_on_b(json!({"mode": mode, "backends": {"a": {"model": "chat-70b"}}}));
        let rig = generated(Script::error(404), file).setup(setup).start().await;
        let get = async |path| -> Value {
            let response = rig.request(Method::GET, path).send().await.unwrap();
            response.error_for_status().unwrap().json().await.unwrap()
        };

        let list = get("/v1/models?limit=20").await;

        let ids: Vec<_> = list["data"].as_array().unwrap().iter().map(|it| &it["id"]).collect();
        assert_eq!(ids, ["chat-70b", "coder"]);
        assert_eq!(get("/v1/models/coder").await, list["data"][1]);
        assert_eq!(rig.a.counts().requests, 0);
    }
}
