//! A wait for several parts at once. Each part has its own waker, so that a poll visits only the
//! parts that were woken.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::AcqRel;
use std::task::{Wake, Waker};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use slab::Slab;

use super::wait::Status;
use crate::error::Error;

/// The most parts that one poll visits, at about 2 µs each.
const BATCH: usize = 32;

pub(super) struct All<T> {
    /// The parts that have not succeeded yet.
    parts: Slab<(T, Arc<PartWaker>)>,
    due: Arc<Due>,
    failure: Option<Error>,
}

#[derive(Default)]
struct Due {
    /// The keys of the parts to poll.
    keys: Mutex<VecDeque<usize>>,
    task: AtomicWaker,
}

struct PartWaker {
    due: Arc<Due>,
    key: usize,
    is_due: AtomicBool,
}

impl PartWaker {
    fn make_due(&self) {
        if !self.is_due.swap(true, AcqRel) {
            self.due.keys.lock().push_back(self.key);
        }
    }
}

impl Wake for PartWaker {
    fn wake(self: Arc<Self>) {
        self.make_due();
        self.due.task.wake();
    }
}

impl<T> All<T> {
    pub(super) fn new(parts: impl Iterator<Item = T>) -> Self {
        let due = Arc::<Due>::default();
        let with_waker = |(key, part)| {
            let waker = Arc::new(PartWaker { due: Arc::clone(&due), key, is_due: false.into() });
            waker.make_due();
            (key, (part, waker))
        };
        Self { parts: parts.enumerate().map(with_waker).collect(), due, failure: None }
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = &T> {
        self.parts.iter().map(|(_, (part, _))| part)
    }

    /// Polls up to `BATCH` of the parts that are due. The wait ends at the first failure, even if
    /// other parts are pending.
    pub(super) fn poll(
        &mut self,
        waker: &Waker,
        mut poll: impl FnMut(&mut T, &Waker) -> Status,
    ) -> Status {
        self.due.task.register(waker);
        let count = self.due.keys.lock().len().min(BATCH);
        let mut yielded = 0;
        for _ in 0..count {
            let key = self.due.keys.lock().pop_front().expect("only a poll removes keys");
            let Some((part, own)) = self.parts.get_mut(key) else { continue };
            own.is_due.swap(false, AcqRel);
            match poll(part, &Arc::clone(own).into()) {
                Status::Ready(Ok(())) => _ = self.parts.remove(key),
                Status::Ready(Err(error)) => _ = self.failure.get_or_insert(error),
                Status::Yielded => {
                    own.make_due();
                    yielded += 1;
                }
                Status::Suspended => {}
            }
        }
        if let Some(error) = &self.failure {
            return Status::Ready(Err(error.clone()));
        }
        if self.parts.is_empty() {
            return Status::Ready(Ok(()));
        }
        if self.due.keys.lock().len() > yielded {
            waker.wake_by_ref();
        }
        if yielded > 0 { Status::Yielded } else { Status::Suspended }
    }
}

impl<T: Clone> Clone for All<T> {
    fn clone(&self) -> Self {
        Self { failure: self.failure.clone(), ..Self::new(self.parts().cloned()) }
    }
}
