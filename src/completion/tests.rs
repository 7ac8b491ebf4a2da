//! Edge cases that a real device reaches only through a race.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{RawWaker, RawWakerVTable, Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::spin::{self, SLICE};
use super::wait::{Status, Wait};
use super::{Completion, Place, Reporting, Source, Timeline, WaitMode};
use crate::error::{Error, Result};
use crate::util::offload;

/// A stall affects the whole process, so a test that relies on the result of one query takes this
/// lock.
static STALLS: Mutex<()> = Mutex::new(());

fn timeline() -> Arc<Timeline> {
    Timeline::new(Reporting::Pushed, Arc::default())
}

fn fault() -> Error {
    Error::Fault { message: "on purpose".to_owned() }
}

#[test]
fn one_step_releases_more_than_a_batch() {
    let timeline = timeline();
    let runs = Arc::new(AtomicUsize::new(0));
    for runs in std::iter::repeat_n(Arc::clone(&runs), 1000) {
        timeline.after(1, move || _ = runs.fetch_add(1, Relaxed));
    }
    timeline.advance(1);
    assert_eq!(runs.load(Relaxed), 1000);
}

#[test]
fn a_loss_keeps_successes_and_passes_up_to_the_first_dependency() {
    let timeline = timeline();
    timeline.advance(1);
    [4, 6].into_iter().try_for_each(|place| timeline.add_dependency(place)).unwrap();
    timeline.lose(fault());
    assert_eq!([1, 2].map(|place| timeline.outcome(place)), [Some(Ok(())), Some(Err(fault()))]);
    assert_eq!((timeline.passed(), timeline.add_dependency(7)), (3, Err(fault())));
    timeline.remove_dependency(6);
    assert_eq!(timeline.passed(), 3);
    timeline.remove_dependency(4);
    assert_eq!(timeline.passed(), u64::MAX);
}

#[test]
fn work_that_ends_between_the_query_and_the_registration_is_seen() {
    // A wait clones its waker between the query and the registration, so the clone ends the work.
    static ADVANCE_ON_CLONE: RawWakerVTable = RawWakerVTable::new(
        |data| {
            // SAFETY: `data` points to the timeline below, which outlives the waker.
            unsafe { &*data.cast::<Arc<Timeline>>() }.advance(1);
            RawWaker::new(data, &ADVANCE_ON_CLONE)
        },
        |_| (),
        |_| (),
        |_| (),
    );

    let timeline = timeline();
    // SAFETY: the table's functions own nothing, and may be called from any thread.
    let waker = unsafe { Waker::new((&raw const timeline).cast(), &ADVANCE_ON_CLONE) };
    let mut wait = Wait::new(Place::new(Arc::clone(&timeline), 1), WaitMode::Poll);
    assert!(matches!(wait.poll(&waker), Status::Ready(Ok(()))));
}

#[test]
fn a_chain_of_actions_needs_no_stack_and_outlasts_a_panic() {
    const LINKS: u64 = 100_000;
    let pair = [timeline(), timeline()];
    pair[0].after(1, || std::panic::resume_unwind(Box::new("on purpose")));
    for link in 1..LINKS {
        let next = Arc::clone(&pair[link as usize % 2]);
        pair[(link as usize + 1) % 2].after(link, move || next.advance(link + 1));
    }
    pair[0].advance(1);
    assert_eq!(pair[1].passed(), LINKS);

    let passed = Place::new(timeline(), 0);
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&runs);
    Place::after_all(vec![passed; LINKS as usize], move || _ = counter.fetch_add(1, Relaxed));
    assert_eq!(runs.load(Relaxed), 1);
}

#[test]
fn no_clear_ends_a_fault_that_lasts() {
    let timeline = timeline();
    timeline.clear(1).unwrap();
    timeline.fail_permanently(1, fault());
    assert_eq!((timeline.outcome(2), timeline.clear(2)), (Some(Err(fault())), Err(fault())));
}

/// A device that reports finished work at every third query from one thread. Each query takes at
/// least `QUERY`. The reactor's queries always find the work pending, since otherwise a wait could
/// finish without having spun.
struct Brief(ThreadId, AtomicUsize);

const QUERY: Duration = Duration::from_micros(5);

impl Source for Brief {
    fn has_passed(&self, _: u64) -> Result<bool> {
        let start = Instant::now();
        while start.elapsed() < QUERY {}
        Ok(thread::current().id() == self.0 && self.1.fetch_add(1, Relaxed) % 3 == 2)
    }
}

/// Waits for one brief piece of work after another, and counts them in `waits`.
async fn loop_over_brief_work(mode: WaitMode, waits: &AtomicUsize) {
    let timeline = Timeline::new(Reporting::Polled, Arc::default());
    timeline.set_source(Brief(thread::current().id(), 0.into()));
    for number in 1.. {
        Completion::new(Place::new(Arc::clone(&timeline), number), mode).await.unwrap();
        waits.fetch_add(1, Relaxed);
    }
}

/// The bound also holds on a slow machine, where each wait spins for longer and the task therefore
/// yields after fewer waits.
#[tokio::test]
async fn waits_that_end_within_their_spins_still_yield() {
    let most = SLICE.div_duration_f64(QUERY) as usize + 1;
    for mode in [WaitMode::Adaptive, WaitMode::Spin] {
        let waits = AtomicUsize::new(0);
        let mut looping = std::pin::pin!(loop_over_brief_work(mode, &waits));
        for _ in 0..20 {
            assert!(futures::poll!(&mut looping).is_pending());
            assert!(waits.swap(0, Relaxed) <= most, "{mode:?}");
            tokio::task::yield_now().await;
        }
    }
}

