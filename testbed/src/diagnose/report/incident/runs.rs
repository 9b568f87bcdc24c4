//! Finds the stretches of a sequence in which hits are far more common than elsewhere.
//!
//! This is Page's cumulative sum. Each attempt adds the logarithm of how much likelier it is at a
//! raised rate of hits than at the background rate, so the sum climbs during trouble and sinks
//! outside it. It counts attempts and not seconds, so it suits any amount of traffic.

use std::ops::Range;

/// A run has at least this many hits.
pub const FEWEST: usize = 5;
/// The odds of a hit in a run are at least this many times those elsewhere.
const LEAST_RISE: f64 = 4.0;
/// The raised odds that are tried: the least, and the multiple of the background's. The highest
/// come first, since they place the edges of a sharp outage best.
const RAISED_ODDS: [(f64, f64); 3] = [(1.5, 30.0), (0.15, 10.0), (0.02, LEAST_RISE)];
/// Even a spotless log may have one stray hit in this many.
const LEAST_BACKGROUND: f64 = 0.001;
/// Runs inflate the background rate, so it is measured again without them.
const ROUNDS: usize = 3;

#[derive(Clone, Copy)]
pub struct Mark {
    pub at: u64,
    pub hit: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Rate {
    pub hits: usize,
    pub all: usize,
}

impl FromIterator<bool> for Rate {
    fn from_iter<I: IntoIterator<Item = bool>>(marks: I) -> Self {
        let mut rate = Self::default();
        marks.into_iter().for_each(|hit| rate.add(hit));
        rate
    }
}

impl Rate {
    pub fn add(&mut self, hit: bool) {
        self.hits += usize::from(hit);
        self.all += 1;
    }

    pub fn share(self) -> f64 {
        self.hits as f64 / self.all.max(1) as f64
    }

    pub fn without(self, part: Self) -> Self {
        Self { hits: self.hits - part.hits, all: self.all - part.all }
    }

    /// Half an attempt on each side keeps them finite.
    fn odds(self) -> f64 {
        (self.hits as f64 + 0.5) / ((self.all - self.hits) as f64 + 0.5)
    }

    fn log_likelihood(self) -> f64 {
        let term =
            |n: usize| if n == 0 { 0.0 } else { n as f64 * (n as f64 / self.all as f64).ln() };
        term(self.hits) + term(self.all - self.hits)
    }

    /// The logarithm of how much likelier it is that the two differ than that they have one rate.
    pub fn contrast(self, other: Self) -> f64 {
        let both = Self { hits: self.hits + other.hits, all: self.all + other.all };
        self.log_likelihood() + other.log_likelihood() - both.log_likelihood()
    }

    pub fn stands_out(self, rest: Self, bar: f64) -> bool {
        self.hits >= FEWEST && self.odds() >= LEAST_RISE * rest.odds() && self.contrast(rest) >= bar
    }
}

/// The contrast that chance hardly ever reaches. A longer log gives chance more tries.
pub fn bar(attempts: usize) -> f64 {
    4.0 + 1.5 * (attempts.max(1) as f64).ln()
}

pub struct Search<'a> {
    /// In the order of time.
    pub marks: &'a [Mark],
    pub bar: f64,
    /// No run goes across a pause of this many milliseconds.
    pub pause: u64,
}

