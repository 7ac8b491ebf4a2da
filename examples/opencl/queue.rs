//! An in-order command queue. A place is a marker event, and a hold is a barrier that waits for a user event.

use std::collections::VecDeque;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use gpu_futures::backend::{Hold, Memory, Polling, Progress, Queue, Work};
use gpu_futures::{Error, Result};

use crate::api::*;
use crate::device::OpenCl;
use crate::kernels;

pub struct ClQueue {
    device: OpenCl,
    queue: Owned,
    progress: Progress,
    markers: Mutex<Markers>,
}

#[derive(Default)]
struct Markers {
    passed: u64,
    /// The markers of the later places, in order. Each also stands for the places before it that have none.
    pending: VecDeque<(u64, Owned)>,
}

impl ClQueue {
    pub fn new(device: OpenCl, progress: Progress) -> Result<Self> {
        // SAFETY: the context and the device are live, and there are no properties.
        let queue = unsafe {
            create!(
                clCreateCommandQueueWithProperties(device.context, device.device, 0),
                clReleaseCommandQueue
            )
        }?;
        Ok(Self { device, queue, progress, markers: Mutex::default() })
    }

    fn marker(&self, ring: bool) -> Result<Owned> {
        #[allow(improper_ctypes_definitions, reason = "OpenCL only passes the pointer on")]
        extern "system" fn call(_: Handle, _: Status, doorbell: fn()) {
            doorbell();
        }

        let mut handle = 0;
        // SAFETY: the queue is live, and the pointer is to a local.
        unsafe { cl!(clEnqueueMarkerWithWaitList(self.queue.handle, 0, null(), &mut handle)) }?;
        let marker = Owned { handle, release: api()?.clReleaseEvent };
        if ring {
            // Without the callback, the crate's polling still ends the wait.
            // SAFETY: the event is live, and a doorbell may be rung from any callback.
            let _ = unsafe {
                cl!(clSetEventCallback(handle, COMPLETE, call, self.progress.doorbell()))
            };
        }
        // Until a flush, OpenCL may keep the work on the host.
        // SAFETY: the queue is live.
        unsafe { cl!(clFlush(self.queue.handle)) }.map(|()| marker)
    }
}

struct Release(Owned);

impl Drop for Release {
    fn drop(&mut self) {
        // SAFETY: the event is a user event, whose status is set only here.
        let _ = unsafe { cl!(clSetUserEventStatus(self.0.handle, COMPLETE)) };
    }
}

// SAFETY: the queue is in order, and a marker completes after all that came before it.
unsafe impl Queue for ClQueue {
    fn alloc(&self, bytes: usize) -> Result<Memory> {
        self.device.alloc_shared(bytes)
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        let queue = self.queue.handle;
        match work {
            // OpenCL refuses empty work.
            Work::Fill { to, .. } | Work::Copy { to, .. } if to.len == 0 => Ok(()),
            Work::Fill { to, value, .. } => {
                let (pattern, size) = (value.bytes().as_ptr(), value.bytes().len());
                // SAFETY: the contract of `submit`. OpenCL copies the pattern.
                unsafe {
                    cl!(clEnqueueSVMMemFill(
                        queue,
                        to.pointer(),
                        pattern,
                        size,
                        to.byte_len(),
                        0,
                        null(),
                        null_mut()
                    ))
                }
            }
            // SAFETY: the contract of `submit`.
            Work::Copy { to, from, .. } => unsafe {
                cl!(clEnqueueSVMMemcpy(
                    queue,
                    0,
                    to.pointer(),
                    from.pointer(),
                    to.byte_len(),
                    0,
                    null(),
                    null_mut()
                ))
            },
            // SAFETY: the contract of `submit`.
            Work::Launch { function, config, args, .. } => unsafe {
                kernels::launch(queue, function, config, args)
            },
            _ => Err(Error::unsupported(work.name())),
        }
    }

    fn hold(&self) -> Result<Hold> {
        // SAFETY: the context is live.
        let release =
            Release(unsafe { create!(clCreateUserEvent(self.device.context), clReleaseEvent) }?);
        // SAFETY: the queue is live, and the list has one event.
        unsafe {
            cl!(clEnqueueBarrierWithWaitList(self.queue.handle, 1, &release.0.handle, null_mut()))
        }?;
        Ok(Box::new(release))
    }

    fn mark(&self, place: u64, ring: bool) {
        // If OpenCL refuses the marker, a query of the place asks for one again.
        if let Ok(marker) = self.marker(ring) {
            self.markers.lock().unwrap().pending.push_back((place, marker));
        }
    }

    fn polling(&self) -> Option<&dyn Polling> {
        Some(self)
    }
}

impl Polling for ClQueue {
    fn has_passed(&self, place: u64) -> Result<bool> {
        let mut markers = self.markers.lock().unwrap();
        while markers.passed < place {
            if markers.pending.is_empty() {
                markers.pending.push_back((place, self.marker(false)?));
            }
            let (marked, event) = (markers.pending[0].0, markers.pending[0].1.handle);
            // SAFETY: the event is live, and a status has 32 bits.
            let status =
                unsafe { info!(clGetEventInfo(event, EVENT_COMMAND_EXECUTION_STATUS) as Status) }?;
            if status > COMPLETE {
                return Ok(false);
            }
            // A negative status is the error of the work. Failing a place wakes tasks, so no lock may be held.
            if let Err(error) = check("queued work", status) {
                let first = markers.passed + 1;
                drop(markers);
                self.progress
                    .fail_until_cleared(first, Error::Fault { message: error.to_string() });
                markers = self.markers.lock().unwrap();
            }
            if markers.passed < marked {
                markers.passed = marked;
                markers.pending.pop_front();
            }
        }
        Ok(true)
    }
}
