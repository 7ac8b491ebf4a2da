//! Uses cudarc's slices and views in launches and copies, while cudarc still owns them.

use std::any::Any;
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUevent};
use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, HostSlice, PinnedHostSlice, SyncOnDrop, UnifiedSlice, UnifiedView, UnifiedViewMut,
};

use super::slice::{preserving_deferred_error, refuse_bool};
use super::stream::{device_of, share};
use super::{adopt_stream, gpu};
use crate::backend::gpu::queue::GpuQueue;
use crate::backend::nvidia::driver::{Raw, cu};
use crate::backend::{Arg, Queue, Region};
use crate::completion::Completion;
use crate::device::allocation::Allocation;
use crate::device::uses::Access;
use crate::element::Element;
use crate::error::Result;
use crate::kernel::{Argument, List, Pointer, Push};
use crate::memory::{Loan, Readable, View, ViewMut, Writable};
use crate::submit::Submission;

/// One of cudarc's slices or views. This trait is not exported, because another type could give an
/// invalid address.
pub trait AnySlice<T> {
    /// Lends the memory for reading.
    fn read(&self) -> Result<Arc<Loan>>;
}

/// One of cudarc's slices or mutable views.
pub trait AnySliceMut<T> {
    /// Lends the memory for writing.
    fn write(&mut self) -> Result<Arc<Loan>>;
}

/// Queues a copy from a `CudaSlice`, a `UnifiedSlice`, a view of either, or a `PinnedHostSlice`, to a
/// buffer, a pinned buffer or a view.
///
/// The copy waits for the slice's stream, and that stream then waits for the copy. So the slice can
/// be written or dropped as soon as this function returns. Faults propagate as they do for a
/// buffer, except that the slice's stream carries the fault instead of the slice: work that reads
/// the slice inherits that stream's fault, and failed work that writes the slice faults that
/// stream. For a `UnifiedSlice` or a `PinnedHostSlice`, that stream is its device's current stream.
///
/// # Errors
///
/// [`Error::LengthMismatch`](crate::Error::LengthMismatch), or
/// [`Error::Capture`](crate::Error::Capture) during a capture.
pub fn copy_from_slice<T: Element>(
    to: &mut impl Writable<Element = T>,
    from: &impl AnySlice<T>,
) -> Result<Completion> {
    let loan = [from.read()?];
    Loan::during(&loan, || to.as_view_mut().copy_from(&view(&loan[0])))
}

/// Like [`copy_from_slice`], to one of cudarc's slices or mutable views.
///
/// # Errors
///
/// As [`copy_from_slice`], or [`Error::Invalid`](crate::Error::Invalid) for a slice of `bool`.
pub fn copy_to_slice<T: Element>(
    to: &mut impl AnySliceMut<T>,
    from: &impl Readable<Element = T>,
) -> Result<Completion> {
    let loan = [to.write()?];
    Loan::during(&loan, || ViewMut(view(&loan[0])).copy_from(from))
}

fn view<T: Element>(loan: &Loan) -> View<'_, T> {
    View::new(&loan.allocation, loan.allocation.bytes / size_of::<T>())
}

/// A slice's address, and the event in which cudarc tracks this kind of use.
type Located = (CUdeviceptr, Option<Raw<CUevent>>);

