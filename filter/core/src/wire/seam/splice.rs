//! Rewrites the events of a later attempt, so that they go on from what the client has.

use super::delivered::{Block, Delivered};
use super::overlap::Overlap;
use super::parts::{BYTE_ORDER_MARK, Kind, Parts};
use super::recount::Recount;
use super::{Diverged, Form, ending};
use crate::names::NotContinued;
use crate::wire::request::{Edit, apply_edits, sort_edits};
use crate::wire::units::Unit;

/// How the attempt's first Anthropic content block relates to the client's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FirstBlock {
    Awaited,
    /// It goes on with the client's block, or is the first that the client gets.
    Same,
    /// It is no text, so it follows the client's block, and every index is one higher.
    Next,
}

pub struct Splice {
    form: Form,
    overlap: Overlap,
    /// Set if the request has a prefill.
    recount: Option<Recount>,
    /// The latest event whose text is held back, and how many such events there have been.
    held: Vec<u8>,
    held_events: u64,
    first_block: FirstBlock,
    has_diverged: bool,
}

impl Splice {
    pub fn new(form: Form, overlap: Overlap, recount: Option<Recount>) -> Self {
        let (held, first_block) = (Vec::new(), FirstBlock::Awaited);
        Self { form, overlap, recount, held, held_events: 0, first_block, has_diverged: false }
    }

    pub fn pass(
        &mut self,
        event: &[u8],
        unit: &Unit,
        delivered: &mut Delivered,
        out: &mut Vec<u8>,
    ) -> Result<(), Diverged> {
        let event = event.strip_prefix(BYTE_ORDER_MARK).unwrap_or(event);
        let result = match unit {
            _ if self.has_diverged => Err(Diverged),
            Unit::Error | Unit::Unread => Err(Diverged),
            Unit::Filler => {
                out.extend_from_slice(event);
                Ok(())
            }
            Unit::Repeat { .. } | Unit::Output | Unit::Event => {
                self.join(event, unit, delivered, out)
            }
        };
        self.has_diverged = result.is_err();
        result
    }

    fn join(
        &mut self,
        event: &[u8],
        unit: &Unit,
        delivered: &mut Delivered,
        out: &mut Vec<u8>,
    ) -> Result<(), Diverged> {
        let mut parts = Parts::read(self.form, event, unit);
        if parts.kind == Kind::Blank {
            return Ok(());
        }
        if !self.fits(&parts, delivered) {
            return Err(Diverged);
        }
        let mut edits = Vec::new();
        let had_text = !parts.text.is_empty();
        let ends_text = parts.finishes || parts.obstacle.is_some() || parts.kind == Kind::BlockStop;
        if !self.overlap.is_passed() {
            let held = self.trim(event, &mut parts, ends_text, delivered)?;
            if had_text {
                parts.text.push_str(&held);
                edits.extend(text_edit(&parts));
            } else if !held.is_empty() {
                self.release(held, delivered, out);
            }
        }
        if let Some(recount) = &mut self.recount {
            recount.correct(&mut parts.counts, &mut edits);
        }
        let is_empty = parts.text.is_empty() && !ends_text;
        let is_repeated = match (self.form, parts.kind) {
            (_, Kind::MessageStart) => delivered.has_opening(),
            (_, Kind::BlockStart) => self.start_block(&parts, delivered, out)?,
            (_, Kind::BlockStop) => delivered.block() != Block::Open,
            (Form::Chat, Kind::Plain) if is_empty && parts.role.is_some() => {
                delivered.has_opening()
            }
            (_, Kind::Plain) => is_empty && !self.overlap.is_passed(),
            _ => false,
        };
        if is_repeated {
            return Ok(());
        }
        if parts.finishes {
            close_block(delivered, out);
        }
        if let (Some(index), FirstBlock::Next) = (&parts.index, self.first_block) {
            let text = index.value.saturating_add(1).to_string();
            edits.push(Edit { range: index.place.clone(), text });
        }
        self.send(event, &parts, edits, delivered, out);
        Ok(())
    }

