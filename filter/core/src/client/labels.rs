//! The headers that every response carries: who served it, and where its time went.

use core::time::Duration;

use crate::attempt::life::Attempt;
use crate::names::header;
use crate::time::{Instant, to_ms};

pub struct Labels<'a> {
    pub(super) backend: Option<&'a str>,
    attempts: u32,
    stages: [(&'static str, Option<Duration>); 3],
}

impl<'a> Labels<'a> {
    /// For the attempt of a call that arrived at `since`.
    pub fn new(attempt: &Attempt, backend: Option<&'a str>, since: Instant, now: Instant) -> Self {
        let dispatched = attempt.placement().map(|placement| placement.dispatched);
        let first_token = attempt.answer().and_then(|answer| answer.times().first_token);
        let stages = [
            ("earlier_attempts", (attempt.number() > 1).then(|| attempt.arrived() - since)),
            ("queue", Some(dispatched.unwrap_or(now) - attempt.arrived())),
            ("first_token", first_token.zip(dispatched).map(|(token, sent)| token - sent)),
        ];
        Self { backend, attempts: attempt.number(), stages }
    }

    pub fn headers(&self) -> Vec<(&'static str, String)> {
        // `format!` would double what this costs, on the way to every first token.
        let (mut timing, mut digits) = (String::with_capacity(64), itoa::Buffer::new());
        for (name, span) in &self.stages {
            let Some(span) = span else { continue };
            let tenths = (to_ms(*span) * 10.0) as u64;
            timing += if timing.is_empty() { "" } else { ", " };
            timing = timing + name + ";dur=" + digits.format(tenths / 10) + ".";
            timing += digits.format(tenths % 10);
        }
        let mut headers = Vec::with_capacity(3);
        if let Some(name) = self.backend {
            headers.push((header::BACKEND, name.into()));
        }
        headers.push((header::ATTEMPTS, digits.format(u64::from(self.attempts)).into()));
        headers.push(("server-timing", timing));
        headers
    }
}
