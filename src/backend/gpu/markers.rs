//! Detects that a stream's places have passed, by querying events and through callbacks.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::Gpu;
use super::event::OwnedEvent;
use super::hold::Release;
use super::vendor::{Vendor, call};
use crate::backend::nvidia::driver::Raw;
use crate::backend::{Opaque, Priority, Progress};
use crate::error::{Error, Result, catch_panic};
use crate::util::offload;

#[derive(Clone)]
pub(super) struct Marker {
    pub(super) event: Arc<OwnedEvent>,
    /// This is set for a gate. A gate's event is recorded before its hold, so the place passes only
    /// once the hold has been released too.
    pub(super) release: Option<Release>,
}

impl Marker {
    /// Makes `stream` wait for the place.
    ///
    /// # Safety
    ///
    /// `stream` is live, and its context is entered.
    pub(super) unsafe fn make_wait(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.event.make_wait(stream) }?;
        let release = self.release.filter(|release| !release.is_done());
        // SAFETY: as above.
        release.map_or(Ok(()), |release| unsafe { release.make_wait(stream) })
    }
}

pub(super) enum Found {
    Passed,
    Marker(Marker),
    /// The place's event has been deferred, or the driver failed to record it.
    Missing,
}

/// The markers of one queue. They are shared with callbacks, which may outlive the queue.
pub(super) struct Markers {
    gpu: &'static Gpu,
    pub(super) progress: Progress,
    /// This lock is never held during a driver call, so that a blocked submitter cannot block the
    /// reactor.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The places up to this one are known to have passed.
    passed: u64,
    /// The place of the latest submission.
    last: u64,
    /// The markers of the places after `passed`, in order. A marker also stands for the places
    /// between the previous marker and its own place.
    pending: VecDeque<(u64, Marker)>,
    /// Events for reuse. An event that is still referenced elsewhere is not recorded again.
    spare: Vec<Arc<OwnedEvent>>,
    /// The pooled streams on which [`Markers::watch`] has queued callbacks, each with the last
    /// place that it waits for.
    watchers: Vec<(u64, Raw<CUstream>)>,
    /// Resources to keep alive, each until its place has passed.
    kept: VecDeque<(u64, Opaque)>,
}

impl State {
    /// The last place that has a marker, or needs none because it has passed.
    fn last_covered(&self) -> u64 {
        self.pending.back().map_or(self.passed, |(place, _)| *place)
    }
}

impl Markers {
    pub(super) fn new(gpu: &'static Gpu, progress: Progress) -> Arc<Self> {
        Arc::new(Self { gpu, progress, state: Mutex::default() })
    }

    pub(super) fn find(&self, place: u64) -> Found {
        let state = self.state.lock();
        if place <= state.passed {
            return Found::Passed;
        }
        let index = state.pending.partition_point(|(last, _)| *last < place);
        state.pending.get(index).map_or(Found::Missing, |(_, marker)| Found::Marker(marker.clone()))
    }

    /// Returns an event to record, which is a spare event if possible. The context must be entered.
    #[inline]
    pub(super) fn event(&self) -> Result<Arc<OwnedEvent>> {
        let spare = self.state.lock().spare.pop();
        let spare = spare.or_else(|| self.gpu.spare_events.lock().pop());
        match spare.filter(|event| Arc::strong_count(event) == 1) {
            Some(event) => Ok(event),
            None => OwnedEvent::new(self.gpu.context, OwnedEvent::UNTIMED).map(Arc::new),
        }
    }

    /// Notes the latest submission, and its marker if it has one.
    #[inline]
    pub(super) fn push(&self, place: u64, marker: Option<Marker>) {
        let mut state = self.state.lock();
        state.last = place;
        if let Some(marker) = marker {
            state.pending.push_back((place, marker));
        }
    }

    /// Returns the place of the latest submission, if that place still needs a marker.
    pub(super) fn last_unmarked(&self) -> Option<u64> {
        let state = self.state.lock();
        (state.last > state.last_covered()).then_some(state.last)
    }

    /// Assigns `marker` to the places up to `place` that have none. Another thread may have given
    /// them a marker meanwhile, and `marker` is then not used, since it may be behind later work.
    pub(super) fn fill_in(&self, place: u64, marker: Marker) {
        let mut state = self.state.lock();
        if place > state.last_covered() {
            state.pending.push_back((place, marker));
        } else {
            state.spare.push(marker.event);
        }
    }

    /// Keeps `value` alive until the current submission has passed. The destructor of `value`
    /// must not call the driver.
    pub(super) fn keep(&self, value: Opaque) {
        let state = &mut *self.state.lock();
        state.kept.push_back((state.last + 1, value));
    }

