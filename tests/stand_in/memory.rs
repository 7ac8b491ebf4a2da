//! Device memory, pinned memory and copies.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::{BTreeMap, VecDeque};

use crate::code::*;
use crate::control::{CALL, violation};
use crate::worker::Op;
use crate::world::{Handle, Locked, World};

/// Bytes behind each block, in which a write past its end shows.
const GUARD: usize = 256;
/// The handle of device 0's memory pool.
pub const FIRST_POOL: Handle = 0x100;
const FRESH: u8 = 0xA5;
const FREED: u8 = 0xDD;
/// How much freed memory keeps its addresses, so that a late use is recognized. No more than this
/// of a block is filled either.
const QUARANTINE: usize = 64 << 20;
/// A pageable upload of this size waits for its stream.
const LARGE_UPLOAD: usize = 64 << 20;

#[derive(Default)]
pub struct Heap {
    blocks: BTreeMap<usize, Block>,
    used: BTreeMap<Option<i32>, usize>,
    quarantine: VecDeque<usize>,
    quarantined: usize,
}

struct Block {
    size: usize,
    /// `None` for pinned memory.
    device: Option<i32>,
    /// In stream order, whereas `is_owned` is in the order of calls.
    state: State,
    is_owned: bool,
    is_pooled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    NotYetAllocated,
    Allocated,
    Freed,
}

fn layout(size: usize, device: Option<i32>) -> Layout {
    Layout::from_size_align(size + GUARD, if device.is_some() { 256 } else { 4096 }).unwrap()
}

impl Heap {
    pub fn count(&self, pinned: bool) -> usize {
        self.blocks.values().filter(|b| b.is_owned && b.device.is_none() == pinned).count()
    }

    fn find(&self, address: usize) -> Option<(usize, &Block)> {
        let (&start, block) = self.blocks.range(..=address).next_back()?;
        (address < start + block.size).then_some((start, block))
    }

    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        self.find(address).is_some_and(|(start, block)| bytes <= start + block.size - address)
    }

    /// The address and the size of each block that work may use now.
    pub fn allocated(&self) -> Vec<(usize, usize)> {
        let blocks = self.blocks.iter().filter(|(_, block)| block.state == State::Allocated);
        blocks.map(|(&start, block)| (start, block.size)).collect()
    }

    pub fn is_pinned(&self, address: usize) -> bool {
        self.find(address).is_some_and(|(_, block)| block.device.is_none())
    }

    /// Unknown addresses pass, since a kernel may be given a pointer that it never follows.
    pub fn check_allocated(&self, addresses: &[usize]) {
        for (start, block) in addresses.iter().filter_map(|&address| self.find(address)) {
            if block.state != State::Allocated {
                violation(format!("use of memory at {start:#x}, which is {:?}", block.state));
            }
        }
    }

    /// Lets copies reach a module's variable.
    pub fn add_variable(&mut self, address: usize, size: usize, device: i32) {
        let (device, state) = (Some(device), State::Allocated);
        self.blocks
            .insert(address, Block { size, device, state, is_owned: false, is_pooled: false });
    }

    pub fn remove_variable(&mut self, address: usize) {
        self.blocks.remove(&address);
    }

    fn disown(&mut self, address: usize, pinned: bool) -> Result {
        let Some(block) = self.blocks.get_mut(&address).filter(|block| block.is_owned) else {
            violation(format!("{address:#x} is no live allocation"));
        };
        require(block.device.is_none() == pinned, INVALID_VALUE)?;
        block.is_owned = false;
        *self.used.entry(block.device).or_default() -= block.size;
        Ok(())
    }

    fn set(&mut self, address: usize, state: State) {
        self.blocks.entry(address).and_modify(|block| block.state = state);
    }

    fn release(&mut self, address: usize) {
        self.check_allocated(&[address]);
        self.set(address, State::Freed);
        let size = self.blocks[&address].size;
        let bytes = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, size + GUARD) };
        if bytes[size..] != [FRESH; GUARD] {
            violation(format!("a write went past the {size} bytes at {address:#x}"));
        }
        bytes[..size.min(QUARANTINE)].fill(FREED);
        self.quarantine.push_back(address);
        self.quarantined += size + GUARD;
        while self.quarantined > QUARANTINE {
            let oldest = self.quarantine.pop_front().unwrap();
            let Block { size, device, .. } = self.blocks.remove(&oldest).unwrap();
            self.quarantined -= size + GUARD;
            unsafe { dealloc(oldest as *mut u8, layout(size, device)) };
        }
    }
}

impl World {
    fn device_of(&mut self, context: Handle) -> Result<Option<i32>> {
        Ok(Some(self.contexts.get(context)?.device))
    }
}

impl Locked {
    fn allocate(&mut self, size: usize, device: Option<i32>, state: State) -> Result<usize> {
        self.check_capture_mode()?;
        if size == 0 {
            return Ok(0);
        }
        let capacity = self.machine.memory;
        let used = self.heap.used.entry(device).or_default();
        require(size <= capacity - *used, OUT_OF_MEMORY)?;
        let start = unsafe { alloc(layout(size, device)) };
        require(!start.is_null(), OUT_OF_MEMORY)?;
        *used += size;
        self.unlocked(|| unsafe {
            start.write_bytes(FRESH, size.min(QUARANTINE));
            start.add(size).write_bytes(FRESH, GUARD);
        });
        let is_pooled = state == State::NotYetAllocated;
        let block = Block { size, device, state, is_owned: true, is_pooled };
        self.heap.blocks.insert(start as usize, block);
        Ok(start as usize)
    }

    fn free_now(&mut self, address: usize, pinned: bool) -> Result {
        let context = self.current()?;
        self.check_capture_mode()?;
        if address != 0 {
            self.stall_everyone(context)?;
            self.heap.disown(address, pinned)?;
            self.heap.release(address);
        }
        Ok(())
    }

