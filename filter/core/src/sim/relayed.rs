//! The client's end of a call that the simulated proxy relays.

use super::Story;
use crate::relay::Relay;

pub struct Relayed {
    pub relay: Relay,
    /// Its name for [`Guard::poll`](crate::guard::Guard::poll).
    pub id: u32,
    pub worker: usize,
}

/// Gives the client all that the relay has for it. Says whether its stream has ended.
pub fn deliver(relay: &Relay, story: &mut Story, ms: f64) -> bool {
    let text = |bytes: &[u8]| String::from_utf8(bytes.into()).unwrap();
    if let Some(head) = relay.take_head() {
        let headers = head.headers.iter().map(|(name, value)| (name.clone(), text(value)));
        let headers = headers.chain([(":status".into(), head.status.to_string())]).collect();
        assert!(story.committed.replace((ms, headers)).is_none(), "the client was answered twice");
    }
    relay.take_output(usize::MAX, |bytes| {
        assert!(story.committed.is_some(), "a body came before its headers");
        story.relayed.push((ms, text(bytes)));
    });
    let Some(end) = relay.take_end() else { return false };
    story.relay_end = Some(end);
    true
}
