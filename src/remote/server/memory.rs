//! One client's allocations. Their ids are valid only within that client's table.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::error::{CommandError, CommandResult, bad_request};
use crate::backend::{ElementType, Region, Scalar, Work};
use crate::completion::Place;
use crate::device::allocation::{Allocation, Use};
use crate::error::Result;
use crate::remote::{element, wire};
use crate::stream::Stream;

struct Entry {
    bytes: u64,
    /// Allocated at the first use. If the device is full then, only the stream of that use faults,
    /// and the next use tries again.
    allocation: OnceLock<Arc<Allocation>>,
}

pub(super) struct MemoryTable {
    /// Zeroes new allocations. Client work never runs here, so no fault can skip the zeroing.
    pub(super) zeroing_stream: Stream,
    entries: HashMap<u32, Entry>,
    pub(super) allocated: u64,
    limit: u64,
}

impl MemoryTable {
    pub(super) fn new(zeroing_stream: Stream, limit: usize) -> Self {
        Self { zeroing_stream, entries: HashMap::new(), allocated: 0, limit: limit as u64 }
    }

    pub(super) fn alloc(&mut self, id: u32, bytes: u64) -> CommandResult<()> {
        let limit = self.limit;
        if bytes >= wire::MAX_ALLOCATION || wire::charge(bytes) > limit - self.allocated {
            return bad_request!("{bytes} more bytes would exceed the memory limit of {limit}");
        }
        if self.entries.contains_key(&id) {
            return bad_request!("allocation {id} exists already");
        }
        self.entries.insert(id, Entry { bytes, allocation: OnceLock::new() });
        self.allocated += wire::charge(bytes);
        Ok(())
    }

    /// Removes an allocation, and returns the places of the work that still uses its memory. The
    /// next command must wait for that work.
    pub(super) fn free(&mut self, id: u32) -> CommandResult<Vec<Place>> {
        let Some(entry) = self.entries.remove(&id) else {
            return bad_request!("there is no allocation {id}");
        };
        self.allocated -= wire::charge(entry.bytes);
        let uses = entry.allocation.get().map(|allocation| allocation.uses.lock().pending());
        Ok(uses.unwrap_or_default().into_vec())
    }

    /// Checks a region. The first use allocates and zeroes the memory, so no stale data can leak.
    pub(super) fn resolve(
        &self,
        region: &wire::Region,
        writes: bool,
    ) -> CommandResult<(Region, Use<'_>)> {
        let &wire::Region { memory: id, offset, len, element } = region;
        let Some(entry) = self.entries.get(&id) else {
            return bad_request!("there is no allocation {id}");
        };
        let element = element::from_code(element).map_err(CommandError::BadRequest)?;
        let size = element.size() as u64;
        let end = len.checked_mul(size).and_then(|bytes| bytes.checked_add(offset));
        if end.is_none_or(|end| end > entry.bytes) {
            return bad_request!("{len} {element} at byte {offset} lie outside allocation {id}");
        }
        if !offset.is_multiple_of(element.align() as u64) {
            return bad_request!("byte {offset} is not aligned for {element}");
        }
        let allocation = match entry.allocation.get() {
            Some(allocation) => allocation,
            None => {
                let zeroed = self.zeroed(entry.bytes as usize)?;
                entry.allocation.get_or_init(|| zeroed)
            }
        };
        let bytes = allocation.region(ElementType::U8, offset as usize, (len * size) as usize);
        let region = Region { len: len as usize, element, ..bytes };
        Ok((region, if writes { Use::update(allocation) } else { Use::read(allocation) }))
    }

    fn zeroed(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let allocation = Allocation::on_device(&self.zeroing_stream, bytes)?;
        // The server does not propagate faults through memory. The client does, because only the
        // client knows when memory is split or reused.
        allocation.uses.lock().passes_faults = false;
        let to = allocation.region(ElementType::U8, 0, bytes);
        let work = Work::Fill { to, value: Scalar::new(0u8) };
        // SAFETY: the allocation is not shared yet, and the value has the region's type.
        unsafe { self.zeroing_stream.submit(&work, &[Use::overwrite(&allocation)]) }?;
        Ok(allocation)
    }
}
