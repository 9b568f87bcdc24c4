//! Plays a script as one response. hyper drops the player when the peer leaves.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};

use super::openai::{self, Options, TokenKind, Writer};
use super::record::{End, OpenRequest, Received};
use super::script::{Event, Script, Step};
use super::server::{EVENT_STREAM, FLUSH, JSON, Reply, Reset, full, reply};

pub async fn play(script: Script, name: Arc<str>, request: &Received, open: OpenRequest) -> Reply {
    let id = format!("{name}-{:014x}", request.number);
    let script = script.for_request(&id, request);
    // A body that makes no sense still gets the script, as a stream.
    let options = serde_json::from_slice::<Options>(&request.body).ok();
    let has_events = script.steps.iter().any(|step| matches!(step, Step::Event(_)));
    let whole = has_events && options.as_ref().is_some_and(|options| !options.streams());
    let options = options.unwrap_or_default();
    let model = options.model.as_deref().unwrap_or("mock");
    let mut player = Player {
        steps: script.steps,
        index: 0,
        repeats: 0,
        arrived: request.arrived.into(),
        writer: Writer::new(&request.path, &id, model, !whole),
        name,
        wants_usage: options.wants_usage(),
        input_tokens: request.body.len() as u64 / 4,
        output_tokens: 0,
        content_tokens: 0,
        in_tool_call: false,
        whole_text: whole.then(String::new),
        open,
    };
    let mut response = if whole {
        reply(script.status, JSON, full(player.whole().await?))
    } else {
        let first = player.next().await.transpose()?;
        let rest =
            stream::unfold(player, |mut player| async { Some((player.next().await?, player)) });
        let frames = stream::iter(first.map(Ok)).chain(rest).filter(|frame| {
            let data = frame.as_ref().ok().and_then(Frame::data_ref);
            std::future::ready(!data.is_some_and(Bytes::is_empty))
        });
        reply(script.status, EVENT_STREAM, BodyExt::boxed_unsync(StreamBody::new(frames)))
    };
    response.headers_mut().extend(script.headers);
    Ok(response)
}

struct Player {
    steps: Arc<Vec<Step>>,
    index: usize,
    /// How often the step at `index` has sent something.
    repeats: usize,
    arrived: Instant,
    writer: Writer,
    name: Arc<str>,
    wants_usage: bool,
    input_tokens: u64,
    output_tokens: u64,
    content_tokens: u64,
    in_tool_call: bool,
    /// The content so far, when the answer does not stream.
    whole_text: Option<String>,
    open: OpenRequest,
}

impl Player {
    async fn whole(&mut self) -> Result<String, Reset> {
        while self.next().await.transpose()?.is_some() {}
        let text = self.whole_text.take().unwrap_or_default();
        Ok(self.writer.whole(&text, "stop", &self.figures()))
    }

    /// Runs steps up to the next one that sends. An empty frame stands for the headers alone.
    async fn next(&mut self) -> Option<Result<Frame<Bytes>, Reset>> {
        let steps = self.steps.clone();
        let mut frame = None;
        while let (Some(step), None) = (steps.get(self.index), &frame) {
            let mut again = false;
            match step {
                Step::Wait(duration) => pause(*duration).await,
                Step::Until(offset) => sleep_until(self.arrived + *offset).await,
                Step::Hang => std::future::pending().await,
                Step::Reset => {
                    sleep(FLUSH).await;
                    self.open.end(End::Reset);
                    return Some(Err(Reset));
                }
                Step::Headers => frame = Some(Frame::data(Bytes::new())),
                Step::Raw(bytes) => frame = Some(Frame::data(bytes.clone())),
                Step::Trailers(trailers) => frame = Some(Frame::trailers(trailers.clone())),
                Step::Repeat { bytes, gap } => {
                    self.between_repeats(&[*gap]).await;
                    frame = Some(Frame::data(bytes.clone()));
                    again = true;
                }
                Step::Event(event) => {
                    if let Event::Tokens { count, gaps, .. } = event {
                        self.between_repeats(gaps).await;
                        again = self.repeats + 1 < *count;
                    }
                    frame = Some(Frame::data(self.write(event).into()));
                }
            }
            (self.index, self.repeats) =
                if again { (self.index, self.repeats + 1) } else { (self.index + 1, 0) };
        }
        // hyper does not ask for the end of a body whose length it knows.
        if self.index == steps.len() {
            self.open.end(End::Completed);
        }
        frame.map(Ok)
    }

    async fn between_repeats(&mut self, gaps: &[Duration]) {
        if let Some(sent) = self.repeats.checked_sub(1) {
            pause(gaps[sent % gaps.len()]).await;
        }
    }

    fn write(&mut self, event: &Event) -> String {
        match event {
            Event::Role => self.writer.role(),
            Event::Tokens { kind: TokenKind::Content, .. } => {
                let text = format!("{}{} ", self.name, self.content_tokens);
                self.content(&text)
            }
            Event::Tokens { kind, .. } => {
                self.output_tokens += 1;
                self.writer.token(*kind, &format!("x{} ", self.repeats))
            }
            Event::Text(text) => self.content(text),
            Event::ToolCall(name) => {
                self.in_tool_call = true;
                self.writer.tool_call(name)
            }
            Event::FinishReason(reason) => self.writer.finish(reason),
            Event::Usage(usage) => self.writer.figures(&json!({ "usage": usage })),
            Event::Finish => {
                let mut end =
                    self.writer.finish(if self.in_tool_call { "tool_calls" } else { "stop" });
                if self.wants_usage {
                    end += &self.writer.figures(&self.figures());
                }
                end + openai::DONE
            }
        }
    }

    fn content(&mut self, text: &str) -> String {
        self.output_tokens += 1;
        self.content_tokens += 1;
        if let Some(whole) = &mut self.whole_text {
            whole.push_str(text);
        }
        self.writer.token(TokenKind::Content, text)
    }

    fn figures(&self) -> serde_json::Value {
        json!({ "usage": openai::usage(self.input_tokens, self.output_tokens, 0) })
    }
}

/// tokio rounds even an empty sleep up to a millisecond, which would spread out a burst.
async fn pause(duration: Duration) {
    if duration.is_zero() { tokio::task::consume_budget().await } else { sleep(duration).await }
}
