//! The seam between the crate and a device.
//!
//! Ordering between streams, argument checks, memory reuse and waiting are written once, above
//! this module. A [`Backend`] only makes in-order [`Queue`]s and says how far they have got.

pub(crate) mod builtin;
mod changes;
mod check;
pub(crate) mod cpu;
#[cfg(feature = "emulator")]
pub(crate) mod emulator;
mod function;
pub mod fused;
pub(crate) mod gpu;
mod graph;
pub(crate) mod host;
mod memory;
pub(crate) mod nvidia;
mod occupancy;
mod opaque;
pub(crate) mod philox;
mod progress;
pub(crate) mod sampler;
mod shared;
mod toolchain;
mod work;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

pub use builtin::{BinaryOp, Copy2d, CopyRange, Distribution, Gemm, MatMulShape, MatrixLayout};
pub(crate) use changes::{Changes, ParameterUse};
pub use function::{Arg, Code, Function, HostBody, LaunchConfig, LaunchLimits, Target};
pub use graph::Node;
pub(crate) use graph::assign_branches;
pub use memory::{Memory, Region};
pub use occupancy::{KernelAttributes, Occupancy};
pub use opaque::Opaque;
pub use progress::Progress;
pub(crate) use progress::Report;
pub(crate) use shared::{CaptureFailure, SharedQueue};
pub use toolchain::{Source, Toolchain};
pub use work::Work;

pub use crate::element::{ElementType, Scalar};
use crate::error::{Error, Result};

/// A function to be run on the host in stream order.
pub type HostFn = Box<dyn FnOnce() + Send>;

/// Keeps a queue held until it is dropped. Dropping it must not block.
pub type Hold = Box<dyn Send>;

/// How a device ranks a stream's work against that of its other streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// The lowest priority, which the default stream has too.
    #[default]
    Normal,
    /// The highest priority. It is a hint, which the CPU device ignores.
    High,
}

/// What kind of queue is wanted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QueueOptions {
    /// The stream's priority.
    pub priority: Priority,
    /// Whether this is the device's default stream, which is made once.
    pub is_default: bool,
}

/// One device.
///
/// # Safety
///
/// The crate frees and reuses memory, and lends it to safe code, on the word of a back end. So:
///
/// - Its queues keep the contract of [`Queue`].
/// - [`Memory`] from [`alloc_pinned`](Self::alloc_pinned) is initialized host memory, aligned to
///   16 bytes, that nothing else uses. If [`target`](Self::target) is [`Target::Host`], so is the
///   memory from [`Queue::alloc`], and the queues can copy to and from any host memory.
/// - The addresses of a [`variable`](Self::variable) are device memory that the queues can copy to
///   and from while its module lives, and that only that module's kernels touch.
/// - If [`enable_peer`](Self::enable_peer) says so, its queues can read the peer's memory.
/// - It returns [`Error::DeviceLost`] only when none of its queues will touch memory again.
pub unsafe trait Backend: Any + Send + Sync {
    /// Makes a queue. It is dropped only once its last mark has passed.
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>>;

    /// The size of the device's memory in bytes, which is its limit until the user sets one.
    fn capacity(&self) -> usize;

    /// `true` if the crate must ask [`Queue::has_passed`], and `false` if the queues call
    /// [`Progress::reach`].
    fn is_polled(&self) -> bool {
        false
    }

    /// Allocates host memory that the queues can copy to and from. May block briefly.
    fn alloc_pinned(&self, bytes: usize) -> Result<Memory> {
        Memory::host(bytes)
    }

    /// What kind of code the device runs, if it is one that the crate knows. With neither a target
    /// nor a [toolchain](Self::toolchain), kernels are loaded by name alone.
    fn target(&self) -> Option<Target> {
        None
    }

    /// The compiler of the device's own kernel language. It takes the place of the target's.
    fn toolchain(&self) -> Option<Arc<dyn Toolchain>> {
        None
    }

    /// Makes one kernel ready to launch. Called on a thread that may block.
    fn load(&self, _name: &str, _code: Code<'_>) -> Result<Function> {
        Err(Error::unsupported("kernels"))
    }

    /// Loads a compiled image, once for all of its live kernels. `kernel` is for messages only.
    /// Called on a thread that may block. The result may be dropped while launches are queued.
    fn load_module(&self, _kernel: &str, image: &[u8]) -> Result<Opaque> {
        Ok(Arc::new(image.to_vec()))
    }

