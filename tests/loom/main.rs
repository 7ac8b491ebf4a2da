//! Model-checks waits and the ordering of buffers: the crate's own files, on loom's primitives.

#![allow(dead_code, reason = "the models race only part of the files that they include")]

#[path = "../../src/completion/backlog.rs"]
mod backlog;
mod buffers;
#[path = "../../src/completion/cost.rs"]
mod cost;
#[path = "../../src/completion/demand.rs"]
mod demand;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/completion/faults.rs"]
mod faults;
#[path = "../../src/completion/place.rs"]
mod place;
#[path = "../../src/completion/policy.rs"]
mod policy;
#[path = "../../src/completion/reactor.rs"]
mod reactor;
#[path = "../../src/device/reads.rs"]
mod reads;
#[path = "../../src/completion/source.rs"]
mod source;
#[path = "../../src/completion/spin.rs"]
mod spin;
#[path = "../../src/completion/stats.rs"]
mod stats;
mod sync;
#[path = "../../src/completion/timeline.rs"]
mod timeline;
#[path = "../../src/device/uses.rs"]
mod uses;
#[path = "../../src/completion/wait.rs"]
mod wait;
#[path = "../../src/completion/wait_mode.rs"]
mod wait_mode;
#[path = "../../src/completion/waiters.rs"]
mod waiters;
mod waits;
#[path = "../../src/completion/watchdog.rs"]
mod watchdog;

mod completion {
    pub(crate) use crate::place::Place;
    pub(crate) use crate::timeline::Timeline;
}

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Poll, Waker};

use error::{Error, Result};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, AtomicU64};
use loom::thread;
use source::{Reporting, Source};
use sync::{self as util, actions};
use timeline::Timeline;
use wait_mode::WaitMode;
use waiters::{Key, Task};

fn model(test: impl Fn() + Send + Sync + 'static) {
    model_with(3, test);
}

fn model_with(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        // loom's threads share the real one's thread-locals, which must start alike each time.
        spin::note_pending((0, None), true, sync::now());
        spin::note_end((0, None));
        spin::renew_after_yield();
        test();
    });
}

fn timeline(reporting: Reporting) -> Arc<Timeline> {
    Timeline::new(reporting, Arc::default())
}

fn register(timeline: &Arc<Timeline>, place: u64, key: &mut Option<Key>, waker: &Waker) -> bool {
    let task = Task {
        waker: waker.clone(),
        since: sync::now(),
        mode: WaitMode::Poll,
        may_sleep: false,
        queries_until: None,
        overdue: None,
    };
    timeline.register(place, key, task)
}

/// Sleeps until woken, and never asks the device itself.
fn wait(timeline: &Arc<Timeline>, place: u64) -> Result<()> {
    let mut key = None;
    loom::future::block_on(poll_fn(|cx| {
        if register(timeline, place, &mut key, cx.waker()) {
            Poll::Pending
        } else {
            Poll::Ready(timeline.outcome(place).expect("a refusal means an outcome"))
        }
    }))
}

fn fault() -> Error {
    Error::Fault { message: "on purpose".to_owned() }
}

#[test]
fn a_waiter_sees_the_work_s_writes() {
    struct Shared(UnsafeCell<u32>);
    // SAFETY: loom checks every access.
    unsafe impl Sync for Shared {}

    model(|| {
        let (timeline, data) = (timeline(Reporting::Pushed), Arc::new(Shared(UnsafeCell::new(0))));
        let (device, written) = (Arc::clone(&timeline), Arc::clone(&data));
        let thread = thread::spawn(move || {
            device.advance(1);
            // SAFETY: loom checks every access.
            written.0.with_mut(|value| unsafe { *value = 7 });
            device.advance(2);
        });
        wait(&timeline, 2).unwrap();
        // SAFETY: loom checks every access.
        assert_eq!(data.0.with(|value| unsafe { *value }), 7);
        thread.join().unwrap();
    });
}

