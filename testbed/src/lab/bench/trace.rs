//! A trace of calls in the format of Mooncake's: a line of JSON for each, with sizes and no text.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::limits::TRACE;
use crate::text;

const BLOCK_TOKENS: usize = 512;
/// Mooncake's times come in steps of this length, so each step's calls are spread over it.
const STEP_MS: u64 = 3000;
/// The mock GPU's context.
const MOST_TOKENS: usize = 1 << 17;

#[derive(Clone, Debug, Deserialize)]
pub struct Line {
    /// In milliseconds.
    pub timestamp: f64,
    pub input_length: usize,
    pub output_length: u32,
    /// One for each block of the prompt. Equal leading ids stand for a shared prefix.
    pub hash_ids: Vec<u64>,
}

#[derive(Debug)]
pub struct Trace {
    /// The earliest first.
    pub lines: Vec<Line>,
    pub block_tokens: usize,
}

impl Trace {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&text::read_all(text::open(path)?, &TRACE)?);
        read().with_context(|| format!("cannot read the trace {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let numbered = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        let lines = numbered
            .map(|(number, line)| Line::parse(line).with_context(|| format!("line {number}")));
        let mut lines = lines.collect::<Result<Vec<_>>>()?;
        ensure!(!lines.is_empty(), "it has no calls");
        let mut rng = fastrand::Rng::with_seed(1);
        for line in &mut lines {
            line.timestamp += rng.u64(..STEP_MS) as f64;
        }
        lines.sort_by(|one, other| one.timestamp.total_cmp(&other.timestamp));
        Ok(Self { lines, block_tokens: BLOCK_TOKENS })
    }

    /// Text for each block of a prompt, of four bytes a token.
    pub fn blocks(&self, line: &Line) -> Vec<String> {
        let block = |(place, id): (usize, &u64)| {
            let bytes = 4 * (line.input_length - place * self.block_tokens).min(self.block_tokens);
            let mut text = format!("{id:07} ").repeat(bytes.div_ceil(8));
            text.truncate(bytes);
            text
        };
        line.hash_ids.iter().enumerate().map(block).collect()
    }
}

impl Line {
    fn parse(json: &str) -> Result<Self> {
        let mut reader = serde_json::Deserializer::from_str(json);
        let line: Self = serde_path_to_error::deserialize(&mut reader)?;
        reader.end()?;
        ensure!(
            (0.0..1e18).contains(&line.timestamp),
            "`timestamp` must be milliseconds from 0 up"
        );
        let Self { input_length: input, output_length: output, .. } = line;
        ensure!(input > 0 && output > 0, "`input_length` and `output_length` must be at least 1");
        ensure!(
            input.saturating_add(output as usize) <= MOST_TOKENS,
            "{input} tokens in and {output} out are over the GPUs' context of {MOST_TOKENS}"
        );
        let (needed, given) = (input.div_ceil(BLOCK_TOKENS), line.hash_ids.len());
        ensure!(
            needed == given,
            "{input} tokens need {needed} `hash_ids`, one for each {BLOCK_TOKENS}, and it has {given}"
        );
        Ok(line)
    }
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    let line = |input: &str, output, ids| {
        format!(
            r#"{{"timestamp":0.5,"input_length":{input},"output_length":{output},"hash_ids":{ids}}}"#
        )
    };
    let good = line("600", 5, "[0,1]");
    let trace = Trace::parse(&format!("\n{good}\n\n")).unwrap();
    assert_eq!(trace.blocks(&trace.lines[0]).concat().len(), 2400);
    for (bad, cause) in [
        (line("600", 5, "[0]"), "line 2: 600 tokens need 2 `hash_ids`"),
        (line("600", 0, "[0,1]"), "line 2: `input_length` and `output_length` must be"),
        (line("600", 200_000, "[0,1]"), "line 2: 600 tokens in and 200000 out are over"),
        (good.repeat(2), "line 2: trailing characters"),
        (line("-1", 5, "[]"), "line 2: input_length: invalid value"),
    ] {
        let error = format!("{:#}", Trace::parse(&format!("{good}\n{bad}")).unwrap_err());
        assert!(error.starts_with(cause), "{error}");
    }
    assert_eq!(Trace::parse("\n").unwrap_err().to_string(), "it has no calls");
}
