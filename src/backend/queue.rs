//! A stream as a back end implements it, and the abilities that a stream can have.

use std::any::Any;

use super::{Memory, Priority, SharedQueue, Timing, Work};
use crate::error::Result;

/// A function to be run on the host in stream order.
pub type HostFn = Box<dyn FnOnce() + Send>;

/// Keeps a queue held until it is dropped. Dropping it must not block.
pub type Hold = Box<dyn Send>;

/// What kind of queue is wanted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QueueOptions {
    /// The stream's priority.
    pub priority: Priority,
    /// Whether this is the device's default stream, which is made once.
    pub is_default: bool,
}

/// One stream of a [`Backend`](super::Backend).
///
/// A submission calls any methods that queue something, and then [`mark`](Self::mark). Submissions
/// to one queue never overlap. The methods that offer an ability are called from any thread at any
/// time, and must give the same answer each time, except for [`shared`](Self::shared).
///
/// # Safety
///
/// - What is queued runs in order, and touches only the memory that it names.
/// - A call that fails has queued nothing.
/// - A place is reported as passed only when everything before its mark has run or will never run,
///   holds included, and its writes are visible to the host and to other queues.
/// - Each ability that the queue offers does what that trait's documentation says.
pub unsafe trait Queue: Any + Send + Sync {
    /// Allocates device memory, for work queued here from now on. Addresses are aligned to 16
    /// bytes, and an offset added to one addresses that byte.
    fn alloc(&self, bytes: usize) -> Result<Memory>;

    /// Queues `work`, or returns [`Error::Unsupported`](crate::Error::Unsupported).
    ///
    /// Every queue must take [`Work::Fill`] and [`Work::Copy`], also if their regions are empty or
    /// are pinned host memory.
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

    /// Ends a submission as `place`. Places count up from 1.
    ///
    /// If `ring` is set, a polled queue should call [`Progress::doorbell`](super::Progress::doorbell)
    /// or [`Progress::reach`](super::Progress::reach) when the place has passed.
    fn mark(&self, place: u64, ring: bool);

    /// Without this, the queue reports each place through [`Progress::reach`](super::Progress::reach).
    fn polling(&self) -> Option<&dyn Polling> {
        None
    }

    /// Without this, the crate assumes that no call of the queue needs a context or can block.
    fn driver_calls(&self) -> Option<&dyn DriverCalls> {
        None
    }

    /// Returns `Some` from the moment when other code can queue work here too. The last mark may then
    /// not be the end of the queue, so the crate makes a new mark for each wait.
    fn shared(&self) -> Option<&dyn SharedQueue> {
        None
    }

    /// Without this, the crate holds a queue that waits for another, and releases it from the host.
    fn device_waits(&self) -> Option<&dyn DeviceWaits> {
        None
    }

    /// Without this, recording a timed event is an error.
    fn timing(&self) -> Option<&dyn Timing> {
        None
    }

    /// Without this, the crate runs a host function on a thread of its own while it holds the queue.
    fn host_functions(&self) -> Option<&dyn HostFunctions> {
        None
    }

    /// Without this, the crate drops memory when the work that uses it has passed.
    fn ordered_free(&self) -> Option<&dyn OrderedFree> {
        None
    }
}

/// A queue whose progress the crate asks for.
pub trait Polling {
    /// Whether a marked place has passed. This is called from any thread at any time, and must not
    /// block.
    fn has_passed(&self, place: u64) -> Result<bool>;
}

/// A queue that is fed through a driver, whose calls need a context and can block.
pub trait DriverCalls {
    /// How many pending entries the queue takes before a call blocks. The crate's async operations
    /// wait for room well before that. A submission may take up to three entries.
    fn depth(&self) -> usize;

    /// Calls `submission` once, on this thread. A thread-local setting, such as a current context,
    /// can be made here once for all of a submission's calls. The queue's methods are also called
    /// outside this one.
    fn enter(&self, submission: &mut dyn FnMut());

    /// Starts a submission, or refuses it.
    fn begin(&self) -> Result<()>;

    /// Does what [`Queue::hold`] and then [`Queue::mark`] do, for a [`Gate`](crate::testing::Gate).
    /// Nobody can release the hold before this returns, so no call that may wait for held work can
    /// come after the hold.
    fn hold_and_mark(&self, place: u64, ring: bool) -> Result<Hold>;

    /// Asks the queue to call [`Progress::reach`](super::Progress::reach) when a marked place has
    /// passed. A hold is released then, and [`Polling::has_passed`] may be blocked by that hold. This
    /// is called from any thread at any time.
    fn watch(&self, place: u64);
}

/// A queue that can wait for another without the host's help.
pub trait DeviceWaits {
    /// Makes later work wait for a marked place of `other`, which is a queue of the same device. After
    /// [`Error::Unsupported`](crate::Error::Unsupported) the crate uses a hold for this wait.
    fn wait(&self, other: &dyn Queue, place: u64) -> Result<()>;
}

/// A queue that runs host functions itself.
pub trait HostFunctions {
    /// Queues `function`. If its place has failed by then, the queue drops it instead of calling it.
    fn run_on_host(&self, function: HostFn);
}

/// A queue that frees memory in stream order, so that its next allocation can reuse that memory.
pub trait OrderedFree {
    /// Frees this device's `memory` behind the work queued so far. If the result is `Some`, the crate
    /// drops it when that work has passed.
    ///
    /// # Safety
    ///
    /// All work that uses `memory` is ordered before this call.
    unsafe fn free(&self, memory: Memory) -> Option<Memory>;
}
