//! Shares a thread between the waits that want to spin on it, and its other tasks.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};
use std::time::{Duration, Instant};

/// The longest that one poll spins. Once a thread's waits have spun for this long in total, they
/// stop spinning until the thread has yielded.
pub(super) const SLICE: Duration = Duration::from_micros(40);
/// How long a wait that has yielded keeps the thread's other waits from spinning. The time is
/// limited because the wait may have been leaked, or moved to another thread.
const RECENT: Duration = Duration::from_micros(500);

/// Identifies a wait by its timeline's address and its start time.
pub(super) type Spinner = (usize, Option<Instant>);

thread_local! {
    /// How long waits have spun on this thread since it last yielded to its executor.
    static SPUN: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// The last wait that yielded on this thread and still wants to spin, and when it yielded.
    static YIELDED: Cell<Option<(Spinner, Instant)>> = const { Cell::new(None) };
}

/// Whether `wait` may spin inside its poll. A wait that may not spin queries once in each poll, and
/// then yields.
pub(super) fn is_allowed(wait: Spinner, now: Instant) -> bool {
    let is_shared = YIELDED.get().is_some_and(|(other, at)| other != wait && now < at + RECENT);
    !is_shared && SPUN.get() < SLICE
}

pub(super) fn charge(time: Duration) {
    SPUN.set(SPUN.get() + time);
}

/// Lets this thread's waits spin again.
pub(super) fn renew() {
    SPUN.set(Duration::ZERO);
}

/// Calls [`renew`] once tokio has served its timers and sockets, or at once outside tokio.
///
/// Renewing whenever a wait returns `Pending` would be too early, since another branch of a
/// `select!` may keep the task running. Using up tokio's cooperative budget would force the task to
/// yield, but would hang an executor that is nested in the task.
pub(super) fn renew_after_yield() {
    static RENEW: RawWakerVTable =
        RawWakerVTable::new(|data| RawWaker::new(data, &RENEW), |_| renew(), |_| renew(), |_| ());
    if !SPUN.get().is_zero() {
        // SAFETY: the waker's functions ignore its data, and any thread may call them.
        let waker = unsafe { Waker::new(std::ptr::null(), &RENEW) };
        // tokio calls the waker on this thread.
        _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&waker));
    }
}

pub(super) fn note_yield(wait: Spinner, now: Instant) {
    YIELDED.set(Some((wait, now)));
}

pub(super) fn note_end(wait: Spinner) {
    YIELDED.set(YIELDED.get().filter(|(other, _)| *other != wait));
}
