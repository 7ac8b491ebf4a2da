//! A registry of the streams that this crate shares with other code, keyed by their CUDA handles.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUcontext, CUstream};
use parking_lot::Mutex;

use crate::backend::gpu::streams::{LEGACY, PER_THREAD};
use crate::completion::{Completion, Timeline, abort_count};
use crate::device::stream_state::StreamState;
use crate::error::Result;

/// The addresses of a stream's context, of its handle, and of its `CudaStream` wrapper. The last is
/// zero for a raw handle or a built-in stream.
pub(super) type Key = [usize; 3];

struct Known {
    state: Weak<StreamState>,
    /// The timeline outlives `state`, because a faulted stream's slices still hold invalid data
    /// after the last `Stream` for it is dropped.
    timeline: Arc<Timeline>,
    wrapper: Weak<CudaStream>,
}

static KNOWN: Mutex<BTreeMap<Key, Known>> = Mutex::new(BTreeMap::new());

/// Identifies a CUDA stream.
#[derive(Clone, Copy)]
pub(super) struct Handle<'a> {
    pub(super) context: CUcontext,
    pub(super) raw: CUstream,
    pub(super) wrapper: Option<&'a Arc<CudaStream>>,
}

pub(super) fn key(context: CUcontext, raw: CUstream, wrapper: Option<&CudaStream>) -> Key {
    // cudarc makes a new wrapper for each use of a built-in stream, so the key leaves the wrapper
    // out.
    let (raw, wrapper) = match raw {
        _ if raw.is_null() || raw == LEGACY => (0, None),
        _ if raw == PER_THREAD => (raw.addr(), None),
        _ => (raw.addr(), wrapper),
    };
    [context.addr(), raw, wrapper.map_or(0, |wrapper| std::ptr::from_ref(wrapper).addr())]
}

/// Returns the state that is registered for `handle`. If there is none, registers and returns the
/// state that `create` makes.
pub(super) fn get_or_create(
    handle: Handle<'_>,
    create: impl FnOnce() -> Result<Arc<StreamState>>,
) -> Result<Arc<StreamState>> {
    let Handle { context, raw, wrapper } = handle;
    let own_key = key(context, raw, wrapper.map(Arc::as_ref));
    let mut all = KNOWN.lock();
    if let Some(state) = all.get(&own_key).and_then(|known| known.state.upgrade()) {
        return Ok(state);
    }
    all.retain(|_, Known { state, timeline, wrapper }| {
        state.strong_count() > 0 || (wrapper.strong_count() > 0 && timeline.is_faulted())
    });
    let state = create()?;
    if let Some(fault) = all.remove(&own_key).and_then(|old| old.timeline.current_fault()) {
        state.timeline.fail(0, fault);
    }
    // Also register the raw handle without its wrapper. Adopting the raw handle then gives the same
    // stream, so that one capture covers work queued through either.
    for (key, wrapper) in [(own_key, wrapper), (key(context, raw, None), None)] {
        all.entry(key).or_insert_with(|| Known {
            state: Arc::downgrade(&state),
            timeline: Arc::clone(&state.timeline),
            wrapper: wrapper.map(Arc::downgrade).unwrap_or_default(),
        });
    }
    Ok(state)
}

/// Returns a completion for the crate's own work on a stream, or `None` if there is no such work or
/// it is known to have succeeded. The driver knows nothing of the crate's faults, so CUDA events do
/// not report them.
pub(super) fn own_work(key: Key) -> Option<Completion> {
    let all = KNOWN.lock();
    let known = all.get(&key)?;
    if let Some(fault) = known.timeline.current_fault() {
        return Some(Completion::ready(Err(fault.into_error())));
    }
    let state = known.state.upgrade()?;
    drop(all);
    let last = state.last();
    (!last.succeeded()).then(|| Completion::through(last, state.settings.mode))
}

/// Returns a function that fails once `fail_pending` has been called for a stream, even if the
/// stream is adopted only later. CUDA events are not affected by `fail_pending`, so a wait for an
/// event needs this check.
pub(super) fn abort_check(key: Key) -> impl Fn() -> Result<()> {
    let count = abort_count();
    move || {
        let find = || KNOWN.lock().get(&key)?.timeline.aborted_since(count);
        (abort_count() != count).then(find).flatten().map_or(Ok(()), Err)
    }
}
