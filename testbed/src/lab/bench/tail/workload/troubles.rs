//! What befalls the GPUs, and when. Times are in seconds from the start of a run.

use std::ops::Range;
use std::time::Duration;

use super::{FALLBACK, LENGTH, REPLICAS};
use crate::lab::mock::gpu::{Competitors, Fault, Faults};

/// A trouble of the pool, or the calm before them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Phase {
    pub name: &'static str,
    pub from: u64,
    pub until: u64,
}

pub const CALM: Phase = Phase { name: "calm", from: 0, until: 20 };
const CONTENDED: Phase = Phase { name: "contended", from: 20, until: 32 };
const UNEVEN: Phase = Phase { name: "uneven", from: 36, until: 52 };
const STALL: Phase = Phase { name: "stall", from: 56, until: 66 };
const DEATH: Phase = Phase { name: "death", from: 70, until: 75 };
const RESTARTS: Phase = Phase { name: "rolling restart", from: 80, until: 104 };
pub const BURST: Phase = Phase { name: "burst", from: 110, until: LENGTH.as_secs() };
pub const PHASES: [Phase; 7] = [CALM, CONTENDED, UNEVEN, STALL, DEATH, RESTARTS, BURST];

/// Other users take half of a replica's slots, and most of its time.
const HEAVY_USERS: Competitors = Competitors { count: 6, input_tokens: 4000, output_tokens: 32 };
/// One other user's long prompts stop a replica for about 0.8 s in every 4. Its mean gap hardly grows.
pub const LONG_PROMPTS: Competitors =
    Competitors { count: 1, input_tokens: 8000, output_tokens: 70 };

/// While a replica stalls and another dies, the fallback answers half of its calls with a 503.
const FALLBACK_FAILS: Range<u64> = 58..72;
/// During the rolling restart, it is crowded.
const FALLBACK_CROWDED: Range<u64> = 90..100;
const CROWD: Competitors = Competitors { count: 24, input_tokens: 1000, output_tokens: 64 };

/// In the burst, calls come this many times as fast: more than the pool and the fallback can take.
const BURST_RATE: f64 = 2.5;
/// How long the calls of a run would take to arrive without the burst.
pub const STEADY_LENGTH: Duration =
    Duration::from_secs(BURST.from + ((BURST.until - BURST.from) as f64 * BURST_RATE) as u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Competitors(Competitors),
    Fault(Faults),
    /// It drops its calls and its cache, and refuses connections while it loads its model.
    Restart,
}

/// When, on which GPU, and what, the earliest first. The seed picks the replica for each trouble.
pub fn changes(seed: u64) -> Vec<(Duration, usize, Change)> {
    let mut replicas: [usize; REPLICAS] = std::array::from_fn(|gpu| gpu);
    fastrand::Rng::with_seed(seed).shuffle(&mut replicas);
    let during = |phase: Phase| phase.from..phase.until;
    let shared = |with| [with, Competitors::NONE].map(Change::Competitors);
    let faulty = |with: Faults| [with, Faults::default()].map(Change::Fault);
    let spells = [
        (during(CONTENDED), replicas[0], shared(HEAVY_USERS)),
        (during(UNEVEN), replicas[1], shared(LONG_PROMPTS)),
        (during(STALL), replicas[2], faulty(Fault::Freeze.into())),
        (FALLBACK_FAILS, FALLBACK, faulty(Fault::Status(503).for_share(0.5))),
        (FALLBACK_CROWDED, FALLBACK, shared(CROWD)),
    ];
    let mut all = vec![(DEATH.from, replicas[3], Change::Restart)];
    for (when, gpu, [start, end]) in spells {
        all.extend([(when.start, gpu, start), (when.end, gpu, end)]);
    }
    let turns = during(RESTARTS).step_by(during(RESTARTS).count() / REPLICAS);
    all.extend(turns.zip(0..).map(|(at, gpu)| (at, gpu, Change::Restart)));
    all.sort_by_key(|(at, ..)| *at);
    all.into_iter().map(|(at, gpu, change)| (Duration::from_secs(at), gpu, change)).collect()
}

/// When a call arrives that would come at `steady` if there were no burst.
pub fn with_burst(steady: Duration) -> Duration {
    let start = Duration::from_secs(BURST.from);
    steady.min(start) + steady.saturating_sub(start).div_f64(BURST_RATE)
}

/// The latest phase that has begun.
pub fn phase_at(seconds: f64) -> Phase {
    PHASES.into_iter().rfind(|phase| phase.from as f64 <= seconds).unwrap_or(CALM)
}
