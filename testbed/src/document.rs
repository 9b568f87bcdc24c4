//! Reads JSON and YAML files as editors and shells save them.

use std::fmt::Display;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use serde::Deserialize;
use serde_json::Value;
use serde_norway::Value as Yaml;

/// The text of a file, and which of the two languages it is in.
#[derive(Debug)]
pub struct Document {
    pub text: String,
    pub is_json: bool,
}

/// The one value in a file, or in standard input for `-`. An empty file gives `null`.
pub fn read(path: &Path) -> anyhow::Result<Value> {
    Document::read(path).and_then(|document| document.value()).with_context(|| name(path))
}

/// What messages call a file.
pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

impl Document {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        if path == Path::new("-") {
            std::io::stdin().read_to_end(&mut bytes)?;
        } else {
            bytes = std::fs::read(path)?;
        }
        Self::new(&bytes, path.extension().and_then(|extension| extension.to_str()))
    }

    /// YAML would accept much broken JSON, which Envoy and the filter then refuse. So what looks
    /// like JSON is held to JSON's rules, unless its extension says otherwise.
    pub fn new(bytes: &[u8], extension: Option<&str>) -> anyhow::Result<Self> {
        let text = decode(bytes)?;
        let is_json = match extension.map(str::to_ascii_lowercase).as_deref() {
            Some("json") => true,
            Some("yaml" | "yml") => false,
            _ => text.trim_start().starts_with(['{', '[']),
        };
        Ok(Self { text, is_json })
    }

    /// Every value, since a YAML file may hold several. Empty ones are left out.
    pub fn values(&self) -> anyhow::Result<Vec<Value>> {
        if self.text.trim().is_empty() {
            return Ok(Vec::new());
        }
        if self.is_json {
            let value = serde_json::from_str(&self.text);
            return Ok(vec![value.map_err(|error| self.explain(&error, error.line()))?]);
        }
        let mut values = Vec::new();
        for document in serde_norway::Deserializer::from_str(&self.text) {
            let yaml = Yaml::deserialize(document).map_err(|error| {
                self.explain(&error, error.location().map_or(1, |at| at.line()))
            })?;
            values.push(to_json(yaml)?);
        }
        values.retain(|value| !value.is_null());
        Ok(values)
    }

    pub fn value(&self) -> anyhow::Result<Value> {
        let mut values = self.values()?;
        if values.len() > 1 {
            bail!("expected one YAML document, found {}", values.len());
        }
        Ok(values.pop().unwrap_or_default())
    }

    /// The parser's message, and the usual cause where the line shows it.
    fn explain(&self, error: &dyn Display, line: usize) -> anyhow::Error {
        let lines: Vec<_> = self.text.lines().take(line.max(1)).collect();
        let line = lines.last().copied().unwrap_or_default();
        let is_comment = ["//", "/*", "#"].iter().any(|mark| line.trim_start().starts_with(mark));
        let hint = if line.starts_with("```") {
            "; take out the Markdown fence"
        } else if lines.iter().rev().take(2).any(|line| line.contains('\u{a0}')) {
            "; replace the no-break space there with a plain one"
        } else if self.is_json && (is_comment || line.contains(" // ")) {
            "; JSON has no comments, but YAML does"
        } else if self.is_json && (line.contains("NaN") || line.contains("Infinity")) {
            "; JSON has no NaN or Infinity. For no limit, leave the key out"
        } else if !self.is_json && line.trim_start_matches(' ').starts_with('\t') {
            "; indent with spaces, not tabs"
        } else if !self.is_json && line.contains(": *") {
            "; put a value that starts with * in quotes"
        } else {
            ""
        };
        anyhow!("not valid {}: {error}{hint}", if self.is_json { "JSON" } else { "YAML" })
    }
}

