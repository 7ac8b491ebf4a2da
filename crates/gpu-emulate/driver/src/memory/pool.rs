//! Memory pools, and allocation in stream order.

use std::collections::BTreeMap;

use super::Location;
use super::heap::{Block, Kind};
use crate::code::*;
use crate::device::require_device;
use crate::export::{CALL, array};
use crate::report::unsupported;
use crate::stream::op::{Op, footprint};
use crate::world::{Handle, Locked, Table, World};

/// The flag `CU_MEM_ACCESS_FLAGS_PROT_READWRITE`.
const READ_WRITE: u32 = 3;

#[derive(Default)]
pub struct Pools {
    all: Table<Pool>,
    defaults: BTreeMap<i32, Handle>,
    /// The pools that the program has made current in the place of the default ones.
    chosen: BTreeMap<i32, Handle>,
}

#[derive(Default)]
struct Pool {
    device: i32,
    /// The most bytes that may be in use, or 0 for no limit.
    limit: usize,
    /// The three attributes that allow kinds of reuse. They are kept, and have no effect.
    reuse: [i32; 3],
    release_threshold: u64,
    used: Level,
    reserved: Level,
}

/// A number of bytes, with its high-water mark.
#[derive(Default)]
struct Level {
    current: u64,
    high: u64,
}

impl Level {
    fn set(&mut self, bytes: u64) {
        (self.current, self.high) = (bytes, self.high.max(bytes));
    }
}

impl Pool {
    fn new(device: i32, limit: usize) -> Self {
        Self { device, limit, reuse: [1; 3], ..Self::default() }
    }

    /// Gives up the reserved memory that is not in use, down to `keep` bytes.
    fn trim(&mut self, keep: u64) {
        self.reserved.set(self.reserved.current.min(keep).max(self.used.current));
    }
}

/// `CUmemPoolProps`, without its reserved tail.
#[repr(C)]
pub struct Properties {
    allocation_type: u32,
    handle_types: u32,
    location: Location,
    security_attributes: usize,
    most_bytes: usize,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: Location,
    flags: u32,
}

impl Pools {
    /// A destroyed pool's allocations stay valid, so the pool may be gone.
    pub fn note_free(&mut self, pool: Handle, size: usize) {
        if let Some(pool) = self.all.0.get_mut(&pool) {
            pool.used.set(pool.used.current - size as u64);
            pool.trim(pool.release_threshold);
        }
    }
}

impl World {
    fn default_pool(&mut self, device: i32) -> Result<Handle> {
        require(self.machine.has_pools, NOT_SUPPORTED)?;
        require_device(device)?;
        let Pools { all, defaults, .. } = &mut self.pools;
        Ok(*defaults.entry(device).or_insert_with(|| all.add(Pool::new(device, 0))))
    }

    fn current_pool(&mut self, device: i32) -> Result<Handle> {
        let default = self.default_pool(device)?;
        Ok(self.pools.chosen.get(&device).copied().unwrap_or(default))
    }

    /// Returns the stream that a handle means, and its context, unless the stream is capturing.
    fn uncaptured(&mut self, handle: Handle) -> Result<(Handle, Handle)> {
        let (stream, context) = self.resolve(handle)?;
        match self.tips(stream)? {
            Some(tips) => Err(self.ruin_one(tips.capture, unsupported("a capturing stream"))),
            None => Ok((stream, context)),
        }
    }
}

impl Locked {
    fn allocate_from(&mut self, pool: Handle, size: usize, stream: Handle) -> Result<usize> {
        let (stream, context) = self.uncaptured(stream)?;
        let &mut Pool { device, limit, ref used, .. } = self.pools.all.get(pool)?;
        require(limit == 0 || size <= limit.saturating_sub(used.current as usize), OUT_OF_MEMORY)?;
        let address = self.allocate(context, size, Kind::Pooled { device, pool })?;
        let pool = self.pools.all.get(pool)?;
        pool.used.set(pool.used.current + size as u64);
        pool.reserved.set(pool.reserved.current.max(pool.used.current));
        let call = CALL.get();
        let allocate = Op::update(move |world, stream| {
            world.heap.set_allocated(address);
            // Counting this as a write finds work on another stream that has not waited for it.
            world.note_access(stream, call, footprint(None, Some(address..address + size)));
        });
        self.enqueue(stream, allocate)?;
        Ok(address)
    }
}

