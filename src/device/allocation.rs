//! A range of memory that is in use, with a record of the work that uses it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::Device;
use super::pool::{Block, Pool, Purpose};
use super::uses::{Access, Uses};
use super::variables::{Role, VariableWrites};
use crate::backend::{ElementType, Memory, Region};
use crate::completion::{Place, Timeline};
use crate::error::Result;
use crate::util::fork;

pub(crate) struct Allocation {
    pub(crate) device: Device,
    pub(crate) is_pinned: bool,
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    owner: Owner,
    pub(crate) uses: Mutex<Uses>,
    /// Whether a graph has captured the memory, or the memory belongs to a module. In both cases
    /// work can use the memory without borrowing it.
    pub(crate) is_in_graph: AtomicBool,
    /// Whether the allocation was made during a capture, and only recorded work has used it or seen
    /// its address. If it is also dropped during the capture, the graph can use other memory
    /// instead.
    pub(crate) is_temporary: AtomicBool,
    /// A submission that uses a graph's memory holds this lock until the use is recorded.
    pub(crate) submit_lock: Mutex<()>,
}

/// Where an allocation's memory goes when the allocation is dropped.
#[derive(Default)]
enum Owner {
    /// The memory is a [`Block`] of the device's pool, and goes back to it.
    Pool { memory: Memory, size: usize, last_stream: u64, purpose: Purpose },
    /// The memory is freed once its uses have passed.
    Unpooled(Memory),
    /// The memory is a part of the given allocation. Nothing uses that allocation directly while it
    /// has parts.
    Whole(Arc<Allocation>),
    /// The allocation has no memory. It is a placeholder for a module's launches or for one of its
    /// variables, whose faults the `VariableWrites` tracks.
    Module(Arc<Mutex<VariableWrites>>, Role),
    /// Another library owns the memory. That library's next use is ordered after the uses that are
    /// recorded here.
    #[default]
    Foreign,
}

impl Allocation {
    /// Counts `bytes` as in use, and wraps the block that `find` gives.
    pub(crate) fn new(
        device: &Device,
        purpose: Purpose,
        bytes: usize,
        find: impl FnOnce(&Pool) -> Result<Block>,
    ) -> Result<Arc<Self>> {
        fork::check()?;
        let pool = device.pool(purpose.is_pinned());
        let admission = pool.admit(bytes, purpose)?;
        let Block { memory, size, last_stream, uses } = find(pool)?;
        admission.commit();
        let address = memory.address();
        let uses = Uses::new(bytes, uses);
        let mut this = Self::wrap(
            device,
            address,
            bytes,
            uses,
            Owner::Pool { memory, size, last_stream, purpose },
        );
        this.is_pinned = purpose.is_pinned();
        Ok(Arc::new(this))
    }

    fn wrap(device: &Device, address: u64, bytes: usize, uses: Uses, owner: Owner) -> Self {
        let device = device.clone();
        let uses = uses.into();
        Self {
            device,
            is_pinned: false,
            address,
            bytes,
            owner,
            uses,
            is_in_graph: AtomicBool::new(false),
            is_temporary: AtomicBool::new(false),
            submit_lock: Mutex::new(()),
        }
    }

    /// Wraps memory from outside the pool, which is dropped once its uses have passed. The work up
    /// to place `written` writes its contents.
    pub(crate) fn unpooled(
        device: &Device,
        memory: Memory,
        bytes: usize,
        written: Option<Place>,
    ) -> Arc<Self> {
        let address = memory.address();
        let uses = Uses::written_by(bytes, written);
        Arc::new(Self::wrap(device, address, bytes, uses, Owner::Unpooled(memory)))
    }

    /// Wraps another library's memory. The work up to place `written` writes its contents.
    pub(crate) fn foreign(
        device: &Device,
        address: u64,
        bytes: usize,
        written: Place,
    ) -> Arc<Self> {
        let uses = Uses::written_by(bytes, Some(written));
        Arc::new(Self::wrap(device, address, bytes, uses, Owner::Foreign))
    }

    /// Wraps a module's memory, which work uses without borrowing it.
    pub(crate) fn of_module(device: &Device, memory: Memory, bytes: usize) -> Arc<Self> {
        let allocation = Self::unpooled(device, memory, bytes, None);
        allocation.is_in_graph.store(true, Relaxed);
        allocation
    }

    /// Returns an allocation for the `bytes` bytes from `start`, with its own record of uses. The
    /// caller must have the only handle of `self`, must drop that handle afterwards, and must not
    /// make parts that overlap.
    pub(crate) fn part(self: &Arc<Self>, start: usize, bytes: usize) -> Arc<Self> {
        let whole = if let Owner::Whole(whole) = &self.owner { whole } else { self };
        let address = self.address + start as u64;
        let uses = self.uses.lock().part(start, bytes);
        Arc::new(Self::wrap(&self.device, address, bytes, uses, Owner::Whole(Arc::clone(whole))))
    }

    /// Returns an empty allocation that only orders its uses and propagates no faults. It keeps
    /// `owner` alive until those uses have passed.
    pub(crate) fn for_order(device: &Device, owner: Memory) -> Arc<Self> {
        let allocation = Self::of_module(device, owner, 0);
        allocation.uses.lock().passes_faults = false;
        allocation
    }

    /// Returns a placeholder allocation for `role` in the module that `writes` belongs to. Its uses
    /// are recorded in `writes`, to track faults.
    pub(crate) fn for_faults(
        device: &Device,
        writes: &Arc<Mutex<VariableWrites>>,
        role: Role,
    ) -> Arc<Self> {
        // The placeholder has a size of one byte, so that a graph can tell a read from an
        // overwrite.
        let owner = Owner::Module(Arc::clone(writes), role);
        Arc::new(Self::wrap(device, 0, 1, Uses::written_by(1, None), owner))
    }

