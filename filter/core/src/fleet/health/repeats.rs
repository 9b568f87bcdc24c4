//! One broken conversation gets the same error each time that it is sent. That is no outage.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use super::evidence::Served;
use crate::time::Instant;

/// For this long, a good answer to another conversation shows that the server works.
const MEMORY: Duration = Duration::from_secs(60);

/// After this many with no good answer between them, repeats count: it may be the only caller left.
const MOST_EXCUSED: u8 = 4;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Repeats {
    served: Served,
    /// The conversation that got the last error, and how many of its repeats have been excused.
    failed: Option<(u32, u8)>,
}

impl Repeats {
    pub fn note_success(&mut self, now: Instant, conversation: u32) {
        self.served.note(now, conversation);
        self.failed = self.failed.filter(|(other, _)| *other != conversation).map(|it| (it.0, 0));
    }

    /// Notes an error that the server has sent, and says whether it is nothing new.
    pub fn excuse_error(&mut self, now: Instant, conversation: u32) -> bool {
        let before = self.failed.filter(|(other, _)| *other == conversation).map(|it| it.1);
        self.failed = Some((conversation, before.map_or(0, |count| count.saturating_add(1))));
        before.is_some_and(|count| count < MOST_EXCUSED)
            && self.served.other_within(now, conversation, MEMORY)
    }
}
