//! The operations that a stream's queue or a graph holds.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use gpu_futures_ptx::Footprint;

use super::order::Point;
use crate::code::{Code, Result};
use crate::export::CALL;
use crate::memory::heap::Block;
use crate::world::{Handle, Locked, World};

type Work = dyn Fn(&mut Locked, Handle) -> Result + Send + Sync;
type Change = dyn Fn(&mut World, Handle) + Send + Sync;

/// The functions of `Run` and `Update` are given the stream that they run on.
#[derive(Clone)]
pub enum Op {
    /// Work such as a kernel or a copy, and the call that queued it. An error faults the context.
    Run(&'static str, Arc<Work>),
    /// Bookkeeping that takes no time. It is also done after a fault.
    Update(Arc<Change>),
    /// A wait for another stream.
    After(Point),
    /// A wait for a word of memory.
    Value {
        address: usize,
        value: u32,
        flags: u32,
        /// This copy keeps the word readable if the program frees it too early.
        _block: Block,
    },
    /// A wait for another process or rank.
    Until(Arc<dyn Fn() -> bool + Send + Sync>),
    /// A stream callback. It also runs after a fault, and is given the fault's code.
    Callback(Arc<dyn Fn(Code) + Send + Sync>),
}

impl Op {
    pub fn run(work: impl Fn(&mut Locked, Handle) -> Result + Send + Sync + 'static) -> Self {
        Self::Run(CALL.get(), Arc::new(work))
    }

    /// Work whose accesses are known in advance.
    pub fn access(footprint: Footprint, work: impl Fn() + Send + Sync + 'static) -> Self {
        Self::run(move |world, stream| world.access(stream, footprint.clone(), &work))
    }

    pub fn update(change: impl Fn(&mut World, Handle) + Send + Sync + 'static) -> Self {
        Self::Update(Arc::new(change))
    }

    /// Whether this is a wait for a value that has not come.
    pub fn is_held(&self) -> bool {
        let &Self::Value { address, value, flags, .. } = self else { return false };
        let word = unsafe { AtomicU32::from_ptr(address as *mut u32) }.load(Acquire);
        match flags & 3 {
            0 => (word.wrapping_sub(value) as i32) < 0,
            1 => word != value,
            2 => word & value == 0,
            _ => word | value == u32::MAX,
        }
    }

    /// Whether the operation keeps its hardware queue until it ends, and not only until it starts.
    pub fn is_wait(&self) -> bool {
        matches!(self, Self::After(_) | Self::Value { .. } | Self::Until(_))
    }
}

/// Returns the footprint of work that reads and writes these addresses, which are in any order.
pub fn footprint(
    reads: impl IntoIterator<Item = Range<usize>>,
    writes: impl IntoIterator<Item = Range<usize>>,
) -> Footprint {
    Footprint { reads: sorted(reads), writes: sorted(writes), ..Footprint::default() }
}

fn sorted(ranges: impl IntoIterator<Item = Range<usize>>) -> Vec<Range<u64>> {
    let ranges = ranges.into_iter().filter(|range| !range.is_empty());
    let mut ranges = Vec::from_iter(ranges.map(|range| range.start as u64..range.end as u64));
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    ranges
}

impl Locked {
    /// Runs `work` without the lock as a part of a stream's running operation, provided that all of
    /// its footprint is allocated.
    pub fn access<R>(
        &mut self,
        stream: Handle,
        footprint: Footprint,
        work: impl FnOnce() -> R,
    ) -> Result<R> {
        let _kept = self.heap.keep(&footprint)?;
        self.heap.note_writes(&footprint.writes);
        let result = self.unlocked(work);
        self.note_access(stream, CALL.get(), footprint);
        Ok(result)
    }
}
