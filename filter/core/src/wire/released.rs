//! The first release's forms of [`Api`] and [`Operation`]. Other crates match and build them
//! exhaustively, so they cannot grow. New code uses the newer types.

use serde::{Deserialize, Serialize};

use super::dialects::Api;
use super::errors::Failure;
use super::operation::Operation;

/// The API that a call speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    /// OpenAI chat completions.
    Chat,
    /// OpenAI's older text completions.
    Completions,
    /// OpenAI Responses.
    Responses,
    /// Anthropic Messages.
    Anthropic,
    /// Google Gemini.
    Gemini,
    /// Ollama's own API.
    Ollama,
    /// Hugging Face Text Generation Inference.
    Tgi,
    /// Any other LLM API: its streams are timed by their bytes.
    Opaque,
}

impl Dialect {
    pub const ALL: &[Self] = &[
        Self::Chat,
        Self::Completions,
        Self::Responses,
        Self::Anthropic,
        Self::Gemini,
        Self::Ollama,
        Self::Tgi,
        Self::Opaque,
    ];

    const fn api(self) -> Api {
        match self {
            Self::Chat => Api::Chat,
            Self::Completions => Api::Completions,
            Self::Responses => Api::Responses,
            Self::Anthropic => Api::Anthropic,
            Self::Gemini => Api::Gemini,
            Self::Ollama => Api::Ollama,
            Self::Tgi => Api::Tgi,
            Self::Opaque => Api::Opaque,
        }
    }

    pub const fn as_str(self) -> &'static str {
        self.api().as_str()
    }

    /// See [`Api::error_body`].
    pub fn error_body(self, failure: &Failure<'_>) -> Vec<u8> {
        self.api().error_body(failure)
    }
}

impl core::fmt::Display for Dialect {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.pad(self.as_str())
    }
}

impl From<Dialect> for Api {
    fn from(dialect: Dialect) -> Self {
        dialect.api()
    }
}

/// An [`Operation`] whose path is trusted, and in which every newer API is opaque.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub dialect: Dialect,
    pub model: Option<String>,
    pub streams: Option<bool>,
}

impl Endpoint {
    /// See [`Operation::of`].
    pub fn of(dialect: Dialect) -> Self {
        Self { dialect, model: None, streams: None }
    }

    /// See [`Operation::recognise`].
    pub fn recognise(method: &str, path: &str) -> Option<Self> {
        let Operation { dialect, model, streams, .. } = Operation::recognise(method, path)?;
        let known = Dialect::ALL.iter().find(|known| known.api() == dialect);
        Some(Self { dialect: known.copied().unwrap_or(Dialect::Opaque), model, streams })
    }

    /// See [`Operation::path_with_model`].
    pub fn path_with_model(&self, path: &str, model: &str) -> Option<String> {
        Operation::from(self).path_with_model(path, model)
    }
}

impl From<&Endpoint> for Operation {
    fn from(endpoint: &Endpoint) -> Self {
        let mut operation = Self::of(endpoint.dialect.api());
        (operation.model, operation.streams) = (endpoint.model.clone(), endpoint.streams);
        operation
    }
}
