//! Moving device memory between `CudaSlice` and `Buffer`, without a copy.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut};

use super::{adopt_stream, gpu};
use crate::capture;
use crate::completion::{Kind, Label};
use crate::device::allocation::Allocation;
use crate::device::pool::Block;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Writable};
use crate::submit::Submission;

/// Runs `calls` with cudarc's deferred error set aside, so that they do not consume an error that
/// belongs to another caller.
pub(super) fn past_deferred_error<R>(context: &CudaContext, calls: impl FnOnce() -> R) -> R {
    let deferred = context.check_err();
    let result = calls();
    context.record_err(deferred);
    result
}

/// Takes over a `CudaSlice`. Uses of the buffer wait for the work queued so far on the slice's
/// stream, and for whatever else cudarc has tracked.
///
/// # Errors
///
/// If the slice's stream cannot be [adopted](adopt_stream) or is being captured, if a wait fails,
/// or if the device's memory limit would be exceeded. The slice is returned with the error.
#[allow(clippy::result_large_err, reason = "the error hands the slice back")]
pub fn from_slice<T: Element>(slice: CudaSlice<T>) -> Result<Buffer<T>, (Error, CudaSlice<T>)> {
    let (owner, len, size) = (Arc::clone(slice.stream()), slice.len(), slice.num_bytes());
    let mut slice = Some(slice);
    let mut take_over = || {
        let stream = adopt_stream(&owner)?;
        if len == 0 {
            // cudarc gives an empty slice no memory.
            return Buffer::stale(&stream, 0);
        }
        capture::refuse(Some(stream.state()), &[], "take over a slice of a captured stream")?;
        let (gpu, _lock) = (gpu(stream.device())?, capture::lock_foreign(stream.state())?);
        let _entered = gpu.context.enter()?;
        let mut submission = Submission::begin(stream.state())?;
        // `leak` waits for cudarc's tracked uses too, but when that fails the slice is gone.
        let wait_for_uses = || {
            // Dropping the guard would record a write, replacing one whose wait may have failed.
            std::mem::forget(slice.as_mut().expect("not taken yet").device_ptr_mut(&owner));
            Ok(owner.context().check_err()?)
        };
        submission.queue(|_| past_deferred_error(owner.context(), wait_for_uses))?;
        // The pooled stream that replaces the per-thread stream must follow those waits too.
        submission.queue(|queue| queue.begin())?;
        let allocation = Allocation::adopt(stream.device(), size, || {
            let slice = slice.take().expect("the slice is taken only once");
            let address = past_deferred_error(owner.context(), || slice.leak());
            // SAFETY: the slice was leaked, so nothing else frees the address.
            let memory = unsafe { gpu.own(address) };
            let uses = smallvec::smallvec![submission.split(false)];
            Block { memory, size, home: u64::MAX, uses }
        })?;
        Ok(Buffer::from_allocation(allocation, len))
    };
    take_over().map_err(|error| (error, slice.expect("an error leaves the slice")))
}

/// Gives a buffer to cudarc, as a slice of `stream`. Later work on that stream waits for the
/// buffer's earlier uses.
///
/// # Errors
///
/// [`Error::DeviceMismatch`], or [`Error::Invalid`] if a graph still refers to the buffer, or if it
/// is a part or borrowed memory. The buffer is handed back with the error.
pub fn into_slice<T: Element>(
    mut buffer: Buffer<T>,
    stream: &Arc<CudaStream>,
) -> Result<CudaSlice<T>, (Error, Buffer<T>)> {
    let prepare = |buffer: &mut Buffer<T>| {
        // Checked first, or a graph could be launched and dropped after the ordering below.
        buffer.check_unshared()?;
        let used = buffer.as_view_mut().update();
        if !used.allocation.is_pooled() {
            let reason = "cudarc cannot free a part or borrowed memory; use `copy_to_slice`";
            return Err(Error::invalid("buffer", reason));
        }
        let adopted = adopt_stream(stream)?;
        adopted.device().check_same(&used.allocation.device, "the buffer")?;
        capture::refuse(Some(adopted.state()), &[used], "hand a buffer over to a captured stream")?;
        let _lock = capture::lock_foreign(adopted.state())?;
        let label = Label::new("hand-over", Kind::default());
        Submission::run(adopted.state(), label, &[used], |_| Ok(()))?;
        let gpu = gpu(adopted.device())?;
        Ok((gpu, gpu.context.enter()?))
    };
    let (gpu, _entered) = match prepare(&mut buffer) {
        Ok(prepared) => prepared,
        Err(error) => return Err((error, buffer)),
    };
    let len = buffer.len();
    let memory = Arc::into_inner(buffer.allocation).expect("it is not shared").into_memory();
    let address = memory.address();
    gpu.disown(memory);
    Ok(past_deferred_error(stream.context(), || {
        // SAFETY: the memory is a whole allocation of this context, and has just been disowned.
        let mut slice = unsafe { stream.upgrade_device_ptr(address, len) };
        // Counts as a write, so that cudarc's other streams wait too.
        drop(slice.device_ptr_mut(stream));
        slice
    }))
}
