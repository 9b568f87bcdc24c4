//! A call that is slow, quiet or unusual, but healthy, is served and counts against no backend.

mod browsers;
mod caps;
pub mod compression;
mod lookalikes;
mod quiet;
mod signed;
mod slow_readers;
mod standstill;
mod uploads;

use crate::support::*;

pub fn is_limited(timeline: &Timeline, by: &str) -> bool {
    timeline.limited.iter().any(|word| word == by)
}

async fn assert_nobody_is_blamed(rig: &Rig) {
    for backend in rig.status().await.backends {
        assert!(backend.health.iter().all(|it| it.state == "healthy"), "{backend:?}");
    }
    assert_eq!(rig.load_reports(), [""; 0]);
    assert_eq!(rig.b.counts().requests, 0, "the fallback was called");
}
