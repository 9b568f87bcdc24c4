//! Conversations from a seed. Each turn sends all the earlier ones again, with their answers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::Arrival;
use crate::lab::bench::{pause, prose};
use crate::lab::mock::ms;

const CALLS_PER_SECOND: f64 = 3.5;
/// The applications' system prompts, by how many in twelve conversations have each.
const APPLICATIONS: [usize; 12] = [0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4];
const SYSTEM_TOKENS: usize = 1000;
/// The first message brings a document.
const FIRST_TOKENS: Range<usize> = 300..3000;
const LATER_TOKENS: Range<usize> = 30..300;
/// Evenly spread on a logarithmic scale.
const ANSWER_TOKENS: Range<f64> = 64.0..384.0;
const GOES_ON: f64 = 0.8;
/// The next turn comes no sooner than the answer has been read, and the user has thought.
const READING_PER_TOKEN: Duration = ms(50);
const THINKING: Duration = ms(3000);

/// `clock` says when a call comes that would come at a given time at a steady rate, if it does.
pub fn arrivals(seed: u64, clock: impl Fn(Duration) -> Option<Duration>) -> Vec<Arrival> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let systems = [(); 5].map(|()| prose(&mut rng, 4 * SYSTEM_TOKENS));
    // By when their next turn may come, and by their number.
    let mut open = BTreeMap::<(Duration, u64), Vec<String>>::new();
    let (mut steady, mut sessions) = (Duration::ZERO, 0..);
    let next = || {
        steady += pause(&mut rng, CALLS_PER_SECOND);
        let at = clock(steady)?;
        let (session, mut texts, tokens) = match open.first_entry().filter(|it| it.key().0 <= at) {
            Some(ready) => (ready.key().1, ready.remove(), LATER_TOKENS),
            None => {
                let system = &systems[rng.choice(APPLICATIONS)?];
                (sessions.next()?, vec![system.clone()], FIRST_TOKENS)
            }
        };
        let tokens = rng.usize(tokens);
        texts.push(prose(&mut rng, 4 * tokens));
        let Range { start: shortest, end: longest } = ANSWER_TOKENS;
        let output_tokens = (shortest * (longest / shortest).powf(rng.f64())) as u32;
        let arrival = Arrival::new(at, seed, session, &texts, output_tokens);
        if rng.f64() < GOES_ON {
            texts.push(arrival.answer.clone());
            open.insert((at + READING_PER_TOKEN * output_tokens + THINKING, session), texts);
        }
        Some(arrival)
    };
    std::iter::from_fn(next).collect()
}
