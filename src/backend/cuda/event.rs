//! The driver's events.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUevent, CUstream};

use super::driver::{Context, Raw, check, check_query, cu, driver};
use crate::error::Result;

/// An event that is destroyed on drop. Its methods need its context entered.
#[derive(Debug)]
pub(crate) struct OwnedEvent {
    raw: Raw<CUevent>,
    context: Context,
}

impl OwnedEvent {
    pub(crate) const TIMED: u32 = 0;
    /// The one kind of marker that neither costs device time nor holds a hardware queue.
    pub(crate) const UNTIMED: u32 = 2;
    pub(crate) const INTERPROCESS: u32 = 4 | Self::UNTIMED;

    pub(crate) fn new(context: Context, flags: u32) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuEventCreate(&mut raw, flags)) }?;
        Ok(Self { raw: Raw(raw), context })
    }

    /// # Safety
    ///
    /// `raw` is an event of `context` that nothing else destroys.
    pub(crate) unsafe fn from_raw(context: Context, raw: CUevent) -> Self {
        Self { raw: Raw(raw), context }
    }

    pub(crate) fn raw(&self) -> CUevent {
        self.raw.0
    }

    /// # Safety
    ///
    /// `stream` is live.
    pub(crate) unsafe fn record(&self, stream: CUstream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cu!(cuEventRecord(self.raw.0, stream)) }
    }

    /// Makes `stream` wait for the latest record.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub(crate) unsafe fn hold_back(&self, stream: CUstream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cu!(cuStreamWaitEvent(stream, self.raw.0, 0)) }
    }

    pub(super) fn elapsed_ms(&self, end: &Self) -> Result<f32> {
        let (elapsed_time, mut ms) = (driver()?.elapsed_time, 0.0);
        // SAFETY: both events are live, and the pointer is to a local.
        check("cuEventElapsedTime", unsafe { elapsed_time(&mut ms, self.raw.0, end.raw.0) })?;
        Ok(ms)
    }
}

/// Whether an event has completed.
///
/// # Safety
///
/// `event` is live, and its context is entered.
pub(crate) unsafe fn query(event: CUevent) -> Result<bool> {
    // SAFETY: the caller's promise.
    check_query("cuEventQuery", unsafe { sys::cuEventQuery(event) } as u32)
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver allows this while it is pending.
        self.context.clean_up(|| unsafe { cu!(cuEventDestroy_v2(self.raw.0)) });
    }
}
