//! Events that are shared between processes.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUipcEventHandle, CUstream};

use super::completed::watch;
use super::gpu;
use crate::backend::gpu::event::OwnedEvent;
use crate::backend::gpu::queue::GpuQueue;
use crate::backend::nvidia::driver::cu;
use crate::completion::Completion;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::Submission;

/// An event that one process records and another awaits. It does not support timing.
///
/// As with any CUDA event, a wait is for the latest record, and an event that was never recorded is
/// complete. So notify the other process after recording, not before.
#[derive(Clone, Debug)]
pub struct SharedEvent {
    device: Device,
    event: Arc<OwnedEvent>,
}

impl SharedEvent {
    /// Creates an event that can be exported.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if `device` is not a CUDA device.
    pub fn new(device: &Device) -> Result<Self> {
        let context = gpu(device)?.context;
        let _entered = context.enter()?;
        let event = Arc::new(OwnedEvent::new(context, OwnedEvent::INTERPROCESS)?);
        Ok(Self { device: device.clone(), event })
    }

    /// Returns the handle with which another process can [`import`](Self::import) the event.
    pub fn export(&self) -> Result<[u8; 64]> {
        let _entered = gpu(&self.device)?.context.enter()?;
        let mut handle = CUipcEventHandle { reserved: [0; 64] };
        // SAFETY: the event is live, and the pointer is to a local.
        unsafe { cu!(cuIpcGetEventHandle(&mut handle, self.event.raw())) }?;
        Ok(bytemuck::cast(handle.reserved))
    }

    /// Opens an event that another process has exported.
    ///
    /// # Safety
    ///
    /// `bytes` came from [`export`](Self::export), and the exporting process keeps its event for
    /// as long as the result, or a completion of it, is used.
    pub unsafe fn import(device: &Device, bytes: [u8; 64]) -> Result<Self> {
        let context = gpu(device)?.context;
        let _entered = context.enter()?;
        let mut raw = null_mut();
        let handle = CUipcEventHandle { reserved: bytemuck::cast(bytes) };
        // SAFETY: the caller's promise, and the pointer is to a local.
        unsafe { cu!(cuIpcOpenEventHandle(&mut raw, handle)) }?;
        // SAFETY: the event was just opened, and destroying it closes the handle.
        let event = Arc::new(unsafe { OwnedEvent::from_raw(context, raw) });
        Ok(Self { device: device.clone(), event })
    }

    /// Records the event after the work queued so far on `stream`.
    pub fn record_on(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live during the call.
        self.queue(stream, |raw| unsafe { self.event.record(raw) })
    }

    /// Makes later work on `stream` wait for the event's latest record.
    pub fn wait_on(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live during the call.
        self.queue(stream, |raw| unsafe { self.event.make_wait(raw) })
    }

    fn queue(&self, stream: &Stream, call: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        self.device.check_same(stream.device(), "the stream")?;
        Submission::begin(stream.state())?.queue(|queue| {
            let queue = (queue as &dyn Any).downcast_ref::<GpuQueue>();
            let _entered = gpu(&self.device)?.context.enter()?;
            call(queue.ok_or_else(|| Error::unsupported("shared events"))?.raw())
        })
    }

    /// Waits for the event.
    pub fn completed(&self) -> Completion {
        let raw = self.event.raw();
        match gpu(&self.device) {
            // SAFETY: the clone keeps the event alive, and a device's context is never destroyed.
            Ok(gpu) => unsafe {
                watch(gpu.context, raw, raw.addr(), Arc::clone(&self.event), || Ok(()))
            },
            Err(error) => Completion::ready(Err(error)),
        }
    }
}
