//! Other libraries' calls on this crate's buffers.

use std::any::type_name_of_val;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

use super::gpu;
use super::stream::share;
use crate::backend::Region;
use crate::backend::gpu::context::end_scope;
use crate::capture::{self, DeclaredMemory};
use crate::completion::{Completion, CostKey, Label, Place};
use crate::device::allocation::Use;
use crate::device::open;
use crate::device::stream_state::StreamState;
use crate::error::{Error, Result, catch_panic};
use crate::memory::{Readable, Writable};
use crate::stream::Stream;
use crate::submit::{Member, run_group};
use crate::util::offload;

/// Queues a call of cuBLAS, cuDNN, NCCL or the like. Like a kernel launch, the call is ordered
/// against other uses of its buffers.
///
/// Declare the buffers with [`reads`](Self::reads) and [`writes`](Self::writes). Their results
/// can be passed to cudarc in place of a `CudaSlice`.
///
/// ```no_run
/// # use gpu_futures::{Buffer, Result, Stream, cuda::ForeignCall};
/// # async fn f(stream: Stream, x: Buffer<f32>, mut y: Buffer<f32>) -> Result<()> {
/// let mut call = ForeignCall::new(&stream)?;
/// // SAFETY: the slices are used only by the copy, which is queued on the given stream.
/// let copied = unsafe {
///     let (x, mut y) = (call.reads(&x)?, call.writes(&mut y)?);
///     call.queue(|stream| stream.memcpy_dtod(&x, &mut y))?
/// };
/// copied.await
/// # }
/// ```
#[derive(Debug)]
#[must_use = "nothing is queued until `queue` is called"]
pub struct ForeignCall<'a> {
    stream: &'a Stream,
    cudarc: &'a Arc<CudaStream>,
    memory: Vec<DeclaredMemory<'a>>,
}

impl<'a> ForeignCall<'a> {
    /// Starts building a call that will be queued on `stream`.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the stream is not on a CUDA device.
    pub fn new(stream: &'a Stream) -> Result<Self> {
        Ok(Self { stream, cudarc: share(stream)?, memory: Vec::new() })
    }

