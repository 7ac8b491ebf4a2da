//! Moving device memory between `CudaSlice` and `Buffer`, without a copy.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut};

use super::{adopt_stream, gpu};
use crate::capture;
use crate::completion::{CostKey, Label, Place};
use crate::device::allocation::Allocation;
use crate::device::pool::Block;
use crate::device::uses::Access;
use crate::element::{Element, ElementType};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Writable};
use crate::submit::Submission;

/// Runs `calls` with cudarc's deferred error temporarily removed, so that `calls` cannot consume an
/// error that belongs to another caller.
pub(super) fn preserving_deferred_error<R>(context: &CudaContext, calls: impl FnOnce() -> R) -> R {
    let deferred = context.check_err();
    let result = calls();
    context.record_err(deferred);
    result
}

/// Returns an error if `T` is `bool`. Device memory can hold any byte, and cudarc does not check
/// that a `bool` is 0 or 1 when it downloads one. So the crate never writes a `bool` that cudarc
/// can read.
pub(super) fn refuse_bool<T: Element>() -> Result<()> {
    if T::TYPE == ElementType::Bool {
        let reason = "cudarc does not check that each is 0 or 1; `cast` them to `u8` first";
        return Err(Error::invalid("slice of `bool`s", reason));
    }
    Ok(())
}

/// Converts a `CudaSlice` to a buffer. Uses of the buffer wait for the work queued so far on the
/// slice's stream, and for any other uses that cudarc has tracked. Reading the buffer fails if that
/// stream has faulted.
///
/// # Errors
///
/// If the slice's stream cannot be [adopted](adopt_stream) or is being captured, if a wait fails,
/// or if the device's memory limit would be exceeded. The slice is returned with the error.
#[allow(clippy::result_large_err, reason = "the error hands the slice back")]
pub fn from_slice<T: Element>(slice: CudaSlice<T>) -> Result<Buffer<T>, (Error, CudaSlice<T>)> {
    let owner = Arc::clone(slice.stream());
    let len = slice.len();
    let size = slice.num_bytes();
    let mut slice = Some(slice);
    let mut take_over = || {
        let stream = adopt_stream(&owner)?;
        if len == 0 {
            // cudarc gives an empty slice no memory.
            return Buffer::uninitialized(&stream, 0);
        }
        capture::refuse("take over a slice during a capture")?;
        let gpu = gpu(stream.device())?;
        let _entered = gpu.context.enter()?;
        let mut submission = Submission::begin(stream.state())?;
        // `leak` also waits for cudarc's tracked uses, but it consumes the slice even if the wait
        // fails. Waiting here first lets an error return the slice.
        let wait_for_uses = || {
            // Dropping the guard would record cudarc's write event again. That would replace the
            // previous record, even if the wait for that record has failed.
            std::mem::forget(slice.as_mut().expect("not taken yet").device_ptr_mut(&owner));
            Ok(owner.context().check_err()?)
        };
        submission.queue(|_| preserving_deferred_error(owner.context(), wait_for_uses))?;
        let written = submission.finish();
        let allocation = Allocation::adopt(stream.device(), size, || {
            let slice = slice.take().expect("the slice is taken only once");
            let address = preserving_deferred_error(owner.context(), || slice.leak());
            // SAFETY: the slice was leaked, so nothing else frees the address.
            let memory = unsafe { gpu.own(address) };
            Block { memory, size, last_stream: u64::MAX, uses: Default::default() }
        })?;
        allocation.uses.lock().note(&written, Access::Update);
        Ok(Buffer::from_allocation(allocation, len))
    };
    take_over().map_err(|error| (error, slice.expect("an error leaves the slice")))
}

/// Gives a buffer to cudarc, as a slice of `stream`. Later work on that stream waits for the
/// buffer's earlier uses. If pending work that writes the buffer fails after this call, the stream
/// faults. [`completed`](super::CompletedExt::completed) and the crate's reads of the slice then
/// report that fault.
///
/// # Errors
///
/// The fault of the work that should have written the buffer. [`Error::DeviceMismatch`], or
/// [`Error::Invalid`] if a graph still refers to the buffer, if it is a part or borrowed memory, or
/// if it holds `bool`s. The buffer is handed back with the error.
pub fn into_slice<T: Element>(
    mut buffer: Buffer<T>,
    stream: &Arc<CudaStream>,
) -> Result<CudaSlice<T>, (Error, Buffer<T>)> {
    let prepare = |buffer: &mut Buffer<T>| {
        refuse_bool::<T>()?;
        // Check this first. Otherwise a graph could be launched and dropped after the submission
        // below, and the stream would not wait for that launch.
        buffer.check_unshared()?;
        let used = buffer.as_view_mut().update();
        if !used.allocation.is_pooled() {
            let reason = "cudarc cannot free a part or borrowed memory; use `copy_to_slice`";
            return Err(Error::invalid("buffer", reason));
        }
        let adopted = adopt_stream(stream)?;
        adopted.device().check_same(&used.allocation.device, "the buffer")?;
        capture::refuse("hand a buffer over during a capture")?;
        if let Some(fault) = used.allocation.uses.lock().sources().find_map(Place::fault) {
            return Err(fault.into_error());
        }
        let label = Label::new("hand-over", CostKey::default());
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
    Ok(preserving_deferred_error(stream.context(), || {
        // SAFETY: the memory is a whole allocation of this context, and has just been disowned.
        let mut slice = unsafe { stream.upgrade_device_ptr(address, len) };
        // cudarc records this as a write, so that its other streams also wait for the buffer's
        // uses.
        drop(slice.device_ptr_mut(stream));
        slice
    }))
}
