//! A stream as a back end implements it, and the abilities that a stream can have.

use std::any::Any;

use super::{Memory, Priority, Region, SharedQueue, Timing, Work};
use crate::error::Result;

/// A function to be run on the host in stream order.
pub type HostFn = Box<dyn FnOnce() + Send>;

/// Keeps a queue held until it is dropped. Dropping it must not block.
pub type Hold = Box<dyn Send>;

/// The options for a new queue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QueueOptions {
    /// The stream's priority.
    pub priority: Priority,
    /// Whether the queue is for the device's default stream, which is created only once.
    pub is_default: bool,
}

/// One stream of a [`Backend`](super::Backend).
///
/// A submission consists of any number of calls that queue something, followed by
/// [`mark`](Self::mark) or [`DeferredMarks::defer`]. Submissions to one queue never overlap. The methods that offer an ability
/// may be called from any thread at any time. Except for [`shared`](Self::shared), each of them
/// must always give the same answer.
///
/// # Safety
///
/// - Queued work runs in order, and touches only the memory that it names.
/// - A call that fails has queued nothing.
/// - A place is reported as passed only when everything before its mark has run or will never run,
///   holds included, and its writes are visible to the host and to other queues.
/// - Each ability that the queue offers does what that trait's documentation says.
pub unsafe trait Queue: Any + Send + Sync {
    /// Allocates device memory that any work queued on this queue after the call may use. The
    /// address is aligned to 16 bytes, and adding an offset to it gives the address of the byte at
    /// that offset.
    fn alloc(&self, bytes: usize) -> Result<Memory>;

    /// Queues `work`, or returns [`Error::Unsupported`](crate::Error::Unsupported).
    ///
    /// Every queue must support [`Work::Fill`] and [`Work::Copy`], even if their regions are empty
    /// or are pinned host memory.
    ///
    /// # Safety
    ///
    /// Every region of `work` lies within memory that this device can use, and is aligned for its
    /// elements. Until the next marked place has passed, each region stays allocated and nothing
    /// outside this queue writes it. If `work` writes a region, nothing outside this queue reads it
    /// in that time either. The operands are consistent as [`Work`] describes, and a launch is
    /// sound for its arguments.
    unsafe fn submit(&self, work: &Work<'_>) -> Result<()>;

    /// Keeps later work from starting until the result is dropped. The crate builds gates, host
    /// functions and waits for other streams on holds.
    fn hold(&self) -> Result<Hold>;

    /// Ends a submission, and marks its end as `place`. Places count up from 1.
    ///
    /// If `ring` is set, a polled queue should call
    /// [`Progress::doorbell`](super::Progress::doorbell) or
    /// [`Progress::reach`](super::Progress::reach) when the place has passed.
    fn mark(&self, place: u64, ring: bool);

    /// Offers polling. With `None`, the queue must report each place through
    /// [`Progress::reach`](super::Progress::reach).
    fn polling(&self) -> Option<&dyn Polling> {
        None
    }

    /// Offers the hooks that a queue needs if it calls a driver. With `None`, the crate assumes
    /// that no call of the queue needs a context or can block.
    fn driver_calls(&self) -> Option<&dyn DriverCalls> {
        None
    }

    /// Offers to leave out the marks that nobody needs. With `None`, every submission is marked.
    fn deferred_marks(&self) -> Option<&dyn DeferredMarks> {
        None
    }

    /// Returns `Some` once code outside the crate can also queue work on this queue. Such work may
    /// come after the last mark, so the crate then makes a new mark for each wait.
    fn shared(&self) -> Option<&dyn SharedQueue> {
        None
    }

    /// Offers waits on the device. With `None`, the crate makes this queue wait for another by
    /// holding it, and releases the hold from the host.
    fn device_waits(&self) -> Option<&dyn DeviceWaits> {
        None
    }

    /// Offers timestamps. With `None`, recording a timed event is an error.
    fn timing(&self) -> Option<&dyn Timing> {
        None
    }

    /// Offers to run host functions. With `None`, the crate holds the queue and runs each host
    /// function on one of the crate's threads.
    fn host_functions(&self) -> Option<&dyn HostFunctions> {
        None
    }

    /// Offers stream-ordered frees. With `None`, the crate drops memory once the work that uses it
    /// has passed.
    fn ordered_free(&self) -> Option<&dyn OrderedFree> {
        None
    }

    /// Offers to report the use of memory that nothing has written. With `None`,
    /// [`Buffer::uninit`](crate::Buffer::uninit) queues nothing.
    fn write_tracking(&self) -> Option<&dyn WriteTracking> {
        None
    }

    /// Gives the queue its stream's name, for a profiler. This is called once, before any submission.
    fn set_name(&self, _name: &str) {}
}

/// A queue that the crate polls for its progress.
pub trait Polling {
    /// Whether a submitted place has passed. This is called from any thread at any time, and must not
    /// block.
    fn has_passed(&self, place: u64) -> Result<bool>;
}

/// A queue that submits its work through a driver, whose calls need a context and can block.
pub trait DriverCalls {
    /// The number of pending entries that the queue accepts before a call blocks. The crate's async
    /// operations start waiting for free entries well before that limit. A submission may use up to
    /// three entries.
    fn depth(&self) -> usize;

