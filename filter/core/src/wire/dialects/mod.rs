//! The APIs that tokenclock understands. Each is one file that fills in a [`Spec`].

use super::endpoint::Route;
use super::errors::Failure;
use super::event::Event;
use super::request::Found;
use super::shape::Shape;
use serde::{Deserialize, Serialize};

mod anthropic;
mod chat;
mod completions;
mod gemini;
mod ollama;
mod opaque;
mod responses;
mod tgi;

macro_rules! dialects {
    ($($(#[$doc:meta])* $variant:ident = $module:ident,)+) => {
        /// The API that a call speaks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(rename_all = "lowercase")]
        pub enum Dialect {
            $($(#[$doc])* $variant,)+
        }

        impl Dialect {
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
    /// Any other LLM API: its streams are timed by their bytes.
    Opaque = opaque,
}

impl Dialect {
    /// The JSON body of an HTTP error that the dialect's clients understand.
    pub fn error_body(self, failure: &Failure<'_>) -> Vec<u8> {
        (self.spec().error_body)(failure).into_bytes()
    }
}

impl core::fmt::Display for Dialect {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Clone, Copy)]
pub struct Spec {
    pub routes: &'static [Route],
    pub request: &'static Shape<Found>,
    pub model_in_body: bool,
    pub streams_by_default: bool,
    /// The key under which an output cap is added, and the object that holds it.
    pub cap: Option<&'static str>,
    pub cap_parent: Option<&'static str>,
    pub zero_cap_is_unlimited: bool,
    /// The shape of an event, and of a whole response.
    pub event: &'static Shape<Event>,
    pub error_body: fn(&Failure<'_>) -> String,
    /// Makes a server-sent event of an error body, given the next sequence number.
    pub error_event: fn(&str, &Failure<'_>, u64) -> String,
}
