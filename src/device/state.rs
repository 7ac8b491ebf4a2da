//! The streams of one device, which are lost together.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use slab::Slab;

use super::stream_state::StreamState;
use crate::backend::Backend;
use crate::error::{Error, Result, catch_panic};
use crate::fork;

pub(crate) struct DeviceState {
    pub(crate) name: String,
    pub(crate) backend: Arc<dyn Backend>,
    pub(super) streams: Mutex<Slab<Weak<StreamState>>>,
    lost: OnceLock<Error>,
    /// The back end has said that no queue will touch memory again.
    has_stopped: AtomicBool,
}

impl DeviceState {
    pub(crate) fn new(name: String, backend: Arc<dyn Backend>) -> Arc<Self> {
        fork::watch();
        let (streams, lost, has_stopped) = Default::default();
        Arc::new(Self { name, backend, streams, lost, has_stopped })
    }

    pub(crate) fn streams(&self) -> Vec<Arc<StreamState>> {
        self.streams.lock().iter().filter_map(|(_, stream)| stream.upgrade()).collect()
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
                let _ = catch_panic(|| tracing::error!(device = self.name, %error, "fault"));
                let error = self.lost.get().unwrap_or(error);
                self.streams().iter().for_each(|stream| stream.timeline.lose(error.clone()));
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
