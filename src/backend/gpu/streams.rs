//! The pool of the driver's streams. Creating a stream can stall every thread, so the pool is filled when
//! the device is opened, and creates more streams only if it runs out. The streams of an open
//! device are never destroyed.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUstream, CUstreamCaptureStatus};
use parking_lot::Mutex;

use super::vendor::{Vendor, call};
use crate::backend::Priority;
use crate::backend::nvidia::driver::Raw;
use crate::error::{Error, Result};
use crate::util::offload::stalling;

const NON_BLOCKING: u32 = 1;
/// The explicit handle of the null stream, which CUDA calls the legacy stream.
pub(crate) const LEGACY: CUstream = std::ptr::without_provenance_mut(1);
/// The handle that means a different stream on each thread.
pub(crate) const PER_THREAD: CUstream = std::ptr::without_provenance_mut(2);

/// Returns the stream on which the crate orders its own work with the work on `stream`.
///
/// A task moves between threads, so it may have queued work on any thread's per-thread stream. The
/// null stream is used instead: its work waits for all per-thread streams, and their later work
/// waits for it.
pub(crate) fn for_all_threads(stream: CUstream) -> CUstream {
    if stream == PER_THREAD { null_mut() } else { stream }
}

struct Spare {
    raw: Raw<CUstream>,
    priority: Priority,
    /// The cudarc wrapper given to other code, which may still be using the stream.
    lent: Option<Arc<CudaStream>>,
}

/// The streams that no queue is using. The context must be entered for all methods except `put`.
pub(super) struct StreamPool {
    /// This lock is never held during a driver call, since the reactor returns streams to the pool.
    spare: Mutex<Vec<Spare>>,
    highest: i32,
    vendor: Vendor,
}

impl StreamPool {
    pub(super) fn new(vendor: Vendor) -> Result<Self> {
        let mut least = 0;
        let mut highest = 0;
        // SAFETY: both pointers are to locals.
        unsafe { call!(vendor, cuCtxGetStreamPriorityRange(&mut least, &mut highest)) }?;
        Ok(Self { spare: Mutex::default(), highest, vendor })
    }

    pub(super) fn prefill(&self) -> Result<()> {
        for (priority, count) in [(Priority::High, 8), (Priority::Normal, 72)] {
            for _ in 0..count {
                self.put(self.create(priority)?, priority, None);
            }
        }
        Ok(())
    }

    pub(super) fn take(&self, priority: Priority) -> Result<Raw<CUstream>> {
        let mut busy = Vec::new();
        let idle = loop {
            let mut spare = self.spare.lock();
            let found = spare.iter().rposition(|s| s.priority == priority && !s.is_lent());
            let Some(found) = found.map(|index| spare.remove(index)) else { break None };
            drop(spare);
            // Other code may have left work on a stream that was shared.
            // SAFETY: pooled streams are never destroyed.
            if found.lent.is_none() || unsafe { is_idle(self.vendor, found.raw.0) } == Ok(true) {
                break Some(found.raw);
            }
            busy.push(found);
        };
        self.spare.lock().splice(..0, busy);
        idle.map_or_else(|| self.create(priority), Ok)
    }

    pub(super) fn put(
        &self,
        raw: Raw<CUstream>,
        priority: Priority,
        lent: Option<Arc<CudaStream>>,
    ) {
        self.spare.lock().push(Spare { raw, priority, lent });
    }

    /// Destroys the streams of a device that failed to open.
    pub(super) fn destroy(&self) -> Result<()> {
        let spare = std::mem::take(&mut *self.spare.lock());
        // SAFETY: the pool owns the streams, and has never shared them.
        spare.iter().try_for_each(|s| unsafe { call!(self.vendor, cuStreamDestroy_v2(s.raw.0)) })
    }

    fn create(&self, priority: Priority) -> Result<Raw<CUstream>> {
        let mut raw = null_mut();
        let level = if priority == Priority::High { self.highest } else { 0 };
        // SAFETY: the pointer is to a local.
        stalling(|| unsafe {
            call!(self.vendor, cuStreamCreateWithPriority(&mut raw, NON_BLOCKING, level))
        })?;
        Ok(Raw(raw))
    }
}

impl Spare {
    fn is_lent(&self) -> bool {
        self.lent.as_ref().is_some_and(|wrapper| Arc::strong_count(wrapper) > 1)
    }
}

/// # Safety
///
/// `stream` is live, and its context is entered.
pub(super) unsafe fn is_idle(vendor: Vendor, stream: CUstream) -> Result<bool> {
    // SAFETY: the caller's promise.
    vendor.check_query("cuStreamQuery", unsafe { (vendor.api()?.cuStreamQuery)(stream) })
}

/// Fails if `stream` is being captured, because recording an event would join or invalidate that
/// capture.
///
/// # Safety
///
/// `stream` is live, and its context is entered.
pub(crate) unsafe fn refuse_capturing(vendor: Vendor, stream: CUstream) -> Result<()> {
    const CAPTURE_IMPLICIT: u32 = 906;
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller's promise, and the pointer is to a local.
    match unsafe { call!(vendor, cuStreamIsCapturing(stream, &mut status)) } {
        Ok(()) if status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
        Err(error) if error.code() != Some(CAPTURE_IMPLICIT) => Err(error),
        _ => Err(Error::Capture {
            what: "use a stream that other code is capturing, or the default stream while a blocking stream is captured",
        }),
    }
}
