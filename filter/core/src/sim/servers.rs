//! The backends behind a simulated proxy.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::{Script, Step};

/// All backends of a simulation. Times count from its start, and `id` names one request.
pub trait Servers {
    /// A backend has all of a request. `call` is its place in [`Sim::calls`](super::Sim::calls).
    fn start(&mut self, now: Duration, id: u32, backend: &str, call: usize);
    /// The proxy has closed the request's connection.
    fn stop(&mut self, id: u32);
    /// When [`poll`](Self::poll) may next have something.
    fn next_due(&self) -> Option<Duration>;
    /// The next thing that a backend has sent by `now`. It is never a [`Step::Wait`].
    fn poll(&mut self, now: Duration) -> Option<(u32, Step)>;
}

/// Backends that play scripts, one for each request. A backend with none is healthy.
#[derive(Default)]
pub struct Scripted {
    /// The last script of each backend repeats.
    scripts: BTreeMap<String, VecDeque<Script>>,
    /// The steps left to each request, and when the next is due.
    playing: BTreeMap<u32, (Duration, VecDeque<Step>)>,
}

impl Scripted {
    pub fn set(&mut self, backend: &str, scripts: impl IntoIterator<Item = Script>) {
        self.scripts.insert(backend.into(), scripts.into_iter().collect());
    }
}

impl Servers for Scripted {
    fn start(&mut self, now: Duration, id: u32, backend: &str, _: usize) {
        let script = match self.scripts.get_mut(backend) {
            Some(scripts) if scripts.len() > 1 => scripts.pop_front().unwrap(),
            Some(scripts) => scripts[0].clone(),
            None => Script::healthy(),
        };
        self.playing.insert(id, (now, script.0.into()));
    }

    fn stop(&mut self, id: u32) {
        self.playing.remove(&id);
    }

    fn next_due(&self) -> Option<Duration> {
        self.playing.values().map(|(due, _)| *due).min()
    }

    fn poll(&mut self, now: Duration) -> Option<(u32, Step)> {
        loop {
            let (&id, (due, steps)) = self.playing.iter_mut().find(|(_, it)| it.0 <= now)?;
            match steps.pop_front() {
                Some(Step::Wait { micros }) => *due += Duration::from_micros(micros),
                Some(step) => return Some((id, step)),
                None => self.stop(id),
            }
        }
    }
}
