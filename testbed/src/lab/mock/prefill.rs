//! What a mock does when a request ends with the beginning of its answer.

use std::str::FromStr;

use clap::ValueEnum;
use serde_json::Value;

use super::openai;

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum OnPrefill {
    /// Goes on from it
    #[default]
    Continue,
    /// Sends it back in one event, and then goes on
    Echo,
    /// Starts a new turn
    Ignore,
    /// Answers 400
    Refuse,
}

impl FromStr for OnPrefill {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        <Self as ValueEnum>::from_str(text.trim(), false)
            .map_err(|_| anyhow::anyhow!("expected continue, echo, ignore or refuse"))
    }
}

/// The text of the last message, if that is the assistant's.
pub fn last_reply(messages: &Value) -> Option<&str> {
    let last = messages.as_array()?.last()?;
    if last["role"] == "assistant" { last["content"].as_str() } else { None }
}

pub fn refusal() -> Value {
    openai::error(400, "BadRequestError", "The conversation must end with a user message.")
}
