//! What a device's streams share: its back end, and whether it is lost.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use slab::Slab;

use crate::backend::Backend;
use crate::completion::{Costs, Timeline, WorkStats};
use crate::error::{Error, Result, catch_panic};
use crate::fork;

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
            lost: OnceLock::new(),
            has_stopped: AtomicBool::new(false),
        })
    }

    pub(crate) fn timelines(&self) -> Vec<Arc<Timeline>> {
        self.timelines.lock().iter().map(|(_, timeline)| Arc::clone(timeline)).collect()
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
