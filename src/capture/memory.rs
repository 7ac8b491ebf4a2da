//! How recorded work uses an allocation.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::device::allocation::{Allocation, Use};
use crate::device::uses::Access;

/// The nodes that the next work must follow.
pub(super) type Frontier = Vec<usize>;

pub(super) type MemoryUses = BTreeMap<*const Allocation, MemoryUse>;

/// An allocation that a graph keeps alive. `access` combines all of the graph's uses of it.
#[derive(Clone)]
pub(crate) struct RetainedAllocation {
    pub(crate) allocation: Arc<Allocation>,
    pub(crate) access: Access,
    /// Whether the allocation holds only a graph's temporaries, and belongs to no buffer.
    pub(crate) has_temporaries: bool,
}

impl RetainedAllocation {
    pub(crate) fn temporaries(allocation: Arc<Allocation>) -> Self {
        let access = Use::overwrite(&allocation).access;
        Self { allocation, access, has_temporaries: true }
    }

    pub(crate) fn as_use(&self) -> Use<'_> {
        Use { allocation: &self.allocation, access: self.access }
    }
}

#[derive(Clone)]
pub(super) struct MemoryUse {
    pub(super) allocation: Arc<Allocation>,
    /// The nodes from the first that uses the allocation through the last.
    pub(super) life: Range<usize>,
    /// The allocation's index among the uses of the first submission that uses it.
    pub(super) index: usize,
    /// The last node of the latest submission that writes the allocation.
    write: Option<usize>,
    /// For each stream, the last node of its latest submission that reads the allocation after
    /// `write`.
    reads: BTreeMap<u64, usize>,
    /// Whether the graph reads some of what the allocation held before the graph ran.
    is_input: bool,
    /// The graph overwrites all bytes before this offset.
    overwritten: usize,
    pub(super) has_temporaries: bool,
}

impl MemoryUse {
    pub(super) fn new(allocation: &Arc<Allocation>, first: usize, index: usize) -> Self {
        Self {
            allocation: Arc::clone(allocation),
            life: first..first,
            index,
            write: None,
            reads: BTreeMap::new(),
            is_input: false,
            overwritten: 0,
            has_temporaries: false,
        }
    }

    /// Records one submission's access to the allocation. `last` is the submission's last node.
    pub(super) fn add(&mut self, stream: u64, last: usize, access: Access) {
        self.life.end = self.life.end.max(last + 1);
        if access.writes() {
            self.write = Some(last);
            self.reads.clear();
        } else {
            self.reads.insert(stream, last);
        }
        match access {
            Access::Overwrite { start, end } if start <= self.overwritten => {
                self.overwritten = self.overwritten.max(end);
            }
            Access::Overwrite { .. } => {}
            Access::Read | Access::Update => {
                self.is_input |= self.overwritten < self.allocation.bytes
            }
        }
    }

    /// The nodes that a read, or a write, would race with.
    pub(super) fn hazards(&self, writes: bool) -> Frontier {
        if writes && !self.reads.is_empty() {
            self.reads.values().copied().collect()
        } else {
            Frontier::from_iter(self.write)
        }
    }

    pub(super) fn into_retained(self) -> RetainedAllocation {
        let access = match (self.write.is_some(), self.is_input) {
            (false, _) => Access::Read,
            (true, true) => Access::Update,
            (true, false) => Access::Overwrite { start: 0, end: self.overwritten },
        };
        RetainedAllocation {
            allocation: self.allocation,
            access,
            has_temporaries: self.has_temporaries,
        }
    }
}