fn locate((address, mut guard): (CUdeviceptr, SyncOnDrop<'_>)) -> Located {
    // Take the event out of the guard. Otherwise dropping the guard would record the event before
    // the work is queued.
    let SyncOnDrop::Record(tracked) = &mut guard else { return (address, None) };
    (address, tracked.take().map(|(event, _)| Raw(event.cu_event())))
}

/// Implements the traits for types that have a `DevicePtr`. `$owner` gives the stream that orders a
/// slice.
macro_rules! on_device {
    ($owner:ident; read $($readable:ty),*; write $($writable:ty),*) => {
        $(impl<T: Element> AnySlice<T> for $readable {
            fn read(&self) -> Result<Arc<Loan>> {
                let (owner, bytes) = ($owner(self)?, self.num_bytes());
                lend(&owner, bytes, Access::Read, || Ok(locate(self.device_ptr(&owner))))
            }
        })*
        $(impl<T: Element> AnySliceMut<T> for $writable {
            fn write(&mut self) -> Result<Arc<Loan>> {
                refuse_bool::<T>()?;
                let (owner, bytes) = ($owner(self)?, self.num_bytes());
                lend(&owner, bytes, Access::Update, || Ok(locate(self.device_ptr_mut(&owner))))
            }
        })*
    };
}

on_device! {
    own_stream;
    read CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>;
    write CudaSlice<T>, CudaViewMut<'_, T>
}

on_device! {
    stream_for_managed;
    read UnifiedSlice<T>, UnifiedView<'_, T>, UnifiedViewMut<'_, T>;
    write UnifiedSlice<T>, UnifiedViewMut<'_, T>
}

fn own_stream<T>(slice: &impl DeviceSlice<T>) -> Result<Arc<CudaStream>> {
    Ok(Arc::clone(slice.stream()))
}

/// Managed memory may be attached to one stream, and no other stream may then use it. cudarc checks that
/// against the stream that it is given, so this returns the stream that will do the work.
fn stream_for_managed<T>(slice: &impl DeviceSlice<T>) -> Result<Arc<CudaStream>> {
    current_stream_of(slice.stream().context())
}

/// Returns the stream that orders a slice whose uses cudarc always tracks in one event. The default
/// stream would do too, but would keep the work of different streams from overlapping.
fn current_stream_of(context: &Arc<CudaContext>) -> Result<Arc<CudaStream>> {
    Loan::refuse_capture()?;
    share(&device_of(context)?.current_stream()).cloned()
}

impl<T: Element> AnySlice<T> for PinnedHostSlice<T> {
    fn read(&self) -> Result<Arc<Loan>> {
        let owner = current_stream_of(self.context())?;
        lend(&owner, self.num_bytes(), Access::Read, || {
            // SAFETY: only the address of the elements is used.
            let (values, guard) = unsafe { self.stream_synced_slice(&owner) };
            locate_pinned(values, guard)
        })
    }
}

impl<T: Element> AnySliceMut<T> for PinnedHostSlice<T> {
    fn write(&mut self) -> Result<Arc<Loan>> {
        refuse_bool::<T>()?;
        let owner = current_stream_of(self.context())?;
        lend(&owner, self.num_bytes(), Access::Update, || {
            // SAFETY: only the address of the elements is used.
            let (values, guard) = unsafe { self.stream_synced_mut_slice(&owner) };
            locate_pinned(values, guard)
        })
    }
}

/// Asks the driver for the address, since the device may see write-combined memory elsewhere than
/// the host does. The context must be entered.
fn locate_pinned<T>(values: &[T], guard: SyncOnDrop<'_>) -> Result<Located> {
    const DEVICE_POINTER: u32 = 3;
    let (mut address, event) = locate((values.as_ptr().expose_provenance() as u64, guard));
    if !values.is_empty() {
        let on_host = address;
        // SAFETY: the pointer is to a local of the attribute's type.
        unsafe { cu!(cuPointerGetAttribute(&mut address, DEVICE_POINTER, on_host)) }?;
    }
    Ok((address, event))
}

/// Starts a loan of a slice that belongs to `stream`. `locate` returns the slice's address and
/// event, and makes `stream` wait for the uses that cudarc has tracked on other streams.
fn lend(
    stream: &Arc<CudaStream>,
    bytes: usize,
    access: Access,
    locate: impl FnOnce() -> Result<Located>,
) -> Result<Arc<Loan>> {
    Loan::refuse_capture()?;
    let owner = adopt_stream(stream)?;
    let context = stream.context();
    let _entered = gpu(owner.device())?.context.enter()?;
    let mut submission = Submission::begin(owner.state())?;
    let checked = || {
        let located = locate();
        context.check_err()?;
        located
    };
    let (address, event) = submission.queue(|_| preserving_deferred_error(context, checked))?;
    let allocation = Allocation::foreign(owner.device(), address, bytes, submission.finish());
    let notify = event.map(|event| {
        Box::new(move |queue: &dyn Queue| {
            let queue = (queue as &dyn Any).downcast_ref::<GpuQueue>().expect("a CUDA stream");
            // SAFETY: the event belongs to the slice, which is borrowed while the loan is used.
            unsafe { queue.extend_event(event) }
        }) as _
    });
    Ok(Arc::new(Loan { allocation, access, owner, notify }))
}

fn push<T: Element>(list: &mut List<'_>, loan: Result<Arc<Loan>>, arg: fn(Region) -> Arg) {
    if let Ok(loan) = &loan {
        list.args.push(arg(view::<T>(loan).region()));
    }
    list.loans.push(loan);
}

macro_rules! arguments {
    ($($lend:ident $arg:ident: $($ty:ty),*;)*) => {$($(
        #[diagnostic::do_not_recommend]
        impl<'a, T: Element> Argument<'a> for $ty {}
        impl<'a, T: Element> Pointer<'a> for $ty {}
        impl<'a, T: Element> Push<'a> for $ty {
            fn push(self, list: &mut List<'a>) {
                push::<T>(list, self.$lend(), Arg::$arg);
            }
        }
    )*)*};
}

arguments! {
    read Read: &'a CudaSlice<T>, &'a CudaView<'_, T>, &'a CudaViewMut<'_, T>;
    read Read: &'a UnifiedSlice<T>, &'a UnifiedView<'_, T>, &'a UnifiedViewMut<'_, T>;
    read Read: &'a PinnedHostSlice<T>;
    write Write: &'a mut CudaSlice<T>, &'a mut CudaViewMut<'_, T>;
    write Write: &'a mut UnifiedSlice<T>, &'a mut UnifiedViewMut<'_, T>;
    write Write: &'a mut PinnedHostSlice<T>;
}