#[test]
fn a_failed_place_never_looks_like_a_success() {
    model(|| {
        let timeline = timeline(Reporting::Pushed);
        let (device, other) = (Arc::clone(&timeline), Arc::clone(&timeline));
        let failing = thread::spawn(move || {
            device.fail(2, fault());
            device.advance(2);
        });
        let earlier = thread::spawn(move || assert_eq!(wait(&other, 1), Ok(())));
        assert_ne!(timeline.outcome(2), Some(Ok(())));
        assert_eq!(wait(&timeline, 2), Err(fault()));
        failing.join().and(earlier.join()).unwrap();
    });
}

#[test]
fn a_clear_ends_a_fault_whichever_comes_first() {
    model(|| {
        let timeline = timeline(Reporting::Pushed);
        let device = Arc::clone(&timeline);
        let failing = thread::spawn(move || {
            device.fail(1, fault());
            device.advance(1);
        });
        timeline.clear(1).unwrap();
        assert_eq!(timeline.outcome(2), None);
        assert_eq!(wait(&timeline, 1), Err(fault()));
        failing.join().unwrap();
        timeline.advance(2);
        assert_eq!([1, 2].map(|place| wait(&timeline, place)), [Err(fault()), Ok(())]);
    });
}

#[test]
fn an_action_runs_once_and_only_after_a_lost_timeline_s_dependencies() {
    model(|| {
        let (timeline, runs, resolved) = (
            timeline(Reporting::Pushed),
            Arc::new(AtomicU64::new(0)),
            Arc::new(AtomicBool::new(false)),
        );
        timeline.add_dependency(1).unwrap();
        let (loser, other, flag) =
            (Arc::clone(&timeline), Arc::clone(&timeline), Arc::clone(&resolved));
        let threads = [
            thread::spawn(move || loser.lose(fault())),
            thread::spawn(move || {
                flag.store(true, Relaxed);
                other.remove_dependency(1);
            }),
        ];
        let counter = Arc::clone(&runs);
        timeline.after(1, move || {
            assert!(resolved.load(Relaxed));
            counter.fetch_add(1, Relaxed);
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!((runs.load(Relaxed), timeline.outcome(1)), (1, Some(Err(fault()))));
    });
}

/// A device that gets one place further each time it is asked, so that the reactor must come back.
struct Reluctant(AtomicU64);

impl Source for Reluctant {
    fn has_passed(&self, place: u64) -> Result<bool> {
        Ok(self.0.fetch_add(1, Relaxed) >= place)
    }
}

/// Runs the reactor beside `test`, which deadlocks if the reactor sleeps through a waiter.
fn with_reactor(test: impl FnOnce(Arc<Timeline>)) {
    let (timeline, stop) = (timeline(Reporting::Polled), Arc::new(AtomicBool::new(false)));
    timeline.set_source(Reluctant(AtomicU64::new(0)));
    let (reactor, stopped) = (timeline::reactor(), Arc::clone(&stop));
    let thread = thread::spawn(move || {
        let mut watched = Vec::new();
        while !stopped.load(Acquire) {
            reactor.turn(&mut watched);
        }
    });
    test(timeline);
    stop.store(true, Release);
    reactor.ring();
    thread.join().unwrap();
}

#[test]
fn the_reactor_takes_a_timeline_back_as_it_lets_it_go() {
    model(|| {
        with_reactor(|timeline| {
            assert_eq!(wait(&timeline, 1), Ok(()));
            assert_eq!(wait(&timeline, 3), Ok(()));
        });
    });
}

#[test]
fn a_cancelled_waiter_does_not_take_the_next_one_s_wake_up() {
    model(|| {
        with_reactor(|timeline| {
            let mut key = None;
            assert!(register(&timeline, 1, &mut key, Waker::noop()));
            let cancelled = Arc::clone(&timeline);
            let canceller = thread::spawn(move || cancelled.deregister(key.unwrap()));
            assert_eq!(wait(&timeline, 2), Ok(()));
            canceller.join().unwrap();
        });
    });
}
