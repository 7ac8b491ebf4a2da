//! What a device's streams share: its back end, and whether it is lost.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Notify;

use crate::backend::Backend;
use crate::completion::{Costs, Timeline, WorkStats};
use crate::error::{Error, Result, catch_panic};
use crate::util::fork;

/// How long a call that has run out of memory waits for the work that still uses spare memory.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(5);

/// A function that frees the memory that a device keeps for reuse. It waits at most the given time
/// for work that still uses that memory.
type FreeSpare = Box<dyn Fn(&DeviceState, Duration) + Send + Sync>;

pub(crate) struct DeviceState {
    pub(crate) name: String,
    pub(crate) backend: Arc<dyn Backend>,
    /// The timelines of the device's live streams.
    pub(crate) timelines: Mutex<Slab<Arc<Timeline>>>,
    /// The summed statistics of the device's dropped streams. Lock `timelines` before this field.
    pub(crate) retired: Mutex<WorkStats>,
    pub(super) costs: Arc<Mutex<Costs>>,
    /// The result of the peer access test for each device whose memory this device has tried to
    /// read. `true` means that the test pattern arrived intact.
    pub(crate) peers: Mutex<Vec<(Weak<DeviceState>, bool)>>,
    /// This is set after construction, because it needs the device's pool, which is created later.
    pub(super) free_spare: OnceLock<FreeSpare>,
    lost: OnceLock<Error>,
    /// This is notified when `lost` is set.
    pub(super) on_loss: Notify,
    /// The tasks that await the device's loss share this handle. A thread checks the device while it lives.
    pub(super) watchers: Mutex<Weak<()>>,
    /// Whether the back end has reported the device lost, so that no queue accesses memory again.
    has_stopped: AtomicBool,
}

impl DeviceState {
    pub(crate) fn new(name: String, backend: Arc<dyn Backend>) -> Arc<Self> {
        fork::watch();
        Arc::new(Self {
            name,
            backend,
            timelines: Mutex::default(),
            retired: Mutex::default(),
            costs: Arc::default(),
            peers: Mutex::default(),
            free_spare: OnceLock::new(),
            lost: OnceLock::new(),
            on_loss: Notify::new(),
            watchers: Mutex::default(),
            has_stopped: AtomicBool::new(false),
        })
    }

    pub(crate) fn timelines(&self) -> Vec<Arc<Timeline>> {
        self.timelines.lock().iter().map(|(_, timeline)| Arc::clone(timeline)).collect()
    }

    /// Enables this device to read the memory of `peer`, and returns whether that succeeded. The
    /// first call may block.
    pub(crate) fn enable_peer(&self, peer: &Self) -> bool {
        self.backend.peer_access().is_some_and(|access| access.enable(&*peer.backend))
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        fork::check()?;
        self.lost.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Returns a back end's result unchanged. If the result says that the device is lost, first
    /// fails all of the device's timelines, which wakes every waiter and releases all memory.
    #[inline]
    pub(crate) fn note<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.note_error(error))
    }

    /// Calls the back end. If the call runs out of memory, frees spare memory and retries.
    #[inline]
    pub(crate) fn retry_on_oom<T>(&self, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let free = |timeout| self.free_spare.get().into_iter().for_each(|it| it(self, timeout));
        call().or_else(|error| retry_for_memory(error, free, call))
    }

    #[cold]
    fn note_error(&self, error: &Error) {
        self.set_lost(error);
        if matches!(error, Error::DeviceLost { .. })
            && !fork::is_child()
            && !self.has_stopped.swap(true, Relaxed)
        {
            // A panic in a `tracing` subscriber must not keep the error from reaching the waiters.
            let _ = catch_panic(|| tracing::error!(device = self.name, %error, "fault"));
            let error = self.lost.get().unwrap_or(error);
            self.timelines().iter().for_each(|timeline| timeline.lose(error.clone()));
        }
    }

    /// If `error` is `DeviceLost`, stores it for all later calls of `check` to return.
    pub(super) fn set_lost(&self, error: &Error) {
        if matches!(error, Error::DeviceLost { .. }) {
            self.lost.get_or_init(|| error.clone());
            // A waker's panic must not keep the error from reaching the waiters for work.
            let _ = catch_panic(|| self.on_loss.notify_waiters());
        }
    }
}

/// Retries `call` if it failed with an out-of-memory `error`. Before the first retry, `free`
/// releases only idle memory. Before the second, `free` may also wait for memory that work still
/// uses.
#[cold]
pub(crate) fn retry_for_memory<T>(
    error: Error,
    free: impl Fn(Duration),
    mut call: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut result = Err(error);
    for timeout in [Duration::ZERO, RECLAIM_TIMEOUT] {
        if result.as_ref().is_err_and(Error::is_out_of_memory) {
            free(timeout);
            result = call();
        }
    }
    result
}
