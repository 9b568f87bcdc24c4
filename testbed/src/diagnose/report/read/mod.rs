//! Reads timelines from files as people have them, one bounded line at a time.

mod extract;
mod pretty;

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tokenclock_core::telemetry::timeline::Timeline;

use self::extract::{Extractor, Found};
use self::pretty::Indented;
use super::format;
use crate::limits::{self, MIB};
pub use crate::text::open;

/// A longer line is read in pieces, which costs the timeline that lies across a cut.
const LONGEST_PIECE: u64 = limits::LOG_LINE.bytes as u64;
const LONGEST_LINE: usize = 256 * MIB;
/// A log may be of any length, since little of it is kept. But input that goes on for this many
/// bytes or lines without a timeline is something else, and may never end.
const MOST_BYTES_BETWEEN: usize = 1024 * MIB;
const MOST_LINES_BETWEEN: u64 = 10_000_000;
/// A timeline that is logged twice, to the access log and to Envoy's own, is at most this far
/// apart.
const REPEAT_WINDOW: usize = 100_000;
const MOST_PROBLEMS: usize = 5;

/// What the files held.
#[derive(Debug, Default, Serialize)]
pub struct Tally {
    pub timelines: u64,
    /// Lines with no timeline. Blank ones are not counted.
    pub other_lines: u64,
    /// Timelines that were cut short or malformed.
    pub damaged: u64,
    pub repeats: u64,
    /// The first few faults, each with its place.
    pub problems: Vec<String>,
}

/// Reads any number of files, and drops what it has just read before.
#[derive(Default)]
pub struct Reader {
    pub tally: Tally,
    extractor: Extractor,
    hasher: RandomState,
    recent: [HashSet<u64>; 2],
}

impl Reader {
    /// Passes each timeline in the file to `sink`. The path `-` is standard input.
    pub fn read(&mut self, path: &Path, mut sink: impl FnMut(Timeline)) -> Result<()> {
        let name = crate::document::name(path);
        let mut input = open(path).with_context(|| format!("cannot read {name}"))?;
        let (mut line, mut found, mut indented) = (Vec::new(), Vec::new(), Indented::default());
        let (mut number, mut stretch) = (1u64, Stretch::default());
        loop {
            line.clear();
            let result = input.by_ref().take(LONGEST_PIECE).read_until(b'\n', &mut line);
            stretch.add(&line).with_context(|| format!("{name}, line {number}"))?;
            // The access log has one of these for each request that is no LLM call.
            if let [b'\n'] = line[..] {
                number += 1;
                continue;
            }
            let text = String::from_utf8_lossy(&line);
            match indented.push(&text) {
                Some((object, lines)) => {
                    self.tally.other_lines = self.tally.other_lines.saturating_sub(lines - 1);
                    self.extractor.extract(&object, &mut found);
                }
                None if indented.is_member(&text) => {}
                None => self.extractor.extract(&text, &mut found),
            }
            self.tally.other_lines += u64::from(found.is_empty() && !text.trim().is_empty());
            if found.iter().any(Result::is_ok) {
                stretch.met_timeline();
            }
            for item in found.drain(..) {
                self.take(item, || format!("{name}, line {number}"), &mut sink);
            }
            match result {
                Ok(0) => break,
                Ok(_) => number += u64::from(line.ends_with(b"\n")),
                // A log that is still being compressed ends like this. What came before is good.
                Err(error) if number > 1 => {
                    self.tally
                        .problems
                        .push(format!("{name}: nothing can be read after line {number}: {error}"));
                    break;
                }
                Err(error) => return Err(error).with_context(|| format!("cannot read {name}")),
            }
        }
        if indented.is_cut() {
            self.take(Err(extract::CUT.into()), || format!("{name}, last line"), &mut sink);
        }
        Ok(())
    }

    fn take(&mut self, found: Found, place: impl Fn() -> String, sink: &mut impl FnMut(Timeline)) {
        match found {
            Ok(timeline) if self.is_repeat(&timeline) => self.tally.repeats += 1,
            Ok(timeline) => {
                self.tally.timelines += 1;
                sink(*timeline);
            }
            Err(why) => {
                self.tally.damaged += 1;
                if self.tally.problems.len() < MOST_PROBLEMS {
                    self.tally.problems.push(format!("{}: {why}", place()));
                }
            }
        }
    }

    fn is_repeat(&mut self, t: &Timeline) -> bool {
        // Without an id and a time, two different attempts can look alike.
        if t.start_unix_ms.is_none() || (t.request_id.is_none() && t.call_id.is_none()) {
            return false;
        }
        let times = [t.total_ms, t.first_token_ms].map(|ms| ms.map(f64::to_bits));
        let key =
            self.hasher.hash_one((&t.request_id, &t.call_id, t.attempt, t.start_unix_ms, times));
        if self.recent[0].len() >= REPEAT_WINDOW {
            self.recent.swap(0, 1);
            self.recent[0].clear();
        }
        self.recent[1].contains(&key) || !self.recent[0].insert(key)
    }
}

/// What has been read since the last line break, and since the last timeline.
#[derive(Default)]
struct Stretch {
    line_bytes: usize,
    bytes: usize,
    lines: u64,
}

impl Stretch {
    fn add(&mut self, piece: &[u8]) -> Result<()> {
        self.bytes += piece.len();
        self.line_bytes += piece.len();
        ensure!(
            self.line_bytes <= LONGEST_LINE,
            "over {} MiB, the limit for one line of a log",
            LONGEST_LINE / MIB
        );
        if let [.., b'\n'] = piece {
            (self.line_bytes, self.lines) = (0, self.lines + 1);
        }
        ensure!(
            self.bytes <= MOST_BYTES_BETWEEN && self.lines <= MOST_LINES_BETWEEN,
            "over {} MiB or {} with no timeline, which is the limit. If this is the right log, \
             pipe it through `grep -a tokenclock` and name the file `-`",
            MOST_BYTES_BETWEEN / MIB,
            format::counted(MOST_LINES_BETWEEN, "line")
        );
        Ok(())
    }

    fn met_timeline(&mut self) {
        (self.bytes, self.lines) = (0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_timeline_starts_the_count_again() {
        let (mut stretch, line) = (Stretch::default(), vec![b'\n'; MIB]);
        for _ in 0..3 {
            (0..1024).for_each(|_| stretch.add(&line).unwrap());
            assert!(stretch.add(&line).is_err());
            stretch.met_timeline();
        }
    }
}
