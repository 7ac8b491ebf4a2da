//! The seam between the crate and a device.
//!
//! Ordering between streams, argument checks, memory reuse and waiting are written once, above
//! this module. A [`Backend`] only makes in-order [`Queue`]s and says how far they have got.
//!
//! Everything beyond that is an *ability*, and all abilities are offered in the same way. Each one
//! is a trait with no provided methods, and a back end offers it by returning `Some` from the method
//! that is named after it. So the compiler refuses an ability that is only half implemented. A call
//! that cannot be done for its particular arguments returns [`Error::Unsupported`].
//!
//! [`Error::Unsupported`]: crate::Error::Unsupported

// The seam.
mod arg;
mod builtin;
mod changes;
mod check;
mod function;
pub mod fused;
mod graph;
mod launch;
mod loader;
mod memory;
mod node;
mod occupancy;
mod opaque;
mod priority;
mod progress;
mod queue;
mod region;
mod sampler;
mod shared_queue;
mod target;
mod timing;
mod toolchain;
mod work;

// The back ends. None of them imports another.
pub(crate) mod cpu;
#[cfg(feature = "emulator")]
pub(crate) mod emulator;
pub(crate) mod gpu;

// The code that several back ends share.
pub(crate) mod host;
pub(crate) mod nvidia;

use std::any::Any;

pub use arg::Arg;
pub(crate) use builtin::sum_target;
pub use builtin::{BinaryOp, Copy2d, CopyRange, Distribution, Gemm, MatMulShape, MatrixLayout};
pub use changes::Changes;
pub(crate) use changes::ParameterUse;
pub use function::{Function, HostBody};
pub use graph::{GraphExec, Graphs};
pub use launch::{LaunchConfig, LaunchLimits};
pub use loader::{ClosureLoader, ImageLoader, LoadedModule, Loader, Variables};
pub use memory::{Memory, PeerAccess, PinnedMemory, Reclaim};
pub use node::{Node, assign_branches};
pub use occupancy::{KernelAttributes, Occupancy, OccupancyQueries};
pub use opaque::Opaque;
pub use priority::Priority;
pub use progress::Progress;
pub(crate) use progress::Report;
pub use queue::{
    DeviceWaits, DriverCalls, Hold, HostFn, HostFunctions, OrderedFree, Polling, Queue,
    QueueOptions,
};
pub use region::Region;
pub use sampler::Sampler;
pub use shared_queue::{CaptureFailure, SharedQueue};
pub use target::Target;
pub use timing::{Timestamp, Timing};
pub use toolchain::{LoopGenerator, Source, Toolchain};
pub use work::Work;

pub use crate::element::{ElementType, Scalar};
use crate::error::Result;

/// One device.
///
/// # Safety
///
/// The crate frees and reuses memory, and lends it to safe code, because the back end says that it
/// may. So an implementation must guarantee the following:
///
/// - Its queues keep the contract of [`Queue`].
/// - Each ability that it offers does what that trait's documentation says.
/// - It returns [`Error::DeviceLost`](crate::Error::DeviceLost) only when none of its queues will
///   touch memory again.
pub unsafe trait Backend: Any + Send + Sync {
    /// Makes a queue. The crate drops the queue only after its last mark has passed.
    ///
    /// The queue must either keep `progress` and call [`Progress::reach`], or offer [`Polling`]. The
    /// crate refuses a queue that has dropped `progress` and is not polled, since no wait for it could end.
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>>;

    /// The size of the device's memory in bytes, which is its limit until the user sets one.
    fn capacity(&self) -> usize;

    /// How the device gets its kernels. Without this, loading a kernel is an error.
    fn loader(&self) -> Option<Loader<'_>> {
        None
    }

    /// Without this, the queries that size a launch are errors. The crate then leaves it to
    /// [`Queue::submit`] to refuse a cooperative grid or a cluster that does not fit.
    fn occupancy_queries(&self) -> Option<&dyn OccupancyQueries> {
        None
    }

    /// Without this, the crate submits a graph's nodes one by one at each launch.
    fn graphs(&self) -> Option<&dyn Graphs> {
        None
    }

    /// Without this, pinned buffers are ordinary host memory.
    fn pinned_memory(&self) -> Option<&dyn PinnedMemory> {
        None
    }

    /// Without this, the crate frees spare memory by dropping it.
    fn reclaim(&self) -> Option<&dyn Reclaim> {
        None
    }

    /// Without this, copies from other devices go through the host.
    fn peer_access(&self) -> Option<&dyn PeerAccess> {
        None
    }
}
