//! A backend counts a prefill as input. To the client it was output, so it is moved back.

use super::parts::{Counts, Number};
use crate::wire::request::Edit;

pub struct Recount {
    /// The tokens of the prefill. An estimate, unless both attempts report their input.
    prefill: u64,
    /// What the client has been told of its input, until this attempt reports its own.
    first_input: Option<u64>,
    /// The backend has written the prefill anew, so its output count has it already.
    is_in_output: bool,
}

impl Recount {
    pub fn new(prefill: u64, first_input: Option<u64>) -> Self {
        Self { prefill, first_input, is_in_output: false }
    }

    pub fn note_rewritten(&mut self) {
        self.is_in_output = true;
    }

    /// Corrects the counts of an event, and adds the same changes to `edits`.
    pub fn correct(&mut self, counts: &mut Counts, edits: &mut Vec<Edit>) {
        if let Some(input) = counts.whole_input()
            && let Some(first) = self.first_input.take()
            && input > first
        {
            self.prefill = input - first;
        }
        let mut set = |count: &mut Number, value: u64| {
            count.value = value;
            edits.push(Edit { range: count.place.clone(), text: value.to_string() });
        };
        let mut taken = 0;
        for part in counts.input.iter_mut().flatten() {
            let share = part.value.min(self.prefill - taken);
            taken += share;
            set(part, part.value - share);
        }
        if let (Some(cached), [Some(input), ..]) = (&mut counts.cached, &counts.input) {
            set(cached, cached.value.min(input.value));
        }
        let added = if self.is_in_output { 0 } else { self.prefill };
        if let Some(output) = &mut counts.output {
            set(output, output.value.saturating_add(added));
        }
        if let Some(total) = &mut counts.total {
            set(total, total.value.saturating_add(added).saturating_sub(taken));
        }
    }
}
