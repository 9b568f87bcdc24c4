//! The mock backends, as a plain HTTP client sees them.

mod continuing;
mod engine;
mod gpu;
mod scripted;

use std::time::{Duration, Instant};

use serde_json::{Value, json};

fn chat(stream: bool) -> Value {
    json!({ "model": "mock", "stream": stream, "messages": [{ "role": "user", "content": "Hi" }] })
}

fn clients() -> [reqwest::Client; 2] {
    let builder = tokenclock::http::loopback_builder;
    [builder().build().unwrap(), builder().http2_prior_knowledge().build().unwrap()]
}

async fn post(url: &str, body: &Value) -> reqwest::Result<reqwest::Response> {
    clients()[0].post(format!("{url}/v1/chat/completions")).json(body).send().await
}

/// The body, and whether it ended cleanly.
async fn read(mut response: reqwest::Response) -> (String, bool) {
    let mut body = Vec::new();
    let clean = loop {
        match response.chunk().await {
            Ok(Some(chunk)) => body.extend(chunk),
            end => break end.is_ok(),
        }
    };
    (String::from_utf8(body).unwrap(), clean)
}

fn events(body: &str) -> Vec<Value> {
    let data = body.lines().filter_map(|line| line.strip_prefix("data: "));
    data.filter(|&data| data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect()
}

fn content(body: &str) -> String {
    events(body)
        .iter()
        .filter_map(|event| event["choices"][0]["delta"]["content"].as_str())
        .collect()
}

async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let start = Instant::now();
    (work.await, start.elapsed())
}
