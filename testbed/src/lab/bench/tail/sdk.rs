//! A client that retries as the official OpenAI SDKs do.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::workload::{Arrival, LONGEST_SILENCE, PATIENCE};
use crate::lab::client::{Client, Ending, Reply};

const MAX_RETRIES: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    InBudget,
    Late,
    Failed,
    Hung,
    /// A short or wrong answer that the client took for a whole one.
    Truncated,
}

/// One call as its user saw it, across the client's retries.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Seen {
    pub at_s: f64,
    pub fate: Fate,
    pub first_token_s: Option<f64>,
    /// A failed stream's last gap lasts until the failure.
    pub longest_gap_s: Option<f64>,
}

impl Seen {
    /// A call that got the right answer, with these times.
    pub fn answered(
        arrival: &Arrival,
        first_token: Duration,
        gap: Duration,
        total: Duration,
    ) -> Self {
        let in_budget = first_token <= arrival.first_token_budget()
            && gap <= LONGEST_SILENCE
            && total <= arrival.budget();
        Self {
            at_s: arrival.at.as_secs_f64(),
            fate: if in_budget { Fate::InBudget } else { Fate::Late },
            first_token_s: Some(first_token.as_secs_f64()),
            longest_gap_s: Some(gap.as_secs_f64()),
        }
    }
}

pub async fn call(client: &Client, url: &str, arrival: &Arrival) -> Seen {
    let began = Instant::now();
    let mut rng = fastrand::Rng::with_seed(arrival.prompt.digest);
    let mut retries = 0;
    loop {
        let spent = began.elapsed();
        let call = arrival.call().leave_after((arrival.budget() + PATIENCE).saturating_sub(spent));
        let reply = client.send(url, &call).await;
        if retries == MAX_RETRIES || !should_retry(&reply) {
            return seen(arrival, spent, &reply);
        }
        let backoff = Duration::from_millis(500 << retries).mul_f64(1.0 - rng.f64() / 4.0);
        sleep(retry_after(&reply).unwrap_or(backoff)).await;
        retries += 1;
    }
}

fn should_retry(reply: &Reply) -> bool {
    match (&reply.ending, reply.header("x-should-retry")) {
        (Ending::NoResponse(_), _) | (Ending::HttpError(_), Some("true")) => true,
        (Ending::HttpError(_), Some("false")) => false,
        (Ending::HttpError(_), _) => matches!(reply.status, Some(408 | 409 | 429 | 500..)),
        _ => false,
    }
}

fn retry_after(reply: &Reply) -> Option<Duration> {
    let number = |name| reply.header(name)?.parse::<f64>().ok();
    let seconds = number("retry-after-ms").map(|ms| ms / 1e3).or_else(|| number("retry-after"))?;
    (seconds > 0.0 && seconds <= 60.0).then(|| Duration::from_secs_f64(seconds))
}

fn seen(arrival: &Arrival, spent: Duration, reply: &Reply) -> Seen {
    let first_token = reply.first_token.map(|first| spent + first);
    let last_gap = reply.arrivals.last().map(|last| reply.total - last.at);
    let gap = reply.gaps.longest().max(last_gap);
    let fate = match (&reply.ending, first_token.zip(gap)) {
        (Ending::Complete, Some((first, gap)))
            if is_right(&content(&reply.text()), &arrival.answer) =>
        {
            return Seen::answered(arrival, first, gap, spent + reply.total);
        }
        (Ending::Complete | Ending::SilentCut, _) => {
            let (got, wanted) = (content(&reply.text()), &arrival.answer);
            let same = got.bytes().zip(wanted.bytes()).take_while(|(got, wanted)| got == wanted);
            let (at, same, got, wanted) = (arrival.at, same.count(), got.len(), wanted.len());
            eprintln!(
                "The call at {at:.1?} got {got} bytes for {wanted}, of which the first {same} are right"
            );
            Fate::Truncated
        }
        (Ending::Left, _) => Fate::Hung,
        _ => Fate::Failed,
    };
    Seen {
        at_s: arrival.at.as_secs_f64(),
        fate,
        first_token_s: first_token.map(|first| first.as_secs_f64()),
        longest_gap_s: gap.map(|gap| gap.as_secs_f64()),
    }
}

/// A proxy that continues an answer lowers its cap by its own count of tokens, which may differ from
/// the GPU's. So the end may be off by a few words.
fn is_right(got: &str, wanted: &str) -> bool {
    let rest = got.strip_prefix(wanted).or(wanted.strip_prefix(got));
    rest.is_some_and(|rest| rest.split_whitespace().count() <= 3)
}

/// The text that an SDK would put together from a stream.
fn content(stream: &str) -> String {
    let events = stream.lines().filter_map(|line| line.strip_prefix("data:"));
    let chunks = events.filter_map(|data| serde_json::from_str::<Value>(data).ok());
    let text = |chunk: Value| chunk["choices"][0]["delta"]["content"].as_str().map(String::from);
    chunks.filter_map(text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lab::bench::tail::workload;
    use crate::lab::mock::gpu::{Fault, Gpu, Profile};
    use crate::lab::mock::ms;

    #[test]
    fn only_the_last_three_words_may_be_missing_or_extra() {
        let answers = ["a b c d e", "a b", "a b c d e f g h", "a", "a c d e", "a b c d e f g h i"];
        assert_eq!(
            answers.map(|got| is_right(got, "a b c d e")),
            [true, true, true, false, false, false]
        );
    }

    #[tokio::test]
    async fn only_the_right_text_counts_and_only_a_call_with_no_stream_is_sent_again() {
        let arrival = &workload::arrivals(7, false, None).unwrap()[0];
        for (seed, fault, fate, requests) in [
            (7, Fault::None, Fate::InBudget, 1),
            (8, Fault::None, Fate::Truncated, 1),
            (7, Fault::Truncate(3), Fate::Truncated, 1),
            (7, Fault::Reset(3), Fate::Failed, 1),
            (7, Fault::Status(400), Fate::Failed, 1),
            (7, Fault::Status(503), Fate::Failed, 3),
        ] {
            let gpu = Gpu::start(Profile { token_gap: ms(1), seed, ..Profile::vllm() }).await;
            let gpu = gpu.unwrap();
            gpu.set_fault(fault);
            let seen = call(&Client::loopback().unwrap(), &gpu.url(), arrival).await;
            assert_eq!((seen.fate, gpu.stats().requests), (fate, requests), "{fault:?}");
        }
    }
}
