//! What is wrong with a configuration, and where.

use core::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    /// The key, such as `rules[0].deadlines.stall`. Empty for the document as a whole.
    pub path: String,
    pub message: String,
}

impl ConfigError {
    pub(super) fn new(path: impl Into<String>, message: impl Into<String>) -> Self {
        Self { path: path.into(), message: message.into() }
    }

    pub(super) fn from_json(path: String, error: &serde_json::Error) -> Self {
        let text = error.to_string();
        if !error.is_data() {
            return Self::new("", format!("not valid JSON: {text}"));
        }
        // The path says where. A line number would mislead, as proxies rewrite the JSON.
        let text = text.rsplit_once(" at line ").map_or(text.as_str(), |(text, _)| text);
        Self::new(path.trim_matches('.'), reword(text))
    }
}

/// Puts serde's messages into the words of the manual, and suggests a spelling.
fn reword(text: &str) -> String {
    let mut quoted = text.split('`').skip(1).step_by(2);
    let kind = match text.split(" `").next() {
        Some("unknown field") => "key",
        Some("unknown variant") => "value",
        Some("duplicate field") => {
            return format!("the key `{}` is given twice", quoted.next().unwrap_or(""));
        }
        Some("missing field") => return format!("needs the key `{}`", quoted.next().unwrap_or("")),
        _ => {
            return text
                .replace("invalid type: ", "found ")
                .replace("a sequence", "a list")
                .replace("found sequence", "found a list");
        }
    };
    unknown(kind, quoted.next().unwrap_or(""), &quoted.collect::<Vec<_>>())
}

/// Says that `word` is none of `known`, and which of them was probably meant.
pub(super) fn unknown(kind: &str, word: &str, known: &[&str]) -> String {
    let bare = |word: &str| word.replace(['_', '-'], "").to_ascii_lowercase();
    let typed = bare(word);
    let nearest = known
        .iter()
        .map(|name| (strsim::osa_distance(&typed, &bare(name)), name))
        .filter(|(distance, name)| *distance <= name.len() / 3 || typed.starts_with(&bare(name)))
        .min();
    match nearest {
        Some((_, name)) => format!("unknown {kind} `{word}`; did you mean `{name}`?"),
        None => format!("unknown {kind} `{word}`; expected one of: {}", known.join(", ")),
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.path.is_empty() {
            f.write_str(&self.message)
        } else {
            write!(f, "{}: {}", self.path, self.message)
        }
    }
}

impl std::error::Error for ConfigError {}
