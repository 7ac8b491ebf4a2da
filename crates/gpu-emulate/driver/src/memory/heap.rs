//! All the memory that the device can reach, and the state of each block of it.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use gpu_futures_ptx::{Footprint, Written};

use crate::code::*;
use crate::report::{misuse, undefined};
use crate::world::Handle;

/// This many bytes follow each block, so that a write past the block's end shows.
const GUARD: usize = 256;
const FRESH: u8 = 0xA5;
const FREED: u8 = 0xDD;
/// No more than this of a block is filled with [`FRESH`] or [`FREED`], since the host commits the
/// memory that is written.
const MOST_FILLED: usize = 16 << 20;
/// Freed blocks keep their addresses, so that a late use is recognized, until this much of them is
/// filled.
const QUARANTINE: usize = 64 << 20;
/// The size of a page on any Linux divides this.
const PAGE: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device(i32),
    Pooled {
        device: i32,
        pool: Handle,
    },
    /// A module's variable.
    Variable(i32),
    Managed,
    Pinned {
        flags: u32,
    },
    /// The program's own memory.
    Registered {
        flags: u32,
    },
}

impl Kind {
    /// Returns `None` for memory that the host can access too.
    pub fn device(self) -> Option<i32> {
        match self {
            Self::Device(device) | Self::Pooled { device, .. } | Self::Variable(device) => {
                Some(device)
            }
            Self::Managed | Self::Pinned { .. } | Self::Registered { .. } => None,
        }
    }

    pub fn is_pinned(self) -> bool {
        matches!(self, Self::Pinned { .. } | Self::Registered { .. })
    }

    pub fn alignment(self) -> usize {
        if self.is_pinned() { 4096 } else { 256 }
    }
}

/// Host memory that backs a block. Running work holds it too, so that a program which frees memory
/// too early gets a report and not a crash.
pub struct Storage {
    start: usize,
    layout: Layout,
}

impl Storage {
    pub fn new(size: usize, alignment: usize) -> Option<Self> {
        let layout = Layout::from_size_align(size.checked_add(GUARD)?, alignment).ok()?;
        let start = std::ptr::NonNull::new(unsafe { alloc(layout) })?;
        unsafe {
            start.write_bytes(FRESH, size.min(MOST_FILLED));
            start.add(size).write_bytes(FRESH, GUARD);
        }
        Some(Self { start: start.as_ptr() as usize, layout })
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        unsafe { dealloc(self.start as *mut u8, self.layout) };
    }
}

#[derive(Clone)]
pub struct Block {
    pub start: usize,
    pub size: usize,
    pub kind: Kind,
    pub context: Handle,
    /// The heap gives each block a number that no other block has had.
    pub number: usize,
    /// The state follows the order of work, whereas `is_owned` follows the order of calls.
    state: State,
    /// Whether the program has allocated the block, and has not asked to free it.
    pub is_owned: bool,
    /// Memory that the host can access has no such record, since the host's writes are not seen.
    pub written: Option<Arc<Written>>,
    #[expect(dead_code, reason = "the field keeps the memory allocated")]
    storage: Option<Arc<Storage>>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    NotYetAllocated,
    Allocated,
    Freed,
}

impl Block {
    pub fn owning(storage: Storage, size: usize, kind: Kind, context: Handle) -> Self {
        let is_ordered = matches!(kind, Kind::Pooled { .. });
        let state = if is_ordered { State::NotYetAllocated } else { State::Allocated };
        let (start, storage) = (storage.start, Some(Arc::new(storage)));
        let written =
            kind.device().map(|_| Arc::new(Written::nothing(start as u64..(start + size) as u64)));
        Self { start, size, kind, context, number: 0, state, is_owned: true, written, storage }
    }

    pub fn borrowing(start: usize, size: usize, kind: Kind, context: Handle) -> Self {
        Self {
            start,
            size,
            kind,
            context,
            number: 0,
            state: State::Allocated,
            is_owned: false,
            written: None,
            storage: None,
        }
    }

    pub fn addresses(&self) -> Range<usize> {
        self.start..self.start + self.size
    }

    pub fn is_freed(&self) -> bool {
        self.state == State::Freed
    }

    /// Says why work may not use the block now.
    pub fn why_unusable(&self) -> Option<&'static str> {
        match self.state {
            State::NotYetAllocated => Some("memory that its stream has not yet allocated"),
            State::Allocated => None,
            State::Freed => Some("memory that has been freed"),
        }
    }
}

#[derive(Default)]
pub struct Heap {
    blocks: BTreeMap<usize, Block>,
    /// The bytes that the program owns on each device, and on the host.
    used: BTreeMap<Option<i32>, usize>,
    quarantine: VecDeque<usize>,
    quarantined: usize,
    added: usize,
}

impl Heap {
    /// Returns the address of the block.
    pub fn add(&mut self, block: Block) -> usize {
        if block.is_owned {
            *self.used.entry(block.kind.device()).or_default() += block.size;
        }
        let start = block.start;
        self.added += 1;
        self.blocks.insert(start, Block { number: self.added, ..block });
        start
    }

    /// Removes a block that the heap does not own.
    pub fn remove(&mut self, address: usize) {
        self.blocks.remove(&address);
    }

