//! Which bytes of an emulator's memory nothing has written, between one piece of work and the next.
//!
//! Memory counts as written until [`Buffer::uninit`](crate::Buffer::uninit) says otherwise. The
//! interpreter keeps the record for kernels, and this file keeps it for copies and matrix products.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use gpu_futures_ptx::Written;
use parking_lot::Mutex;

use crate::backend::host::WriteRecord;
use crate::backend::{Copy2d, CopyRange, Gemm, Memory, Region, Work};

/// The device's allocations by their addresses.
type Allocations = Mutex<BTreeMap<u64, Allocation>>;

struct Allocation {
    end: u64,
    /// This is `None` as long as all bytes count as written.
    written: Option<Arc<Written>>,
}

#[derive(Default)]
pub(super) struct Unwritten(Arc<Allocations>);

/// Owns an allocation, and forgets it before its addresses can be used again.
struct Tracked {
    allocations: Arc<Allocations>,
    memory: Memory,
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.allocations.lock().remove(&self.memory.address());
    }
}

impl WriteRecord for Unwritten {
    fn track(&self, memory: Memory, bytes: usize) -> Memory {
        let start = memory.address();
        self.0.lock().insert(start, Allocation { end: start + bytes as u64, written: None });
        Memory::new(start, Tracked { allocations: Arc::clone(&self.0), memory })
    }

    fn forget(&self, region: &Region) {
        self.mark_unwritten(addresses(region));
    }
}

impl Unwritten {
    /// Returns the record that covers `region`, or `None` if all of the region counts as written.
    pub(super) fn record_of(&self, region: &Region) -> Option<Arc<Written>> {
        let allocations = self.0.lock();
        let (_, allocation) = allocations.range(..=region.address).next_back()?;
        allocation.written.clone().filter(|_| addresses(region).end <= allocation.end)
    }

    fn mark_unwritten(&self, range: Range<u64>) {
        let mut allocations = self.0.lock();
        let found = allocations.range_mut(..=range.start).next_back();
        let Some((&start, Allocation { end, written })) = found.filter(|it| range.end <= it.1.end)
        else {
            return;
        };
        let create = || {
            let written = Written::nothing(start..*end);
            written.set(start..range.start, true);
            written.set(range.end..*end, true);
            Arc::new(written)
        };
        written.get_or_insert_with(create).set(range, false);
    }

    /// Updates the record for work that is not a kernel. If the work uses unwritten bytes, the result says
    /// which.
    pub(super) fn note(&self, work: &Work<'_>) -> Option<String> {
        match *work {
            Work::Copy { to, from } => {
                self.copy([to, from], [CopyRange { to: 0, from: 0, len: to.len }])
            }
            Work::Copy2d { to, from, shape: Copy2d { rows, columns, to_pitch, from_pitch } } => {
                let row =
                    |row| CopyRange { to: row * to_pitch, from: row * from_pitch, len: columns };
                self.copy([to, from], (0..rows).map(row))
            }
            Work::CopyRanges { to, from, ref ranges } => {
                self.copy([to, from], ranges.iter().copied())
            }
            Work::Gemm { to, left, right, ref gemm } => self.multiply([to, left, right], gemm),
            Work::Fill { to, .. } => {
                self.record_of(&to)?.set(addresses(&to), true);
                None
            }
            _ => None,
        }
    }

    /// A copy within the device passes unwritten bytes on, and only a copy to the host uses them.
    fn copy(
        &self,
        [to, from]: [Region; 2],
        ranges: impl IntoIterator<Item = CopyRange>,
    ) -> Option<String> {
        let [target, source] = [to, from].map(|region| self.record_of(&region));
        target.as_ref().or(source.as_ref())?;
        let mut mistake = None;
        for range in ranges {
            let (into, out_of) =
                (to.narrow(range.to, range.len), from.narrow(range.from, range.len));
            target.iter().for_each(|target| target.set(addresses(&into), true));
            for gap in source.iter().flat_map(|source| source.gaps(addresses(&out_of))) {
                if to.on_host {
                    mistake.get_or_insert_with(|| describe(&gap, &from, "its source"));
                } else {
                    let in_target = |address| address - out_of.address + into.address;
                    self.mark_unwritten(in_target(gap.start)..in_target(gap.end));
                }
            }
        }
        mistake
    }

    fn multiply(&self, regions: [Region; 3], gemm: &Gemm) -> Option<String> {
        let mut mistake = None;
        let names = ["the target", "the left matrix", "the right matrix"];
        for (index, (layout, [rows, columns])) in gemm.stored().into_iter().enumerate() {
            let (region, is_target) = (regions[index], index == 0);
            let Some(written) = self.record_of(&region) else { continue };
            let starts = (0..gemm.batch).flat_map(|matrix| {
                (0..rows).map(move |row| matrix * layout.stride + row * layout.leading)
            });
            for row in starts.map(|start| addresses(&region.narrow(start, columns))) {
                if let Some(gap) =
                    written.gaps(row.clone()).next().filter(|_| !is_target || gemm.beta != 0.0)
                {
                    mistake.get_or_insert_with(|| describe(&gap, &region, names[index]));
                }
                if is_target {
                    written.set(row, true);
                }
            }
        }
        mistake
    }
}

fn addresses(region: &Region) -> Range<u64> {
    region.address..region.address + region.byte_len() as u64
}

fn describe(gap: &Range<u64>, region: &Region, name: &str) -> String {
    let size = region.element.size() as u64;
    let (first, end) =
        ((gap.start - region.address) / size, (gap.end - region.address).div_ceil(size));
    format!("nothing has written the elements {first}..{end} of {name}, which has {}", region.len)
}
