//! This thread's capture, and the functions through which the rest of the crate uses it.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use super::foreign::shared;
use super::memory::RetainedAllocation;
use super::random_fill::{RandomFill, SharedPosition};
use super::recording::Recording;
use super::state::{Capture, DeclaredMemory, is_captured};
use crate::backend::{ParameterUse, Region, Work};
use crate::completion::Place;
use crate::device::Device;
use crate::device::allocation::{Allocation, Use};
use crate::device::stream_state::StreamState;
use crate::error::{Error, Result};

thread_local! {
    /// This thread-local has no destructor, so the destructors of other thread-locals can use it.
    static CAPTURE: RefCell<ManuallyDrop<Option<Box<Capture>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

const CAPTURING: &str = "this thread is capturing";

/// Calls `f` with this thread's capture, if there is one. `f` must not drop a buffer or a kernel,
/// because their destructors may borrow `CAPTURE` again.
#[inline]
fn with<R>(f: impl FnOnce(&mut Capture) -> R) -> Option<R> {
    CAPTURE.with_borrow_mut(|capture| capture.as_deref_mut().map(f))
}

/// Runs `f` with `capture` as this thread's capture. Restores the previous capture afterwards, even
/// if `f` panics.
fn scope<R>(capture: Option<Box<Capture>>, f: impl FnOnce() -> R) -> R {
    struct Restore(Option<Box<Capture>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            CAPTURE.with_borrow_mut(|current| std::mem::swap(&mut **current, &mut self.0));
        }
    }

    let _restore = Restore(ManuallyDrop::into_inner(CAPTURE.replace(ManuallyDrop::new(capture))));
    f()
}

/// Captures the work that `f` queues on `root` and its forks. The temporaries that foreign calls
/// use may be placed in `blocks`.
pub(crate) fn run(
    device: &Device,
    root: &StreamState,
    blocks: Vec<Arc<Allocation>>,
    f: impl FnOnce() -> Result<()>,
) -> Result<Recording> {
    if is_active() {
        return Err(Error::Capture { what: "begin a capture inside another" });
    }
    root.device.check()?;
    let mut capture = Box::new(Capture::new(device, blocks));
    capture.join(root, Vec::new())?;
    scope(Some(capture), || {
        let outcome = f();
        let capture = CAPTURE.with_borrow_mut(|capture| capture.take()).expect("`scope` set it");
        match (outcome, capture.finish()) {
            // Once the driver's capture is invalidated, each call fails with a code that names no
            // cause. So the capture's own error is returned instead.
            (Err(Error::Driver { .. } | Error::Foreign { .. }), Err(cause)) => Err(cause),
            (outcome, recording) => outcome.and(recording),
        }
    })
}

/// Runs `f` with this thread's capture suspended, so that the work of `f` is queued, not recorded.
pub(crate) fn suspended<R>(f: impl FnOnce() -> R) -> R {
    if is_active() { scope(None, f) } else { f() }
}

/// Calls `make` with the capture suspended, and tracks the new allocation as a possible temporary.
/// If `make` runs out of memory, frees any dropped temporaries and tries once more.
#[cold]
pub(crate) fn allocate(
    bytes: usize,
    make: impl Fn() -> Result<Arc<Allocation>>,
) -> Result<Arc<Allocation>> {
    drop(with(|Capture { recording: it, .. }| it.temporaries.make_room(&mut it.memory, bytes)));
    let allocation = suspended(&make).or_else(|error| {
        let all = |it: &mut Recording| it.temporaries.collect(&mut it.memory, usize::MAX);
        let has_freed =
            with(|capture| all(&mut capture.recording)).is_some_and(|it| !it.is_empty());
        if has_freed && error.is_out_of_memory() { suspended(&make) } else { Err(error) }
    })?;
    if allocation.bytes > 0 {
        with(|capture| capture.recording.temporaries.add(&allocation));
    }
    Ok(allocation)
}

/// Fails this thread's capture, if there is one. Call this when `error` has left some work only
/// partly recorded.
pub(crate) fn fail(error: &Error) {
    with(|capture| capture.watched.fail(error));
}

/// Makes `stream` a part of this thread's capture, if there is one.
pub(crate) fn add_stream(stream: &StreamState) -> Result<()> {
    with(|capture| capture.join(stream, Vec::new())).unwrap_or(Ok(()))
}

#[inline]
pub(crate) fn is_active() -> bool {
    with(|_| ()).is_some()
}

/// Whether this thread is capturing work of `device`.
pub(crate) fn is_on(device: &Device) -> bool {
    with(|capture| Arc::ptr_eq(&capture.device, &device.inner().state)) == Some(true)
}

/// Whether this thread's capture has begun on `stream`, or has forked to it.
pub(crate) fn has(stream: &StreamState) -> bool {
    with(|capture| capture.has(stream)) == Some(true)
}

/// Whether `used` would race with work that this thread's capture has recorded.
pub(crate) fn races_with(used: Use<'_>) -> bool {
    with(|capture| capture.hazards(&[used]).is_empty()) == Some(false)
}

/// Returns an error if this thread is capturing. `what` names the action that cannot be recorded.
#[inline]
pub(crate) fn refuse(what: &'static str) -> Result<()> {
    if is_active() { Err(Error::Capture { what }) } else { Ok(()) }
}

/// Returns the place at the end of the work recorded on `stream`, or `None` if the stream is not
/// being captured.
#[inline]
pub(crate) fn end(stream: &StreamState) -> Option<Result<Place>> {
    with(|capture| {
        capture.has(stream).then(|| capture.join(stream, Vec::new()).map(|()| capture.end(stream)))
    })?
}

