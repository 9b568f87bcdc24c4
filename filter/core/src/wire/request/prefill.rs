//! Adds the text of a broken answer to its request, in the form that a backend goes on from.

use super::edits::Editor;
use super::terms::{Input, Terms};
use crate::names::Continuation;

pub struct Prefill<'a> {
    pub method: Continuation,
    pub text: &'a str,
    /// How many tokens the text is taken to have.
    pub tokens: u64,
    /// The cap that the first backend applied unasked.
    pub default_cap: Option<u64>,
}

impl Prefill<'_> {
    pub(super) fn add_to(&self, editor: &mut Editor<'_>, terms: &Terms) {
        let quoted = serde_json::to_string(self.text).unwrap_or_default();
        match terms.input() {
            Some(Input::Prompt { end }) => {
                let unquoted = quoted.get(1..quoted.len().saturating_sub(1));
                editor.insert(end, unquoted.unwrap_or_default().into());
            }
            Some(Input::Messages { end }) => {
                let mark = match self.method {
                    Continuation::Prefix => r#","prefix":true"#,
                    Continuation::Partial => r#","partial":true"#,
                    _ => "",
                };
                editor.insert(end, format!(r#",{{"role":"assistant","content":{quoted}{mark}}}"#));
                if self.method == Continuation::ContinueFinalMessage {
                    let (go_on, new_turn) =
                        (&terms.continue_final_message, &terms.add_generation_prompt);
                    editor.set_flag("continue_final_message", go_on.clone(), "true");
                    editor.set_flag("add_generation_prompt", new_turn.clone(), "false");
                }
            }
            None => {}
        }
    }
}
