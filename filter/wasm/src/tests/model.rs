//! Filters that fall into Envoy's known traps, to show that the model has them.

use tokenclock_core::client::{Change, Reply};

use super::rig::{DROP_IN, HELD, ms};
use crate::host::model::{Callback, End, ModelHost, Module, Proxy, Settings};
use crate::host::{Flow, Host, Piece, Side};

type Behaviour = fn(&ModelHost, Callback) -> Option<Flow>;

thread_local! {
    static BEHAVIOUR: core::cell::Cell<Behaviour> = core::cell::Cell::new(|_, _| None);
}

struct Naive(ModelHost);

impl Module for Naive {
    fn new(host: ModelHost) -> Self {
        Self(host)
    }

    fn call(&mut self, _: u32, callback: Callback) -> Flow {
        if matches!(callback, Callback::Configure) {
            self.0.set_tick_period(ms(10));
        }
        BEHAVIOUR.get()(&self.0, callback).unwrap_or(Flow::Continue)
    }
}

/// The root context is the first.
const STREAM: u32 = 2;

/// A stream whose backend has sent its headers and `one`.
fn responding(settings: Settings, behaviour: Behaviour) -> Proxy<Naive> {
    BEHAVIOUR.set(behaviour);
    let mut envoy = Proxy::new(settings);
    envoy.configure("");
    envoy.request(&[(":path", "/")], true);
    envoy.respond(STREAM, &[(":status", "200")], false);
    envoy.send(STREAM, Side::Response, b"one", false);
    envoy
}

fn pause_first_chunk_and_resume_on_tick(host: &ModelHost, callback: Callback) -> Option<Flow> {
    match callback {
        Callback::Body(_, Piece::Body { size: 3, end: false }) => return Some(Flow::Pause),
        Callback::Tick if host.enter(STREAM) => host.resume(Side::Response),
        _ => {}
    }
    None
}

#[test]
fn paused_headers_hide_the_body_unless_the_option_is_set() {
    for (settings, end) in [(DROP_IN, End::Open), (HELD, End::Clean)] {
        let mut envoy = responding(settings, |_, callback| {
            matches!(callback, Callback::Headers { side: Side::Response, .. })
                .then_some(Flow::Pause)
        });
        envoy.send(STREAM, Side::Response, b"", true);
        assert_eq!(envoy.client(STREAM).end, end);
    }
}

#[test]
#[should_panic(expected = "4 buffered bytes were left behind")]
fn continue_after_a_resume_from_a_tick_loses_data() {
    let mut envoy = responding(HELD, pause_first_chunk_and_resume_on_tick);
    envoy.wait(ms(10));
    envoy.send(STREAM, Side::Response, b"more", false);
}

#[test]
#[should_panic(expected = "written to after its end")]
fn a_resume_and_continue_end_a_stream_twice() {
    let mut envoy = responding(HELD, |host, callback| match callback {
        Callback::Body(side, piece) if piece.is_last() => {
            host.resume(side);
            None
        }
        Callback::Body(..) => Some(Flow::Pause),
        _ => None,
    });
    envoy.send(STREAM, Side::Response, b"", true);
}

#[test]
fn a_read_above_the_limit_cuts_a_paused_stream() {
    let mut envoy = responding(HELD, pause_first_chunk_and_resume_on_tick);
    envoy.send(STREAM, Side::Response, &vec![0; HELD.buffer_limit], false);
    assert_eq!(envoy.client(STREAM).end, End::Reset);
}

#[test]
#[should_panic(expected = "grown past its limit")]
fn growing_the_buffer_past_its_limit_crashes() {
    let mut envoy = responding(HELD, |host, callback| {
        if matches!(callback, Callback::Tick) && host.enter(STREAM) {
            host.replace_body(Side::Response, 0, &vec![0; HELD.buffer_limit]);
        }
        matches!(callback, Callback::Body(..)).then_some(Flow::Pause)
    });
    envoy.wait(ms(10));
}

#[test]
#[should_panic(expected = "came too late")]
fn a_change_to_headers_that_have_gone_is_lost() {
    responding(HELD, |host, callback| {
        if let Callback::Body(side, _) = callback {
            host.change_header(side, &Change::Remove("server"));
        }
        None
    });
}

#[test]
#[should_panic(expected = "stack overflowed")]
fn hundreds_of_replies_in_one_tick_crash() {
    let mut envoy = responding(HELD, |host, callback| {
        if matches!(callback, Callback::Tick) {
            for _ in (STREAM + 1..500).filter(|id| host.enter(*id)) {
                host.send_reply(&Reply { status: 504, headers: Vec::new(), body: Vec::new() });
            }
        }
        None
    });
    (0..500).for_each(|_| _ = envoy.request(&[(":path", "/")], true));
    envoy.wait(ms(10));
}
