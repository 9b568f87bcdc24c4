//! The simulated server's paths: the OpenAI API, and `/mock/…` to control it.

use std::str::FromStr;
use std::sync::Arc;

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{HeaderValue, RETRY_AFTER};
use hyper::{Request, Response, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::answer::{Answer, Task};
use super::words::{Words, collect_text};
use super::{Fault, Flavor, Shared};
use crate::lab::mock::openai::{self, Options};
use crate::lab::mock::prefill::{self, OnPrefill};
use crate::lab::mock::server::{Body, Reply, full, json_reply, reply};

const LARGEST_BODY: usize = 64 << 20;

pub(super) async fn serve(shared: Arc<Shared>, request: Request<Incoming>) -> Reply {
    let (head, body) = request.into_parts();
    let Ok(body) = Limited::new(body, LARGEST_BODY).collect().await else {
        return Ok(refuse(413, "The request body was cut short, or is over 64 MiB."));
    };
    let body = body.to_bytes();
    let ok = |body: Value| json_reply(StatusCode::OK, &body);
    let is_vllm = shared.profile.flavor == Flavor::Vllm;
    Ok(match (head.method.as_str(), head.uri.path()) {
        ("POST", path @ ("/v1/chat/completions" | "/v1/completions")) => {
            return generate(shared, path, &body).await;
        }
        ("GET", "/mock/stats") => ok(json!(shared.stats())),
        ("POST" | "PUT", "/mock/fault") => set(&body, |faults| shared.set_faults(faults)),
        ("POST" | "PUT", "/mock/competitors") => set(&body, |load| shared.set_competitors(load)),
        ("POST" | "PUT", "/mock/on-prefill") => set(&body, |how| shared.set_on_prefill(how)),
        ("POST", "/mock/restart") => {
            shared.restart_asked.notify_one();
            ok(json!({ "ok": true }))
        }
        _ if shared.is_loading() => error(&openai::loading_error()),
        ("GET", "/health") => ok(json!({ "status": "ok" })),
        ("GET", "/version") if is_vllm => ok(json!({ "version": "0.0.0+mock" })),
        ("GET", "/metrics") if is_vllm => metrics(&shared),
        ("GET", "/v1/models") => {
            let model = json!({
                "id": shared.profile.model,
                "object": "model",
                "created": 0,
                "owned_by": "tokenclock",
                "max_model_len": shared.profile.context_tokens,
            });
            ok(json!({ "object": "list", "data": [model] }))
        }
        (method, path) => {
            refuse(404, &format!("There is no {method} {path}. The API is under /v1."))
        }
    })
}

/// The gauges of vLLM by which routers balance its load.
fn metrics(shared: &Shared) -> Response<Body> {
    let (stats, model) = (shared.stats(), json!(shared.profile.model));
    let gauges = [("running", stats.running), ("waiting", stats.queued)].map(|(state, count)| {
        let name = format!("vllm:num_requests_{state}");
        format!("# TYPE {name} gauge\n{name}{{engine=\"0\",model_name={model}}} {count}.0\n")
    });
    reply(StatusCode::OK, HeaderValue::from_static("text/plain"), full(gauges.concat()))
}

fn set<T: FromStr<Err = anyhow::Error>>(body: &[u8], apply: impl FnOnce(T)) -> Response<Body> {
    match String::from_utf8_lossy(body).parse().map(apply) {
        Ok(()) => json_reply(StatusCode::OK, &json!({ "ok": true })),
        Err(problem) => refuse(400, &problem.to_string()),
    }
}

#[derive(Deserialize)]
struct Generation {
    #[serde(flatten)]
    options: Options,
    #[serde(alias = "prompt")]
    messages: Value,
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
}

async fn generate(shared: Arc<Shared>, path: &str, body: &[u8]) -> Reply {
    let fault = shared.with(|state, _| {
        state.requests += 1;
        if state.rng.f64() < state.faults.share { state.faults.fault } else { Fault::None }
    });
    if shared.is_loading() {
        return Ok(error(&openai::loading_error()));
    }
    let generation: Generation = match serde_json::from_slice(body) {
        Ok(generation) => generation,
        Err(problem) => {
            return Ok(refuse(400, &format!("The request body is not valid: {problem}")));
        }
    };
    let (profile, options) = (&shared.profile, &generation.options);
    let other_model = options.model.as_ref().filter(|&model| *model != profile.model);
    if let (Some(model), Flavor::Vllm) = (other_model, profile.flavor) {
        let known = &profile.model;
        return Ok(refuse(
            404,
            &format!("The model `{model}` does not exist. Valid aliases: {known}."),
        ));
    }
    if options.output_cap() == Some(0) {
        return Ok(refuse(400, "max_tokens must be at least 1."));
    }
    let (on_prefill, by_mark) =
        shared.with(|state, _| (state.on_prefill, state.accepts_prefix_mark));
    let task = match generation.task(profile.seed, on_prefill, by_mark) {
        Ok(task) => task,
        Err(body) => return Ok(error(&body)),
    };
    if task.prompt.tokens >= profile.context_tokens {
        return Ok(error(&openai::context_length_error(profile.context_tokens)));
    }
    let admitted = shared.with(|state, now| state.rate_limit.as_mut().map(|it| it.admit(now)));
    if let Some(Err(seconds)) = admitted {
        return Ok(throttle(seconds));
    }
    match fault {
        Fault::Silent => std::future::pending().await,
        Fault::Status(429) => Ok(throttle(1)),
        Fault::Status(status) => Ok(error(&openai::status_error(status))),
        _ => Answer::new(shared, path, generation.options, task, fault).respond().await,
    }
}

impl Generation {
    /// Like vLLM, it goes on from a last assistant message only if both flags say so. With
    /// `by_mark`, `prefix: true` on the message will do as well.
    fn task(&self, seed: u64, on_prefill: OnPrefill, by_mark: bool) -> Result<Task, Value> {
        let goes_on = self.continue_final_message == Some(true);
        if goes_on && self.add_generation_prompt != Some(false) {
            let message = "continue_final_message needs add_generation_prompt to be false.";
            return Err(openai::error(400, "BadRequestError", message));
        }
        let last = self.messages.as_array().and_then(|all| all.last());
        let goes_on = goes_on || (by_mark && last.is_some_and(|last| last["prefix"] == true));
        let mut text = String::new();
        collect_text(&self.messages, &mut text);
        let (mut answer_at, mut echo) = (text.len(), None);
        match (prefill::last_reply(&self.messages), on_prefill) {
            (Some(_), OnPrefill::Refuse) => return Err(prefill::refusal()),
            (Some(reply), OnPrefill::Continue | OnPrefill::Echo) if goes_on => {
                answer_at -= reply.len();
                echo = (on_prefill == OnPrefill::Echo).then(|| reply.to_owned());
            }
            _ if self.messages.is_string() => answer_at = Words::find_answer(seed, &text),
            _ => {}
        }
        let (prompt, words) = Words::after(seed, &text, answer_at);
        Ok(Task { prompt, words, echo })
    }
}

fn throttle(seconds: u64) -> Response<Body> {
    let mut response = error(&openai::status_error(429));
    response.headers_mut().insert(RETRY_AFTER, seconds.into());
    response
}

fn refuse(status: u16, message: &str) -> Response<Body> {
    let kind = if status == 404 { "NotFoundError" } else { "BadRequestError" };
    error(&openai::error(status, kind, message))
}

/// Replies with an error body, under the status that it names.
fn error(body: &Value) -> Response<Body> {
    let code = body["error"]["code"].as_u64().and_then(|code| u16::try_from(code).ok());
    let status = code.and_then(|code| StatusCode::from_u16(code).ok());
    json_reply(status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), body)
}