impl Search<'_> {
    /// The indexes of each run's hits. Each of `parts`, such as the attempts of one replica, is
    /// also searched alone, since trouble in one of a hundred vanishes in the whole.
    pub fn runs(&self, parts: &[Vec<usize>]) -> Vec<Vec<usize>> {
        let whole: Vec<_> = (0..self.marks.len()).collect();
        let (mut calm, mut runs) = (vec![true; whole.len()], Vec::new());
        for _ in 0..ROUNDS {
            let background =
                whole.iter().filter(|i| calm[**i]).map(|i| self.marks[*i].hit).collect();
            let stretches = parts.iter().chain([&whole]).flat_map(|sequence| {
                sequence.chunk_by(|a, b| self.marks[*b].at - self.marks[*a].at < self.pause)
            });
            runs = stretches.flat_map(|it| self.runs_in(it, &calm, background)).collect();
            if runs.is_empty() {
                break;
            }
            calm.fill(true);
            runs.iter().copied().flatten().for_each(|index| calm[*index] = false);
        }
        let hits = |run: &[usize]| run.iter().copied().filter(|i| self.marks[*i].hit).collect();
        runs.into_iter().map(hits).collect()
    }

    /// `background` is the rate of the marks that are `calm`.
    fn runs_in<'s>(
        &self,
        stretch: &'s [usize],
        calm: &[bool],
        background: Rate,
    ) -> Vec<&'s [usize]> {
        let hits: Vec<_> = stretch.iter().map(|index| self.marks[*index].hit).collect();
        let usual = background.odds().max(LEAST_BACKGROUND);
        let mut taken = vec![false; hits.len()];
        for (least, multiple) in RAISED_ODDS {
            for run in self.climbs(&hits, &taken, Scores::new(usual, least.max(multiple * usual))) {
                let rate: Rate = hits[run.clone()].iter().copied().collect();
                let counted = run.clone().filter(|i| calm[stretch[*i]]).map(|i| hits[i]).collect();
                if !rate.stands_out(background.without(counted), self.bar) {
                    continue;
                }
                // Its first and last hits may be sparser than the odds that found it.
                let scores =
                    Scores::new(usual, (rate.odds() / 2.0).min(1.0).max(LEAST_RISE * usual));
                let free = |index: usize| (!taken[index]).then_some(hits[index]);
                let before = self.reach((0..run.start).rev().map_while(free), scores);
                let after = self.reach((run.end..hits.len()).map_while(free), scores);
                taken[run.start - before..run.end + after].fill(true);
            }
        }
        let mut rest = stretch;
        let pieces = taken.chunk_by(|a, b| a == b).filter_map(|piece| {
            let indexes = rest.split_off(..piece.len())?;
            piece[0].then_some(indexes)
        });
        pieces.collect()
    }

    /// The ranges over which the sum climbs from zero to a peak.
    fn climbs(&self, hits: &[bool], taken: &[bool], scores: Scores) -> Vec<Range<usize>> {
        let (mut climbs, mut climb, mut sum, mut peak) = (Vec::new(), 0..0, 0.0, 0.0);
        for (index, hit) in hits.iter().enumerate() {
            sum += scores.of(*hit);
            if taken[index] || sum <= 0.0 || sum < peak - self.bar {
                climbs.extend((climb.len() >= FEWEST).then_some(climb));
                (climb, sum, peak) = (index + 1..index + 1, 0.0, 0.0);
            } else if sum > peak {
                (climb.end, peak) = (index + 1, sum);
            }
        }
        climbs.extend((climb.len() >= FEWEST).then_some(climb));
        climbs
    }

    /// How many of the marks beside a run belong to it.
    fn reach(&self, beside: impl Iterator<Item = bool>, scores: Scores) -> usize {
        let (mut reach, mut sum, mut peak) = (0, 0.0, 0.0);
        for (index, hit) in beside.enumerate() {
            sum += scores.of(hit);
            if sum > peak {
                (reach, peak) = (index + 1, sum);
            } else if sum < peak - self.bar {
                break;
            }
        }
        reach
    }
}

/// What a hit and a miss add to the sum.
#[derive(Clone, Copy)]
struct Scores {
    hit: f64,
    miss: f64,
}

impl Scores {
    fn new(usual_odds: f64, raised_odds: f64) -> Self {
        let miss = ((1.0 + usual_odds) / (1.0 + raised_odds)).ln();
        Self { hit: miss + (raised_odds / usual_odds).ln(), miss }
    }

    fn of(self, hit: bool) -> f64 {
        if hit { self.hit } else { self.miss }
    }
}