#[tokio::test]
async fn a_task_that_goes_on_running_spins_no_more_and_keeps_its_budget() {
    let place = Place::new(timeline(), 1);
    let mut never = Completion::new(place, WaitMode::Spin);
    // Ask about a time one second ahead, so that the wait's recent yield does not affect the
    // answer.
    let may_spin = || spin::is_allowed((0, None), Instant::now() + Duration::from_secs(1));
    for _ in 0..200 {
        assert!(futures::poll!(&mut never).is_pending());
        assert!(!may_spin());
    }
    // Without any tokio budget, an executor nested in this task would never be woken again.
    assert!(tokio::task::coop::has_budget_remaining());
    tokio::task::yield_now().await;
    assert!(may_spin());
}

#[test]
fn a_wait_that_finds_its_work_finished_does_not_wake_itself() {
    let _no_stall = STALLS.lock();
    struct Count(AtomicUsize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }
    /// Reports finished work only to a thread that has set `HAS_PASSED`, and so never to the
    /// reactor.
    struct ThreadLocalSource;
    thread_local!(static HAS_PASSED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    impl Source for ThreadLocalSource {
        fn has_passed(&self, _: u64) -> Result<bool> {
            Ok(HAS_PASSED.get())
        }
    }

    let timeline = Timeline::new(Reporting::Polled, Arc::default());
    let wakes = Arc::new(Count(0.into()));
    timeline.set_source(ThreadLocalSource);
    let mut wait = Wait::new(Place::new(timeline, 1), WaitMode::Poll);
    let waker = Arc::clone(&wakes).into();
    assert!(matches!(wait.poll(&waker), Status::Suspended));
    HAS_PASSED.set(true);
    assert!(matches!(wait.poll(&waker), Status::Ready(Ok(()))));
    assert_eq!(wakes.0.load(Relaxed), 0);
}

#[test]
fn a_cleared_fault_is_kept_only_while_a_place_can_ask_for_it() {
    let timeline = timeline();
    let mut kept = Vec::new();
    // In each round one place succeeds, and the next fails.
    for round in 0..10_000 {
        let [good, bad] = [1, 2].map(|at| Place::new(Arc::clone(&timeline), 2 * round + at));
        timeline.fail(bad.number, Error::Fault { message: round.to_string() });
        timeline.clear(bad.number).unwrap();
        timeline.advance(bad.number);
        if round % 1000 == 1 {
            kept.push((round, good, bad));
        }
    }
    let remembered = (1..=20_000).filter(|&number| timeline.has_failed(number)).count();
    assert!(remembered < 200, "{remembered}");
    for (round, good, bad) in kept {
        assert_eq!(good.outcome(), Some(Ok(())));
        assert_eq!(bad.outcome(), Some(Err(Error::Fault { message: round.to_string() })));
    }
}

/// A device whose work never ends.
struct Endless;

impl Source for Endless {
    fn has_passed(&self, _: u64) -> Result<bool> {
        Ok(false)
    }
}

fn wait_of_unknown_length() -> Wait {
    let timeline = Timeline::new(Reporting::Polled, Arc::default());
    timeline.set_source(Endless);
    Wait::new(Place::new(timeline, 1), WaitMode::Adaptive)
}

/// Polls as an idle executor does, and returns whether the task has yielded.
fn yields(wait: &mut Wait) -> bool {
    spin::renew();
    matches!(wait.poll(Waker::noop()), Status::Yielded)
}

#[test]
#[cfg(target_os = "linux")]
fn a_task_on_an_idle_thread_sleeps_between_its_own_queries_and_keeps_its_timer_slack() {
    // SAFETY: this option takes no argument, and changes nothing.
    let slack = || unsafe { libc::prctl(libc::PR_GET_TIMERSLACK) };
    let before = slack();
    let count_polls = || {
        let mut wait = wait_of_unknown_length();
        std::iter::repeat_with(|| yields(&mut wait)).take_while(|&has_yielded| has_yielded).count()
    };
    // A wait that only spins yields about twice. A preemption ends the sleeps early, so the test
    // takes the first wait that lasts.
    let polls = std::iter::repeat_with(count_polls).take(1000).find(|&polls| polls > 10);
    assert!(polls.is_some_and(|polls| polls < 310), "{polls:?}");
    assert_eq!(slack(), before);
}

#[test]
fn a_task_whose_thread_has_other_work_leaves_the_queries_to_the_reactor() {
    let mut wait = wait_of_unknown_length();
    assert!(yields(&mut wait));
    thread::sleep(Duration::from_micros(500));
    assert!(!yields(&mut wait));
    assert!(!yields(&mut wait));
}

#[test]
fn a_spinning_wait_ends_during_a_stall_in_which_it_may_not_query() {
    struct Finished;
    impl Source for Finished {
        fn has_passed(&self, _: u64) -> Result<bool> {
            Ok(true)
        }
    }

    let _stalls = STALLS.lock();
    let timeline = Timeline::new(Reporting::Polled, Arc::default());
    timeline.set_source(Finished);
    let completion = Completion::new(Place::new(timeline, 1), WaitMode::Spin);
    assert_eq!(offload::stalling(|| completion.synchronize()), Ok(()));
}