    /// Hands over the modules that have been dropped but are still loaded, if unloading must wait for
    /// their launches. The crate drops the result, on a thread that may block, once the work queued so
    /// far has passed. That happens at a later load, in `trim`, or when memory runs out.
    fn take_dropped_modules(&self) -> Option<Opaque> {
        None
    }

    /// A kernel of a module from [`load_module`](Self::load_module). By default the two methods
    /// together call [`load`](Self::load) with [`Code::Cuda`].
    fn function(&self, module: &Opaque, name: &str) -> Result<Function> {
        let image =
            module.downcast_ref::<Vec<u8>>().ok_or_else(|| Error::unsupported("modules"))?;
        self.load(name, Code::Cuda(image))
    }

    /// Whether [`variable`](Self::variable) may find anything in a module from
    /// [`load_module`](Self::load_module). If so, the crate orders its launches against copies.
    fn has_variables(&self, _module: &Opaque) -> bool {
        false
    }

    /// The first address of each variable of a module that its kernels can write, or `None` if they
    /// are not known. A failed launch spoils those variables, and with `None` all of them. Called on
    /// a thread that may block.
    fn writable_variables(&self, _module: &Opaque) -> Option<Vec<u64>> {
        None
    }

    /// The addresses of the bytes of a module's variable. Must not wait for the device.
    fn variable(&self, _module: &Opaque, _name: &str) -> Result<Range<u64>> {
        Err(Error::unsupported("module variables"))
    }

    /// The resources that one of this device's kernels uses. Must not block.
    fn attributes(&self, _function: &Function) -> Result<KernelAttributes> {
        Err(Error::unsupported("queries of a kernel's attributes"))
    }

    /// How much of a launch can run at once. `config` is within the function's limits, and its grid
    /// means nothing. The crate refuses a cluster or a cooperative grid that does not fit the
    /// answer. Without an answer, that is left to [`Queue::submit`].
    fn occupancy(&self, _function: &Function, _config: LaunchConfig) -> Result<Occupancy> {
        Err(Error::unsupported("occupancy queries"))
    }

    /// The signed milliseconds between two values of [`Queue::timestamp`], both of which have
    /// passed.
    fn elapsed_ms(&self, _start: &Opaque, _end: &Opaque) -> Result<f32> {
        Err(Error::unsupported("timed events"))
    }

    /// Prepares one or more nodes for [`Queue::replay`], and runs none of them. With `None`, the
    /// crate submits them one by one at each launch. The result may be dropped while launches of it
    /// are queued, and dropping it must not block.
    fn graph(&self, _nodes: &Arc<[Node]>) -> Result<Option<Opaque>> {
        Ok(None)
    }

    /// A result of [`graph`](Self::graph), with other scalars or addresses in some of its nodes.
    ///
    /// `graph` and earlier results must go on replaying as they were. With `None`, the crate makes
    /// a whole graph again.
    #[doc(hidden)]
    fn update_graph(&self, _graph: &Opaque, _changes: &Arc<Changes>) -> Result<Option<Opaque>> {
        Ok(None)
    }

    /// Frees device memory that no work uses, so that other libraries can allocate it. Called on a
    /// thread that may block, or after a call has run out of memory and before that call is repeated.
    fn free_spare(&self, memory: Vec<Memory>) {
        drop(memory);
    }

    /// Whether freeing device memory holds up other threads' work. Spare memory then has no
    /// timeout, unless the user sets one.
    fn stalls_to_free(&self) -> bool {
        false
    }

    /// Whether this device's queues can [copy](Work::Copy) straight from the memory of `peer`, which
    /// is another device. Asked before each such copy. The first call may block.
    fn enable_peer(&self, _peer: &dyn Backend) -> bool {
        false
    }

    /// Whether the queues take [`Work::Copy2d`] and [`Work::CopyRanges`]. Otherwise the crate
    /// queues a copy for each row or range.
    fn has_strided_copies(&self) -> bool {
        false
    }

    /// Starts giving cached resources back to the system. The crate calls the result, on a thread
    /// that may block, once all the work queued before this call has passed.
    fn trim(&self) -> Box<dyn FnOnce() -> Result<()> + Send> {
        Box::new(|| Ok(()))
    }
}

