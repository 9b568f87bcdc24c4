//! Whether a relayed answer can be continued, and by which method on which backend.

use crate::config::Backend;
use crate::guard::Guard;
use crate::names::{Continuation, NotContinued};
use crate::request::Request;
use crate::wire::{Edit, Seam, Unit};

/// Left free in Envoy's buffer, for the other changes to a request.
const HEADROOM: usize = 4 << 10;

/// For each method that a backend may declare, the one by which it would continue this answer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Methods([Option<Continuation>; Continuation::ALL.len()]);

impl Methods {
    pub fn of(&self, backend: &Backend) -> Option<Continuation> {
        *self.0.get(backend.continuation? as usize)?
    }
}

/// What can be done for an answer that has broken.
#[derive(Clone, Debug, PartialEq)]
pub enum Prospect {
    Continue(Methods),
    /// It needs no more tokens, only these bytes.
    End(Vec<u8>),
    None(NotContinued),
}

pub struct Splice {
    /// The text so far, which is kept only while some backend could continue it.
    seam: Result<Box<Seam>, NotContinued>,
    /// The methods that the call's backends declare.
    declared: Vec<Continuation>,
    /// How many bytes can be added to the request.
    room: usize,
    cap: Option<u64>,
    /// A prefill has been refused, or has not fitted.
    replays_only: bool,
    /// The error event of the fault that broke the answer.
    first_fault: Option<Vec<u8>>,
}

impl Splice {
    pub fn new(guard: &Guard, request: &Request) -> Self {
        let routing = &request.rule().routing;
        let ids = routing.backends().chain(request.route().filter(|_| routing.prefer.is_empty()));
        let method = |id| guard.fleet().backend(id)?.settings().continuation;
        let declared: Vec<_> = ids.filter_map(method).collect();
        let seam = match request.facts() {
            _ if !request.rule().retry.continuation => Err(NotContinued::Off),
            _ if declared.is_empty() => Err(NotContinued::NoMethod),
            Some(facts) if !request.head().is_signed => Seam::new(facts).map(Box::new),
            _ => Err(NotContinued::Request),
        };
        let config = &guard.config;
        let most = config.max_request_size.unwrap_or(config.buffer_limit - HEADROOM);
        Self {
            seam,
            declared,
            room: most.saturating_sub(request.size() as usize),
            cap: request.output_cap(),
            replays_only: false,
            first_fault: None,
        }
    }

    /// Appends what the client is to get of a whole event. Says whether it fits the answer so far.
    #[inline]
    pub fn pass(&mut self, event: &[u8], unit: &Unit, output: &mut Vec<u8>) -> bool {
        match &mut self.seam {
            Ok(seam) => seam.pass(event, unit, output).is_ok(),
            Err(_) => {
                output.extend_from_slice(event);
                true
            }
        }
    }

    pub fn prospect(&self) -> Prospect {
        let seam = match &self.seam {
            Ok(seam) => seam,
            Err(reason) => return Prospect::None(*reason),
        };
        if let Some(ending) = seam.ending(self.cap) {
            return Prospect::End(ending);
        }
        if let Some(reason) = seam.obstacle() {
            return Prospect::None(reason);
        }
        let (mut methods, mut lack) = (Methods::default(), NotContinued::NoMethod);
        for &declared in &self.declared {
            let wanted = if self.replays_only { Continuation::Replay } else { declared };
            match (seam.method(wanted), methods.0.get_mut(declared as usize)) {
                (Ok(method), Some(place))
                    if method == Continuation::Replay || seam.added_bytes() <= self.room =>
                {
                    *place = Some(method);
                }
                (Ok(_), _) => lack = NotContinued::TooLong,
                (Err(reason), _) => lack = reason,
            }
        }
        if methods == Methods::default() {
            Prospect::None(lack)
        } else {
            Prospect::Continue(methods)
        }
    }

    /// The bytes that a whole answer still lacks, if its stream has broken just before its end.
    pub fn missing_end(&self) -> Vec<u8> {
        self.seam.as_ref().ok().and_then(|seam| seam.ending(None)).unwrap_or_default()
    }

    /// From now on the answer is only replayed. Says whether it can be.
    pub fn fall_back_on_replay(&mut self) -> bool {
        self.replays_only = true;
        matches!(self.prospect(), Prospect::Continue(_))
    }

    /// The method by which this backend takes up the answer, and the changes to the request's body.
    pub fn resume(
        &mut self,
        request: &Request,
        backend: &Backend,
        rule_cap: Option<u64>,
    ) -> Option<(Continuation, Vec<Edit>)> {
        let Prospect::Continue(methods) = self.prospect() else { return None };
        let (method, seam) = (methods.of(backend)?, self.seam.as_mut().ok()?);
        let (model, cap_field) = (backend.model.as_deref(), backend.cap_field.as_deref());
        Some((method, seam.resume(method, request.facts()?, model, rule_cap, cap_field)))
    }

    pub fn has_broken(&self) -> bool {
        self.first_fault.is_some()
    }

    pub fn note_fault(&mut self, event: Option<Vec<u8>>) {
        self.first_fault = self.first_fault.take().or(event);
    }

    pub fn take_first_fault(&mut self) -> Option<Vec<u8>> {
        self.first_fault.take()
    }
}