    /// `pageable` says which of the two ends may be ordinary memory.
    fn copy(
        &mut self,
        ends: [usize; 2],
        pageable: [bool; 2],
        bytes: usize,
        stream: Handle,
    ) -> Result {
        let (_, context) = self.resolve(stream)?;
        if bytes == 0 {
            return Ok(());
        }
        let is_pageable = [0, 1].map(|end| pageable[end] && self.heap.find(ends[end]).is_none());
        let fits = |end: usize| is_pageable[end] || self.heap.holds(ends[end], bytes);
        require(fits(0) && fits(1), INVALID_VALUE)?;
        let reader = self.contexts.get(context)?.device;
        let mut bytes = bytes;
        for (_, block) in ends.iter().filter_map(|&end| self.heap.find(end)) {
            if self.machine.corrupts_peer_copies && block.device.is_some_and(|it| it != reader) {
                bytes = bytes.min(4096);
            }
            let is_reached = |owner| self.peers.reaches(reader, owner, block.is_pooled);
            require(block.device.is_none_or(is_reached), INVALID_VALUE)?;
        }
        let [to, from] = ends;
        if is_pageable[1] && bytes >= LARGE_UPLOAD {
            self.synchronize(stream)?;
        }
        let op = if is_pageable[1] {
            let staged = unsafe { std::slice::from_raw_parts(from as *const u8, bytes) }.to_vec();
            Op::run(&[to], move || {
                unsafe { staged.as_ptr().copy_to(to as *mut u8, bytes) };
                Ok(())
            })
        } else {
            copy_op(to, from, bytes)
        };
        self.launch(stream, &[op])?;
        if is_pageable[0] { self.synchronize(stream) } else { Ok(()) }
    }
}

pub fn copy_op(to: usize, from: usize, bytes: usize) -> Op {
    Op::run(&[to, from], move || {
        unsafe { (from as *const u8).copy_to(to as *mut u8, bytes) };
        Ok(())
    })
}

export! {
    fn cuMemAllocAsync(world, out: *mut usize, size: usize, handle: Handle) {
        require(world.machine.has_pools, NOT_SUPPORTED)?;
        let (stream, context) = world.resolve(handle)?;
        world.refuse_capturing(stream)?;
        let device = world.device_of(context)?;
        let address = world.allocate(size, device, State::NotYetAllocated)?;
        world.enqueue(stream, Op::update(move |world| world.heap.set(address, State::Allocated)))?;
        *out = address;
    }

    fn cuMemFreeAsync(world, address: usize, handle: Handle) {
        require(world.machine.has_pools, NOT_SUPPORTED)?;
        let (stream, _) = world.resolve(handle)?;
        require(world.tips(stream)?.is_none(), INVALID_VALUE)?;
        world.check_capture_mode()?;
        if address != 0 {
            world.mark(stream)?;
            world.heap.disown(address, false)?;
            let release = move |world: &mut World| {
                CALL.set("cuMemFreeAsync");
                world.heap.release(address);
            };
            world.enqueue(stream, Op::update(release))?;
        }
    }

    fn cuMemAlloc_v2(world, out: *mut usize, size: usize) {
        require(size > 0, INVALID_VALUE)?;
        let device = world.current().and_then(|context| world.device_of(context))?;
        *out = world.allocate(size, device, State::Allocated)?;
    }

    fn cuMemFree_v2(world, address: usize) {
        world.free_now(address, false)?;
    }

    fn cuMemHostAlloc(world, out: *mut usize, size: usize, _flags: u32) {
        world.current()?;
        world.note_stall();
        *out = world.exclusively(|world| world.allocate(size, None, State::Allocated))?;
    }

    fn cuMemFreeHost(world, address: usize) {
        world.free_now(address, true)?;
    }

    fn cuMemGetInfo_v2(world, free: *mut usize, total: *mut usize) {
        let device = world.current().and_then(|context| world.device_of(context))?;
        *total = world.machine.memory;
        *free = *total - world.heap.used.get(&device).unwrap_or(&0);
    }

    fn cuDeviceGetMemPool(world, out: *mut Handle, device: i32) {
        require(world.machine.has_pools, NOT_SUPPORTED)?;
        *out = FIRST_POOL + device as usize;
    }

    fn cuDeviceGetDefaultMemPool(world, out: *mut Handle, device: i32) {
        require(world.machine.has_pools, NOT_SUPPORTED)?;
        *out = FIRST_POOL + device as usize;
    }

    fn cuMemPoolSetAttribute(_, _pool: Handle, _attribute: u32, _value: usize) {}

    fn cuMemPoolTrimTo(_, _pool: Handle, _keep: usize) {}

    fn cuMemcpyDtoDAsync_v2(world, to: usize, from: usize, bytes: usize, stream: Handle) {
        world.copy([to, from], [false, false], bytes, stream)?;
    }

    fn cuMemcpyHtoDAsync_v2(world, to: usize, from: usize, bytes: usize, stream: Handle) {
        world.copy([to, from], [false, true], bytes, stream)?;
    }

    fn cuMemcpyDtoHAsync_v2(world, to: usize, from: usize, bytes: usize, stream: Handle) {
        world.copy([to, from], [true, false], bytes, stream)?;
    }

    fn cuMemsetD8Async(world, to: usize, value: u8, bytes: usize, stream: Handle) {
        if bytes > 0 {
            require(world.heap.holds(to, bytes), INVALID_VALUE)?;
            let fill = move || {
                (to as *mut u8).write_bytes(value, bytes);
                Ok(())
            };
            world.launch(stream, &[Op::run(&[to], fill)])?;
        }
    }
}
