//! Turns one job's tokens into a response. Dropping the answer cancels the job.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::StatusCode;
use hyper::body::Frame;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::engine::milliseconds;
use super::words::Words;
use super::{Fault, Flavor, JobId, Prompt, Shared, Token};
use crate::lab::mock::ms;
use crate::lab::mock::openai::{self, Options, TokenKind, Writer};
use crate::lab::mock::script::COMMENT;
use crate::lab::mock::server::{EVENT_STREAM, FLUSH, JSON, Reply, Reset, full, reply};

/// What a request has asked the model to go on from.
pub(super) struct Task {
    pub prompt: Prompt,
    pub words: Words,
    /// A prefill that is sent back before the first token.
    pub echo: Option<String>,
}

pub(super) struct Answer {
    shared: Arc<Shared>,
    job: Option<(JobId, mpsc::UnboundedReceiver<Token>)>,
    options: Options,
    writer: Writer,
    fault: Fault,
    /// Nothing if the prefill is the whole answer. The one token that ends it then has no text.
    words: Option<Words>,
    echo: Option<String>,
    finish_reason: &'static str,
    input_tokens: u32,
    sent: u32,
    over: bool,
}

impl Answer {
    pub fn new(
        shared: Arc<Shared>,
        path: &str,
        options: Options,
        Task { prompt, words, echo }: Task,
        fault: Fault,
    ) -> Self {
        let profile = &shared.profile;
        let natural = words.left().max(1);
        let words = (words.left() > 0 || options.output_cap().is_some()).then_some(words);
        let input_tokens = prompt.tokens;
        let length =
            options.output_cap().unwrap_or(natural).min(profile.context_tokens - input_tokens);
        let finish_reason =
            if options.output_cap().is_none() && length == natural { "stop" } else { "length" };
        let reaches_gpu = !matches!(fault, Fault::KeepAlive | Fault::ErrorEvent);
        let (id, job) = shared.change(|state, now| {
            let job = reaches_gpu.then(|| {
                let (sender, tokens) = mpsc::unbounded_channel();
                let job = state.engine.submit(now, prompt, length);
                state.readers.insert(job, sender);
                (job, tokens)
            });
            (format!("{:016x}", state.rng.u64(..)), job)
        });
        let writer = Writer::new(path, &id, &profile.model, options.streams());
        Self {
            shared,
            job,
            options,
            writer,
            fault,
            words,
            echo,
            finish_reason,
            input_tokens,
            sent: 0,
            over: false,
        }
    }

    pub async fn respond(mut self) -> Reply {
        if !self.options.streams() {
            return self.whole().await;
        }
        let first = match self.shared.profile.flavor {
            Flavor::Vllm => None,
            Flavor::LlamaCpp => self.events().await.transpose()?,
        };
        let rest =
            stream::unfold(self, |mut answer| async { Some((answer.events().await?, answer)) });
        let frames =
            stream::iter(first.map(Ok)).chain(rest).map_ok(|text| Frame::data(Bytes::from(text)));
        Ok(reply(StatusCode::OK, EVENT_STREAM, StreamBody::new(frames).boxed_unsync()))
    }

    async fn whole(mut self) -> Reply {
        if self.fault == Fault::ErrorEvent {
            let body = openai::status_error(503).to_string();
            return Ok(reply(StatusCode::OK, JSON, full(body)));
        }
        let mut text = self.echo.take().unwrap_or_default();
        loop {
            // A body that is sent whole has no clean place to stop, so a truncation is a reset.
            let (word, token) = self.token().await.ok_or(Reset)??;
            text += word;
            if token.last {
                let body =
                    self.writer.whole(&text, self.finish_reason, &self.figures(&token, true));
                return Ok(reply(StatusCode::OK, JSON, full(body)));
            }
        }
    }

    /// The next write of a stream.
    async fn events(&mut self) -> Option<Result<String, Reset>> {
        if self.over {
            return None;
        }
        let mut events = if self.sent == 0 { self.writer.role() } else { String::new() };
        match self.fault {
            Fault::ErrorEvent => {
                self.over = true;
                return Some(Ok(openai::event(&openai::status_error(503))));
            }
            Fault::KeepAlive => {
                sleep(ms(100)).await;
                self.sent = 1;
                return Some(Ok(events + COMMENT));
            }
            _ => {}
        }
        Some(self.token().await?.map(|(word, token)| {
            if let Some(echo) = self.echo.take() {
                events += &self.writer.token(TokenKind::Content, &echo);
            }
            events += &self.writer.token(TokenKind::Content, word);
            if token.last {
                self.over = true;
                events += &self.ending(&token);
            }
            events
        }))
    }

    /// The next token, unless the fault strikes first.
    async fn token(&mut self) -> Option<Result<(&'static str, Token), Reset>> {
        if let Fault::Stall(after) | Fault::Reset(after) | Fault::Truncate(after) = self.fault
            && self.sent == after
        {
            self.cancel();
        }
        let Some((_, tokens)) = &mut self.job else {
            return match self.fault {
                Fault::Truncate(_) => None,
                Fault::Reset(_) => Some(sleep(FLUSH).map(|()| Err(Reset)).await),
                _ => std::future::pending().await,
            };
        };
        // Only a restart closes the channel.
        let token = tokens.recv().await.ok_or(Reset);
        self.sent += 1;
        Some(token.map(|token| (self.words.as_mut().map_or("", Words::next), token)))
    }

    fn ending(&self, last: &Token) -> String {
        let figures = self.figures(last, self.options.wants_usage());
        let reason = self.finish_reason;
        let events = if self.options.wants_usage() {
            self.writer.finish(reason) + &self.writer.figures(&figures)
        } else {
            self.writer.finish_with(reason, &figures)
        };
        events + openai::DONE
    }

    fn figures(&self, last: &Token, with_usage: bool) -> Value {
        let (input, cached) = (self.input_tokens, last.cached_tokens);
        let prefill_ms = milliseconds(last.prefill_time);
        let mut figures = json!({});
        if with_usage {
            figures["usage"] = openai::usage(input.into(), self.sent.into(), cached.into());
        }
        match (self.shared.profile.flavor, self.shared.profile.reports_prefill) {
            (Flavor::LlamaCpp, true) => {
                figures["timings"] = json!({
                    "cache_n": cached,
                    "prompt_n": input - cached,
                    "prompt_ms": prefill_ms,
                    "predicted_n": self.sent,
                });
            }
            (Flavor::Vllm, true) if with_usage => {
                let queue_ms = milliseconds(last.queue_time);
                figures["metrics"] =
                    json!({ "time_to_first_token_ms": prefill_ms, "queue_time_ms": queue_ms });
            }
            _ => {}
        }
        figures
    }

    fn cancel(&mut self) {
        if let Some((job, _)) = self.job.take() {
            self.shared.change(|state, _| {
                state.readers.remove(&job);
                state.engine.cancel(job);
            });
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.cancel();
    }
}
