//! The [`Queue`] of a remote stream.

use std::sync::{Arc, OnceLock};

use super::shared::Shared;
use super::stream::Step;
use super::{encode, heap};
use crate::backend::{Hold, Memory, Opaque, Queue, Work};
use crate::error::{Error, Result};

pub(super) struct RemoteQueue {
    pub(super) shared: Arc<Shared>,
    pub(super) stream: usize,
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
    fn begin(&self) -> Result<()> {
        self.shared.lock().check()
    }

    fn alloc(&self, bytes: usize) -> Result<Memory> {
        let id = self.shared.update(|state| state.alloc(self.stream, bytes))?;
        Ok(Memory::new(heap::address(id), AllocationGuard { shared: Arc::clone(&self.shared), id }))
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        if matches!(work, Work::RandomFrom { .. }) && !self.shared.welcome.has_generators {
            return Err(Error::unsupported("a `DeviceGenerator`; upgrade its server"));
        }
        if let Some(step) = encode::step(work)? {
            self.shared.lock().push(self.stream, step);
        }
        Ok(())
    }

    fn hold(&self) -> Result<Hold> {
        let released = Arc::new(OnceLock::new());
        self.shared.lock().push(self.stream, Step::Hold(Arc::clone(&released)));
        Ok(Box::new(HoldGuard { shared: Arc::clone(&self.shared), stream: self.stream, released }))
    }

    fn mark(&self, place: u64, _: bool) {
        self.shared.update(|state| {
            state.push(self.stream, Step::Mark(place));
            state.schedule(self.stream);
        });
    }

    fn timestamp(&self) -> Result<Opaque> {
        if !self.shared.welcome.supports_timing {
            return Err(Error::unsupported("timed events"));
        }
        let time = Arc::new(OnceLock::new());
        self.shared.lock().push(self.stream, Step::Timestamp(Arc::clone(&time)));
        Ok(time)
    }

    /// Returns the memory for the crate to drop, but lets later allocations reserve its bytes now.
    unsafe fn free(&self, memory: Memory) -> Option<Memory> {
        self.shared.update(|state| state.heap.unreserve(heap::locate(memory.address()).0));
        Some(memory)
    }
}
