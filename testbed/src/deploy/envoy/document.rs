//! Configuration with comments in it.
//!
//! A document is a JSON value in which a key that starts with `#` holds a comment on the keys after
//! it. So each reason is written once, beside its setting, and reaches the files that users read.

use std::fmt::Write;

use serde_json::{Map, Value};

const COMMENT_WIDTH: usize = 100;

/// Sets the keys of `extra` in `target`. A key set to `null` is removed.
pub fn extend(target: &mut Value, extra: Value) {
    if let (Some(target), Value::Object(extra)) = (target.as_object_mut(), extra) {
        for (key, value) in extra {
            match value {
                Value::Null => target.shift_remove(&key),
                value => target.insert(key, value),
            };
        }
    }
}

/// The document as a program should read it.
pub fn without_comments(document: &Value) -> Value {
    match document {
        Value::Object(map) => {
            let settings = map.iter().filter(|(key, _)| !key.starts_with('#'));
            settings.map(|(key, value)| (key.clone(), without_comments(value))).collect()
        }
        Value::Array(items) => items.iter().map(without_comments).collect(),
        scalar => scalar.clone(),
    }
}

/// The document as a person should read it.
pub fn to_yaml(document: &Value) -> String {
    let mut out = String::new();
    write_value(&mut out, document, 0);
    out.trim_start().to_owned()
}

/// Writes what follows a key's colon.
fn write_value(out: &mut String, value: &Value, indent: usize) {
    match value {
        Value::Object(map) if map.keys().any(|key| !key.starts_with('#')) => {
            out.push('\n');
            write_map(out, map, indent, false);
        }
        Value::Object(_) => out.push_str(" {}\n"),
        Value::Array(items) if items.iter().any(|item| item.is_object() || item.is_array()) => {
            out.push('\n');
            items.iter().for_each(|item| write_item(out, item, indent.max(2)));
        }
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(scalar).collect();
            let _ = writeln!(out, " [{}]", items.join(", "));
        }
        Value::String(text) if is_block(text) => {
            out.push_str(" |\n");
            for line in text.lines() {
                let _ = writeln!(out, "{:indent$}{line}", "");
            }
        }
        other => {
            let _ = writeln!(out, " {}", scalar(other));
        }
    }
}

/// Writes a list item whose content starts in column `indent`.
fn write_item(out: &mut String, item: &Value, indent: usize) {
    match item {
        Value::Object(map) if map.keys().any(|key| !key.starts_with('#')) => {
            write_map(out, map, indent, true)
        }
        other => {
            let _ = write!(out, "{:>1$}", "-", indent - 1);
            write_value(out, other, indent + 2);
        }
    }
}

fn write_map(out: &mut String, map: &Map<String, Value>, indent: usize, mut needs_dash: bool) {
    for (key, value) in map {
        let margin = if needs_dash { indent - 2 } else { indent };
        if key.starts_with('#') {
            write_comment(out, value.as_str().unwrap_or_default(), margin);
            continue;
        }
        let dash = if std::mem::take(&mut needs_dash) { "- " } else { "" };
        let _ = write!(out, "{:margin$}{dash}{}:", "", scalar(&key.as_str().into()));
        write_value(out, value, indent + 2);
    }
}

fn write_comment(out: &mut String, text: &str, indent: usize) {
    let margin = format!("{:indent$}#", "");
    for paragraph in text.lines() {
        let mut line = margin.clone();
        for word in paragraph.split(' ') {
            if line.len() + word.len() >= COMMENT_WIDTH && line != margin {
                let _ = writeln!(out, "{}", std::mem::replace(&mut line, margin.clone()));
            }
            let _ = write!(line, " {word}");
        }
        let _ = writeln!(out, "{}", line.trim_end());
    }
}

/// Whether a literal block gives back exactly this text.
fn is_block(text: &str) -> bool {
    text.lines().count() > 1
        && text.ends_with('\n')
        && !text.ends_with("\n\n")
        && !text.starts_with(char::is_whitespace)
        && text.chars().all(|c| c == '\n' || !c.is_control())
}

/// Envoy and Kubernetes read YAML 1.1, where `on` and `no` are booleans, so quoting errs on the safe side.
fn scalar(value: &Value) -> String {
    const KEYWORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_word = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "_./-".contains(c))
            && !KEYWORDS.contains(&text.to_lowercase().as_str())
    };
    let is_duration =
        |text: &str| humantime::parse_duration(text).is_ok() && text.ends_with(['s', 'm', 'h']);
    match value.as_str() {
        Some(text) if is_word(text) || (is_duration(text) && text.trim() == text) => {
            text.to_owned()
        }
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn yaml_reads_back_as_the_same_values() {
        let document = json!({
            "#": "A comment: with\n\nparagraphs",
            "@type": "a.b/c",
            "scalars": ["on", "1.5", "0s", "a: b", "", "%X%\n", "#x", null, true, 2, 0.5],
            "items": [{ "#": "First", "a": { "b": [] }, "c": {} }, [{ "d": 1 }], "e", { "#": "Only" }],
            "block": "{\n  \"a\": 1\n}\n",
            "not_a_block": " a\nb",
        });
        let read: Value = serde_norway::from_str(&to_yaml(&document)).unwrap();
        assert_eq!(read, without_comments(&document));
    }

    #[test]
    fn comments_stand_above_their_setting() {
        let document =
            json!({ "routes": [{ "#": "Why", "name": "no", "# t": "Off", "timeout": "0s" }] });
        assert_eq!(to_yaml(&document), "routes:\n# Why\n- name: \"no\"\n  # Off\n  timeout: 0s\n");
    }
}
