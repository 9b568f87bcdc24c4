//! The order in which Envoy shows a healthy call to the module, in each set-up.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use wasmi::Module;

use super::calls::{Call, headers};
use super::host::Headers;
use super::setups::{Route, Setup};
use super::vm::{REQUEST, RESPONSE, Vm};

/// Envoy reads this much of a request at a time.
const READ: usize = 16 << 10;

pub struct Proxy {
    vm: Vm,
    setup: Setup,
    /// The root contexts. The writer and the holder have streams only in the relay.
    filter: u32,
    writer: u32,
    holder: u32,
    calls_so_far: u32,
}

/// The contexts of one call.
struct Streams {
    attempt: u32,
    relay: Option<RelayStreams>,
}

struct RelayStreams {
    writer: u32,
    /// The carrier's and the attempt's.
    holders: [u32; 2],
    carrier: u32,
    token: u32,
}

impl Proxy {
    pub fn start(module: &Module, setup: Setup) -> Result<Self> {
        let mut vm = Vm::start(module)?;
        let filter = vm.configure("", &setup.config.to_string())?;
        let writer = vm.configure("tokenclock_writer", "")?;
        let holder = vm.configure("tokenclock_holder", "")?;
        Ok(Self { vm, setup, filter, writer, holder, calls_so_far: 0 })
    }

    pub fn flags(&mut self) -> Result<&mut [u8]> {
        self.vm.flags()
    }

    /// Plays these calls side by side, with `gap` between an answer's chunks.
    pub fn play(&mut self, calls: &[Call], gap: Duration) -> Result<()> {
        let all: Vec<_> = calls.iter().map(|call| self.request(call)).collect::<Result<_>>()?;
        self.vm.wait(gap * 4)?;
        for step in 0..=calls.iter().map(|call| call.chunks.len()).max().unwrap_or(0) {
            for (call, streams) in calls.iter().zip(&all) {
                match call.chunks.get(step) {
                    Some(chunk) if step == 0 => self.begin_answer(call, streams, chunk)?,
                    Some(chunk) => self.vm.body(streams.attempt, RESPONSE, chunk, false)?,
                    None if step == call.chunks.len() => self.end(call, streams)?,
                    None => {}
                }
            }
            self.vm.wait(gap + gap / 10 * (step as u32 % 3))?;
        }
        self.vm.wait(Duration::from_millis(3))
    }

    fn request(&mut self, call: &Call) -> Result<Streams> {
        self.calls_so_far += 1;
        let mut sent = call.request_headers(self.calls_so_far);
        if self.setup.route != Route::OneHop {
            let id = format!("{:036}", self.calls_so_far);
            sent.extend(headers(&[
                ("x-tokenclock-call", &id),
                ("x-tokenclock-start", "1800000000000"),
                ("x-envoy-attempt-count", "1"),
            ]));
        }
        if self.setup.route != Route::Relay {
            return Ok(Streams { attempt: self.pass(self.filter, &mut sent, call)?, relay: None });
        }
        let writer = self.pass(self.writer, &mut sent, call)?;
        let holder = self.pass(self.holder, &mut sent, call)?;
        let carrier = self.pass(self.filter, &mut sent, call)?;
        if !call.streams {
            return Ok(Streams { attempt: carrier, relay: None });
        }
        let (token, mut sent) = self.vm.callout()?;
        sent.push(("content-length".into(), call.body.len().to_string()));
        let holders = [holder, self.pass(self.holder, &mut sent, call)?];
        let attempt = self.pass(self.filter, &mut sent, call)?;
        Ok(Streams { attempt, relay: Some(RelayStreams { writer, holders, carrier, token }) })
    }

    /// Passes a request through one of the module's places, and gives its stream there.
    fn pass(&mut self, root: u32, sent: &mut Headers, call: &Call) -> Result<u32> {
        let id = self.vm.create(root)?;
        self.vm.set_property(id, "xds.cluster_name", b"local");
        *sent = self.vm.headers(id, REQUEST, sent.clone())?;
        // Over HTTP/1.1 the end has a callback of its own. Between two hops it is HTTP/2.
        let mut pieces: Vec<_> = call.body.as_bytes().chunks(READ).collect();
        if self.setup.route == Route::OneHop {
            pieces.push(b"");
        }
        for (index, piece) in pieces.iter().enumerate() {
            self.vm.body(id, REQUEST, piece, index + 1 == pieces.len())?;
        }
        let address =
            format!("10.0.0.{}:8000", 1 + u64::from(self.calls_so_far) % self.setup.hosts);
        self.vm.set_property(id, "upstream.address", address.as_bytes());
        self.vm.set_property(id, "upstream.num_endpoints", &self.setup.hosts.to_le_bytes());
        Ok(id)
    }

    fn begin_answer(&mut self, call: &Call, streams: &Streams, chunk: &[u8]) -> Result<()> {
        self.vm.headers(streams.attempt, RESPONSE, call.response_headers())?;
        self.vm.body(streams.attempt, RESPONSE, chunk, false)?;
        let Some(relay) = &streams.relay else { return Ok(()) };
        // The first chunk has a token, so the carrier has been sent its reply of one byte.
        for id in [relay.carrier, relay.holders[0], relay.writer] {
            self.vm.headers(id, RESPONSE, headers(&[(":status", "200")]))?;
            self.vm.body(id, RESPONSE, b".", false)?;
        }
        self.vm.callback("response_trailers", relay.holders[0], &[0])?;
        Ok(())
    }

    fn end(&mut self, call: &Call, streams: &Streams) -> Result<()> {
        self.vm.body(streams.attempt, RESPONSE, b"", true)?;
        let timeline = self.vm.close(streams.attempt)?;
        let timeline: Value = serde_json::from_slice(&timeline).unwrap_or_default();
        ensure!(timeline["outcome"] == "ok", "a call to {} ended as {timeline}", call.path);
        if let Some(RelayStreams { writer, holders, carrier, token }) = streams.relay {
            self.vm.callback("http_call_response", self.filter, &[token, 1, 0, 0])?;
            for id in [holders[1], carrier, holders[0], writer] {
                self.vm.close(id)?;
            }
        }
        Ok(())
    }
}
