//! Which requests are LLM calls.

use tokenclock_core::wire::Dialect::{
    Anthropic, Chat, Completions, Gemini, Ollama, Opaque, Responses, Tgi,
};
use tokenclock_core::wire::{Dialect, Endpoint};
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
        ("/model/a.b-v1%3A0/converse-stream", Opaque, Some("a.b-v1:0"), Some(true)),
        ("/model/m/invoke", Opaque, Some("m"), Some(false)),
    ];
    for (path, dialect, model, streams) in cases {
        let expected = Endpoint { dialect, model: model.map(Into::into), streams };
        assert_eq!(Endpoint::recognise("POST", path), Some(expected), "{path}");
        assert_eq!(Endpoint::recognise("GET", path), None, "{path}");
    }
}

#[test]
fn other_requests_are_not_llm_calls() {
    let paths = [
        "",
        "/",
        "/v1/embeddings",
        "/v1/messages/count_tokens",
        "/v1/threads/t/messages",
        "/autocompletions",
        "/x?to=/api/chat",
        "/jobs/7/invoke",
        "/v1/responses/r/cancel",
    ];
    for path in paths {
        assert_eq!(Endpoint::recognise("POST", path), None, "{path}");
    }
    assert_eq!(Endpoint::recognise("GET", "/v1/responses/r"), None);
}

#[test]
fn a_resumed_response_is_a_stream() {
    let endpoint = Endpoint::recognise("GET", "/v1/responses/r?starting_after=4&stream=true");
    assert_eq!(endpoint, Some(Endpoint { dialect: Responses, model: None, streams: Some(true) }));
}

#[test]
fn a_model_in_the_path_is_replaced_there() {
    let replace =
        |path, model| Endpoint::recognise("POST", path).unwrap().path_with_model(path, model);
    let gemini = replace("/v1/models/big:streamGenerateContent?alt=sse", "models/small");
    assert_eq!(gemini.unwrap(), "/v1/models/small:streamGenerateContent?alt=sse");
    assert_eq!(replace("/model/big/converse", "a/b:0?").unwrap(), "/model/a%2Fb%3A0%3F/converse");
    assert_eq!(replace("/v1/chat/completions", "small"), None);
}

#[test]
fn a_dialect_has_one_spelling() {
    for dialect in Dialect::ALL {
        assert_eq!(serde_json::to_value(dialect).unwrap(), dialect.as_str());
    }
}
