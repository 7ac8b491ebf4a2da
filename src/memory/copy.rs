//! Copies of whole views, within a device and between two.

use std::sync::Arc;

use super::allocate::chunk_len;
use super::{View, ViewMut, peer};
use crate::backend::Work;
use crate::capture;
use crate::completion::{Completion, Place};
use crate::device::Device;
use crate::device::allocation::Allocation;
use crate::device::pool::FirstUse;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::submit;

/// The minimum size of the pieces in which a copy between devices goes through pinned memory.
const PIECE_BYTES: usize = 8 << 20;

pub(super) fn copy<T: Element>(to: ViewMut<'_, T>, from: View<'_, T>) -> Result<Completion> {
    Error::check_len("the source of the copy", to.0.len, from.len)?;
    if let Some(stream) = direct_stream(to.0.allocation, from.allocation) {
        return direct_copy(&stream, to, from).map(|place| stream.state().completion(place));
    }
    let down = from.device().current_stream();
    let up = to.device().current_stream();
    capture::refuse("capture a copy between devices")?;
    // Reading a lost device's memory would cause a fault that loses the reading device too.
    down.state().device.check()?;
    if from.len == 0 {
        // An empty copy is ordered on the target's stream, and reports its fault, like any other.
        return direct_copy(&up, ViewMut(to.0), to.0).map(|place| up.state().completion(place));
    }
    let is_pinned = to.0.allocation.is_pinned || from.allocation.is_pinned;
    if !is_pinned && peer::can_read(up.device(), down.device()) {
        match direct_copy(&up, ViewMut(to.0), from) {
            // Peer access may not cover memory that another library allocated, so fall back to a
            // copy through the host.
            Err(Error::Driver { .. }) => {}
            copied => return copied.map(|place| up.state().completion(place)),
        }
    }
    // A graph that is launched between two pieces would see or leave a mix of old and new data. So
    // a source or target that a graph uses is accessed with a single copy, through temporary device
    // memory.
    let has_pieces = from.len * size_of::<T>() > PIECE_BYTES;
    let snapshot = (has_pieces && from.allocation.is_shared_with_graph())
        .then(|| snapshot(&down, from))
        .transpose()?;
    let from = snapshot.as_ref().map_or(from, |snapshot| View::new(snapshot, from.len));
    if !(has_pieces && to.0.allocation.is_shared_with_graph()) {
        return copy_through_host(to, from, [&down, &up]);
    }
    let staged = Allocation::on_device(&up, from.len * size_of::<T>())?;
    let staged = View::new(&staged, from.len);
    copy_through_host(ViewMut(staged), from, [&down, &up])?;
    direct_copy(&up, to, staged).map(|place| up.state().completion(place))
}

/// Queues a single copy of `from` to new memory on the stream's device, and returns that memory.
pub(super) fn snapshot<T: Element>(stream: &Stream, from: View<'_, T>) -> Result<Arc<Allocation>> {
    let snapshot = Allocation::on_device(stream, from.len * size_of::<T>())?;
    direct_copy(stream, ViewMut(View::new(&snapshot, from.len)), from)?;
    Ok(snapshot)
}

/// Returns the current stream of a device that can access both allocations, if either allocation's
/// device can. A device can access its own memory, and a device that runs on the host can also
/// access any host memory.
pub(super) fn direct_stream(target: &Allocation, source: &Allocation) -> Option<Stream> {
    let reaches = |device: &Device, memory: &Allocation| {
        memory.device == *device || (device.runs_on_host() && memory.is_host_memory())
    };
    let mut devices = [&target.device, &source.device].into_iter();
    devices.find(|it| reaches(it, target) && reaches(it, source)).map(Device::current_stream)
}

/// Queues a single copy between two views of equal length, which the stream's device can access.
pub(super) fn direct_copy<T: Element>(
    stream: &Stream,
    to: ViewMut<'_, T>,
    from: View<'_, T>,
) -> Result<Place> {
    assert_eq!(to.0.len, from.len);
    let work = Work::Copy { to: to.region(), from: from.region() };
    // SAFETY: the views have the same length and type, and the target is borrowed mutably.
    unsafe { submit(stream.state(), &work, &[to.write(), from.read()]) }
}

/// Copies between two views that no single device can access together. Each piece is copied to the
/// source device's pinned memory, from there to the target device's pinned memory on a CPU stream,
/// and then to the target. Each step waits only for steps queued before it, so the copy cannot
/// deadlock however few hardware queues there are.
fn copy_through_host<T: Element>(
    to: ViewMut<'_, T>,
    from: View<'_, T>,
    [down, up]: [&Stream; 2],
) -> Result<Completion> {
    let across = match [up, down].into_iter().find(|stream| stream.device().runs_on_host()) {
        Some(stream) => stream.clone(),
        None => Stream::new(&Device::open("cpu")?)?,
    };
    // All pieces are queued at once, and each takes up to three entries of a queue. So the number
    // of pieces is limited, to keep the queues from filling up and blocking.
    let most_pieces = down.state().depth().min(up.state().depth()).div_ceil(8);
    let piece = chunk_len::<T>(down, PIECE_BYTES).min(chunk_len::<T>(up, PIECE_BYTES));
    let step = piece.max(from.len.div_ceil(most_pieces));
    let step = step.min(from.len).max(1);
    // Two blocks on each side let the copies overlap. Each block's record of uses orders its reuse.
    let blocks = |stream: &Stream, end: &Allocation| -> Result<Vec<_>> {
        let count = if end.is_host_memory() { 0 } else { from.len.div_ceil(step).min(2) };
        let bytes = step * size_of::<T>();
        let first_use = FirstUse::Stream(stream.state());
        (0..count).map(|_| Allocation::pinned_now(stream.device(), bytes, first_use)).collect()
    };
    let lower = blocks(down, from.allocation)?;
    let upper = blocks(up, to.0.allocation)?;

    let mut done = Completion::ready(Ok(()));
    for (piece, start) in (0..from.len).step_by(step).enumerate() {
        let len = step.min(from.len - start);
        let mut source = from.narrow(start..start + len)?;
        let target = ViewMut(to.0.narrow(start..start + len)?);
        if let Some(block) = lower.get(piece % 2) {
            direct_copy(down, ViewMut(View::new(block, len)), source)?;
            source = View::new(block, len);
        }
        done = match upper.get(piece % 2) {
            Some(block) => {
                direct_copy(&across, ViewMut(View::new(block, len)), source)?;
                up.state().completion(direct_copy(up, target, View::new(block, len))?)
            }
            None => across.state().completion(direct_copy(&across, target, source)?),
        };
    }
    Ok(done)
}
