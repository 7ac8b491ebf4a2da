//! A task's whole wait: the query, the spin, the registration and the cancellation.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use loom::thread;

use crate::error::Result;
use crate::place::Place;
use crate::source::Reporting;
use crate::timeline::Timeline;
use crate::wait::{Status, Wait};
use crate::wait_mode::WaitMode;
use crate::{fault, model, timeline, with_reactor};

fn new_wait(timeline: &Arc<Timeline>, number: u64, mode: WaitMode) -> Wait {
    Wait::new(Place::new(Arc::clone(timeline), number), mode)
}

/// Polls only when woken, as an executor that ignores a spinner's yield does.
fn finish(mut wait: Wait) -> Result<()> {
    loom::future::block_on(poll_fn(|cx| match wait.poll(cx.waker()) {
        Status::Ready(outcome) => Poll::Ready(outcome),
        Status::Suspended | Status::Yielded => Poll::Pending,
    }))
}

#[test]
fn a_wait_ends_in_every_mode_whenever_its_work_does() {
    for mode in [WaitMode::Adaptive, WaitMode::Spin, WaitMode::Poll, WaitMode::Callback] {
        model(move || {
            let timeline = timeline(Reporting::Pushed);
            let device = Arc::clone(&timeline);
            let thread = thread::spawn(move || {
                device.advance(1);
                device.fail(2, fault());
            });
            assert_eq!(finish(new_wait(&timeline, 1, mode)), Ok(()));
            assert_eq!(finish(new_wait(&timeline, 2, mode)), Err(fault()));
            thread.join().unwrap();
        });
    }
}

#[test]
fn a_spinner_that_is_polled_again_gets_its_waker_back() {
    model(|| {
        let timeline = timeline(Reporting::Pushed);
        let mut wait = new_wait(&timeline, 1, WaitMode::Spin);
        assert!(matches!(wait.poll(Waker::noop()), Status::Yielded));
        let thread = thread::spawn(move || timeline.advance(1));
        assert_eq!(finish(wait), Ok(()));
        thread.join().unwrap();
    });
}

#[test]
fn a_dropped_wait_leaves_the_reactor_to_the_next() {
    model(|| {
        with_reactor(|timeline| {
            let mut dropped = new_wait(&timeline, 3, WaitMode::Poll);
            assert!(matches!(dropped.poll(Waker::noop()), Status::Suspended));
            drop(dropped);
            assert_eq!(finish(new_wait(&timeline, 4, WaitMode::Poll)), Ok(()));
        });
    });
}

#[test]
fn the_reactor_takes_over_from_a_task_whose_yield_is_ignored() {
    model(|| {
        with_reactor(|timeline| {
            assert_eq!(finish(new_wait(&timeline, 5, WaitMode::Adaptive)), Ok(()));
        });
    });
}
