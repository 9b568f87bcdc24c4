//! The workload: two GPUs, what befalls the preferred one, and the calls that arrive meanwhile.
//!
//! It was fixed before any contender was tuned. To meet a target, change the product.

use std::ops::Range;
use std::time::Duration;

use tokenclock_core::names::header;

use crate::lab::bench::prose;
use crate::lab::client::Call;
use crate::lab::mock::gpu::{Competitors, Fault, Gpu, Profile};
use crate::lab::mock::ms;

pub const LENGTH: Duration = ms(75_000);
/// A call that is still open after this long has hung.
pub const PATIENCE: Duration = ms(30_000);
const CALLS_PER_SECOND: f64 = 4.0;
const BATCH_SHARE: f64 = 0.25;

/// When each trouble lasts, in seconds. Each has 5 calm ones after it.
pub const TROUBLES: [(Trouble, Range<u64>); 5] = [
    (Trouble::Prefill, 10..18),
    (Trouble::Decode, 23..31),
    (Trouble::Stalls, 36..44),
    (Trouble::Restart, 49..57),
    (Trouble::Overload, 62..70),
];

/// The tokens before a stall, in the first and the second half of that trouble.
pub const STALLS_AFTER: [u32; 2] = [0, 10];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Prefill,
    Decode,
    Stalls,
    Restart,
    Overload,
}

impl Trouble {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Stalls => "stalls",
            Self::Restart => "restart",
            Self::Overload => "overload",
        }
    }

    pub const fn competitors(self) -> Competitors {
        let (count, input_tokens, output_tokens) = match self {
            Self::Prefill => (3, 20_000, 32),
            Self::Decode => (32, 16, 1000),
            Self::Overload => (96, 500, 100),
            Self::Stalls | Self::Restart => return Competitors::NONE,
        };
        Competitors { count, input_tokens, output_tokens }
    }

    /// Puts `gpu` through this trouble for `length`.
    pub async fn befall(self, gpu: &Gpu, length: Duration) {
        gpu.set_competitors(self.competitors());
        if self == Self::Restart {
            gpu.restart().await;
        }
        for tokens in STALLS_AFTER {
            if self == Self::Stalls {
                gpu.set_fault(Fault::Stall(tokens).for_share(0.5));
            }
            tokio::time::sleep(length / 2).await;
        }
        gpu.set_competitors(Competitors::NONE);
        gpu.set_fault(Fault::None);
    }
}

/// About an 8B model on a data-centre GPU.
pub fn preferred_gpu(seed: u64) -> Profile {
    Profile {
        slots: 64,
        token_gap: ms(10),
        batch_exponent: 0.5,
        prefill_per_1k: ms(30),
        load_time: ms(8000),
        seed,
        ..Profile::vllm()
    }
}

/// A fifth slower, so that there is a reason to prefer the other.
pub fn fallback_gpu(seed: u64) -> Profile {
    Profile { token_gap: ms(12), prefill_per_1k: ms(36), ..preferred_gpu(seed) }
}

#[derive(Clone, Debug)]
pub struct Arrival {
    pub at: Duration,
    pub call: Call,
    pub output_tokens: u64,
    /// An answer that takes longer is late.
    pub budget: Duration,
    /// Seeds the client's back-off.
    pub seed: u64,
}

/// Poisson arrivals, which do not wait for answers.
pub fn arrivals(seed: u64) -> Vec<Arrival> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut at = Duration::ZERO;
    let next = || {
        at += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / CALLS_PER_SECOND);
        let (class, input_tokens, output_tokens, budget) = if rng.f64() < BATCH_SHARE {
            ("batch", rng.usize(500..3000), rng.u64(60..160), ms(20_000))
        } else {
            let input = if rng.f64() < 0.9 { 50..800 } else { 800..4000 };
            ("interactive", rng.usize(input), rng.u64(20..100), ms(8000))
        };
        let call = Call::chat()
            .prompt(prose(&mut rng, input_tokens * 4))
            .set("max_tokens", output_tokens)
            .header(header::CLASS, class);
        let call = call.discard_body();
        (at < LENGTH).then(|| Arrival { at, call, output_tokens, budget, seed: rng.u64(..) })
    };
    std::iter::from_fn(next).collect()
}
