//! Reads timelines from files as people have them, one bounded line at a time.

mod extract;
mod pretty;

use std::collections::HashSet;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use serde::Serialize;
use tokenclock_core::timeline::Timeline;

use self::extract::{Extractor, Found};
use self::pretty::Indented;

/// A longer line is read in pieces, which costs the timeline that lies across a cut.
const LONGEST_LINE: u64 = 32 << 20;
/// A timeline that is logged twice, to the access log and to Envoy's own, is at most this far
/// apart.
const REPEAT_WINDOW: usize = 100_000;
const MOST_PROBLEMS: usize = 5;
const GZIP: &[u8] = b"\x1f\x8b";
/// The first bytes of other compressed formats, and the command that unpacks each.
const PACKED: [(&[u8], &str); 4] = [
    (b"\x28\xb5\x2f\xfd", "zstdcat"),
    (b"\xfd7zXZ", "xzcat"),
    (b"BZh", "bzcat"),
    (b"PK\x03\x04", "unzip -p"),
];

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
        let name = path.display();
        let mut input = open(path).with_context(|| format!("cannot read {name}"))?;
        let (mut line, mut found, mut indented) = (Vec::new(), Vec::new(), Indented::default());
        let mut number = 1u64;
        loop {
            line.clear();
            let result = input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line);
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
                sink(timeline);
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

/// Opens a text file, gzipped or not, in UTF-8 or (as PowerShell writes it) UTF-16.
pub fn open(path: &Path) -> Result<impl BufRead + use<>> {
    if path.is_dir() {
        bail!("it is a folder; name the files in it");
    }
    let mut file: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut head = Vec::new();
    file.by_ref().take(8).read_to_end(&mut head)?;
    if let Some((_, unpack)) = PACKED.iter().find(|(magic, _)| head.starts_with(magic)) {
        bail!("only gzip is unpacked here; pipe it through `{unpack}` and name the file `-`");
    }
    let gzipped = head.starts_with(GZIP);
    let whole = Cursor::new(head).chain(file);
    let plain: Box<dyn Read> =
        if gzipped { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
    Ok(BufReader::with_capacity(1 << 16, text))
}