export! {
    #[ptsz]
    fn cuMemAllocAsync(world, out: *mut usize, size: usize, stream: Handle) {
        let (_, context) = world.resolve(stream)?;
        let pool = world.device_of(context).and_then(|device| world.current_pool(device))?;
        *out = world.allocate_from(pool, size, stream)?;
    }

    #[ptsz]
    fn cuMemAllocFromPoolAsync(world, out: *mut usize, size: usize, pool: Handle, stream: Handle) {
        *out = world.allocate_from(pool, size, stream)?;
    }

    #[ptsz]
    fn cuMemFreeAsync(world, address: usize, handle: Handle) {
        require(world.machine.has_pools, NOT_SUPPORTED)?;
        let (stream, _) = world.resolve(handle)?;
        require(world.tips(stream)?.is_none(), INVALID_VALUE)?;
        world.check_capture_mode()?;
        if address != 0 {
            world.mark(stream)?;
            world.disown(address, false)?;
            let release = Op::update(move |world, stream| {
                let addresses = world.heap.find(address).map(Block::addresses);
                world.note_access(stream, "cuMemFreeAsync", footprint(None, addresses));
                world.release(address);
            });
            world.enqueue(stream, release)?;
        }
    }

    fn cuDeviceGetDefaultMemPool(world, out: *mut Handle, device: i32) {
        *out = world.default_pool(device)?;
    }

    fn cuDeviceGetMemPool(world, out: *mut Handle, device: i32) {
        *out = world.current_pool(device)?;
    }

    fn cuDeviceSetMemPool(world, device: i32, pool: Handle) {
        require(world.pools.all.get(pool)?.device == device, INVALID_VALUE)?;
        world.pools.chosen.insert(device, pool);
    }

    fn cuMemPoolCreate(world, out: *mut Handle, properties: &Properties) {
        const PINNED: u32 = 1;
        let &Properties { allocation_type, handle_types, location, most_bytes, .. } = properties;
        require(world.machine.has_pools, NOT_SUPPORTED)?;
        require(allocation_type != 0 && location.kind != 0, INVALID_VALUE)?;
        if (allocation_type, handle_types, location.kind) != (PINNED, 0, Location::DEVICE) {
            return Err(unsupported("a pool of host, managed or shareable memory"));
        }
        require_device(location.id).or(Err(INVALID_VALUE))?;
        *out = world.pools.all.add(Pool::new(location.id, most_bytes));
    }

    fn cuMemPoolDestroy(world, pool: Handle) {
        require(world.pools.defaults.values().all(|&default| default != pool), INVALID_VALUE)?;
        world.pools.all.remove(pool)?;
        world.pools.chosen.retain(|_, chosen| *chosen != pool);
    }

    fn cuMemPoolTrimTo(world, pool: Handle, keep: usize) {
        world.pools.all.get(pool)?.trim(keep as u64);
    }

    fn cuMemPoolGetAttribute(world, pool: Handle, attribute: u32, out: *mut u64) {
        let pool = world.pools.all.get(pool)?;
        match attribute {
            1..=3 => *out.cast() = pool.reuse[attribute as usize - 1],
            4 => *out = pool.release_threshold,
            5 => *out = pool.reserved.current,
            6 => *out = pool.reserved.high,
            7 => *out = pool.used.current,
            8 => *out = pool.used.high,
            _ => return Err(INVALID_VALUE),
        }
    }

    fn cuMemPoolSetAttribute(world, pool: Handle, attribute: u32, value: *const u64) {
        let pool = world.pools.all.get(pool)?;
        match attribute {
            1..=3 => pool.reuse[attribute as usize - 1] = *value.cast(),
            4 => pool.release_threshold = *value,
            6 if *value == 0 => pool.reserved.high = pool.reserved.current,
            8 if *value == 0 => pool.used.high = pool.used.current,
            _ => return Err(INVALID_VALUE),
        }
    }

    fn cuMemPoolSetAccess(world, pool: Handle, list: *const Access, count: usize) {
        let owner = world.pools.all.get(pool)?.device;
        for &Access { location, flags } in array(list, count) {
            require(location.kind == Location::DEVICE && matches!(flags, 0 | READ_WRITE), INVALID_VALUE)?;
            require_device(location.id)?;
            require(location.id == owner || world.machine.has_peers, INVALID_DEVICE)?;
            let (pools, pair) = (&mut world.peers.pools, (location.id, pool));
            if flags == READ_WRITE { pools.insert(pair) } else { pools.remove(&pair) };
        }
    }

    fn cuMemPoolGetAccess(world, out: *mut u32, pool: Handle, reader: &Location) {
        let device = world.pools.all.get(pool)?.device;
        *out = if reader.id == device || world.peers.pools.contains(&(reader.id, pool)) { READ_WRITE } else { 0 };
    }
}