    /// Whether the client can be given such an event at this point.
    fn fits(&self, parts: &Parts, delivered: &Delivered) -> bool {
        let is_joining = !self.overlap.is_passed();
        // A model that reasons first has begun a new answer, and other output may hide old text.
        let may_restart = parts.obstacle.is_some_and(|obstacle| obstacle != NotContinued::ToolCall);
        match parts.kind {
            Kind::Unreadable => !is_joining,
            Kind::End if !parts.finishes => !is_joining,
            _ if delivered.is_lines() == Some(!parts.is_line) => false,
            _ => !(is_joining && may_restart && delivered.has_words()),
        }
    }

    /// Leaves only new text in `parts`. If the event ends the text, gives what was still held back.
    fn trim(
        &mut self,
        event: &[u8],
        parts: &mut Parts,
        ends_text: bool,
        delivered: &mut Delivered,
    ) -> Result<String, Diverged> {
        let had_text = !parts.text.is_empty();
        let step = self.overlap.take(delivered.bytes(), &parts.text)?;
        if step.ends_echo {
            // A copy comes in one piece. Many pieces are a model that has written the text again.
            if let (Some(recount), 1..) = (&mut self.recount, self.held_events) {
                recount.note_rewritten();
            }
            self.held_events = 0;
        }
        let is_held = had_text && self.overlap.is_holding();
        let held = if ends_text { self.overlap.finish(delivered.bytes())? } else { String::new() };
        parts.text = step.new_text;
        if parts.text.is_empty() && held.is_empty() {
            if is_held {
                self.held_events += 1;
                event.clone_into(&mut self.held);
            }
        } else if delivered.block() == Block::Closed {
            return Err(Diverged);
        } else {
            // The event that carries the held text counts for itself.
            delivered.add_tokens(self.held_events.saturating_sub(u64::from(!had_text)));
        }
        Ok(held)
    }

    /// Sends text that was held back, in the last event that brought some of it.
    fn release(&mut self, text: String, delivered: &mut Delivered, out: &mut Vec<u8>) {
        let event = core::mem::take(&mut self.held);
        let mut parts = Parts::read(self.form, &event, &Unit::Output);
        parts.text = text;
        let mut edits = Vec::new();
        edits.extend(text_edit(&parts));
        if let Some(recount) = &mut self.recount {
            recount.correct(&mut parts.counts, &mut edits);
        }
        self.send(&event, &parts, edits, delivered, out);
    }

    /// Says whether the client has had this block's start.
    fn start_block(
        &mut self,
        parts: &Parts,
        delivered: &mut Delivered,
        out: &mut Vec<u8>,
    ) -> Result<bool, Diverged> {
        if self.first_block != FirstBlock::Awaited {
            return Ok(false);
        }
        self.first_block = FirstBlock::Same;
        if delivered.block() == Block::None {
            Ok(false)
        } else if parts.obstacle.is_some() {
            self.first_block = FirstBlock::Next;
            close_block(delivered, out);
            Ok(false)
        } else if parts.text.is_empty() {
            Ok(true)
        } else {
            Err(Diverged)
        }
    }

    /// Gives the client an event under the answer's first names, and with no second role.
    fn send(
        &self,
        event: &[u8],
        parts: &Parts,
        mut edits: Vec<Edit>,
        delivered: &mut Delivered,
        out: &mut Vec<u8>,
    ) {
        for (name, place) in delivered.names().iter().zip(&parts.names) {
            if let (Some(name), Some(place)) = (name, place) {
                edits.push(Edit { range: place.clone(), text: name.as_ref().into() });
            }
        }
        if let (Some(role), Form::Chat, true) = (&parts.role, self.form, delivered.has_opening()) {
            edits.push(Edit { range: role.clone(), text: "null".into() });
        }
        sort_edits(&mut edits);
        out.extend_from_slice(&apply_edits(event, &edits));
        delivered.add(event, parts);
    }
}

fn text_edit(parts: &Parts) -> Option<Edit> {
    let text = serde_json::to_string(parts.text.as_str()).ok()?;
    Some(Edit { range: parts.text_place.clone()?, text })
}

/// An attempt that adds no text has no block of its own whose end would close the client's.
fn close_block(delivered: &mut Delivered, out: &mut Vec<u8>) {
    if delivered.block() == Block::Open {
        out.extend_from_slice(ending::BLOCK_STOP.as_bytes());
        delivered.close_block();
    }
}
