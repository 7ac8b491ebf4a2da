//! Uses cudarc's slices and views in launches and copies, while cudarc still owns them.

use std::any::Any;
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUevent};
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop,
};

use super::slice::{preserving_deferred_error, refuse_bool};
use super::{adopt_stream, gpu};
use crate::backend::gpu::queue::CudaQueue;
use crate::backend::nvidia::driver::Raw;
use crate::backend::{Arg, Queue, Region};
use crate::completion::Completion;
use crate::device::allocation::Allocation;
use crate::device::uses::Access;
use crate::element::Element;
use crate::error::Result;
use crate::kernel::{Argument, List, Pointer, Push};
use crate::memory::{Loan, Readable, View, ViewMut, Writable};
use crate::submit::Submission;

/// A `CudaSlice`, `CudaView` or `CudaViewMut`. This trait is not exported, because another type's
/// `DevicePtr` implementation could return an invalid address.
pub trait AnySlice<T>: DevicePtr<T> {}

impl<T> AnySlice<T> for CudaSlice<T> {}
impl<T> AnySlice<T> for CudaView<'_, T> {}
impl<T> AnySlice<T> for CudaViewMut<'_, T> {}

/// Queues a copy from a `CudaSlice` or one of its views, to a buffer, a pinned buffer or a view.
///
/// The copy waits for the slice's stream, and that stream then waits for the copy. So the slice can
/// be written or dropped as soon as this function returns. Faults propagate as they do for a
/// buffer, except that the slice's stream carries the fault instead of the slice: work that reads
/// the slice inherits that stream's fault, and failed work that writes the slice faults that
/// stream.
///
/// # Errors
///
/// [`Error::LengthMismatch`](crate::Error::LengthMismatch), or
/// [`Error::Capture`](crate::Error::Capture) during a capture.
pub fn copy_from_slice<T: Element>(
    to: &mut impl Writable<Element = T>,
    from: &impl AnySlice<T>,
) -> Result<Completion> {
    let loan = [read(from)?];
    let from = View::new(&loan[0].allocation, from.len());
    Loan::during(&loan, || to.as_view_mut().copy_from(&from))
}

/// Like [`copy_from_slice`], to a `CudaSlice` or a `CudaViewMut`.
///
/// # Errors
///
/// As [`copy_from_slice`], or [`Error::Invalid`](crate::Error::Invalid) for a slice of `bool`.
pub fn copy_to_slice<T: Element>(
    to: &mut (impl AnySlice<T> + DevicePtrMut<T>),
    from: &impl Readable<Element = T>,
) -> Result<Completion> {
    let loan = [write(to)?];
    Loan::during(&loan, || ViewMut(View::new(&loan[0].allocation, to.len())).copy_from(from))
}

/// A slice's address, and the event in which cudarc tracks this kind of use.
type Located = (CUdeviceptr, Option<Raw<CUevent>>);

fn locate((address, mut guard): (CUdeviceptr, SyncOnDrop<'_>)) -> Located {
    // Take the event out of the guard. Otherwise dropping the guard would record the event before
    // the work is queued.
    let SyncOnDrop::Record(tracked) = &mut guard else { return (address, None) };
    (address, tracked.take().map(|(event, _)| Raw(event.cu_event())))
}

fn read<T>(slice: &impl AnySlice<T>) -> Result<Arc<Loan>> {
    let owner = slice.stream();
    lend(owner, slice.num_bytes(), Access::Read, || locate(slice.device_ptr(owner)))
}

fn write<T: Element>(slice: &mut (impl AnySlice<T> + DevicePtrMut<T>)) -> Result<Arc<Loan>> {
    refuse_bool::<T>()?;
    let owner = Arc::clone(slice.stream());
    lend(&owner, slice.num_bytes(), Access::Update, || locate(slice.device_ptr_mut(&owner)))
}

/// Starts a loan of a slice that belongs to `stream`. `locate` returns the slice's address and
/// event, and makes `stream` wait for the uses that cudarc has tracked on other streams.
fn lend(
    stream: &Arc<CudaStream>,
    bytes: usize,
    access: Access,
    locate: impl FnOnce() -> Located,
) -> Result<Arc<Loan>> {
    Loan::refuse_capture()?;
    let owner = adopt_stream(stream)?;
    let context = stream.context();
    let _entered = gpu(owner.device())?.context.enter()?;
    let mut submission = Submission::begin(owner.state())?;
    let checked = || {
        let located = locate();
        Ok(context.check_err().map(|()| located)?)
    };
    let (address, event) = submission.queue(|_| preserving_deferred_error(context, checked))?;
    let allocation = Allocation::foreign(owner.device(), address, bytes, submission.finish());
    let notify = event.map(|event| {
        Box::new(move |queue: &dyn Queue| {
            let queue = (queue as &dyn Any).downcast_ref::<CudaQueue>().expect("a CUDA stream");
            // SAFETY: the event belongs to the slice, which is borrowed while the loan is used.
            unsafe { queue.extend_event(event) }
        }) as _
    });
    Ok(Arc::new(Loan { allocation, access, owner, notify }))
}

fn push<T: Element>(list: &mut List<'_>, loan: Result<Arc<Loan>>, arg: fn(Region) -> Arg) {
    if let Ok(Loan { allocation, .. }) = loan.as_deref() {
        let view = View::<T>::new(allocation, allocation.bytes / size_of::<T>());
        list.args.push(arg(view.region()));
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
                push::<T>(list, $lend(self), Arg::$arg);
            }
        }
    )*)*};
}

arguments! {
    read Read: &'a CudaSlice<T>, &'a CudaView<'_, T>, &'a CudaViewMut<'_, T>;
    write Write: &'a mut CudaSlice<T>, &'a mut CudaViewMut<'_, T>;
}
