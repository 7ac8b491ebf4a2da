//! How work reaches a device. [`Submission::run`] takes each launch, fill and copy through four
//! steps:
//!
//! 1. **Order.** The stream waits for the earlier uses of memory that the work could race with.
//! 2. **Queue.** The back end queues the work.
//! 3. **Mark.** The back end marks the end of the work as the stream's next place. The mark
//!    may be deferred if the submission [repeats](crate::device::repeats) an ignored one.
//! 4. **Record.** Each allocation records that place, for later submissions to wait for.
//!
//! The first step is in `order.rs`, and the submissions that use no memory are in `control.rs`.

mod control;
mod group;
mod order;
mod strided;

use std::mem::take;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Instant;

pub(crate) use control::{clear_fault, end};
pub(crate) use group::{Member, run_group};
pub(crate) use order::Reason;
use parking_lot::MutexGuard;
use smallvec::SmallVec;
pub(crate) use strided::MAX_RANGES;

use crate::backend::{Queue, Work};
use crate::capture;
use crate::completion::{CostKey, Label, Place, WaitMode};
use crate::device::allocation::Use;
use crate::device::label::label;
use crate::device::observe::Observed;
use crate::device::repeats::Marking;
use crate::device::stream_state::{Recent, StreamState};
use crate::error::{Error, Result};

/// The submitter queries the device once in this many submissions, so that the back end can reuse
/// its events even if nobody ever waits.
const QUERY_EVERY: u64 = 128;

/// Queues `work` on `stream`, or records it if this thread is capturing.
///
/// # Safety
///
/// `uses` must cover all of the work's regions, and the stream's device must be able to access
/// them. During the call, nobody else may use an allocation that the work writes, except on this
/// stream. The operands must agree as [`Work`] describes, and a launch must be sound.
pub(crate) unsafe fn submit(
    stream: &StreamState,
    work: &Work<'_>,
    uses: &[Use<'_>],
) -> Result<Place> {
    if capture::is_active() {
        return capture::record(stream, std::iter::once(work), uses);
    }
    Submission::run(stream, label(work), uses, |submission| {
        // SAFETY: the caller's promise. `run` orders other streams' uses of the memory with this
        // one, and the pool keeps the memory allocated.
        unsafe { submission.queue_work(work) }
    })
}

/// Like [`submit`], for `works` that run one after another and end at one place.
///
/// # Safety
///
/// The conditions of [`submit`] must hold for each of `works`.
pub(crate) unsafe fn submit_all<'w>(
    stream: &StreamState,
    label: Label,
    mut works: impl Iterator<Item: Deref<Target = Work<'w>>>,
    uses: &[Use<'_>],
) -> Result<Place> {
    if capture::is_active() {
        return capture::record(stream, works, uses);
    }
    Submission::run(stream, label, uses, |submission| {
        // SAFETY: as in `submit`.
        works.try_for_each(|work| unsafe { submission.queue_work(&work) })
    })
}

/// Exclusive access to a stream's queue. Everything queued through it ends at one place.
pub(crate) struct Submission<'a> {
    stream: &'a StreamState,
    /// The stream's submit lock. It is `None` once the submission has ended.
    recent: Option<MutexGuard<'a, Recent>>,
    number: u64,
    /// Whether the device should call back when it reaches the place.
    ring: bool,
    /// Whether anything has been queued since the last mark. If so, the place must be marked even
    /// if a later call fails.
    queued: bool,
    /// How many calls have queued something since the last mark.
    calls: usize,
    /// Whether the place had been published when the lock was released.
    is_published: bool,
    /// Whether the queue ends with a hold, which a query of the device could wait for.
    is_held: bool,
    label: Label,
    /// Describes, for the forecast, the work of other streams that this submission waits for: the
    /// latest of the expected ends that are known, and the kind of some work whose end is not
    /// known.
    behind: (Option<Instant>, Option<CostKey>),
    observed: Option<Observed>,
}