    /// Recycles the events and resources of the places up to `place`. Makes no driver call.
    pub(super) fn pass(&self, place: u64) {
        let state = &mut *self.state.lock();
        let count = state.pending.partition_point(|(last, _)| *last <= place);
        state.spare.extend(state.pending.drain(..count).map(|(_, marker)| marker.event));
        state.passed = state.passed.max(place.min(state.last));
        state.kept.drain(..state.kept.partition_point(|(last, _)| *last <= place));
        for (_, watcher) in state.watchers.extract_if(.., |(last, _)| *last <= place) {
            self.gpu.streams.put(watcher, Priority::Normal, None);
        }
    }

    /// Returns all events and streams to the device when the queue is dropped. Makes no driver
    /// call.
    pub(super) fn retire(&self) {
        self.pass(u64::MAX);
        let events = std::mem::take(&mut self.state.lock().spare);
        self.gpu.spare_events.lock().extend(events);
    }

    /// Returns a closure that reports `place` as passed. The closure does not call the driver,
    /// because the driver may be stalled.
    fn report(self: &Arc<Self>, place: u64) -> impl FnOnce() + Send + use<> {
        let this = Arc::clone(self);
        move || {
            this.pass(place);
            this.progress.reach(place);
        }
    }

    /// Reports `place` once the work now queued on `stream` has finished. If the callback cannot be
    /// added, or the device is lost, the reactor's queries end the wait.
    ///
    /// # Safety
    ///
    /// `stream` is live, and its context is entered. `place` has passed by the time that the work
    /// queued on `stream` has finished.
    pub(super) unsafe fn report_behind(self: &Arc<Self>, stream: CUstream, place: u64) {
        let report = self.report(place);
        let doorbell = self.progress.doorbell();
        // The report runs on a helper thread, because wakers may call CUDA and a callback must not.
        let vendor = self.gpu.context.vendor();
        let callback = move |is_ok: bool| {
            if is_ok && vendor.has_true_callbacks() {
                offload::CALLBACKS.spawn(report)
            } else {
                doorbell()
            }
        };
        // SAFETY: the caller's promise.
        let _ = unsafe { call_back(vendor, stream, callback) };
    }

    /// Reports a marked place through a callback on another stream, since the place's own stream
    /// may have later work that waits for the report. The context must be entered.
    pub(super) fn watch(self: &Arc<Self>, place: u64, found: Found) -> Result<()> {
        let marker = match found {
            Found::Marker(marker) => marker,
            Found::Missing => return Ok(()),
            // The thread that saw the place pass may be blocked in its next query, so report here.
            Found::Passed => {
                offload::CALLBACKS.spawn(self.report(place));
                return Ok(());
            }
        };
        let mut state = self.state.lock();
        if state.watchers.iter().any(|&(last, _)| last == place) {
            return Ok(());
        }
        let earlier = state.watchers.iter().position(|&(last, _)| last < place);
        let earlier = earlier.map(|index| state.watchers.swap_remove(index).1);
        drop(state);

        let watcher = earlier.map_or_else(|| self.gpu.streams.take(Priority::Normal), Ok)?;
        // SAFETY: pooled streams are never destroyed, and the caller has entered the context.
        let waits = unsafe { marker.make_wait(watcher.0) };
        if waits.is_ok() {
            // SAFETY: as above, and the stream now waits for the place.
            unsafe { self.report_behind(watcher.0, place) };
        }
        self.state.lock().watchers.push((place, watcher));
        waits
    }
}

/// Calls `callback` once the work now queued on `stream` has finished. The argument says whether
/// that work succeeded. Unlike a host function, the callback runs after a fault too.
///
/// # Safety
///
/// `stream` is live, and its context is entered. Neither `callback` nor its destructor calls CUDA.
pub(crate) unsafe fn call_back<F: FnOnce(bool) + Send + 'static>(
    vendor: Vendor,
    stream: CUstream,
    callback: F,
) -> Result<()> {
    unsafe extern "C" fn call<F: FnOnce(bool)>(_: CUstream, status: u32, data: *mut c_void) {
        // SAFETY: `data` is the box created below, and the driver calls back only once.
        let callback = unsafe { Box::from_raw(data.cast::<F>()) };
        let _ = catch_panic(|| callback(status == 0));
    }

    let data = Box::into_raw(Box::new(callback));
    // SAFETY: the caller's promise, and the data is what `call` expects.
    let added = unsafe { call!(vendor, cuStreamAddCallback(stream, call::<F>, data.cast(), 0)) };
    // A sticky error may come from earlier work, in which case the callback was still queued.
    if added.as_ref().is_err_and(|error| !matches!(error, Error::DeviceLost { .. })) {
        // SAFETY: the callback was not queued, so nothing else frees `data`.
        drop(unsafe { Box::from_raw(data) });
    }
    added
}