    /// Declares that the call reads `memory`.
    ///
    /// # Safety
    ///
    /// The result must be used only inside this call's [`queue`](Self::queue). cudarc would accept
    /// it anywhere, but other uses are not tracked. It must not be used to download `bool`s through
    /// cudarc, which does not check that they are 0 or 1.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceMismatch`].
    pub unsafe fn reads<R: Readable>(
        &mut self,
        memory: &'a R,
    ) -> Result<ForeignSlice<'a, R::Element>> {
        let view = memory.as_view();
        self.add(view.read(), view.region())
    }

    /// Declares that the call writes `memory`, and perhaps reads it.
    ///
    /// # Safety
    ///
    /// As for [`reads`](Self::reads).
    ///
    /// # Errors
    ///
    /// [`Error::DeviceMismatch`].
    pub unsafe fn writes<W: Writable>(
        &mut self,
        memory: &'a mut W,
    ) -> Result<ForeignSliceMut<'a, W::Element>> {
        let view = memory.as_view_mut();
        self.add(view.update(), view.region()).map(ForeignSliceMut)
    }

    fn add<T>(&mut self, used: Use<'a>, region: Region) -> Result<ForeignSlice<'a, T>> {
        self.stream.device().check_same(&used.allocation.device, "the buffer")?;
        let declared = capture::declare(used, region);
        let region = declared.region();
        self.memory.push(declared);
        Ok(ForeignSlice { region, stream: self.cudarc, element: PhantomData })
    }

    /// Queues the waits that the buffers need, then calls `call` with the device's context current.
    /// Returns the completion of the work that `call` queued.
    ///
    /// The stream is locked meanwhile, so `call` must not queue work through this crate. Inside a
    /// [capture](Stream::capture) the work is recorded.
    ///
    /// # Safety
    ///
    /// `call` queues work on the given stream only. That work accesses only the declared buffers of
    /// this crate, and only as declared.
    ///
    /// If the stream [is capturing](Stream::is_capturing), the work runs at each launch of the
    /// graph, on whatever the declared buffers hold by then, and it must be sound each time. The
    /// work accesses the buffers at the addresses that `reads` and `writes` returned. Everything
    /// else that the work uses outlives the graph's launches, and no other thread queues work
    /// directly on the stream during `call`.
    ///
    /// # Errors
    ///
    /// [`Error::Foreign`] with the error or panic of `call`. Any work that `call` queued is still
    /// tracked. [`Error::Capture`] if CUDA cannot record the work.
    pub unsafe fn queue<E: std::fmt::Debug>(
        self,
        call: impl FnOnce(&Arc<CudaStream>) -> Result<(), E>,
    ) -> Result<Completion> {
        let kind = type_name_of_val(&call);
        // SAFETY: the caller's promise.
        let mut done = unsafe { Self::run(vec![self], kind, |streams| call(streams[0])) }?;
        Ok(done.pop().expect("one for the stream"))
    }

    /// Like [`queue`](Self::queue), for work that `call` queues on the streams of all `calls` at
    /// once. NCCL does that when a group ends, so `call` must both start and end the group.
    ///
    /// `call` is given the streams in the order of `calls`, with the first stream's context
    /// current. Returns the completion of all the work that `call` queued.
    ///
    /// Use this function for every collective, even if each rank has its own task and `calls` has a
    /// single element. NCCL before 2.23 writes directly into a peer's buffer, so this function
    /// first gives the other open GPUs access to the memory of the calls' devices. That step blocks
    /// the first time.
    ///
    /// From 2.22 on, NCCL may block to set up connections whenever it sees a new message size. So
    /// call this function in `spawn_blocking`, or on a dedicated thread. Other tasks' waits
    /// continue meanwhile.
    ///
    /// A collective whose peer has died never completes, and an aborted collective ends without an
    /// error. So call [`Stream::fail_pending`] before the abort, as `examples/all_reduce.rs` does.
    ///
    /// # Safety
    ///
    /// `call` queues work on the given streams only. A buffer is accessed only as declared, and
    /// only while the work on the stream that declared it is running, as in a collective.
    ///
    /// # Errors
    ///
    /// As [`queue`](Self::queue), or [`Error::Invalid`] if there are no `calls`. Only a group of
    /// one call can be captured.
    pub unsafe fn queue_group<E: std::fmt::Debug>(
        calls: impl IntoIterator<Item = Self>,
        call: impl FnOnce(&[&Arc<CudaStream>]) -> Result<(), E>,
    ) -> Result<Completion> {
        let calls = Vec::from_iter(calls);
        let kind = type_name_of_val(&call);
        for peer in open::open_gpus() {
            for device in calls.iter().map(|call| call.stream.device()).filter(|it| **it != peer) {
                // The result is ignored: if the driver refuses peer access, NCCL does not write to
                // the peer either.
                peer.inner().state.enable_peer(&device.inner().state);
            }
        }
        // NCCL may connect its ranks during the call. It then allocates memory and loads kernels,
        // and the driver blocks other threads' event queries meanwhile, so the call is marked as a
        // stall.
        let call = |streams: &[&Arc<CudaStream>]| offload::stalling(|| call(streams));
        // SAFETY: the caller's promise.
        unsafe { Self::run(calls, kind, call) }.map(|done| Completion::all(done.into_iter()))
    }

    /// Submits or records `call` on the streams of `calls`, and returns a completion for each
    /// stream. `kind` is the type name of the user's closure, which identifies the call when its
    /// duration is learned.
    ///
    /// # Safety
    ///
    /// That of [`queue_group`](Self::queue_group).
    unsafe fn run<E: std::fmt::Debug>(
        calls: Vec<Self>,
        kind: &'static str,
        call: impl FnOnce(&[&Arc<CudaStream>]) -> Result<(), E>,
    ) -> Result<Vec<Completion>> {
        let first = calls.first().ok_or_else(|| Error::invalid("group", "it has no calls"))?;
        let context = gpu(first.stream.device())?.context;
        let streams: Vec<_> = calls.iter().map(|call| call.cudarc).collect();
        let mut call = Some(call);
        let mut outcome = Ok(());
        let mut queue = || {
            let _entered = context.enter().inspect(|_| end_scope())?;
            let call = call.take().expect("it is either recorded or run");
            let called = catch_panic(|| call(&streams).map_err(|error| format!("{error:?}")));
            outcome = called.and_then(|result| result);
            Ok(())
        };
        let mut recorded = None;
        for Self { stream, memory, .. } in &calls {
            let what = "capture a group of several foreign calls";
            let record = || if calls.len() == 1 { queue() } else { Err(Error::Capture { what }) };
            recorded = capture::record_foreign(stream.state(), memory, record)?;
        }
        let places = match recorded {
            Some(place) => vec![(&**first.stream.state(), place)],
            None => Self::submit(&calls, kind, queue)?,
        };
        outcome.map_err(|message| Error::Foreign { message })?;
        Ok(places.into_iter().map(|(stream, place)| stream.completion(place)).collect())
    }

    fn submit(
        calls: &[Self],
        kind: &'static str,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<(&'a StreamState, Place)>> {
        let member = |call: &Self| Member {
            stream: call.stream.state(),
            uses: call.memory.iter().map(|declared| declared.used).collect(),
        };
        let members: Vec<_> = calls.iter().map(member).collect();
        let uses = members.iter().flat_map(|member| &member.uses);
        let bytes: usize = uses.map(|used| used.allocation.bytes).sum();
        run_group(members, &Label::new("foreign call", CostKey::of((kind.as_ptr(), bytes))), queue)
    }
}

/// Memory that a [`ForeignCall`] reads.
#[derive(Debug)]
pub struct ForeignSlice<'a, T> {
    region: Region,
    stream: &'a Arc<CudaStream>,
    element: PhantomData<&'a [T]>,
}

/// Memory that a [`ForeignCall`] writes.
#[derive(Debug)]
pub struct ForeignSliceMut<'a, T>(ForeignSlice<'a, T>);

impl<T> ForeignSlice<'_, T> {
    /// The address of the first element.
    pub fn address(&self) -> CUdeviceptr {
        self.region.address
    }
}

impl<T> ForeignSliceMut<'_, T> {
    /// The address of the first element.
    pub fn address(&self) -> CUdeviceptr {
        self.0.address()
    }
}

impl<T> DeviceSlice<T> for ForeignSlice<'_, T> {
    fn len(&self) -> usize {
        self.region.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

impl<T> DeviceSlice<T> for ForeignSliceMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream
    }
}

impl<T> DevicePtr<T> for ForeignSlice<'_, T> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address(), SyncOnDrop::Record(None))
    }
}

impl<T> DevicePtr<T> for ForeignSliceMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for ForeignSliceMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}