    pub fn used(&self, device: Option<i32>) -> usize {
        self.used.get(&device).copied().unwrap_or(0)
    }

    pub fn count(&self, is_pinned: bool) -> usize {
        self.blocks.values().filter(|it| it.is_owned && it.kind.is_pinned() == is_pinned).count()
    }

    pub fn find(&self, address: usize) -> Option<&Block> {
        let (_, block) = self.blocks.range(..=address).next_back()?;
        block.addresses().contains(&address).then_some(block)
    }

    pub fn kind(&self, address: usize) -> Option<Kind> {
        self.find(address).map(|block| block.kind)
    }

    pub fn is_on_host(&self, address: usize) -> bool {
        self.kind(address).is_some_and(|kind| kind.device().is_none())
    }

    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        self.find(address).is_some_and(|block| bytes <= block.addresses().end - address)
    }

    pub fn overlaps(&self, address: usize, bytes: usize) -> bool {
        let last = self.blocks.range(..address.saturating_add(bytes)).next_back();
        last.is_some_and(|(_, block)| block.addresses().end > address)
    }

    /// Returns the blocks that work may use now. Their memory stays valid while the copies live.
    pub fn usable(&self) -> Vec<Block> {
        self.blocks.values().filter(|block| block.state == State::Allocated).cloned().collect()
    }

    /// Returns the blocks of a footprint, whose memory stays valid while the copies live. Fails unless
    /// work may use all of the footprint now.
    pub fn keep(&self, footprint: &Footprint) -> Result<Vec<Block>> {
        let mut kept = Vec::new();
        for range in footprint.reads.iter().chain(&footprint.writes) {
            let (mut address, end) = (range.start as usize, range.end as usize);
            while address < end {
                let block = self.find(address);
                if let Some(why) =
                    block.map_or(Some("memory that is not allocated"), Block::why_unusable)
                {
                    return Err(misuse(format!("use of {why}, at {address:#x}"), ILLEGAL_ADDRESS));
                }
                address = block.map_or(end, |block| block.addresses().end);
                kept.extend(block.cloned());
            }
        }
        Ok(kept)
    }

    /// Notes that work which is not a kernel writes these addresses.
    pub fn note_writes(&self, writes: &[Range<u64>]) {
        for &Range { start, end } in writes {
            let before = self.blocks.range(..end as usize).rev().map(|(_, block)| block);
            for block in before.take_while(|block| block.addresses().end as u64 > start) {
                let part = start.max(block.start as u64)..end.min(block.addresses().end as u64);
                block.written.iter().for_each(|written| written.set(part.clone(), true));
            }
        }
    }

    /// Names an address for a report.
    pub fn describe(&self, address: usize) -> String {
        match self.find(address) {
            Some(Block { start, size, .. }) => {
                format!("offset {} of an allocation of {size} bytes", address - start)
            }
            None => format!("address {address:#x}"),
        }
    }

    /// Returns the kind and the size of the block.
    pub fn disown(&mut self, address: usize, is_pinned: bool) -> Result<(Kind, usize)> {
        let Some(block) = self.blocks.get_mut(&address).filter(|block| block.is_owned) else {
            return Err(misuse(format!("{address:#x} is no live allocation"), INVALID_VALUE));
        };
        require(block.kind.is_pinned() == is_pinned, INVALID_VALUE)?;
        block.is_owned = false;
        *self.used.entry(block.kind.device()).or_default() -= block.size;
        Ok((block.kind, block.size))
    }

    /// Notes that a stream has reached the allocation of a block from a pool.
    pub fn set_allocated(&mut self, address: usize) {
        let block = self.blocks.get_mut(&address).filter(|it| it.state == State::NotYetAllocated);
        block.into_iter().for_each(|block| block.state = State::Allocated);
    }

    /// Frees a block that has been disowned. Returns the addresses that may now be allocated again.
    pub fn release(&mut self, address: usize) -> Vec<Range<u64>> {
        let block = self.blocks.get_mut(&address).expect("a block is released once");
        if let Some(why) = block.why_unusable() {
            undefined(format!("a free of {why}, at {address:#x}"));
        }
        block.state = State::Freed;
        let (start, size) = (address as *mut u8, block.size);
        if unsafe { start.add(size).cast::<[u8; GUARD]>().read() } != [FRESH; GUARD] {
            undefined(format!("the host wrote past the {size} bytes at {address:#x}"));
        }
        unsafe { start.write_bytes(FREED, size.min(MOST_FILLED)) };
        let rest = (address + MOST_FILLED).next_multiple_of(PAGE)..(address + size) / PAGE * PAGE;
        if !rest.is_empty() {
            // The host gets the rest of a large block back at once.
            unsafe { libc::madvise(rest.start as *mut _, rest.len(), libc::MADV_DONTNEED) };
        }
        self.quarantine.push_back(address);
        self.quarantined += size.min(MOST_FILLED) + GUARD;
        let mut gone = Vec::new();
        while self.quarantined > QUARANTINE {
            let oldest =
                self.quarantine.pop_front().and_then(|it| self.blocks.remove(&it)).unwrap();
            self.quarantined -= oldest.size.min(MOST_FILLED) + GUARD;
            gone.push(oldest.start as u64..oldest.addresses().end as u64);
        }
        gone
    }
}
