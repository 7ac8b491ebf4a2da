//! Allocating and freeing each kind of memory.

pub mod copy;
mod fill;
pub mod heap;
pub mod peer;
mod pointer;
pub mod pool;

use heap::{Block, Kind, Storage};

use crate::code::*;
use crate::export::store;
use crate::report::unsupported;
use crate::world::{Handle, Locked, World};

/// The flag `CU_MEMHOSTREGISTER_READ_ONLY`.
const READ_ONLY: u32 = 8;

impl Locked {
    /// Returns the address of new memory of `context`, or 0 if `size` is 0.
    fn allocate(&mut self, context: Handle, size: usize, kind: Kind) -> Result<usize> {
        self.check_capture_mode()?;
        if size == 0 {
            return Ok(0);
        }
        let capacity = self.machine.memory;
        require(size <= capacity.saturating_sub(self.heap.used(kind.device())), OUT_OF_MEMORY)?;
        let storage = self.unlocked(|| Storage::new(size, kind.alignment()));
        Ok(self.heap.add(Block::owning(storage.ok_or(OUT_OF_MEMORY)?, size, kind, context)))
    }

    fn allocate_on_device(&mut self, size: usize) -> Result<usize> {
        let context = self.current()?;
        require(size > 0, INVALID_VALUE)?;
        let device = self.device_of(context)?;
        self.allocate(context, size, Kind::Device(device))
    }

    fn allocate_pinned(&mut self, size: usize, flags: u32) -> Result<usize> {
        let context = self.current()?;
        self.note_stall();
        self.exclusively(|world| world.allocate(context, size, Kind::Pinned { flags }))
    }

    fn free_now(&mut self, address: usize, is_pinned: bool) -> Result {
        let context = self.current()?;
        self.check_capture_mode()?;
        if address != 0 {
            // NVIDIA documents that a free of a pool's memory does not wait.
            let block = self.heap.find(address).cloned();
            if !matches!(block, Some(Block { kind: Kind::Pooled { .. }, .. })) {
                self.stall_everyone(context)?;
                if let Some(block) = block.filter(|block| block.context != context) {
                    // The memory is freed even if the context that allocated it has faulted.
                    let _ = self.stall_everyone(block.context);
                }
            }
            self.disown(address, is_pinned)?;
            self.release(address);
        }
        Ok(())
    }
}

impl World {
    /// Notes that the program has asked to free a block. Queued work may still use the block.
    fn disown(&mut self, address: usize, is_pinned: bool) -> Result {
        let (kind, size) = self.heap.disown(address, is_pinned)?;
        if let Kind::Pooled { pool, .. } = kind {
            self.pools.note_free(pool, size);
        }
        Ok(())
    }

    /// Frees a disowned block, so that work may no longer use it.
    fn release(&mut self, address: usize) {
        self.heap.release(address).into_iter().for_each(|range| self.order.forget(range));
    }

    /// Frees the memory of a context that ends. The memory of a pool belongs to no context.
    pub fn free_memory_of(&mut self, context: Handle) {
        for block in self.heap.usable().into_iter().filter(|block| block.context == context) {
            match block.kind {
                Kind::Pooled { .. } => {}
                Kind::Registered { .. } | Kind::Variable(_) => self.heap.remove(block.start),
                // A block that the program no longer owns has its free queued in another context.
                kind if block.is_owned && self.disown(block.start, kind.is_pinned()).is_ok() => {
                    self.release(block.start);
                }
                _ => {}
            }
        }
    }

    fn require_managed(&mut self, address: usize, bytes: usize) -> Result {
        let is_managed = self.heap.kind(address) == Some(Kind::Managed);
        require(is_managed && self.heap.holds(address, bytes), INVALID_VALUE)
    }
}

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    kind: u32,
    id: i32,
}

impl Location {
    const DEVICE: u32 = 1;
}

export! {
    fn cuMemAlloc_v2(world, out: *mut usize, size: usize) {
        *out = world.allocate_on_device(size)?;
    }

    fn cuMemAllocPitch_v2(
        world,
        out: *mut usize,
        pitch: *mut usize,
        width: usize,
        height: usize,
        element: u32,
    ) {
        require(matches!(element, 4 | 8 | 16), INVALID_VALUE)?;
        *pitch = width.checked_next_multiple_of(512).ok_or(OUT_OF_MEMORY)?;
        *out = world.allocate_on_device(height.saturating_mul(*pitch))?;
    }

    fn cuMemAllocManaged(world, out: *mut usize, size: usize, flags: u32) {
        let context = world.current()?;
        require(size > 0 && matches!(flags, 1 | 2), INVALID_VALUE)?;
        *out = world.allocate(context, size, Kind::Managed)?;
    }

    fn cuMemFree_v2(world, address: usize) {
        world.free_now(address, false)?;
    }

    fn cuMemHostAlloc(world, out: *mut usize, size: usize, flags: u32) {
        *out = world.allocate_pinned(size, flags)?;
    }

    fn cuMemAllocHost_v2(world, out: *mut usize, size: usize) {
        *out = world.allocate_pinned(size, 0)?;
    }

    fn cuMemFreeHost(world, address: usize) {
        world.free_now(address, true)?;
    }

    fn cuMemHostRegister | cuMemHostRegister_v2(world, address: usize, size: usize, flags: u32) {
        let context = world.current()?;
        require(address != 0 && size > 0 && address.checked_add(size).is_some(), INVALID_VALUE)?;
        if flags & READ_ONLY != 0 {
            return Err(unsupported("read-only memory"));
        }
        require(!world.heap.overlaps(address, size), HOST_MEMORY_ALREADY_REGISTERED)?;
        world.heap.add(Block::borrowing(address, size, Kind::Registered { flags }, context));
    }

    fn cuMemHostUnregister(world, address: usize) {
        let context = world.current()?;
        world.stall_everyone(context)?;
        let block = world.heap.find(address).ok_or(HOST_MEMORY_NOT_REGISTERED)?;
        let is_registered = block.start == address && matches!(block.kind, Kind::Registered { .. });
        require(is_registered, INVALID_VALUE)?;
        world.heap.remove(address);
    }

    fn cuMemGetInfo_v2(world, free: *mut usize, total: *mut usize) {
        let device = world.current().and_then(|context| world.device_of(context))?;
        store(total.as_mut(), world.machine.memory);
        store(free.as_mut(), world.machine.memory.saturating_sub(world.heap.used(Some(device))));
    }

    // Managed memory is the host's own memory, so the hints below have nothing to move.

    fn cuMemAdvise(world, address: usize, bytes: usize, _advice: u32, _device: i32) {
        world.require_managed(address, bytes)?;
    }

    fn cuMemAdvise_v2(world, address: usize, bytes: usize, _advice: u32, _to: Location) {
        world.require_managed(address, bytes)?;
    }

    #[ptsz]
    fn cuMemPrefetchAsync(world, address: usize, bytes: usize, _device: i32, stream: Handle) {
        world.resolve(stream)?;
        world.require_managed(address, bytes)?;
    }

    #[ptsz]
    fn cuMemPrefetchAsync_v2(
        world,
        address: usize,
        bytes: usize,
        _to: Location,
        _flags: u32,
        stream: Handle,
    ) {
        world.resolve(stream)?;
        world.require_managed(address, bytes)?;
    }

    #[ptsz]
    fn cuStreamAttachMemAsync(world, stream: Handle, address: usize, bytes: usize, _flags: u32) {
        world.resolve(stream)?;
        world.require_managed(address, bytes)?;
    }
}
