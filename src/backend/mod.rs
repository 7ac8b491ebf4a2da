//! The interface between the crate and a device.
//!
//! Ordering between streams, argument checks, memory reuse and waiting are implemented once, in the
//! layers above this module. A [`Backend`] only creates in-order [`Queue`]s and reports their
//! progress.
//!
//! Everything beyond that is an optional *ability*, and all abilities are offered in the same way.
//! Each ability is a trait, and a back end offers it by returning `Some` from the method that is
//! named after it. Such a trait has default methods only for offering further abilities, so the
//! compiler rejects an ability that is only half implemented. If a back end cannot perform a call
//! for its particular arguments, the call returns [`Error::Unsupported`].
//!
//! [`Error::Unsupported`]: crate::Error::Unsupported

// The interface.
#[cfg(feature = "hip")]
pub(crate) mod amd;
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
    DeferredMarks, DeviceWaits, DriverCalls, Hold, HostFn, HostFunctions, OrderedFree, Polling,
    Queue, QueueOptions, WriteTracking,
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
/// The crate relies on the back end's reports when it frees memory, reuses memory, or lends memory
/// to safe code. So an implementation must guarantee the following:
///
/// - Its queues keep the contract of [`Queue`].
/// - Each ability that it offers does what that trait's documentation says.
/// - It returns [`Error::DeviceLost`](crate::Error::DeviceLost) only when none of its queues will
///   touch memory again.
pub unsafe trait Backend: Any + Send + Sync {
    /// Creates a queue. The crate drops the queue only after its last marked place has passed.
    ///
    /// The queue must either keep `progress` and call [`Progress::reach`], or offer [`Polling`].
    /// The crate rejects a queue that does neither, since a wait for that queue could never end.
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>>;

    /// The size of the device's memory in bytes. This is the device's memory limit until the user
    /// sets another.
    fn capacity(&self) -> usize;

    /// Returns the device's way of loading kernels. With `None`, loading a kernel is an error.
    fn loader(&self) -> Option<Loader<'_>> {
        None
    }

    /// Offers occupancy queries. With `None`, the queries that size a launch return errors, and the
    /// crate leaves it to [`Queue::submit`] to reject a cooperative grid or a cluster that does not
    /// fit.
    fn occupancy_queries(&self) -> Option<&dyn OccupancyQueries> {
        None
    }

    /// Offers graph launches. With `None`, the crate submits a graph's nodes one by one at each
    /// launch.
    fn graphs(&self) -> Option<&dyn Graphs> {
        None
    }

    /// Offers pinned memory. With `None`, pinned buffers are ordinary host memory.
    fn pinned_memory(&self) -> Option<&dyn PinnedMemory> {
        None
    }

    /// Offers control over how resources are freed. With `None`, the crate frees spare memory by
    /// dropping it.
    fn reclaim(&self) -> Option<&dyn Reclaim> {
        None
    }

    /// Offers direct copies from other devices. With `None`, such copies go through the host.
    fn peer_access(&self) -> Option<&dyn PeerAccess> {
        None
    }

    /// Returns [`Error::DeviceLost`](crate::Error::DeviceLost) if the device is lost. The crate calls this
    /// on a helper thread while a task awaits [`Device::lost`](crate::Device::lost). A back end needs it
    /// only if the device can be lost without any queue's work failing.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}
