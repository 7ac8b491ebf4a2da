//! The client's accounting of its memory on the server.
//!
//! Allocating does not wait for the server, so the client picks addresses and enforces the limit
//! itself.

use std::collections::VecDeque;

use slab::Slab;

use crate::error::{Error, Result};
use crate::remote::wire::{Action, Command, MAX_ALLOCATION, charge};

/// The address of an allocation's first byte, which is never null.
pub(super) fn address(id: u32) -> u64 {
    (u64::from(id) + 1) * MAX_ALLOCATION
}

/// The allocation that `address` lies in, and the offset within it.
pub(super) fn locate(address: u64) -> (u32, u64) {
    ((address / MAX_ALLOCATION - 1) as u32, address % MAX_ALLOCATION)
}

struct Entry {
    bytes: u64,
    /// The allocation is about to be freed, and no longer counts in `reserved`.
    freeing: bool,
}

pub(super) struct Heap {
    limit: u64,
    entries: Slab<Entry>,
    /// The total charge of the entries that are not being freed. Never above `limit`.
    reserved: u64,
    /// The total charge of the entries that exist on the server. Never above `limit`.
    allocated: u64,
    /// Allocations that wait for others to be freed. An allocation is granted when its `Alloc`
    /// command is queued. Granting in order cannot deadlock: the work that delays a free may need
    /// an earlier allocation, but never a later one.
    waiting: VecDeque<u32>,
    granted: u64,
}

impl Heap {
    pub(super) fn new(limit: u64) -> Self {
        Self {
            limit,
            entries: Slab::new(),
            reserved: 0,
            allocated: 0,
            waiting: VecDeque::new(),
            granted: 0,
        }
    }

    /// Returns the allocation's id, and a ticket for [`has_granted`](Self::has_granted).
    pub(super) fn alloc(
        &mut self,
        requested: usize,
        outbox: &mut VecDeque<Command>,
    ) -> Result<(u32, u64)> {
        let entry = Entry { bytes: requested as u64, freeing: false };
        let has_address = entry.bytes < MAX_ALLOCATION
            && (self.entries.vacant_key() as u64) < u64::MAX / MAX_ALLOCATION;
        if !has_address || charge(entry.bytes) > self.limit - self.reserved {
            let reserved = self.reserved;
            let limit = self.limit;
            let reason =
                format!("{reserved} bytes are held, and the server allows a client {limit} bytes");
            return Err(Error::OutOfMemory { requested, reason });
        }
        self.reserved += charge(entry.bytes);
        let id = self.entries.insert(entry) as u32;
        self.waiting.push_back(id);
        let ticket = self.granted + self.waiting.len() as u64;
        self.grant(outbox);
        Ok((id, ticket))
    }

    pub(super) fn has_granted(&self, ticket: u64) -> bool {
        ticket <= self.granted
    }

    /// Lets later allocations reserve this allocation's bytes, although work may still use them.
    pub(super) fn unreserve(&mut self, id: u32) {
        let entry = &mut self.entries[id as usize];
        if !std::mem::replace(&mut entry.freeing, true) {
            self.reserved -= charge(entry.bytes);
        }
    }

    pub(super) fn free(&mut self, id: u32, outbox: &mut VecDeque<Command>) {
        self.unreserve(id);
        let entry = self.entries.remove(id as usize);
        // A stream waits until its allocations are granted, so an allocation that is still waiting
        // is freed only after the device is lost.
        if let Some(index) = self.waiting.iter().position(|&waiting| waiting == id) {
            self.waiting.remove(index);
            return;
        }
        self.allocated -= charge(entry.bytes);
        outbox.push_back(Command { id, action: Some(Action::Free(())) });
        self.grant(outbox);
    }

    fn grant(&mut self, outbox: &mut VecDeque<Command>) {
        while let Some(&id) = self.waiting.front()
            && let entry = &self.entries[id as usize]
            && charge(entry.bytes) <= self.limit - self.allocated
        {
            self.waiting.pop_front();
            self.allocated += charge(entry.bytes);
            self.granted += 1;
            outbox.push_back(Command { id, action: Some(Action::Alloc(entry.bytes)) });
        }
    }
}
