//! This thread's capture, and what the rest of the crate asks of it.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::RwLockReadGuard;

use super::foreign::wait_for_captures;
use super::memory::Held;
use super::recording::Recording;
use super::state::{Capture, Exposed, is_captured};
use crate::backend::{ParameterUse, Region, Work};
use crate::completion::Place;
use crate::device::Device;
use crate::device::allocation::{Allocation, Use};
use crate::device::stream_state::StreamState;
use crate::error::{Error, Result};

thread_local! {
    /// It has no destructor, so it can be used from the destructors of other thread-locals.
    static CAPTURE: RefCell<ManuallyDrop<Option<Box<Capture>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

const CLAIMED: &str = "a capture claims the work";

/// `f` must drop no buffer or kernel, whose destructor may come back here.
#[inline]
fn with<R>(f: impl FnOnce(&mut Capture) -> R) -> Option<R> {
    CAPTURE.with_borrow_mut(|capture| capture.as_deref_mut().map(f))
}

/// Runs `f` with `capture` as this thread's, and restores the earlier one even if `f` panics.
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

/// Captures what `f` queues on `root` and its forks. Foreign calls' temporaries may use `blocks`.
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
            // Once the driver's capture is ruined, each call fails with a code that names no cause.
            (Err(Error::Driver { .. } | Error::Foreign { .. }), Err(cause)) => Err(cause),
            (outcome, recording) => outcome.and(recording),
        }
    })
}

/// Runs `f`, whose work is queued for real.
pub(crate) fn suspended<R>(f: impl FnOnce() -> R) -> R {
    scope(None, f)
}

/// Has `make` allocate for real what may turn out to be a temporary.
#[cold]
pub(crate) fn allocate(make: impl FnOnce() -> Result<Arc<Allocation>>) -> Result<Arc<Allocation>> {
    drop(with(|Capture { recording, .. }| recording.temporaries.collect(&mut recording.memory)));
    let allocation = suspended(make)?;
    if allocation.bytes > 0 {
        with(|capture| capture.recording.temporaries.add(&allocation));
    }
    Ok(allocation)
}

/// Runs `f`, which makes several submissions on `stream` that together touch `uses`. The capture
/// gets all of them or, if `f` fails, none.
pub(crate) fn all_or_nothing<R>(
    stream: &StreamState,
    uses: &[Use<'_>],
    f: impl FnOnce() -> Result<R>,
) -> Result<R> {
    if !claims(Some(stream), uses) {
        return f();
    }
    // The stream joins now, or the submissions before the first that touches captured memory would run.
    let saved = with(|capture| capture.save(stream)).expect(CLAIMED)?;
    let result = f();
    let _removed = with(|capture| capture.restore(result.is_err().then_some(saved)));
    result
}

#[inline]
pub(crate) fn is_active() -> bool {
    with(|_| ()).is_some()
}

/// Whether work with these uses, on `stream` or on the host, belongs to this thread's capture.
#[inline]
pub(crate) fn claims(stream: Option<&StreamState>, uses: &[Use<'_>]) -> bool {
    with(|capture| capture.claims(stream, uses)) == Some(true)
}

/// Refuses to do `what`, which cannot be recorded, if the capture [`claims`] it.
#[inline]
pub(crate) fn refuse(
    stream: Option<&StreamState>,
    uses: &[Use<'_>],
    what: &'static str,
) -> Result<()> {
    if claims(stream, uses) { Err(Error::Capture { what }) } else { Ok(()) }
}

/// The end of what `stream` has recorded, if the stream is captured.
#[inline]
pub(crate) fn end(stream: &StreamState) -> Option<Result<Place>> {
    with(|capture| {
        capture.has(stream).then(|| capture.join(stream, Vec::new()).map(|()| capture.end(stream)))
    })?
}

/// Says that other code has been given `stream`, so that a capture of it gets that code's work.
pub(crate) fn lend(stream: &StreamState) -> Result<()> {
    with(|it| it.has(stream).then(|| it.foreign.begin(stream))).flatten().unwrap_or(Ok(()))
}

/// Keeps captures off `stream`, so that another library's work on it runs. May block.
pub(crate) fn lock_foreign(stream: &StreamState) -> Result<RwLockReadGuard<'_, ()>> {
    let what = "use another library on the default stream while a blocking stream is captured";
    match with(|capture| capture.foreign.has(stream)) {
        Some(true) => Err(Error::Capture { what }),
        _ => wait_for_captures(stream),
    }
}

/// Orders `stream` behind `place` if either is captured, which makes `stream` a fork.
pub(crate) fn wait(stream: &StreamState, place: &Place) -> Option<Result<()>> {
    if !is_captured(place) {
        let what = "make captured work wait for pending work outside the capture";
        let outcome = || place.query().unwrap_or(Err(Error::Capture { what }));
        return claims(Some(stream), &[]).then(outcome);
    }
    let joined = with(|capture| Some(capture.join(stream, capture.nodes_of(place)?)));
    let what = "wait, outside a capture, for an event that was last recorded in it";
    Some(joined.flatten().unwrap_or(Err(Error::Capture { what })))
}

/// Records `works`, which the capture [`claims`], to run one after another.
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
    with(record).expect(CLAIMED)
}

/// Like [`record`], for another graph, whose parameters become this one's too.
pub(crate) fn record_graph<'w>(
    stream: &StreamState,
    works: impl ExactSizeIterator<Item: Deref<Target = Work<'w>>>,
    memory: &[Held],
    parameters: &[ParameterUse],
) -> Result<Place> {
    let (count, uses) = (works.len(), Vec::from_iter(memory.iter().map(Held::as_use)));
    let place = record(stream, works, &uses)?;
    with(|Capture { recording, .. }| {
        let start = recording.nodes.len() - count;
        let shift = |used: &ParameterUse| ParameterUse { node: start + used.node, ..*used };
        recording.parameters.extend(parameters.iter().map(shift));
        for Held { allocation, has_temporaries, .. } in memory {
            let known = recording.memory.entry(Arc::as_ptr(allocation));
            known.and_modify(|known| known.has_temporaries = *has_temporaries);
        }
    });
    Ok(place)
}

/// Calls `queue`, which queues one piece of work. If that is recorded, notes the id of each of its
/// `parameters` with the index of its argument.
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

/// Decides where a foreign call on `stream` finds `region`.
pub(crate) fn expose<'a>(stream: &StreamState, used: Use<'a>, region: Region) -> Exposed<'a> {
    let expose = |capture: &mut Capture| {
        capture.claims(Some(stream), &[used]).then(|| capture.expose(used, region))
    };
    with(expose).flatten().unwrap_or_else(|| Exposed::in_place(used, region))
}

/// Records what `call` has another library queue on `stream`, if the capture [`claims`] it.
/// Otherwise returns `None`, without calling it.
pub(crate) fn record_foreign(
    stream: &StreamState,
    memory: &[Exposed<'_>],
    call: impl FnOnce() -> Result<()>,
) -> Result<Option<Place>> {
    let uses: Vec<_> = memory.iter().map(|exposed| exposed.used).collect();
    CAPTURE.with_borrow(|capture| memory.iter().try_for_each(|it| it.check(capture.as_deref())))?;
    if !claims(Some(stream), &uses) {
        return Ok(None);
    }
    stream.queue.as_shared().expect("the caller has shared it").check_capturable()?;
    with(|capture| capture.join(stream, capture.hazards(&uses))).expect(CLAIMED)?;
    call()?;
    with(|capture| capture.record_foreign(stream, memory)).expect(CLAIMED).map(Some)
}
