//! Reads JSON and YAML files as editors and shells save them.

pub(crate) mod json;
mod yaml;

use std::fmt::Display;
use std::io::BufRead;
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use granit_parser::ScanError;
use serde_json::Value;

use self::yaml::Scalars;
use crate::limits::{self, Limit};
use crate::text;

/// The text of a file, and which of the two languages it is in.
#[derive(Debug)]
pub struct Document {
    pub text: String,
    pub is_json: bool,
}

/// The one value in a file, or in standard input for `-`. An empty file gives `null`.
///
/// Like every public function here, it has the limits of an Envoy file.
pub fn read(path: &Path) -> anyhow::Result<Value> {
    read_within(path, &limits::ENVOY_FILE)
}

pub(crate) fn read_within(path: &Path, limit: &Limit) -> anyhow::Result<Value> {
    let values = Document::read_within(path, limit).and_then(|it| it.values_within(limit));
    values.and_then(only).with_context(|| name(path))
}

/// The value of a file that must not hold several.
pub(crate) fn only(mut values: Vec<Value>) -> anyhow::Result<Value> {
    if values.len() > 1 {
        bail!("expected one YAML document, found {}", values.len());
    }
    Ok(values.pop().unwrap_or_default())
}

/// What messages call a file.
pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

impl Document {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::read_within(path, &limits::ENVOY_FILE)
    }

    pub(crate) fn read_within(path: &Path, limit: &Limit) -> anyhow::Result<Self> {
        let extension = path.extension().and_then(|extension| extension.to_str());
        Self::from_reader(text::open(path)?, extension, limit)
    }

    pub fn new(bytes: &[u8], extension: Option<&str>) -> anyhow::Result<Self> {
        Self::from_reader(text::decode(bytes)?, extension, &limits::ENVOY_FILE)
    }

    /// YAML would accept much broken JSON, which Envoy and the filter then refuse. So what looks
    /// like JSON is held to JSON's rules, unless its extension says otherwise.
    fn from_reader(
        file: impl BufRead,
        extension: Option<&str>,
        limit: &Limit,
    ) -> anyhow::Result<Self> {
        let text = text::read_all(file, limit)?;
        let is_json = match extension.map(str::to_ascii_lowercase).as_deref() {
            Some("json") => true,
            Some("yaml" | "yml") => false,
            _ => text.trim_start().starts_with(['{', '[']),
        };
        Ok(Self { text, is_json })
    }

    /// Every value, since a YAML file may hold several. Empty ones are left out.
    pub fn values(&self) -> anyhow::Result<Vec<Value>> {
        self.values_within(&limits::ENVOY_FILE)
    }

    pub fn value(&self) -> anyhow::Result<Value> {
        only(self.values()?)
    }

    /// The value as Envoy would read it, for a file that is to be written again for Envoy.
    pub(crate) fn value_for_envoy(&self) -> anyhow::Result<Value> {
        only(self.parse(&limits::ENVOY_FILE, Scalars::Envoy)?)
    }

    pub(crate) fn values_within(&self, limit: &Limit) -> anyhow::Result<Vec<Value>> {
        self.parse(limit, Scalars::Core)
    }

    fn parse(&self, limit: &Limit, scalars: Scalars) -> anyhow::Result<Vec<Value>> {
        if self.text.trim().is_empty() {
            return Ok(Vec::new());
        }
        if self.is_json {
            json::check_size(self.text.as_bytes(), limit)?;
            let value =
                json::check_keys(&self.text).and_then(|()| serde_json::from_str(&self.text));
            return Ok(vec![
                value.map_err(|error| explain(&self.text, self.is_json, &error, error.line()))?,
            ]);
        }
        let mut values = yaml::values(&self.text, limit, scalars).map_err(|error| {
            let Some(syntax) = error.downcast_ref::<ScanError>() else { return error };
            let (line, column) = (syntax.marker().line(), syntax.marker().col() + 1);
            explain(
                &self.text,
                self.is_json,
                &format_args!("{} at line {line} column {column}", syntax.info()),
                line,
            )
        })?;
        values.retain(|value| !value.is_null());
        Ok(values)
    }
}

/// The parser's message, and the usual cause where the line or the one before shows it.
pub(crate) fn explain(
    text: &str,
    is_json: bool,
    error: &dyn Display,
    line: usize,
) -> anyhow::Error {
    let lines = text.lines().take(line.max(1));
    let (before, line) = lines.fold(("", ""), |(_, before), line| (before, line));
    let is_comment = ["//", "/*", "#"].iter().any(|mark| line.trim_start().starts_with(mark));
    let hint = if line.starts_with("```") {
        "; take out the Markdown fence"
    } else if [before, line].iter().any(|line| line.contains('\u{a0}')) {
        "; replace the no-break space there with a plain one"
    } else if is_json && (is_comment || line.contains(" // ")) {
        "; JSON has no comments"
    } else if is_json && (line.contains("NaN") || line.contains("Infinity")) {
        "; JSON has no NaN or Infinity. For no limit, leave the key out"
    } else if !is_json && line.trim_start_matches(' ').starts_with('\t') {
        "; indent with spaces, not tabs"
    } else if !is_json && line.contains(": *") {
        "; put a value that starts with * in quotes"
    } else {
        ""
    };
    anyhow!("not valid {}: {error}{hint}", if is_json { "JSON" } else { "YAML" })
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
                let wide = format!("\u{feff}{text}");
                let little = wide.encode_utf16().flat_map(u16::to_le_bytes).collect();
                let big = wide.encode_utf16().flat_map(u16::to_be_bytes).collect();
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
    fn an_alias_means_the_last_anchor_of_its_name() {
        assert_eq!(parse("- [&a 1, &a 2, &b 3, *a]"), Ok(json!([[1, 2, 3, 2]])));
    }

    #[test]
    fn only_a_plain_scalar_can_be_other_than_text() {
        let text =
            "- [1, 0x10, 1.5e3, 007, '1', !!str 1, !!binary aGk=, !!int '1', True, off, ~, '', 5s]";
        let expected =
            json!([[1, 16, 1500.0, "007", "1", "1", "aGk=", 1, true, "off", null, "", "5s"]]);
        assert_eq!(parse(text), Ok(expected));
    }

    #[test]
    fn envoy_reads_plain_scalars_in_its_own_way() {
        let file = Document::new(b"on: [yes, Off, 'no', 1.10, 010, -0x10, 09, 5s, ~]", None);
        let expected = json!({ "on": [true, false, "no", "1.10", 8, -16, "09", "5s", null] });
        assert_eq!(file.unwrap().value_for_envoy().unwrap(), expected);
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
            (b"a: 1\na: 2\n", "line 2: the key \"a\" is given twice"),
            (b"{\"a\": {\"b\": 1,\n\"b\": 2}}", "the key \"b\" is given twice at line 2"),
            (b"a: &a [*a]\n", "inside its own anchor"),
            (b"a: !secret b\n", "tag !secret is not supported"),
            (b"a: 1\n---\nb: 2\n", "found 2"),
            (b"a: {{ .Values.a }}\n", "placeholder"),
            (b"a: .inf\n", "not a finite number"),
            (b"{\"a\": 1,}", "trailing comma at line 1"),
            (b"a: 1\nb: Z\xfcrich\n", "line 2 is not UTF-8"),
            (b"a\0:\0", "save the file as UTF-8"),
            (b"\0asm\x01\0\0\0", "not UTF-8 text"),
        ] {
            let error = parse(bytes).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
