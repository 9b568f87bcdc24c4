//! Takes out of a later attempt's text what the client has already.

use super::Diverged;
use crate::names::Continuation;

/// A model may well repeat a shorter text by itself, so its return does not prove an echo.
const SHORTEST_ECHO: usize = 8;
/// Output that follows the text's beginning for this long, and then leaves it, is a new answer.
const RESTART: usize = 24;

/// Where the attempt's output stands against the text so far. Places count in that text.
#[derive(Clone, Copy)]
pub enum Overlap {
    /// The output may be the prefill again, which ends at `end`. So far it has been `from..at`,
    /// and that is held back.
    Echo { from: usize, at: usize, end: usize, method: Continuation },
    /// The output must be the rest of the text.
    Replay { at: usize },
    /// The output may be the white space that the prefill has left out.
    Space { at: usize },
    /// All output is new.
    Passed,
}

/// What one piece of output comes to.
#[derive(Default)]
pub struct Step {
    pub new_text: String,
    /// The piece has completed an echo, which is dropped.
    pub ends_echo: bool,
}

impl Overlap {
    pub fn echo(prefill: &str, method: Continuation) -> Self {
        Self::Echo { from: 0, at: 0, end: prefill.len(), method }
    }

    pub fn is_passed(&self) -> bool {
        matches!(self, Self::Passed)
    }

    pub fn is_holding(&self) -> bool {
        matches!(self, Self::Echo { from, at, .. } if at > from)
    }

    /// Takes the next piece of output. `text` is the text so far.
    pub fn take(&mut self, text: &[u8], piece: &str) -> Result<Step, Diverged> {
        let mut step = Step::default();
        match *self {
            Self::Passed => step.new_text = piece.into(),
            Self::Space { at } => step.new_text = self.skip_space(text, at, piece),
            Self::Replay { at } => {
                let rest = text.get(at..).unwrap_or_default();
                let same = same_start(rest, piece);
                if same == rest.len() {
                    step.new_text = self.skip_space(text, text.len(), after(piece, same));
                } else if same == piece.len() {
                    *self = Self::Replay { at: at + same };
                } else {
                    return Err(Diverged);
                }
            }
            Self::Echo { mut from, mut at, end, method } => {
                let prefill = text.get(..end).unwrap_or_default();
                // A template may have trimmed the prefill's start as well.
                if at == 0 && piece.bytes().next().is_some_and(|byte| !byte.is_ascii_whitespace()) {
                    from = prefill.len() - prefill.trim_ascii_start().len();
                    at = from;
                }
                let same = same_start(prefill.get(at..).unwrap_or_default(), piece);
                if at + same == end {
                    let is_doubtful = match method {
                        Continuation::Prefix => false,
                        // These servers echo no stream, so the model has written it, token by token.
                        Continuation::ContinueFinalMessage if at > from && end - from < RESTART => {
                            true
                        }
                        _ => could_recur(part(text, from, end)),
                    };
                    if is_doubtful {
                        return Err(Diverged);
                    }
                    step.ends_echo = true;
                    step.new_text = self.skip_space(text, end, after(piece, same));
                } else if same == piece.len() {
                    *self = Self::Echo { from, at: at + same, end, method };
                } else if at + same - from >= RESTART {
                    return Err(Diverged);
                } else {
                    step.new_text =
                        self.skip_space(text, end, &[part(text, from, at), piece].concat());
                }
            }
        }
        Ok(step)
    }

    /// The attempt's text is over. Gives what was held back, which has proved to be new.
    pub fn finish(&mut self, text: &[u8]) -> Result<String, Diverged> {
        let held = match *self {
            Self::Replay { .. } => return Err(Diverged),
            Self::Echo { from, at, .. } if at - from >= RESTART => return Err(Diverged),
            Self::Echo { from, at, end, .. } => self.skip_space(text, end, part(text, from, at)),
            Self::Space { .. } | Self::Passed => String::new(),
        };
        *self = Self::Passed;
        Ok(held)
    }

    /// Gives `piece` without the start that it shares with the text from `at` on.
    fn skip_space(&mut self, text: &[u8], at: usize, piece: &str) -> String {
        let same = same_start(text.get(at..).unwrap_or_default(), piece);
        *self = if same == piece.len() { Self::Space { at: at + same } } else { Self::Passed };
        after(piece, same).into()
    }
}

/// The length of the whole characters with which both begin.
fn same_start(text: &[u8], piece: &str) -> usize {
    let mut same = text.iter().zip(piece.bytes()).take_while(|(a, b)| *a == b).count();
    while !piece.is_char_boundary(same) {
        same -= 1;
    }
    same
}

fn after(piece: &str, len: usize) -> &str {
    piece.get(len..).unwrap_or_default()
}

fn part(text: &[u8], from: usize, to: usize) -> &str {
    text.get(from..to).and_then(|part| str::from_utf8(part).ok()).unwrap_or_default()
}

/// Whether a model that goes on from `text` might write it again: it is short, or repeats itself.
fn could_recur(text: &str) -> bool {
    let first_half = (0..=text.len() / 2).rev().find_map(|len| text.get(..len)).unwrap_or_default();
    let mut later = text.chars();
    later.next();
    text.len() < SHORTEST_ECHO || later.as_str().contains(first_half)
}
