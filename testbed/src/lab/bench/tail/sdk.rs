//! A client that retries as the official OpenAI SDKs do.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::workload::{Arrival, PATIENCE};
use crate::lab::client::{Client, Ending, Reply};

const MAX_RETRIES: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    InBudget,
    Late,
    Failed,
    Hung,
    /// A short answer that the client took for a whole one.
    Truncated,
}

/// One call as its user saw it, across the client's retries.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Seen {
    pub at_s: f64,
    pub fate: Fate,
    pub first_token_s: Option<f64>,
    /// A failed stream's last gap lasts until the failure.
    pub longest_gap_s: Option<f64>,
}

pub async fn call(client: &Client, url: &str, arrival: &Arrival) -> Seen {
    let began = Instant::now();
    let mut rng = fastrand::Rng::with_seed(arrival.seed);
    let mut retries = 0;
    loop {
        let spent = began.elapsed();
        let call = arrival.call.clone().leave_after(PATIENCE.saturating_sub(spent));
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
    let fate = match reply.ending {
        Ending::Complete if reply.tokens < arrival.output_tokens => Fate::Truncated,
        Ending::Complete if spent + reply.total <= arrival.budget => Fate::InBudget,
        Ending::Complete => Fate::Late,
        Ending::SilentCut => Fate::Truncated,
        Ending::Left => Fate::Hung,
        _ => Fate::Failed,
    };
    let last_gap = reply.arrivals.last().map(|last| reply.total - last.at);
    Seen {
        at_s: arrival.at.as_secs_f64(),
        fate,
        first_token_s: reply.first_token.map(|first| (spent + first).as_secs_f64()),
        longest_gap_s: reply.gaps.longest().max(last_gap).map(|gap| gap.as_secs_f64()),
    }
}
