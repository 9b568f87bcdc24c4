//! One of Envoy's logs, kept in memory until it is taken.
//!
//! Envoy waits when the pipe that it logs to is full, and its streams wait with it. So a thread
//! always empties the pipe, and drops the lines that nobody has made room for.

use std::io::{self, BufRead, BufReader, PipeWriter, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use crate::limits::MIB;

/// About 25,000 timelines. They pile up only while nobody reads what `up` prints.
const MOST_BYTES: usize = 32 * MIB;
const LONGEST_LINE: usize = MIB;

#[derive(Debug, Default)]
pub struct Lines {
    pub text: String,
    /// Lines that were too long, or came while `text` was full.
    pub dropped: u64,
}

#[derive(Debug)]
pub struct Backlog {
    lines: Arc<Mutex<Lines>>,
    reader: JoinHandle<io::Result<()>>,
}

impl Backlog {
    /// A backlog, and the pipe that fills it.
    pub fn new() -> io::Result<(Self, PipeWriter)> {
        let (pipe, writer) = io::pipe()?;
        let lines = Arc::default();
        let shared = Arc::clone(&lines);
        let reader = std::thread::Builder::new().spawn(move || collect(pipe, &shared))?;
        Ok((Self { lines, reader }, writer))
    }

    /// The lines that have not been taken.
    pub fn peek(&self) -> String {
        lock(&self.lines).text.clone()
    }

    pub fn take(&self) -> Lines {
        std::mem::take(&mut lock(&self.lines))
    }

    /// Whether the pipe is closed, and all that it held is here.
    pub fn has_ended(&self) -> bool {
        self.reader.is_finished()
    }
}

fn lock(lines: &Mutex<Lines>) -> MutexGuard<'_, Lines> {
    lines.lock().unwrap_or_else(PoisonError::into_inner)
}

fn collect(pipe: impl Read, lines: &Mutex<Lines>) -> io::Result<()> {
    let (mut pipe, mut line) = (BufReader::with_capacity(1 << 16, pipe), Vec::new());
    while pipe.by_ref().take(LONGEST_LINE as u64).read_until(b'\n', &mut line)? > 0 {
        let is_too_long = line.len() == LONGEST_LINE && !line.ends_with(b"\n");
        if is_too_long {
            pipe.skip_until(b'\n')?;
        }
        let text = String::from_utf8_lossy(&line);
        let mut lines = lock(lines);
        if is_too_long || lines.text.len() + text.len() > MOST_BYTES {
            lines.dropped += 1;
        } else {
            lines.text.push_str(&text);
        }
        line.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_writer_never_waits_and_what_does_not_fit_is_counted() {
        let (backlog, mut pipe) = Backlog::new().unwrap();
        let line = "x".repeat(MIB / 2 - 1) + "\n";
        pipe.write_all(("y".repeat(3 * MIB) + "\n").as_bytes()).unwrap();
        (0..70).for_each(|_| pipe.write_all(line.as_bytes()).unwrap());
        drop(pipe);
        while !backlog.has_ended() {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        let kept = backlog.take();
        assert!(kept.text == line.repeat(64));
        assert_eq!((kept.dropped, backlog.peek().len()), (7, 0));
    }
}
