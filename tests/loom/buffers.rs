//! The ordering of a buffer's uses. Each stream is a thread that submits one piece of work and
//! then runs it, and loom reports any two accesses that the recorded uses leave unordered.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread::{self, JoinHandle};

use crate::place::Place;
use crate::source::Reporting;
use crate::sync::Mutex;
use crate::uses::{Access, Hazard, Uses};
use crate::{fault, model_with, timeline, wait};

/// A third preemption makes these models take ten seconds.
fn model(test: impl Fn() + Send + Sync + 'static) {
    model_with(2, test);
}

struct Buffer {
    uses: Mutex<Uses>,
    data: UnsafeCell<u32>,
}

// SAFETY: loom checks every access.
unsafe impl Sync for Buffer {}

impl Buffer {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            uses: Mutex::new(Uses::new(4, Default::default())),
            data: UnsafeCell::new(0),
        })
    }

    /// Orders and records a use on a new stream, unlocking in between as `submit.rs` does.
    fn submit(&self, access: Access) -> (Place, Vec<Hazard>) {
        let (place, mut hazards) = (Place::new(timeline(Reporting::Pushed), 1), Vec::new());
        self.uses.lock().hazards(Some(&place.timeline), access, &mut hazards);
        self.uses.lock().note(&place, access);
        (place, hazards)
    }

    /// Runs a submitted use, which adds one if it writes. Returns the value that it leaves.
    fn run(&self, access: Access, (place, hazards): (Place, Vec<Hazard>)) -> u32 {
        for Hazard { place, .. } in hazards {
            wait(&place.timeline, place.number).unwrap();
        }
        if access.writes() {
            // SAFETY: loom checks every access.
            self.data.with_mut(|value| unsafe { *value += 1 });
        }
        // SAFETY: as above.
        let value = self.data.with(|value| unsafe { *value });
        place.timeline.advance(place.number);
        value
    }

    /// Submits now, and runs on another thread.
    fn launch(self: &Arc<Self>, access: Access) -> JoinHandle<u32> {
        let (buffer, submitted) = (Arc::clone(self), self.submit(access));
        thread::spawn(move || buffer.run(access, submitted))
    }
}

#[test]
fn a_read_lies_between_two_writes() {
    for last in [Access::Update, Access::Overwrite { start: 0, end: 4 }] {
        model(move || {
            let buffer = Buffer::new();
            let (first, read) = (buffer.launch(Access::Update), buffer.launch(Access::Read));
            assert_eq!(buffer.run(last, buffer.submit(last)), 2);
            assert_eq!([first, read].map(|thread| thread.join().unwrap()), [1, 1]);
        });
    }
}

/// The second read forgets the first if that has passed, which may happen at any moment.
#[test]
fn a_write_follows_all_reads() {
    model(|| {
        let buffer = Buffer::new();
        let reads = [buffer.launch(Access::Read), buffer.launch(Access::Read)];
        assert_eq!(buffer.run(Access::Update, buffer.submit(Access::Update)), 1);
        assert_eq!(reads.map(|thread| thread.join().unwrap()), [0, 0]);
    });
}

#[test]
fn the_next_owner_of_dropped_memory_follows_the_last_one_s_work() {
    model(|| {
        let buffer = Buffer::new();
        let (write, read) = (buffer.launch(Access::Update), buffer.launch(Access::Read));
        let pending = buffer.uses.lock().pending();
        *buffer.uses.lock() = Uses::new(4, pending);
        assert_eq!(buffer.run(Access::Update, buffer.submit(Access::Update)), 2);
        assert_eq!([write, read].map(|thread| thread.join().unwrap()), [1, 1]);
    });
}

#[test]
fn a_partial_overwrite_keeps_a_fault_whenever_the_fault_comes() {
    model(|| {
        let buffer = Buffer::new();
        let (failing, _) = buffer.submit(Access::Update);
        let thread = thread::spawn(move || {
            failing.timeline.fail(1, fault());
            failing.timeline.advance(1);
        });
        buffer.submit(Access::Overwrite { start: 0, end: 2 });
        let (_, hazards) = buffer.submit(Access::Read);
        thread.join().unwrap();
        assert!(hazards.iter().any(|hazard| hazard.is_source && hazard.place.has_failed()));
    });
}
