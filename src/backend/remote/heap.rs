//! The client's account of its memory on the server.
//!
//! An allocation returns at once, so the client picks its address and keeps to the limit itself.

use std::collections::VecDeque;

use slab::Slab;

use super::wire::{Action, Command, MAX_ALLOCATION, MIN_CHARGE};
use crate::error::{Error, Result};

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
    /// It no longer counts as promised.
    leaving: bool,
}

impl Entry {
    fn charge(&self) -> u64 {
        self.bytes.max(MIN_CHARGE)
    }
}

pub(super) struct Heap {
    limit: u64,
    entries: Slab<Entry>,
    /// The charges of all entries that are not leaving. It is never above the limit.
    promised: u64,
    /// The charges of all that the server has been told of. It is never above the limit.
    held: u64,
    /// Allocations that wait for leaving ones to go. They are granted strictly in order: the work
    /// that holds up a leaving one may need an earlier allocation, but never a later one.
    waiting: VecDeque<u32>,
    granted: u64,
}

impl Heap {
    pub(super) fn new(limit: u64) -> Self {
        let (entries, waiting) = Default::default();
        Self { limit, entries, promised: 0, held: 0, waiting, granted: 0 }
    }

    /// Returns the allocation's id, and a ticket for [`has_granted`](Self::has_granted).
    pub(super) fn alloc(
        &mut self,
        requested: usize,
        outbox: &mut VecDeque<Command>,
    ) -> Result<(u32, u64)> {
        let entry = Entry { bytes: requested as u64, leaving: false };
        let has_address = entry.bytes < MAX_ALLOCATION
            && (self.entries.vacant_key() as u64) < u64::MAX / MAX_ALLOCATION;
        if !has_address || entry.charge() > self.limit - self.promised {
            let (held, limit) = (self.promised, self.limit);
            let reason = format!("{held} are held, and the server allows a client {limit}");
            return Err(Error::OutOfMemory { requested, reason });
        }
        self.promised += entry.charge();
        let id = self.entries.insert(entry) as u32;
        self.waiting.push_back(id);
        let ticket = self.granted + self.waiting.len() as u64;
        self.grant(outbox);
        Ok((id, ticket))
    }

    pub(super) fn has_granted(&self, ticket: u64) -> bool {
        ticket <= self.granted
    }

    /// Promises an allocation's room to later ones, while work may still use it.
    pub(super) fn leave(&mut self, id: u32) {
        let entry = &mut self.entries[id as usize];
        if !std::mem::replace(&mut entry.leaving, true) {
            self.promised -= entry.charge();
        }
    }

    pub(super) fn free(&mut self, id: u32, outbox: &mut VecDeque<Command>) {
        self.leave(id);
        let entry = self.entries.remove(id as usize);
        // Its stream waits for the grant, so only the loss of the server drops one that waits.
        if let Some(index) = self.waiting.iter().position(|&waiting| waiting == id) {
            self.waiting.remove(index);
            return;
        }
        self.held -= entry.charge();
        outbox.push_back(Command { id, action: Some(Action::Free(())) });
        self.grant(outbox);
    }

    fn grant(&mut self, outbox: &mut VecDeque<Command>) {
        while let Some(&id) = self.waiting.front()
            && let entry = &self.entries[id as usize]
            && entry.charge() <= self.limit - self.held
        {
            self.waiting.pop_front();
            self.held += entry.charge();
            self.granted += 1;
            outbox.push_back(Command { id, action: Some(Action::Alloc(entry.bytes)) });
        }
    }
}