/// Notes that other code has been given `stream`, so that a capture of the stream detects the work
/// that this code queues.
pub(crate) fn lend(stream: &StreamState) -> Result<()> {
    with(|it| it.has(stream).then(|| it.watched.add(stream))).flatten().unwrap_or(Ok(()))
}

/// Makes `stream` wait for `place`, if this thread is capturing or `place` belongs to a capture.
/// Otherwise returns `None`, and the caller must queue a real wait.
pub(crate) fn wait(stream: &StreamState, place: &Place) -> Option<Result<()>> {
    if !is_captured(place) {
        let what = "make captured work wait for pending work outside the capture";
        let outcome = || place.query().unwrap_or(Err(Error::Capture { what }));
        return is_active().then(outcome);
    }
    let joined = with(|capture| Some(capture.join(stream, capture.nodes_of(place)?)));
    let what = "wait, outside a capture, for an event that was last recorded in it";
    Some(joined.flatten().unwrap_or(Err(Error::Capture { what })))
}

/// Records `works` in this thread's capture, to run one after another.
#[cold]
pub(crate) fn record<'w>(
    stream: &StreamState,
    works: impl Iterator<Item: Deref<Target = Work<'w>>>,
    uses: &[Use<'_>],
) -> Result<Place> {
    let record = |capture: &mut Capture| {
        capture.join(stream, capture.hazards(uses))?;
        Ok(capture.record(stream, works.map(|work| work.to_static()), uses))
    };
    with(record).expect(CAPTURING)
}

/// Like [`record`], for the work of an existing graph. The capture also takes over that graph's
/// parameters and random fills.
pub(crate) fn record_graph<'w, 'm>(
    stream: &StreamState,
    works: impl ExactSizeIterator<Item: Deref<Target = Work<'w>>>,
    memory: impl Iterator<Item = &'m RetainedAllocation> + Clone,
    parameters: &[ParameterUse],
    random_fills: &[RandomFill],
) -> Result<Place> {
    let count = works.len();
    let uses = Vec::from_iter(memory.clone().map(RetainedAllocation::as_use));
    let place = record(stream, works, &uses)?;
    with(|Capture { recording, .. }| {
        let start = recording.nodes.len() - count;
        let shift = |used: &ParameterUse| ParameterUse { node: start + used.node, ..*used };
        recording.parameters.extend(parameters.iter().map(shift));
        let shift = |random_fill: &RandomFill| RandomFill {
            node: start + random_fill.node,
            ..random_fill.clone()
        };
        recording.random_fills.extend(random_fills.iter().map(shift));
        for RetainedAllocation { allocation, has_temporaries, .. } in memory {
            let known = recording.memory.entry(Arc::as_ptr(allocation));
            known.and_modify(|known| known.has_temporaries = *has_temporaries);
        }
    });
    Ok(place)
}

/// Calls `queue`, which must queue one piece of work. If the work is recorded, notes that its node
/// uses `parameters`. Each entry is a parameter's id and the index of its argument.
pub(crate) fn with_parameters<R>(
    parameters: &[(u64, usize)],
    queue: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let before = with(|capture| capture.recording.nodes.len());
    let queued = queue()?;
    with(|Capture { recording, .. }| {
        let node = recording.nodes.len().checked_sub(1).filter(|&last| Some(last) >= before)?;
        let at_node = |&(id, argument)| ParameterUse { id, node, argument };
        recording.parameters.extend(parameters.iter().map(at_node));
        Some(())
    });
    Ok(queued)
}

/// Calls `record`, which must record one random fill. Each launch of the graph will advance
/// `position` by `blocks` Philox blocks for that fill.
pub(crate) fn with_random_fill<R>(
    position: SharedPosition,
    blocks: u64,
    record: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let recorded = record()?;
    with(|Capture { recording, .. }| {
        recording.random_fills.push(RandomFill {
            node: recording.nodes.len() - 1,
            position,
            blocks,
        });
    });
    Ok(recorded)
}

/// Chooses the address that a foreign call is given for `region`. During a capture, that may differ
/// from the buffer's own address.
pub(crate) fn declare(used: Use<'_>, region: Region) -> DeclaredMemory<'_> {
    with(|capture| capture.declare(used, region))
        .unwrap_or_else(|| DeclaredMemory::in_place(used, region))
}

/// If this thread is capturing, runs `call` and records the work that it makes another library
/// queue on `stream`. Otherwise returns `None` without running `call`.
pub(crate) fn record_foreign(
    stream: &StreamState,
    memory: &[DeclaredMemory<'_>],
    mut call: impl FnMut() -> Result<()>,
) -> Result<Option<Place>> {
    CAPTURE.with_borrow(|capture| memory.iter().try_for_each(|it| it.check(capture.as_deref())))?;
    let uses: Vec<_> = memory.iter().map(|declared| declared.used).collect();
    if with(|capture| capture.join(stream, capture.hazards(&uses))).transpose()?.is_none() {
        return Ok(None);
    }
    // The lock keeps other threads' submissions out of the driver's capture.
    let submit_lock = stream.submit_lock.lock();
    let captured = shared(stream).record(&mut call);
    drop(submit_lock);
    let captured = stream.device.note(captured);
    let record = |capture: &mut Capture| {
        let captured = capture.watched.note(captured)?;
        Ok(Some(capture.record_foreign(stream, memory, captured)))
    };
    with(record).expect(CAPTURING)
}
