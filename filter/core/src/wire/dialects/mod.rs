//! The APIs that tokenclock understands. Each is one file that fills in a [`Spec`].

use super::errors::Failure;
use super::event::Event;
use super::operation::Route;
use super::request::RequestFields;
use super::shape::Shape;
use serde::{Deserialize, Serialize};

mod anthropic;
pub mod bedrock;
mod chat;
mod cohere;
mod completions;
mod gemini;
mod interactions;
mod ollama;
mod opaque;
mod responses;
mod tgi;

macro_rules! dialects {
    ($($(#[$doc:meta])* $variant:ident = $module:ident,)+) => {
        /// The API that a call speaks: its dialect.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum Api {
            $($(#[$doc])* $variant,)+
        }

        impl Api {
            /// In the order in which their paths are tried.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($module),)+
                }
            }

            pub(super) fn spec(self) -> &'static Spec {
                match self {
                    $(Self::$variant => &$module::SPEC,)+
                }
            }
        }
    };
}

dialects! {
    /// OpenAI chat completions.
    Chat = chat,
    /// OpenAI's older text completions.
    Completions = completions,
    /// OpenAI Responses.
    Responses = responses,
    /// Anthropic Messages.
    Anthropic = anthropic,
    /// Google Gemini.
    Gemini = gemini,
    /// Ollama's own API.
    Ollama = ollama,
    /// Hugging Face Text Generation Inference.
    Tgi = tgi,
    /// Amazon Bedrock: Converse and InvokeModel.
    Bedrock = bedrock,
    /// Cohere's chat API, version 2.
    Cohere = cohere,
    /// Gemini's Interactions API.
    Interactions = interactions,
    /// Any other LLM API: its streams are timed by their bytes.
    Opaque = opaque,
}

impl Api {
    pub(crate) fn keeps_state(self) -> bool {
        self.spec().keeps_state
    }

    /// The JSON body of an HTTP error that the dialect's clients understand.
    pub fn error_body(self, failure: &Failure<'_>) -> Vec<u8> {
        (self.spec().error_body)(failure).into_bytes()
    }
}

impl core::fmt::Display for Api {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.pad(self.as_str())
    }
}

/// How a dialect limits the length of an answer.
#[derive(Clone, Copy)]
pub struct CapRules {
    /// The key under which a cap is added, and the object that holds it if the body does not.
    pub key: Option<&'static str>,
    pub parent: Option<&'static str>,
    pub zero_is_unlimited: bool,
    /// The cap that servers apply to a request that has none.
    pub default: Option<u64>,
    /// Servers refuse a lower cap.
    pub least: u64,
}

impl CapRules {
    const NEVER_ADDED: Self =
        Self { key: None, parent: None, zero_is_unlimited: false, default: None, least: 0 };

    const fn named(key: &'static str) -> Self {
        Self { key: Some(key), ..Self::NEVER_ADDED }
    }
}

/// All that is particular to one dialect.
#[derive(Clone, Copy)]
pub struct Spec {
    pub routes: &'static [Route],
    pub request: &'static Shape<RequestFields>,
    pub model_in_body: bool,
    pub streams_by_default: bool,
    /// A call may refer to what an earlier one has left on its backend.
    pub keeps_state: bool,
    pub cap: CapRules,
    /// The shape of an event, and of a whole response.
    pub event: &'static Shape<Event>,
    pub error_body: fn(&Failure<'_>) -> String,
    /// Makes a server-sent event of an error body, given the next sequence number.
    pub error_event: fn(&str, &Failure<'_>, u64) -> String,
}
