//! Corners of the timeline that a device reaches only by a race.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{RawWaker, RawWakerVTable, Waker};

use super::wait::{Status, Wait};
use super::{Place, Reporting, Timeline, WaitMode};
use crate::error::Error;

fn timeline() -> Arc<Timeline> {
    Timeline::new(Reporting::Pushed, Arc::default())
}

fn fault() -> Error {
    Error::Fault { message: "on purpose".to_owned() }
}

#[test]
fn one_step_releases_more_than_a_batch() {
    let (timeline, runs) = (timeline(), Arc::new(AtomicUsize::new(0)));
    for runs in std::iter::repeat_n(Arc::clone(&runs), 1000) {
        timeline.after(1, move || _ = runs.fetch_add(1, Relaxed));
    }
    timeline.advance(1);
    assert_eq!(runs.load(Relaxed), 1000);
}

#[test]
fn a_loss_keeps_successes_and_passes_up_to_the_first_debt() {
    let timeline = timeline();
    timeline.advance(1);
    [4, 6].into_iter().try_for_each(|place| timeline.borrow(place)).unwrap();
    timeline.lose(fault());
    assert_eq!([1, 2].map(|place| timeline.outcome(place)), [Some(Ok(())), Some(Err(fault()))]);
    assert_eq!((timeline.passed(), timeline.borrow(7)), (3, Err(fault())));
    timeline.repay(6);
    assert_eq!(timeline.passed(), 3);
    timeline.repay(4);
    assert_eq!(timeline.passed(), u64::MAX);
}

#[test]
fn work_that_ends_between_the_query_and_the_registration_is_seen() {
    // A wait clones its waker at just that moment.
    static ADVANCE_ON_CLONE: RawWakerVTable = RawWakerVTable::new(
        |data| {
            // SAFETY: it points to the timeline below, which outlives the waker.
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
    let mut wait = Wait::new(Place { timeline: Arc::clone(&timeline), number: 1 }, WaitMode::Poll);
    assert!(matches!(wait.poll(&waker), Status::Ready(Ok(()))));
}
