//! One client's memory. A handle means nothing outside this table.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::decode;
use super::visit::{Refusal, breach};
use crate::backend::remote::wire::{self, MIN_CHARGE};
use crate::backend::{ElementType, Region, Scalar, Work};
use crate::completion::Place;
use crate::device::allocation::{Allocation, Use};
use crate::error::Result;
use crate::stream::Stream;

struct Entry {
    bytes: usize,
    /// Made at the first use. If the device is full then, only the stream of that use is faulted,
    /// and the next use tries again.
    allocation: OnceLock<Arc<Allocation>>,
}

pub(super) struct Table {
    /// Runs nothing of the client's, so no fault can make it skip the zeroing.
    pub(super) cleaner: Stream,
    entries: HashMap<u32, Entry>,
    pub(super) held: usize,
    limit: usize,
}

fn charge(bytes: usize) -> usize {
    bytes.max(MIN_CHARGE as usize)
}

impl Table {
    pub(super) fn new(cleaner: Stream, limit: usize) -> Self {
        Self { cleaner, entries: HashMap::new(), held: 0, limit }
    }

    pub(super) fn alloc(&mut self, id: u32, bytes: u64) -> Result<(), Refusal> {
        let fits = |&bytes: &usize| charge(bytes) <= self.limit - self.held;
        let size = usize::try_from(bytes).ok().filter(fits);
        let Some(bytes) = size.filter(|_| bytes < wire::MAX_ALLOCATION) else {
            return breach!("{bytes} more bytes would pass the memory limit of {}", self.limit);
        };
        if self.entries.contains_key(&id) {
            return breach!("allocation {id} exists already");
        }
        self.entries.insert(id, Entry { bytes, allocation: OnceLock::new() });
        self.held += charge(bytes);
        Ok(())
    }

    /// Returns the work that still uses the memory. Nothing else may be done until it has passed.
    pub(super) fn free(&mut self, id: u32) -> Result<Vec<Place>, Refusal> {
        let Some(entry) = self.entries.remove(&id) else {
            return breach!("there is no allocation {id}");
        };
        self.held -= charge(entry.bytes);
        let uses = entry.allocation.get().map(|allocation| allocation.uses.lock().pending());
        Ok(uses.unwrap_or_default().into_vec())
    }

    /// Checks a region, and gives it memory that no other client has left anything in.
    pub(super) fn resolve(
        &self,
        region: &wire::Region,
        writes: bool,
    ) -> Result<(Region, Use<'_>), Refusal> {
        let &wire::Region { memory, offset, len, element } = region;
        let Some(entry) = self.entries.get(&memory) else {
            return breach!("there is no allocation {memory}");
        };
        let element = decode::element(element)?;
        let size = element.size() as u64;
        let end = len.checked_mul(size).and_then(|bytes| bytes.checked_add(offset));
        if end.is_none_or(|end| end > entry.bytes as u64) {
            return breach!("{len} {element} at byte {offset} lie outside allocation {memory}");
        }
        if offset % size != 0 {
            return breach!("byte {offset} is not aligned for {element}");
        }
        let allocation = match entry.allocation.get() {
            Some(allocation) => allocation,
            None => {
                let zeroed = self.zeroed(entry.bytes)?;
                entry.allocation.get_or_init(|| zeroed)
            }
        };
        // The client passes faults on itself. It alone knows when memory starts a new life.
        allocation.uses.lock().forget_passed();
        let region = allocation.region(element, (offset / size) as usize, len as usize);
        Ok((region, if writes { Use::update(allocation) } else { Use::read(allocation) }))
    }

    fn zeroed(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let allocation = Allocation::on_device(&self.cleaner, bytes)?;
        let to = allocation.region(ElementType::U8, 0, bytes);
        let work = Work::Fill { to, value: Scalar::new(0u8) };
        // SAFETY: nobody else has the allocation, and the value has the region's type.
        unsafe { self.cleaner.submit(&work, &[Use::overwrite(&allocation)]) }?;
        Ok(allocation)
    }
}
