//! A block of memory while it has an owner, with the work that uses it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::Device;
use super::pool::{Block, Pool};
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
    /// Whether a graph has captured the memory, or it is a module's. Either uses it without a borrow.
    pub(crate) is_in_graph: AtomicBool,
    /// Whether it was made during a capture, and only recorded work has used it or seen its address.
    /// If it is dropped there too, the graph can use other memory in its place.
    pub(crate) is_temporary: AtomicBool,
    /// Held by a submission that uses a graph's memory, until the use is recorded.
    pub(crate) submit_lock: Mutex<()>,
}

/// Where an allocation's memory goes when the allocation is dropped.
#[derive(Default)]
enum Owner {
    /// The memory is a [`Block`] of the device's pool, and goes back to it.
    Pool { memory: Memory, size: usize, home: u64 },
    /// The memory is freed once its uses have passed.
    Unpooled(Memory),
    /// It is a part of that allocation, which has no other use while it has parts.
    Whole(Arc<Allocation>),
    /// It has no memory, and stands for a part of a module whose faults are tracked there.
    Module(Arc<Mutex<VariableWrites>>, Role),
    /// Another library, which orders its own next use behind those recorded here.
    #[default]
    Foreign,
}

impl Allocation {
    /// Counts `bytes` as in use, and wraps the block that `find` gives.
    pub(crate) fn new(
        device: &Device,
        is_pinned: bool,
        bytes: usize,
        find: impl FnOnce(&Pool) -> Result<Block>,
    ) -> Result<Arc<Self>> {
        fork::check()?;
        let pool = device.pool(is_pinned);
        let admission = pool.admit(bytes)?;
        let Block { memory, size, home, uses } = find(pool)?;
        admission.commit();
        let address = memory.address();
        let uses = Uses::new(bytes, uses);
        let mut this = Self::wrap(device, address, bytes, uses, Owner::Pool { memory, size, home });
        this.is_pinned = is_pinned;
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

    /// Memory outside the pool, which is dropped once its uses have passed. The work up to
    /// `written` has filled it.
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

    /// Another library's memory, which the work up to `written` has filled.
    pub(crate) fn foreign(
        device: &Device,
        address: u64,
        bytes: usize,
        written: Place,
    ) -> Arc<Self> {
        let uses = Uses::written_by(bytes, Some(written));
        Arc::new(Self::wrap(device, address, bytes, uses, Owner::Foreign))
    }

    /// A module's memory, which is used without a borrow.
    pub(crate) fn of_module(device: &Device, memory: Memory, bytes: usize) -> Arc<Self> {
        let allocation = Self::unpooled(device, memory, bytes, None);
        allocation.is_in_graph.store(true, Relaxed);
        allocation
    }

    /// The `bytes` bytes from `start`, with a record of uses of their own. The caller has the only
    /// handle of `self`, gives it up afterwards, and makes no parts that overlap.
    pub(crate) fn part(self: &Arc<Self>, start: usize, bytes: usize) -> Arc<Self> {
        let whole = if let Owner::Whole(whole) = &self.owner { whole } else { self };
        let address = self.address + start as u64;
        let uses = self.uses.lock().part(start, bytes);
        Arc::new(Self::wrap(&self.device, address, bytes, uses, Owner::Whole(Arc::clone(whole))))
    }

    /// Has no bytes. It only orders its uses, and keeps `owner` until they have passed.
    pub(crate) fn for_order(device: &Device, owner: Memory) -> Arc<Self> {
        let allocation = Self::of_module(device, owner, 0);
        allocation.uses.lock().passes_faults = false;
        allocation
    }

    /// Stands for `role` in the module that `writes` belongs to.
    pub(crate) fn for_faults(
        device: &Device,
        writes: &Arc<Mutex<VariableWrites>>,
        role: Role,
    ) -> Arc<Self> {
        // It counts as one byte, so that a graph can tell reading it from overwriting it.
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
        Self::new(device, false, bytes, |pool| {
            let block = take();
            pool.transfer(block.size, 0);
            Ok(block)
        })
    }

    /// Whether it is a whole block of the pool.
    pub(crate) fn is_pooled(&self) -> bool {
        matches!(self.owner, Owner::Pool { .. })
    }

    /// Removes [pooled](Self::is_pooled) memory from the pool's accounting. The caller must have
    /// ordered its next use.
    pub(crate) fn into_memory(mut self) -> Memory {
        let Owner::Pool { memory, size, .. } = std::mem::take(&mut self.owner) else {
            panic!("it is pooled")
        };
        let pool = self.device.pool(self.is_pinned);
        pool.transfer(0, size);
        pool.put(self.bytes, None);
        memory
    }

    /// `len` elements from the element at index `start`.
    #[inline]
    pub(crate) fn region(&self, element: ElementType, start: usize, len: usize) -> Region {
        debug_assert!((start + len) * element.size() <= self.bytes);
        let address = self.address + (start * element.size()) as u64;
        let is_part = matches!(self.owner, Owner::Whole(_));
        Region { on_host: self.is_pinned, is_part, ..Region::new(address, len, element) }
    }

    /// All of its bytes.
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
            Owner::Pool { memory, size, home } => {
                let block = Block { memory, size, home, uses };
                self.device.pool(self.is_pinned).put(self.bytes, Some(block));
            }
            Owner::Unpooled(memory) if !uses.is_empty() => {
                Block { memory, size: self.bytes, home: u64::MAX, uses }.release();
            }
            // As reads, they are kept side by side for the block's next owner to wait for.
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

    /// If this reads a module's variables, returns the work whose fault it inherits. `earlier` are
    /// the uses that come before it in its submission to `stream`.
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
