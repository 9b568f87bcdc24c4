//! Bounds how many tests run at once, so that they do not disturb each other's timing.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use tokio::sync::{Semaphore, SemaphorePermit};

const COUNT: u32 = 12;

static SEATS: Semaphore = Semaphore::const_new(COUNT as usize);
static STARTS: Semaphore = Semaphore::const_new(2);

thread_local! {
    /// A test that waited for a second seat while it held one could wait for ever.
    static HELD: RefCell<Weak<SemaphorePermit<'static>>> = const { RefCell::new(Weak::new()) };
}

/// A test's leave to run, until it is dropped.
pub type Seat = Arc<SemaphorePermit<'static>>;

/// For a test that mostly sleeps.
pub async fn one() -> Seat {
    take(1).await
}

/// For a test that keeps a core busy, or compares speeds: no other runs beside it.
pub async fn all() -> Seat {
    take(COUNT).await
}

async fn take(count: u32) -> Seat {
    if let Some(held) = HELD.with_borrow(Weak::upgrade) {
        return held;
    }
    let seat = Arc::new(SEATS.acquire_many(count).await.unwrap());
    HELD.set(Arc::downgrade(&seat));
    seat
}

/// Takes turns at starting Envoy, which keeps a core busy while it compiles the module.
pub async fn turn() -> SemaphorePermit<'static> {
    STARTS.acquire().await.unwrap()
}

/// Runs `start` in its [`turn`].
pub async fn in_turn<T>(start: impl Future<Output = T>) -> T {
    let _turn = turn().await;
    start.await
}
