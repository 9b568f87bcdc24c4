//! Which requests are LLM calls.

use tokenclock_core::wire::Api::{
    Anthropic, Bedrock, Chat, Cohere, Completions, Gemini, Interactions, Ollama, Responses, Tgi,
};
use tokenclock_core::wire::{Api, Operation};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

#[test]
fn paths_match_under_any_prefix() {
    let vertex = "/v1/projects/p/locations/l/publishers/anthropic/models/c@1:streamRawPredict";
    let cases = [
        ("/v1/chat/completions", Chat, None, None),
        ("/team/a/chat/completions/?x=/responses", Chat, None, None),
        ("/openai/deployments/d/chat/completions?api-version=1", Chat, Some("d"), None),
        ("/v1/completions", Completions, None, None),
        ("/v1/responses", Responses, None, None),
        ("/anthropic/v1/messages?beta=true", Anthropic, None, None),
        (vertex, Anthropic, Some("c@1"), None),
        ("/v1beta/models/g-2.5:streamGenerateContent?alt=sse", Gemini, Some("g-2.5"), Some(true)),
        ("/v1/models/g%3AgenerateContent", Gemini, Some("g"), Some(false)),
        ("/v1/tunedModels/t:streamGenerateContent", Gemini, None, Some(true)),
        ("/api/chat", Ollama, None, None),
        ("/ollama/api/generate", Ollama, None, None),
        ("/generate_stream", Tgi, None, Some(true)),
        ("/model/a.b-v1%3A0/converse-stream", Bedrock, Some("a.b-v1:0"), Some(true)),
        ("/model/m/invoke", Bedrock, Some("m"), Some(false)),
        ("/model/arn%3Aa%2Fb/invoke-with-response-stream", Bedrock, Some("arn:a/b"), Some(true)),
        ("/v2/chat", Cohere, None, None),
        ("/v1beta/interactions", Interactions, None, None),
    ];
    for (path, dialect, model, streams) in cases {
        let found = Operation::recognise("POST", path).expect(path);
        assert_eq!(
            (found.dialect, found.model.as_deref(), found.streams),
            (dialect, model, streams)
        );
        assert_eq!(Operation::recognise("GET", path), None, "{path}");
    }
}

#[test]
fn other_requests_are_not_llm_calls() {
    let paths = [
        "",
        "/",
        "/v1/embeddings",
        "/v1/messages/count_tokens",
        "/v1/projects/p/locations/l/publishers/anthropic/models/count-tokens:rawPredict",
        "/v1/responses/input_tokens",
        "/v1/models/g:countTokens",
        "/model/m/count-tokens",
        "/v1/threads/t/messages",
        "/autocompletions",
        "/x?to=/api/chat",
        "/jobs/7/invoke",
        "/v1/responses/r/cancel",
    ];
    for path in paths {
        assert_eq!(Operation::recognise("POST", path), None, "{path}");
    }
    assert_eq!(Operation::recognise("GET", "/v1/responses/r"), None);
}

#[test]
fn a_resumed_response_is_a_stream() {
    let resumed = |path| Operation::recognise("GET", path).map(|it| (it.dialect, it.streams));
    assert_eq!(
        resumed("/v1/responses/r?starting_after=4&stream=true"),
        Some((Responses, Some(true)))
    );
    assert_eq!(resumed("/responses/resp_1?stream=true"), Some((Responses, Some(true))));
    assert_eq!(resumed("/v1beta/interactions/i?stream=true"), Some((Interactions, Some(true))));
    assert_eq!(resumed("/surveys/responses/42?stream=true"), None);
}

#[test]
fn a_model_in_the_path_is_replaced_there() {
    let replace =
        |path, model| Operation::recognise("POST", path).unwrap().path_with_model(path, model);
    let gemini = replace("/v1/models/big:streamGenerateContent?alt=sse", "models/small");
    assert_eq!(gemini.unwrap(), "/v1/models/small:streamGenerateContent?alt=sse");
    assert_eq!(replace("/model/big/converse", "a/b:0?").unwrap(), "/model/a%2Fb%3A0%3F/converse");
    assert_eq!(replace("/v1/chat/completions", "small"), None);
}

#[test]
fn a_dialect_has_one_spelling() {
    for dialect in Api::ALL {
        assert_eq!(serde_json::to_value(dialect).unwrap(), dialect.as_str());
    }
}