impl<'a> Submission<'a> {
    /// Performs all four steps. `queue` queues the work, which accesses the memory in `uses`.
    pub(crate) fn run(
        stream: &'a StreamState,
        label: Label,
        uses: &[Use<'_>],
        queue: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Place> {
        stream.device.check()?;
        let _graph_locks =
            if uses.iter().any(is_in_graph) { Some(lock_graph_memory(uses)?) } else { None };
        let mut submission = Self::lock(stream, label);
        let place = submission.place();
        let mut queue = Some(queue);
        let mut outcome = Ok(());
        let mut take_steps = || {
            let queue = queue.take().expect("`DriverCalls::enter` calls its argument once");
            outcome = submission.take_steps(&place, uses, queue);
        };
        match stream.queue.driver_calls() {
            Some(calls) => calls.enter(&mut take_steps),
            None => take_steps(),
        }
        assert!(queue.is_none(), "`DriverCalls::enter` calls its argument");
        outcome.map(|()| place)
    }

    #[inline]
    fn take_steps(
        &mut self,
        place: &Place,
        uses: &[Use<'_>],
        queue: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let marking = self.marking(uses);
        if marking == Marking::All {
            self.stream.begin()
        } else {
            self.stream.begin_without_flush()
        }?;
        self.order(uses)?;
        self.observe();
        let outcome = queue(self);
        if outcome.is_ok() || self.queued {
            if marking == Marking::Deferred && outcome.is_ok() {
                self.defer_mark();
            } else {
                self.mark();
            }
            record(place, uses, outcome.is_ok());
        }
        outcome
    }

    /// Locks the stream. Only the lock's holder submits, so the next place is known from here on.
    #[inline]
    fn lock(stream: &'a StreamState, label: Label) -> Self {
        let recent = Some(stream.submit_lock.lock());
        let number = stream.submitted.load(Relaxed) + 1;
        let ring = stream.settings.mode == WaitMode::Callback;
        Self {
            stream,
            recent,
            number,
            ring,
            queued: false,
            calls: 0,
            is_published: false,
            is_held: false,
            label,
            behind: (None, None),
            observed: None,
        }
    }

    /// Decides which places this submission marks. The decision is made before anything is queued,
    /// since a mark that came later would cover this submission's work too.
    #[inline]
    fn marking(&mut self, uses: &[Use<'_>]) -> Marking {
        let stream = self.stream;
        // A mark on a shared stream cannot be deferred, since other code may queue work at any time.
        let may_defer = !self.ring && stream.ends_at_last_mark();
        match &mut self.recent {
            Some(recent) if may_defer && stream.queue.deferred_marks().is_some() => {
                let identify = |used: &Use<'_>| (Arc::as_ptr(used.allocation).addr(), used.access);
                recent.repeats.next(&stream.timeline, self.number, uses.iter().map(identify))
            }
            _ => Marking::All,
        }
    }

    /// Step 2: runs `call`, which must queue something on the back end's queue.
    pub(crate) fn queue<T>(&mut self, call: impl FnOnce(&dyn Queue) -> Result<T>) -> Result<T> {
        let value = self.stream.device.note(call(&*self.stream.queue))?;
        self.queued = true;
        self.calls += 1;
        Ok(value)
    }

    /// Like [`queue`](Self::queue), but if the call runs out of memory, this frees spare memory and
    /// repeats the call.
    #[inline]
    pub(crate) fn queue_retrying_on_oom<T>(
        &mut self,
        mut call: impl FnMut(&dyn Queue) -> Result<T>,
    ) -> Result<T> {
        let device = &self.stream.device;
        self.queue(|queue| device.retry_on_oom(|| call(queue)))
    }

    /// Step 2, for one piece of work.
    ///
    /// # Safety
    ///
    /// The conditions of [`Queue::submit`] must hold.
    #[inline]
    unsafe fn queue_work(&mut self, work: &Work<'_>) -> Result<()> {
        let mut submit = |work: &Work<'_>| {
            // SAFETY: the caller's promise, which also covers plain copies of parts of `work`.
            self.queue_retrying_on_oom(|queue| unsafe { queue.submit(work) })
        };
        submit(work)
            .or_else(|error| strided::plain_copies(work, error)?.iter().try_for_each(submit))
    }

    /// Step 3: marks the end of the queued work as this submission's place, and publishes the
    /// place.
    fn mark(&mut self) {
        if let Some(observed) = &mut self.observed {
            observed.end(self.stream);
        }
        self.stream.queue.mark(self.number, self.ring);
        self.publish();
    }

    /// Step 3, for a place that nobody is expected to wait for.
    #[inline]
    fn defer_mark(&mut self) {
        match self.stream.queue.deferred_marks() {
            // A submission that is timed for a trace is waited for.
            Some(marks) if !self.observed.as_ref().is_some_and(Observed::is_timed) => {
                marks.defer(self.number);
                self.publish();
            }
            _ => self.mark(),
        }
    }

    /// Adds the place to the backlog, and lets other threads wait for it. The back end must have
    /// marked or deferred the place.
    fn publish(&mut self) {
        let timeline = &self.stream.timeline;
        let now = Instant::now();
        let mut backlog = timeline.backlog.lock();
        let passed = timeline.passed();
        backlog.submitted.push(self.number, now, passed);
        let ready = self.behind.0.take().map_or(now, |end| end.max(now));
        if let Some(other) = self.behind.1.take() {
            self.label.kind = self.label.kind.behind(other);
        }
        backlog.push(self.number, take(&mut self.label), ready, passed);
        drop(backlog);
        let calls = take(&mut self.calls);
        if calls > 2 {
            self.stream.entries.add(self.number, calls - 2, passed);
        }
        self.stream.submitted.store(self.number, Release);
        self.queued = false;
    }

    /// Marks any unmarked work, and releases the stream's submit lock.
    #[inline]
    fn unlock(&mut self) {
        if self.queued {
            self.mark();
        }
        if self.recent.is_some() {
            self.is_published = self.stream.submitted.load(Relaxed) == self.number;
            if self.stream.watching_captures.load(Relaxed) > 0 {
                self.stream.queue.shared().inspect(|queue| queue.resume_intercepting());
            }
            self.recent = None;
        }
    }

    /// The place that this submission ends at. Others must not wait for it before it is marked.
    #[inline]
    pub(crate) fn place(&self) -> Place {
        Place::of_submission(Arc::clone(&self.stream.timeline), self.number)
    }

    /// Describes the work that is queued from here on, for traces and forecasts.
    pub(crate) fn label(&mut self, label: Label) {
        self.label = label;
        self.observe();
    }

    /// Starts to observe the work that is queued from here on, if anything would be reported.
    #[inline]
    fn observe(&mut self) {
        if Observed::is_wanted(self.stream, self.number) {
            let observed = Observed::start(self.stream, &self.label.name, self.number);
            self.queued |= self.observed.insert(observed).is_timed();
        }
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        // Unlock first, since the code below may run a `tracing` subscriber or a waker, which may
        // submit work.
        self.unlock();
        let is_published = self.is_published;
        if let Some(observed) = self.observed.take_if(|_| is_published) {
            observed.report(self.stream, self.number);
        }
        // A submission that was split uses two numbers, and so could skip a multiple of
        // `QUERY_EVERY`. The test therefore also accepts the next number.
        if is_published && !self.is_held && self.number % QUERY_EVERY < 2 && self.number > 1 {
            // The latest work has rarely finished. Work from half of `QUERY_EVERY` submissions ago
            // usually has, and the search of the earlier places then makes no query.
            let place = self.number - self.number % QUERY_EVERY - QUERY_EVERY / 2;
            let timeline = &self.stream.timeline;
            let _ = timeline.refresh(place, place).and_then(|()| timeline.refresh(0, place));
        }
    }
}

/// Step 4: records `place` in each allocation. Unless `is_whole` is set, only part of the work was
/// queued, so an overwrite is recorded as having overwritten nothing.
#[inline]
fn record(place: &Place, uses: &[Use<'_>], is_whole: bool) {
    for used in uses {
        let access = if is_whole { used.access } else { used.access.if_partly_queued() };
        used.allocation.note(place, access);
    }
}

fn is_in_graph(used: &Use<'_>) -> bool {
    used.allocation.is_in_graph.load(Relaxed)
}

/// Locks the allocations in `uses` that belong to a graph.
///
/// A graph uses its memory without borrowing it, so the borrow checker cannot prevent races. These
/// locks exclude other submissions instead. Returns an error if a use would race with the host's
/// use of pinned memory.
fn lock_graph_memory<'a>(uses: &[Use<'a>]) -> Result<SmallVec<[MutexGuard<'a, ()>; 4]>> {
    let mut in_graphs: SmallVec<[_; 4]> = uses.iter().copied().filter(is_in_graph).collect();
    // Lock in address order, so that submissions cannot deadlock. If an allocation is listed more
    // than once, keep a use that writes.
    in_graphs.sort_unstable_by_key(|used| (Arc::as_ptr(used.allocation), !used.writes()));
    in_graphs.dedup_by_key(|used| Arc::as_ptr(used.allocation));
    let lock = |Use { allocation, access }: Use<'a>| {
        let guard = allocation.submit_lock.lock();
        allocation.is_temporary.store(false, Relaxed);
        if allocation.is_pinned && allocation.uses.lock().host.conflicts(access.writes()) {
            let reason = "the host is using a pinned buffer of the graph; drop its `PinnedRef` or \
                          `PinnedMut` first";
            return Err(Error::invalid("launch of a graph", reason));
        }
        Ok(guard)
    };
    in_graphs.into_iter().map(lock).collect()
}
