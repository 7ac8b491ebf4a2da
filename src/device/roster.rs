//! The streams of one device, which are lost together.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use slab::Slab;

use super::lane::Lane;
use crate::backend::Backend;
use crate::error::{Error, Result, catch_panic};
use crate::fork;

pub(crate) struct Roster {
    pub(crate) device: String,
    pub(crate) backend: Arc<dyn Backend>,
    pub(super) lanes: Mutex<Slab<Weak<Lane>>>,
    lost: OnceLock<Error>,
    /// The back end has said that no queue will touch memory again.
    has_stopped: AtomicBool,
}

impl Roster {
    pub(crate) fn new(device: String, backend: Arc<dyn Backend>) -> Arc<Self> {
        fork::watch();
        let (lanes, lost, has_stopped) = Default::default();
        Arc::new(Self { device, backend, lanes, lost, has_stopped })
    }

    pub(crate) fn lanes(&self) -> Vec<Arc<Lane>> {
        self.lanes.lock().iter().filter_map(|(_, lane)| lane.upgrade()).collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        fork::check()?;
        self.lost.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Passes on a back end's result. If it says that the device is lost, every waiter is told,
    /// and all memory is released.
    pub(crate) fn note<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            self.set_lost(error);
            if matches!(error, Error::DeviceLost { .. })
                && !fork::is_child()
                && !self.has_stopped.swap(true, Relaxed)
            {
                // A subscriber's panic must not keep the loss from its waiters.
                let _ = catch_panic(|| tracing::error!(device = self.device, %error, "fault"));
                let error = self.lost.get().unwrap_or(error);
                self.lanes().iter().for_each(|lane| lane.timeline.lose(error.clone()));
            }
        })
    }

    /// If `error` is a loss, makes it the answer to all later calls.
    pub(super) fn set_lost(&self, error: &Error) {
        if matches!(error, Error::DeviceLost { .. }) {
            self.lost.get_or_init(|| error.clone());
        }
    }
}
