//! The relay: the filter owns the client's stream, and the call's attempts run beside it.
//!
//! Each attempt is an ordinary pass of a [`Call`](crate::call::Call), and the same policy decides
//! what follows it. The relay only takes the place of the front hop and of Envoy's buffers: it starts
//! the attempts, keeps their history, and has the bytes that the client is to get. So no backend's
//! reset reaches the client, and two attempts can be alive at once.

mod attempts;
mod leg;
mod outlet;
mod splice;

pub(crate) use attempts::Dismissal;
pub(crate) use leg::{Leg, Sequel};
pub use outlet::ResponseHead;
pub(crate) use splice::{Methods, Prospect};

use core::cell::RefCell;
use core::time::Duration;
use std::rc::Rc;

use self::attempts::Attempts;
use self::outlet::Outlet;
use self::splice::Splice;
use crate::attempt::fault::Fault;
use crate::client::error_event;
use crate::config::Config;
use crate::guard::Guard;
use crate::headers::Headers;
use crate::names::Cause;
use crate::request::{Request, head};
use crate::time::Instant;

/// How long after its `total` the relay looks at a call, whose passes have ended it by then.
const LAST_LOOK: Duration = Duration::from_secs(1);

/// The whole seconds for which the client of this request may hear nothing, if there is a limit.
pub fn longest_silence(config: &Config, headers: &Headers) -> Option<u64> {
    head::read(config, headers).and(config.longest_silence())
}

/// What the relay asks of the proxy about attempts, which it knows by their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Send the client's request through the filter again, and [`Call::join`](crate::call::Call::join)
    /// that pass to the relay.
    Start(u32),
    /// Close this attempt's stream.
    Cancel(u32),
}

/// How the client's stream ends, once all of the output has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Clean,
    /// So that the client cannot take it for complete.
    Reset,
}

/// One relayed call. Clones are the same call, and all stay on one worker.
///
/// After any event of the relay or of one of its passes, the proxy carries out each
/// [`next_order`](Self::next_order). It also sends the client, in this order, the
/// [`head`](Self::take_head), the [`output`](Self::take_output) and the [`end`](Self::take_end).
#[derive(Clone)]
pub struct Relay(Rc<RefCell<Parts>>);

struct Parts {
    /// Its name for [`Guard::poll`].
    id: u32,
    timer: Option<Instant>,
    total_due: Instant,
    attempts: Attempts,
    outlet: Outlet,
    splice: Splice,
}

impl Relay {
    /// For a request that is whole.
    pub(crate) fn new(guard: &mut Guard, id: u32, request: &Request, arrived: Instant) -> Self {
        let relay = Self(Rc::new(RefCell::new(Parts {
            id,
            timer: None,
            total_due: arrived + request.total() + LAST_LOOK,
            attempts: Attempts::new(arrived),
            outlet: Outlet::new(request),
            splice: Splice::new(guard, request),
        })));
        relay.wake(guard, arrived);
        relay
    }

    /// No attempt that starts now can have anything to do for longer than this.
    pub fn time_left(&self, now: Instant) -> Duration {
        self.with(|it| it.total_due - now).unwrap_or_default() + LAST_LOOK
    }

    pub fn has_orders(&self) -> bool {
        self.with(|it| it.attempts.has_orders()).unwrap_or(false)
    }

    /// Whether there is anything to send the client.
    pub fn has_output(&self) -> bool {
        self.with(|it| it.outlet.has_output()).unwrap_or(false)
    }

    pub fn next_order(&self) -> Option<Order> {
        self.with(|it| it.attempts.next_order())?
    }

    /// The response's headers, once.
    pub fn take_head(&self) -> Option<ResponseHead> {
        self.with(|it| it.outlet.take_head())?
    }

    /// Hands the next bytes of the body to `send`, if there are any.
    pub fn take_output(&self, most: usize, send: impl FnOnce(&[u8])) -> bool {
        self.with(|it| it.outlet.take_output(most, send)).unwrap_or(false)
    }

    /// The length of the body that is still to be taken, if no more will be added.
    pub fn rest(&self) -> Option<usize> {
        self.with(|it| it.outlet.rest())?
    }

    /// How the stream ends, once, when all of the output has been taken.
    pub fn take_end(&self) -> Option<End> {
        self.with(|it| it.outlet.take_end())?
    }

    /// Follows [`Guard::poll`], on the guard that made the relay.
    pub fn wake(&self, guard: &mut Guard, now: Instant) {
        // Only a pass keeps deadlines, so one that never comes must not hold the call for ever.
        let overdue = self.with(|it| it.attempts.expected().filter(|_| now >= it.total_due));
        overdue.flatten().into_iter().for_each(|number| self.lose(number));
        self.with(|it| {
            guard.timers().cancel(it.id, &mut it.timer);
            let total_due = Some(it.total_due).filter(|due| now < *due);
            if let Some(due) = it.outlet.keep_alive(now).into_iter().chain(total_due).min() {
                guard.timers().wake_by(it.id, &mut it.timer, due);
            }
        });
    }

    /// The proxy could not start this attempt, or its pass has never joined: after an upgrade, say,
    /// it meets another module. Nothing happens if it has joined.
    pub fn lose(&self, number: u32) {
        self.with(|it| {
            if !it.attempts.lose(number) || it.attempts.has_any() {
                return;
            }
            if !it.outlet.is_open() {
                return it.outlet.hand_back();
            }
            let fault = Fault::Upstream(Cause::Proxy);
            let event = it.outlet.reader().and_then(|reader| error_event(&fault, None, &reader));
            it.outlet.fail(it.splice.take_first_fault().or(event));
        });
    }

    /// The client's stream has closed, however and whenever. Must be called once, on the guard that
    /// made the relay.
    pub fn close(&self, guard: &mut Guard) {
        self.with(|it| {
            guard.timers().cancel(it.id, &mut it.timer);
            it.attempts.abandon();
            it.outlet.discard();
        });
    }

    fn with<R>(&self, work: impl FnOnce(&mut Parts) -> R) -> Option<R> {
        Some(work(&mut *self.0.try_borrow_mut().ok()?))
    }
}
