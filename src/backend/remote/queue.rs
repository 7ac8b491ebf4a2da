//! A remote stream, as the crate sees it.

use std::sync::{Arc, OnceLock};

use super::link::Link;
use super::pipe::Step;
use super::{heap, work};
use crate::backend::{Hold, Memory, Opaque, Queue, Work};
use crate::error::{Error, Result};

pub(super) struct RemoteQueue {
    pub(super) link: Arc<Link>,
    pub(super) pipe: usize,
}

impl Drop for RemoteQueue {
    fn drop(&mut self) {
        drop(self.link.update(|state| state.close(self.pipe)));
    }
}

struct Owner {
    link: Arc<Link>,
    id: u32,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.link.update(|state| state.free(self.id));
    }
}

struct Release {
    link: Arc<Link>,
    pipe: usize,
    released: Arc<OnceLock<()>>,
}

impl Drop for Release {
    fn drop(&mut self) {
        let _ = self.released.set(());
        self.link.update(|state| state.rouse(self.pipe));
    }
}

// SAFETY: a pipe takes its steps in order, and the server runs them in order. A place passes once
// the server has reported all steps before its mark, and their downloads have landed. Whatever the
// server says, host memory is touched only where and when a step names it.
unsafe impl Queue for RemoteQueue {
    fn begin(&self) -> Result<()> {
        self.link.check()
    }

    fn alloc(&self, bytes: usize) -> Result<Memory> {
        let id = self.link.update(|state| state.alloc(self.pipe, bytes))?;
        Ok(Memory::new(heap::address(id), Owner { link: Arc::clone(&self.link), id }))
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        if let Some(step) = work::step(work)? {
            self.link.push(self.pipe, step);
        }
        Ok(())
    }

    fn hold(&self) -> Result<Hold> {
        let released = Arc::new(OnceLock::new());
        self.link.push(self.pipe, Step::Hold(Arc::clone(&released)));
        Ok(Box::new(Release { link: Arc::clone(&self.link), pipe: self.pipe, released }))
    }

    fn mark(&self, place: u64, _: bool) {
        self.link.update(|state| {
            state.push(self.pipe, Step::Mark(place));
            state.rouse(self.pipe);
        });
    }

    fn timestamp(&self) -> Result<Opaque> {
        if !self.link.welcome.keeps_time {
            return Err(Error::unsupported("timed events"));
        }
        let time = Arc::new(OnceLock::new());
        self.link.push(self.pipe, Step::Timestamp(Arc::clone(&time)));
        Ok(time)
    }

    /// The crate still drops the memory, but the allocations that follow may count on its room.
    unsafe fn free(&self, memory: Memory) -> Option<Memory> {
        self.link.update(|state| state.leave(heap::locate(memory.address()).0));
        Some(memory)
    }
}