    /// Records a use that has waited for its hazards.
    #[inline]
    pub(crate) fn note(&self, place: &Place, access: Access) {
        match &self.owner {
            Owner::Module(writes, role) => writes.lock().note(place, *role, access),
            _ => self.uses.lock().note(place, access),
        }
    }

    /// Whether a graph may use the memory at any moment, although the caller has borrowed it.
    pub(crate) fn is_shared_with_graph(self: &Arc<Self>) -> bool {
        self.is_in_graph.load(Relaxed) && Arc::strong_count(self) > 1
    }

    /// Wraps device memory from elsewhere. `take` is called only if the limit allows it.
    pub(crate) fn adopt(
        device: &Device,
        bytes: usize,
        take: impl FnOnce() -> Block,
    ) -> Result<Arc<Self>> {
        Self::new(device, Purpose::Buffer, bytes, |pool| {
            let block = take();
            pool.transfer(block.size, 0);
            Ok(block)
        })
    }

    /// Whether the allocation is a whole block of the pool.
    pub(crate) fn is_pooled(&self) -> bool {
        matches!(self.owner, Owner::Pool { .. })
    }

    /// Takes the memory out of a [pooled](Self::is_pooled) allocation, and removes it from the
    /// pool's accounting. The caller must have ordered the memory's next use after the recorded
    /// uses.
    pub(crate) fn into_memory(mut self) -> Memory {
        let Owner::Pool { memory, size, purpose, .. } = std::mem::take(&mut self.owner) else {
            panic!("`into_memory` needs a pooled allocation")
        };
        let pool = self.device.pool(self.is_pinned);
        pool.transfer(0, size);
        pool.put(self.bytes, purpose, None);
        memory
    }

    /// Returns the region of `len` elements that begins at element index `start`.
    #[inline]
    pub(crate) fn region(&self, element: ElementType, start: usize, len: usize) -> Region {
        debug_assert!((start + len) * element.size() <= self.bytes);
        let address = self.address + (start * element.size()) as u64;
        let is_part = matches!(self.owner, Owner::Whole(_));
        Region { on_host: self.is_pinned, is_part, ..Region::new(address, len, element) }
    }

    /// Returns the region of all the allocation's bytes.
    pub(crate) fn whole(&self) -> Region {
        self.region(ElementType::U8, 0, self.bytes)
    }

    /// Whether the host, and so any CPU stream, can reach this memory.
    pub(crate) fn is_host_memory(&self) -> bool {
        self.is_pinned || self.device.runs_on_host()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let owner = std::mem::take(&mut self.owner);
        if fork::is_child() {
            return std::mem::forget(owner);
        }
        let uses = self.uses.get_mut().pending();
        match owner {
            Owner::Pool { memory, size, last_stream, purpose } => {
                let block = Block { memory, size, last_stream, uses };
                self.device.pool(self.is_pinned).put(self.bytes, purpose, Some(block));
            }
            Owner::Unpooled(memory) if !uses.is_empty() => {
                Block { memory, size: self.bytes, last_stream: u64::MAX, uses }.release();
            }
            // The block's next owner must wait for all of the part's uses. They are recorded as
            // reads, because a write would replace the uses before it.
            Owner::Whole(whole) => {
                uses.iter().for_each(|place| whole.uses.lock().note(place, Access::Read));
            }
            Owner::Unpooled(_) | Owner::Module(..) | Owner::Foreign => {}
        }
    }
}

/// One allocation that a submission touches.
#[derive(Clone, Copy)]
pub struct Use<'a> {
    pub(crate) allocation: &'a Arc<Allocation>,
    pub(crate) access: Access,
}

impl<'a> Use<'a> {
    pub(crate) fn read(allocation: &'a Arc<Allocation>) -> Self {
        Self { allocation, access: Access::Read }
    }

    pub(crate) fn update(allocation: &'a Arc<Allocation>) -> Self {
        Self { allocation, access: Access::Update }
    }

    /// A write of every byte.
    pub(crate) fn overwrite(allocation: &'a Arc<Allocation>) -> Self {
        Self { allocation, access: Access::Overwrite { start: 0, end: allocation.bytes } }
    }

    pub(crate) fn writes(&self) -> bool {
        self.access.writes()
    }

    /// Whether this use on `stream` is known to need no wait. See [`Uses::follows_own_use`].
    #[inline]
    pub(crate) fn follows_own_use(&self, stream: &Arc<Timeline>) -> bool {
        // A module's placeholder records no uses, so the answer for it is `false`.
        self.allocation.uses.lock().follows_own_use(stream, self.access)
    }

    /// If this use reads a module's variables, returns the work whose faults it inherits. `earlier`
    /// lists the uses that come before this use in the same submission to `stream`.
    #[inline]
    pub(crate) fn variable_sources(
        &self,
        stream: &Arc<Timeline>,
        earlier: &[Use<'_>],
    ) -> Option<Vec<Place>> {
        let Owner::Module(writes, role) = &self.allocation.owner else { return None };
        let is_overwritten = |address| {
            earlier.iter().any(|Use { allocation, access }| {
                let variable = Role::Variable(address);
                matches!(allocation.owner, Owner::Module(_, role) if role == variable)
                    && access.overwrites(allocation.bytes)
            })
        };
        self.access.reads().then(|| writes.lock().sources(stream, *role, is_overwritten))
    }
}

impl std::fmt::Debug for Use<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Use").field("access", &self.access).finish_non_exhaustive()
    }
}
