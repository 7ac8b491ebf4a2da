//! The [`Queue`] of a remote stream.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use super::shared::Shared;
use super::stream::Step;
use super::{encode, heap};
use crate::backend::{Hold, Memory, OrderedFree, Queue, Timestamp, Timing, Work};
use crate::error::{Error, Result};

pub(super) struct RemoteQueue {
    pub(super) shared: Arc<Shared>,
    pub(super) stream: usize,
}

impl RemoteQueue {
    /// Queues a step, unless the device is lost.
    fn push(&self, step: Step) -> Result<()> {
        let mut state = self.shared.lock();
        state.check()?;
        state.push(self.stream, step);
        Ok(())
    }
}

impl Drop for RemoteQueue {
    fn drop(&mut self) {
        drop(self.shared.update(|state| state.close(self.stream)));
    }
}

struct AllocationGuard {
    shared: Arc<Shared>,
    id: u32,
}

impl Drop for AllocationGuard {
    fn drop(&mut self) {
        self.shared.update(|state| state.free(self.id));
    }
}

struct HoldGuard {
    shared: Arc<Shared>,
    stream: usize,
    released: Arc<OnceLock<()>>,
}

impl Drop for HoldGuard {
    fn drop(&mut self) {
        let _ = self.released.set(());
        self.shared.update(|state| state.schedule(self.stream));
    }
}

// SAFETY: the client sends a stream's steps in order, and the server runs them in order. A place
// passes once all steps before its mark are reported and their downloads are copied out. Whatever
// the server replies, only a step in progress touches host memory, and only its own span.
unsafe impl Queue for RemoteQueue {
    fn alloc(&self, bytes: usize) -> Result<Memory> {
        let id = self.shared.update(|state| state.alloc(self.stream, bytes))?;
        Ok(Memory::new(heap::address(id), AllocationGuard { shared: Arc::clone(&self.shared), id }))
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        encode::step(work)?.map_or(Ok(()), |step| self.push(step))
    }

    fn hold(&self) -> Result<Hold> {
        let released = Arc::new(OnceLock::new());
        self.push(Step::Hold(Arc::clone(&released)))?;
        Ok(Box::new(HoldGuard { shared: Arc::clone(&self.shared), stream: self.stream, released }))
    }

    fn mark(&self, place: u64, _: bool) {
        self.shared.update(|state| {
            state.push(self.stream, Step::Mark(place));
            state.schedule(self.stream);
        });
    }

    fn timing(&self) -> Option<&dyn Timing> {
        self.shared.welcome.supports_timing.then_some(self)
    }

    fn ordered_free(&self) -> Option<&dyn OrderedFree> {
        Some(self)
    }
}

impl Timing for RemoteQueue {
    fn timestamp(&self) -> Result<Arc<dyn Timestamp>> {
        let time = Arc::new(OnceLock::new());
        self.push(Step::Timestamp(Arc::clone(&time)))?;
        Ok(Arc::new(ServerTime(time)))
    }
}

/// Milliseconds on the server's clock, once the server has reported them.
struct ServerTime(Arc<OnceLock<f64>>);

impl Timestamp for ServerTime {
    fn elapsed_ms(&self, end: &dyn Timestamp) -> Result<f32> {
        let end = (end as &dyn Any).downcast_ref::<Self>().and_then(|end| end.0.get());
        let (start, end) = self.0.get().zip(end).ok_or(Error::NotReady)?;
        Ok((end - start) as f32)
    }
}

impl OrderedFree for RemoteQueue {
    /// Returns the memory for the crate to drop, but lets later allocations reserve its bytes
    /// immediately.
    unsafe fn free(&self, memory: Memory) -> Option<Memory> {
        self.shared.update(|state| state.heap.unreserve(heap::locate(memory.address()).0));
        Some(memory)
    }
}
