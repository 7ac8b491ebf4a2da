//! What a device's streams share: its back end, and whether it is lost.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;

use crate::backend::Backend;
use crate::completion::{Costs, Timeline, WorkStats};
use crate::error::{Error, Result, catch_panic};
use crate::util::fork;

/// How long a call that has run out of memory waits for the work that still uses spare memory.
const PATIENCE: Duration = Duration::from_secs(5);

/// Frees what a device keeps for reuse, and waits at most the given time for the work that uses it.
type FreeSpare = Box<dyn Fn(&DeviceState, Duration) + Send + Sync>;

pub(crate) struct DeviceState {
    pub(crate) name: String,
    pub(crate) backend: Arc<dyn Backend>,
    /// The timelines of the device's live streams.
    pub(crate) timelines: Mutex<Slab<Arc<Timeline>>>,
    /// The totals of its dropped streams. Locked after `timelines`.
    pub(crate) retired: Mutex<WorkStats>,
    pub(super) costs: Arc<Mutex<Costs>>,
    /// For each device whose memory this one has tried to read, whether a test pattern arrived intact.
    pub(crate) peers: Mutex<Vec<(Weak<DeviceState>, bool)>>,
    /// The pools set this, since they are made after the state.
    pub(super) free_spare: OnceLock<FreeSpare>,
    lost: OnceLock<Error>,
    /// The back end has reported that no queue will access memory again.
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
            has_stopped: AtomicBool::new(false),
        })
    }

    pub(crate) fn timelines(&self) -> Vec<Arc<Timeline>> {
        self.timelines.lock().iter().map(|(_, timeline)| Arc::clone(timeline)).collect()
    }

    /// Lets this device read the memory of `peer`, and returns whether it can. The first call may block.
    pub(crate) fn enable_peer(&self, peer: &Self) -> bool {
        self.backend.peer_access().is_some_and(|access| access.enable(&*peer.backend))
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        fork::check()?;
        self.lost.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Returns a back end's result unchanged. If the device is lost, first fails all its timelines,
    /// which wakes every waiter and releases all memory.
    #[inline]
    pub(crate) fn note<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.note_error(error))
    }

    /// Makes a call of the back end. If that runs out of memory, frees spare memory and repeats it.
    #[inline]
    pub(crate) fn with_room<T>(&self, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let free = |patience| self.free_spare.get().into_iter().for_each(|it| it(self, patience));
        call().or_else(|error| retry_for_memory(error, free, call))
    }

    #[cold]
    fn note_error(&self, error: &Error) {
        self.set_lost(error);
        if matches!(error, Error::DeviceLost { .. })
            && !fork::is_child()
            && !self.has_stopped.swap(true, Relaxed)
        {
            // A subscriber's panic must not keep the loss from reaching the waiters.
            let _ = catch_panic(|| tracing::error!(device = self.name, %error, "fault"));
            let error = self.lost.get().unwrap_or(error);
            self.timelines().iter().for_each(|timeline| timeline.lose(error.clone()));
        }
    }

    /// If `error` is `DeviceLost`, stores it for all later calls of `check` to return.
    pub(super) fn set_lost(&self, error: &Error) {
        if matches!(error, Error::DeviceLost { .. }) {
            self.lost.get_or_init(|| error.clone());
        }
    }
}

/// Repeats `call`, which has failed with `error`, if it ran out of memory. It first has `free` give up
/// the memory that is idle, and only then the memory that it must wait for.
#[cold]
pub(crate) fn retry_for_memory<T>(
    error: Error,
    free: impl Fn(Duration),
    mut call: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut result = Err(error);
    for patience in [Duration::ZERO, PATIENCE] {
        if result.as_ref().is_err_and(Error::is_out_of_memory) {
            free(patience);
            result = call();
        }
    }
    result
}