    /// Calls `submission` once, on this thread. An implementation can set thread-local state here,
    /// such as the current context, once for all of a submission's calls. The crate also calls the
    /// queue's methods outside of `enter`.
    fn enter(&self, submission: &mut dyn FnMut());

    /// Starts a submission. If this returns an error, the submission is not made.
    fn begin(&self) -> Result<()>;

    /// Does what [`Queue::hold`] followed by [`Queue::mark`] does, for a
    /// [`Gate`](crate::testing::Gate). Nobody can release the hold before this method returns. So
    /// after queuing the hold, the implementation must make no call that may wait for held work.
    fn hold_and_mark(&self, place: u64, ring: bool) -> Result<Hold>;

    /// Asks the queue to call [`Progress::reach`](super::Progress::reach) when a submitted place has
    /// passed. The crate uses this when it must release a hold at that place, because the same hold
    /// may block [`Polling::has_passed`]. This is called from any thread at any time.
    fn watch(&self, place: u64);
}

/// A queue whose marks cost time, and which can leave out those that nobody needs.
///
/// The crate defers a mark when it expects that nobody will wait for the place. If nobody can wait
/// for the place by the time of the next submission, the crate omits [`flush`](Self::flush), and the
/// place then passes together with a later one.
pub trait DeferredMarks {
    /// Ends a submission as `place`, instead of [`Queue::mark`]. Until the next mark, the place may
    /// still be passed to [`Polling::has_passed`], [`DeviceWaits::wait`] or [`DriverCalls::watch`]
    /// from any thread, and the queue must then make up for the missing mark.
    fn defer(&self, place: u64);

    /// Marks the end of the queued work for all deferred places. The crate calls this at the start
    /// of a submission, which is not made if this returns an error.
    fn flush(&self) -> Result<()>;
}

/// A queue that can wait for another without the host's help.
pub trait DeviceWaits {
    /// Makes later work wait for a submitted place of `other`, which is a queue of the same device. If
    /// this returns [`Error::Unsupported`](crate::Error::Unsupported), the crate uses a hold for
    /// this wait.
    fn wait(&self, other: &dyn Queue, place: u64) -> Result<()>;
}

/// A queue that runs host functions itself.
pub trait HostFunctions {
    /// Queues `function`. If its place has failed by the time the queue reaches it, the queue drops
    /// the function without calling it.
    fn run_on_host(&self, function: HostFn);
}

/// A queue that frees memory in stream order, so that its next allocation can reuse that memory.
pub trait OrderedFree {
    /// Frees `memory`, which belongs to this device, after the work queued so far. If the result is
    /// `Some`, the crate drops the returned memory when that work has passed.
    ///
    /// # Safety
    ///
    /// All work that uses `memory` is ordered before this call.
    unsafe fn free(&self, memory: Memory) -> Option<Memory>;
}

/// A queue whose device knows which bytes have been written.
pub trait WriteTracking {
    /// Makes `region` count as unwritten, once the work queued so far has passed.
    fn mark_unwritten(&self, region: Region);
}