/// One stream of a [`Backend`].
///
/// A submission calls [`begin`](Self::begin), and then any methods that queue something. If it
/// has queued anything, it ends with [`mark`](Self::mark). Submissions to one queue never overlap, but
/// [`has_passed`](Self::has_passed) is called from any thread at any time.
///
/// # Safety
///
/// - What is queued runs in order, and touches only the memory that it names.
/// - A call that fails has queued nothing.
/// - A place is reported as passed only when all that was queued before its mark has run or will
///   never run, holds included, and its writes are visible to the host and to other queues.
pub unsafe trait Queue: Any + Send + Sync {
    /// Allocates device memory, for work queued here from now on. Addresses are aligned to 16
    /// bytes, and an offset added to one addresses that byte.
    fn alloc(&self, bytes: usize) -> Result<Memory>;

    /// Queues `work`, or returns [`Error::Unsupported`].
    ///
    /// # Safety
    ///
    /// Every region of `work` lies within memory that this device can use, and is aligned for its
    /// elements. Until the next mark has passed it stays allocated, and nothing outside this queue
    /// writes it, or reads it if `work` writes it. Operands agree as [`Work`] describes, and a
    /// launch is sound for its arguments.
    unsafe fn submit(&self, work: &Work<'_>) -> Result<()>;

    /// Keeps later work from starting until the result is dropped. Gates, host functions and
    /// waits for other streams are built on this.
    fn hold(&self) -> Result<Hold>;

    /// Ends a submission as `place`. Places count up from 1. With `ring`, a polled queue should
    /// call [`Progress::doorbell`] or [`Progress::reach`] when the place has passed.
    fn mark(&self, place: u64, ring: bool);

    /// Ends a submission with a hold, for a [`Gate`](crate::testing::Gate). Nobody can release it
    /// before this returns, so a queue whose `mark` may wait for held work needs another way.
    fn hold_and_mark(&self, place: u64, ring: bool) -> Result<Hold> {
        self.hold().inspect(|_| self.mark(place, ring))
    }

    /// Says that a hold is released when a marked place has passed. A polled queue whose
    /// [`has_passed`](Self::has_passed) may wait for held work should call [`Progress::reach`]
    /// then. Called from any thread at any time.
    fn watch(&self, _place: u64) {}

    /// Whether a marked place has passed. Must not block. Only polled back ends are asked.
    fn has_passed(&self, _place: u64) -> Result<bool> {
        Ok(false)
    }

    /// Calls `submission` once, on this thread. A back end whose calls need a thread-local setting,
    /// such as a current context, can make that setting here once for all of a submission's calls.
    /// The other methods are also called outside this one.
    fn enter(&self, submission: &mut dyn FnMut()) {
        submission();
    }

    /// Starts a submission, or refuses it.
    fn begin(&self) -> Result<()> {
        Ok(())
    }

    /// Whether other code can queue work here too, so that the last mark may not be the end.
    fn is_shared(&self) -> bool {
        false
    }

    /// The means to capture what other code queues here.
    #[doc(hidden)]
    fn as_shared(&self) -> Option<&dyn SharedQueue> {
        None
    }

    /// Makes later work wait, on the device, for a marked place of another of its queues. With
    /// `Ok(false)` the crate uses [`hold`](Self::hold) instead, and passes faults on itself.
    fn wait(&self, _other: &dyn Queue, _place: u64) -> Result<bool> {
        Ok(false)
    }

    /// Notes the device's time when it gets here, for [`Backend::elapsed_ms`].
    fn timestamp(&self) -> Result<Opaque> {
        Err(Error::unsupported("timed events"))
    }

    /// Queues all the work of a graph that this device's [`Backend::graph`] made.
    ///
    /// # Safety
    ///
    /// That of [`submit`](Self::submit), for each of its nodes.
    unsafe fn replay(&self, _graph: &Opaque) -> Result<()> {
        Err(Error::unsupported("graphs"))
    }

    /// Queues a host function, which a failed queue drops instead. If it is handed back, the
    /// crate runs it under a [`hold`](Self::hold).
    fn run_on_host(&self, function: HostFn) -> Option<HostFn> {
        Some(function)
    }

    /// Frees this device's `memory` behind the work queued so far. If it is handed back, the
    /// crate drops it when that work has passed.
    ///
    /// # Safety
    ///
    /// All work that uses `memory` is ordered before this call.
    unsafe fn free(&self, memory: Memory) -> Option<Memory> {
        Some(memory)
    }
}
