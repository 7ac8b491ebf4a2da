//! Shares a thread between the waits that want to spin or sleep on it, and its other tasks.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::policy::SleepCost;

/// The longest that one poll spins. Once a thread's waits have spun for this long in total, they
/// stop spinning until the thread has yielded.
pub(super) const SLICE: Duration = Duration::from_micros(40);
/// How long a wait that has yielded keeps the thread's other waits from spinning. The time is
/// limited because the wait may have been leaked, or moved to another thread.
const RECENT: Duration = Duration::from_micros(500);

/// An idle executor on one thread polls a task again within this time after the task has yielded.
const IDLE_GAP: Duration = Duration::from_micros(6);
/// The same for one of several tokio workers, which wakes another worker after each yield.
const IDLE_GAP_AMONG_WORKERS: Duration = Duration::from_micros(40);
/// See [`time_for_sleeps`].
const SLEEPS_AMONG_WORKERS: Duration = Duration::from_micros(100);

/// Identifies a wait by its timeline's address and its start time.
pub(super) type Spinner = (usize, Option<Instant>);

thread_local! {
    /// How long waits have spun on this thread since it last yielded to its executor.
    static SPUN: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// The last wait that yielded on this thread and still wants to spin, and when it yielded.
    static YIELDED: Cell<Option<(Spinner, Instant)>> = const { Cell::new(None) };
    static SLEEP_COST: Cell<SleepCost> = const { Cell::new(SleepCost::UNKNOWN) };
    /// When a wait on this thread last returned `Pending`.
    static LAST_PENDING: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Whether `wait` may spin or sleep inside its poll. If not, the wait queries once in each poll,
/// and then yields. Waits that want to spin on one thread take turns in that way.
pub(super) fn is_allowed(wait: Spinner, now: Instant) -> bool {
    let is_shared = YIELDED.get().is_some_and(|(other, at)| other != wait && now < at + RECENT);
    !is_shared && SPUN.get() < SLICE
}

/// For how long after its first sleep began a wait may begin further sleeps, before it yields. A
/// yield among several workers costs as much CPU time as a sleep, and the other workers serve timers
/// and sockets meanwhile.
pub(super) fn time_for_sleeps() -> Duration {
    if has_other_workers() { SLEEPS_AMONG_WORKERS } else { Duration::ZERO }
}

pub(super) fn sleep_cost() -> SleepCost {
    SLEEP_COST.get()
}

/// Notes that a sleep has taken longer than requested, by `overslept`. Any sleep uses up the
/// thread's allowance until the next yield.
pub(super) fn note_sleep(overslept: Duration) {
    SLEEP_COST.set(SLEEP_COST.get().after(overslept));
    charge(SLICE);
}

/// Whether a task of a runtime with several workers is running. A future in `block_on` is no task.
fn has_other_workers() -> bool {
    tokio::task::try_id().is_some()
        && Handle::try_current().is_ok_and(|runtime| runtime.metrics().num_workers() > 1)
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

/// Whether this thread has run nothing else since a wait yielded at `yielded`, or since another
/// wait returned `Pending` after that.
pub(super) fn was_idle(yielded: Instant, now: Instant) -> bool {
    let gap = now - LAST_PENDING.get().map_or(yielded, |last| last.max(yielded));
    gap < IDLE_GAP || (gap < IDLE_GAP_AMONG_WORKERS && has_other_workers())
}

/// Notes that `wait` is about to return `Pending`.
pub(super) fn note_pending(wait: Spinner, wants_to_spin: bool, now: Instant) {
    LAST_PENDING.set(Some(now));
    if wants_to_spin { YIELDED.set(Some((wait, now))) } else { note_end(wait) }
}

pub(super) fn note_end(wait: Spinner) {
    YIELDED.set(YIELDED.get().filter(|(other, _)| *other != wait));
}
