//! The driver's events.

use std::any::Any;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUevent, CUstream};

use super::context::Context;
use super::vendor::call;
use crate::backend::Timestamp;
use crate::backend::nvidia::driver::Raw;
use crate::error::{Error, Result};

/// An event that is destroyed on drop. Its context must be entered for its methods.
#[derive(Debug)]
pub(crate) struct OwnedEvent {
    raw: Raw<CUevent>,
    context: Context,
}

impl OwnedEvent {
    pub(crate) const TIMED: u32 = 0;
    /// Untimed events are the only kind that costs no device time and blocks no hardware queue.
    pub(crate) const UNTIMED: u32 = 2;
    pub(crate) const INTERPROCESS: u32 = 4 | Self::UNTIMED;

    pub(crate) fn new(context: Context, flags: u32) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(context.vendor(), cuEventCreate(&mut raw, flags)) }?;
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
    #[inline]
    pub(crate) unsafe fn record(&self, stream: CUstream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(self.context.vendor(), cuEventRecord(self.raw.0, stream)) }
    }

    /// Makes `stream` wait for the event's latest recording.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub(crate) unsafe fn make_wait(&self, stream: CUstream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(self.context.vendor(), cuStreamWaitEvent(stream, self.raw.0, 0)) }
    }
}

impl Timestamp for OwnedEvent {
    fn elapsed_ms(&self, end: &dyn Timestamp) -> Result<f32> {
        let end = (end as &dyn Any).downcast_ref::<Self>().ok_or(Error::TimingDisabled)?;
        let _entered = self.context.enter()?;
        let mut elapsed = 0.0;
        let start = self.raw.0;
        let end = end.raw.0;
        // SAFETY: both events are live, and the pointer is to a local.
        match unsafe {
            call!(self.context.vendor(), cuEventElapsedTime_v2(&mut elapsed, start, end))
        } {
            // SAFETY: as above. A driver before CUDA 12.8 has only this version of the function.
            Err(Error::Unsupported { .. }) => unsafe {
                call!(self.context.vendor(), cuEventElapsedTime(&mut elapsed, start, end))
            },
            timed => timed,
        }?;
        Ok(elapsed)
    }
}

/// Whether an event has completed.
///
/// # Safety
///
/// `event` is a live event of `context`.
pub(crate) unsafe fn query(context: Context, event: CUevent) -> Result<bool> {
    let _entered = context.enter()?;
    let vendor = context.vendor();
    // SAFETY: the caller's promise.
    vendor.check_query("cuEventQuery", unsafe { (vendor.api()?.cuEventQuery)(event) })
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event. The driver allows destroying a pending event.
        self.context
            .clean_up(|| unsafe { call!(self.context.vendor(), cuEventDestroy_v2(self.raw.0)) });
    }
}