/// UTF-8, or the UTF-16 that Windows PowerShell writes for `>`.
fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    let text = match bytes {
        [0x1f, 0x8b, ..] => bail!("the file is compressed; unpack it first"),
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let good = &bytes[..error.utf8_error().valid_up_to()];
            let line = 1 + memchr::memchr_iter(b'\n', good).count();
            anyhow!("line {line} is not UTF-8; save the file as UTF-8")
        })?,
    };
    if text.contains('\0') {
        bail!("the file is not UTF-8 or UTF-16 text");
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> anyhow::Result<String> {
    let (pairs, odd) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    String::from_utf16(&units).ok().filter(|_| odd.is_empty()).context("the file is broken UTF-16")
}

fn to_json(yaml: Yaml) -> anyhow::Result<Value> {
    Ok(match yaml {
        Yaml::Number(number) if !number.is_finite() => bail!("{number} is not a finite number"),
        Yaml::Sequence(items) => items.into_iter().map(to_json).collect::<Result<_, _>>()?,
        Yaml::Mapping(entries) => mapping_to_json(entries)?,
        Yaml::Tagged(tagged) => bail!("the YAML tag {} is not supported", tagged.tag),
        scalar => serde_json::to_value(scalar)?,
    })
}

fn mapping_to_json(entries: serde_norway::Mapping) -> anyhow::Result<Value> {
    let mut object = serde_json::Map::new();
    let mut inherited = Vec::new();
    for (key, value) in entries {
        // Envoy's way to keep anchors out of the configuration proper.
        if matches!(&key, Yaml::Tagged(tagged) if tagged.tag == "ignore") {
            continue;
        }
        match (to_json(key)?, to_json(value)?) {
            (key, Value::Array(parents)) if key == "<<" => inherited = parents,
            (key, parent) if key == "<<" => inherited = vec![parent],
            (Value::String(key), value) => _ = object.insert(key, value),
            (key @ (Value::Number(_) | Value::Bool(_)), value) => {
                object.insert(key.to_string(), value);
            }
            (key, _) => bail!("{key} cannot be a key; is a template placeholder left unfilled?"),
        }
    }
    for parent in inherited {
        let Value::Object(parent) = parent else { bail!("`<<` needs a mapping, found {parent}") };
        for (key, value) in parent {
            object.entry(key).or_insert(value);
        }
    }
    Ok(object.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(bytes: impl AsRef<[u8]>) -> Result<Value, String> {
        Document::new(bytes.as_ref(), None).and_then(|d| d.value()).map_err(|e| format!("{e:#}"))
    }

    #[test]
    fn encodings_and_line_ends_give_the_same_value() {
        for plain in ["{\n\"region\": \"Zürich\"\n}\n", "# where\nregion: Zürich\n"] {
            for (mark, line_end) in [("", "\n"), ("\u{feff}", "\r\n"), ("", "\r")] {
                let text = format!("{mark}{}", plain.replace('\n', line_end));
                let little = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
                let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
                for bytes in [little, big, text.into_bytes()] {
                    assert_eq!(parse(&bytes), Ok(json!({"region": "Zürich"})), "{bytes:?}");
                }
            }
        }
    }

    #[test]
    fn yaml_anchors_merge_and_any_scalar_is_a_key() {
        let text =
            "---\n!ignore shared: [&a {x: 1, y: 1}, &b {<<: *a, z: 1}]\n7: {<<: *b, y: 2}\n---\n";
        assert_eq!(parse(text), Ok(json!({"7": {"x": 1, "y": 2, "z": 1}})));
        assert_eq!(parse("# nothing yet\n"), Ok(Value::Null));
    }

    #[test]
    fn errors_name_the_cause() {
        for (bytes, cause) in [
            (&b"a:\n\tb: 1\n"[..], "not tabs"),
            (b"model: *-mini\n", "in quotes"),
            (b"```yaml\na: 1\n```\n", "Markdown fence"),
            ("a:\u{a0}1\nb: 2\n".as_bytes(), "no-break space"),
            (b"{\n// why\n}", "no comments"),
            (b"{\"a\": Infinity}", "leave the key out"),
            (b"a: 1\na: 2\n", "duplicate entry"),
            (b"a: 1\n---\nb: 2\n", "found 2"),
            (b"a: {{ .Values.a }}\n", "placeholder"),
            (b"a: .inf\n", "not a finite number"),
            (b"{\"a\": 1,}", "trailing comma at line 1"),
            (b"a: 1\nb: Z\xfcrich\n", "line 2 is not UTF-8"),
            (b"\xff\xfea\0b", "broken UTF-16"),
            (b"\0asm\x01\0\0\0", "not UTF-8 or UTF-16 text"),
        ] {
            let error = parse(bytes).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
