//! What the probe asks.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Deserializer, Value, json};

use crate::diagnose::report::format;
use crate::{document, limits, text};

/// Each takes most of a kilobyte, however short it is.
const MOST_PROMPTS: usize = 250_000;
/// It asks for more than the probe will read, so that every answer is as long as allowed.
pub const USUAL: &str =
    "Write a long story about a lighthouse keeper, with at least ten paragraphs.";
/// Each is one token in the common vocabularies, and with its space four bytes.
const WORDS: [&str; 24] = [
    "air", "art", "bed", "box", "car", "cat", "cup", "day", "dog", "egg", "eye", "fox", "hat",
    "ice", "key", "law", "map", "oil", "pen", "red", "sea", "sky", "sun", "tea",
];

pub enum Prompts {
    /// Lists of messages, used in turn.
    Listed(Vec<Value>),
    /// Input sizes in tokens, used in turn, so that a drift in load does not look like a slope.
    Sweep(Vec<u64>),
}

impl Prompts {
    pub fn one(text: &str) -> Self {
        Self::Listed(vec![user(text)])
    }

    /// Reads one prompt from each line of text, or from each JSON value.
    pub fn read(path: &Path) -> Result<Self> {
        let extension =
            path.extension().and_then(|extension| extension.to_str()).map(str::to_ascii_lowercase);
        let extension = extension.as_deref().unwrap_or_default();
        let table = matches!(extension, "csv" | "tsv" | "xlsx" | "parquet");
        ensure!(!table, "it is a table; save its prompts one to a line, or as JSON Lines");
        let text = text::read_all(text::open(path)?, &limits::PROMPTS)?;
        let prompts = parse(&text, matches!(extension, "json" | "jsonl" | "ndjson"))?;
        ensure!(!prompts.is_empty(), "it holds no prompt");
        Ok(Self::Listed(prompts))
    }

    /// The messages of request number `index`, and their size in tokens if it was chosen.
    pub fn get(&self, index: usize) -> (Value, Option<u64>) {
        match self {
            Self::Listed(prompts) => (prompts[index % prompts.len()].clone(), None),
            Self::Sweep(sizes) => {
                let tokens = sizes[index % sizes.len()];
                // New words each time, or the server's prefix cache would skip the prefill.
                let words = (USUAL.len() as u64 / 4..tokens.max(USUAL.len() as u64 / 4 + 8))
                    .map(|_| WORDS[fastrand::usize(..WORDS.len())]);
                (user(&format!("{}\n{USUAL}", words.collect::<Vec<_>>().join(" "))), Some(tokens))
            }
        }
    }
}

fn user(text: &str) -> Value {
    json!([{ "role": "user", "content": text }])
}

fn parse(text: &str, named_json: bool) -> Result<Vec<Value>> {
    // A line of text may start with a bracket too, as in "[INST]" or "{name}", but not with a quote
    // after it.
    let start = text.trim_start();
    let looks_like_json = start.starts_with(['{', '['])
        && start.trim_start_matches(['{', '[', ' ', '\t', '\r', '\n']).starts_with('"');
    if !named_json && !looks_like_json {
        let lines = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
        check_count(lines.clone().take(MOST_PROMPTS + 1).count())?;
        return Ok(lines.map(user).collect());
    }
    document::json::check_size(text.as_bytes(), &limits::PROMPTS)?;
    let mut prompts = Vec::new();
    for value in Deserializer::from_str(text).into_iter() {
        let values =
            match value.map_err(|error| document::explain(text, true, &error, error.line()))? {
                Value::Array(items) if !is_conversation(&items) => items,
                value => vec![value],
            };
        check_count(prompts.len() + values.len())?;
        for value in values {
            prompts
                .push(messages(&value).with_context(|| format!("prompt {}", prompts.len() + 1))?);
        }
    }
    Ok(prompts)
}

fn check_count(prompts: usize) -> Result<()> {
    let most = MOST_PROMPTS as u64;
    ensure!(
        prompts <= MOST_PROMPTS,
        "over {}, the limit for one file",
        format::counted(most, "prompt")
    );
    Ok(())
}

fn is_conversation(items: &[Value]) -> bool {
    !items.is_empty() && items.iter().all(|item| item["role"].is_string())
}

fn messages(value: &Value) -> Result<Value> {
    match value {
        Value::String(text) if text.trim().is_empty() => bail!("it is empty"),
        Value::String(text) => Ok(user(text)),
        Value::Array(items) if is_conversation(items) => Ok(value.clone()),
        // `body` is where OpenAI's batch files keep the request.
        _ => match ["messages", "prompt", "text", "body"]
            .into_iter()
            .map(|key| &value[key])
            .find(|inner| !inner.is_null())
        {
            Some(inner) => messages(inner),
            None => bail!(
                "expected a string, or an object with \"prompt\" or with \"messages\" that each \
                 have a \"role\""
            ),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_may_be_text_or_any_usual_json() {
        let conversation = r#"[{"role": "user", "content": "b"}]"#;
        for text in [
            "a\r\n\r\n b \r".to_owned(),
            r#"["a", {"prompt": "b"}]"#.to_owned(),
            format!("{{\"text\": \"a\"}}\n{{\"messages\": {conversation}}}\n"),
            format!("{{\"prompt\": \"a\"}}\n{{\"body\": {{\"messages\": {conversation}}}}}"),
        ] {
            assert_eq!(parse(&text, false).unwrap(), [user("a"), user("b")], "{text}");
        }
        assert_eq!(parse("[INST] a\n{name}", false).unwrap(), [user("[INST] a"), user("{name}")]);
    }

    #[test]
    fn a_bad_prompt_is_named() {
        let error = |text| format!("{:#}", parse(text, false).unwrap_err());
        assert!(
            error("{\"prompt\": \"a\"}\n{\"question\": \"b\"}").starts_with("prompt 2: expected")
        );
        assert!(error("{\"prompt\": \"a\"}\n{\"prompt\": ").contains("line 2"));
        assert!(error("{\"prompt\": \"a\"}\n```").contains("Markdown fence"));
    }
}
