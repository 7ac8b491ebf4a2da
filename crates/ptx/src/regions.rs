//! The memory that a kernel may access, and the part of that memory that each pointer may access.
//!
//! Pointers are the host's own addresses, so kernels can compare, subtract and store them. Each
//! pointer has an [`Origin`], which says which region the pointer was derived from.

use std::fmt;
use std::sync::Arc;

use super::written::Written;

/// A buffer, a view or a variable.
#[derive(Clone, Debug)]
pub struct Region {
    /// What a report calls the region.
    pub name: Name,
    /// The host's address of the first byte.
    pub start: u64,
    /// The size in bytes.
    pub len: u64,
    /// Whether the kernel may write the region.
    pub is_writable: bool,
    /// Whether the region is a part of a larger allocation. A pointer into such a region that the
    /// kernel loads from memory may also access the allocation's other parts.
    pub is_part: bool,
    /// The record of written bytes that covers the region. With `None`, all bytes count as written.
    pub written: Option<Arc<Written>>,
}

/// What reports call a region. Numbers count from 1.
#[derive(Clone, Debug)]
pub enum Name {
    /// The argument with this number.
    Argument(usize),
    /// One of several buffers that an argument declares.
    Declared {
        /// The argument's number.
        argument: usize,
        /// The buffer's number within the argument.
        buffer: usize,
    },
    /// The module's variable of this name.
    Variable(Arc<str>),
    /// Any other memory, with its description.
    Other(&'static str),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Argument(number) => write!(f, "argument {number}"),
            Self::Declared { argument, buffer } => {
                write!(f, "buffer {buffer} of argument {argument}")
            }
            Self::Variable(name) => write!(f, "variable `{name}`"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

impl Region {
    pub(crate) fn end(&self) -> u64 {
        self.start + self.len
    }

    #[inline]
    pub(crate) fn holds(&self, address: u64, bytes: u64) -> bool {
        bytes <= self.len && address.wrapping_sub(self.start) <= self.len - bytes
    }
}

/// Where a pointer came from. The low bits hold an index, and the high bits hold a hash of that
/// index.
///
/// Origins are added and subtracted along with their values, so `a + (b - a)` has the origin of
/// `b`. The hash distinguishes a valid origin from a meaningless sum, such as that of `a + b`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Origin(u32);

impl Origin {
    /// The origin of a plain number. A pointer with this origin may access any region.
    pub(crate) const NONE: Self = Self(0);
    const INDEX_BITS: u32 = 20;
    const LAST_INDEX: usize = (1 << Self::INDEX_BITS) - 2;

    pub(crate) fn new(index: usize) -> Self {
        let Some(index) = u32::try_from(index + 1).ok().filter(|it| it >> Self::INDEX_BITS == 0)
        else {
            return Self::NONE;
        };
        let mixed = index.wrapping_mul(0x9e37_79b9);
        let hash = (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> Self::INDEX_BITS;
        Self(hash << Self::INDEX_BITS | index)
    }

    /// Returns the origin of the module's local array with this index. Those origins count down from the
    /// last index, and so stay clear of the origins of regions.
    pub(crate) fn of_local_array(index: usize) -> Self {
        if index < Self::LAST_INDEX / 2 { Self::new(Self::LAST_INDEX - index) } else { Self::NONE }
    }

    /// The inverse of [`of_local_array`](Self::of_local_array).
    pub(crate) fn local_array(self) -> Option<usize> {
        Some(Self::LAST_INDEX - self.index()?)
    }

    fn index(self) -> Option<usize> {
        let index = (self.0 as usize % (1 << Self::INDEX_BITS)).checked_sub(1)?;
        (Self::new(index) == self).then_some(index)
    }

    #[inline]
    pub(crate) fn plus(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }

    #[inline]
    pub(crate) fn minus(self, other: Self) -> Self {
        Self(self.0.wrapping_sub(other.0))
    }
}

/// A set of regions, which may overlap, and the origins that refer to them.
///
/// The first origins refer to one region each. The rest are for pointers that were loaded from
/// memory, of which only the value is known. There is one such origin for each region boundary, and
/// one for each gap between two boundaries.
#[derive(Default)]
pub(crate) struct Regions {
    all: Vec<Region>,
    first_origin: usize,
    /// The regions in order of start address. Each entry has a region's index, and the highest end
    /// address of that region and all earlier entries.
    sorted: Vec<(usize, u64)>,
    boundaries: Vec<u64>,
}

/// What an origin lets a pointer touch.
#[derive(Clone, Copy)]
enum Claim<'a> {
    Region(&'a Region),
    /// Any region that contains this address, or ends at it.
    Around(u64),
}

impl Regions {
    /// The origin of `all[i]` is `Origin::new(first_origin + i)`.
    pub(crate) fn new(all: Vec<Region>, first_origin: usize) -> Self {
        let mut order = Vec::from_iter((0..all.len()).filter(|&index| all[index].start != 0));
        order.sort_by_key(|&index| all[index].start);
        let mut boundaries =
            Vec::from_iter(order.iter().flat_map(|&it| [all[it].start, all[it].end()]));
        boundaries.sort_unstable();
        boundaries.dedup();
        let mut furthest = 0;
        let sorted = order.into_iter().map(|index| {
            furthest = all[index].end().max(furthest);
            (index, furthest)
        });
        Self { sorted: sorted.collect(), all, first_origin, boundaries }
    }

    /// Returns one more than the index of the last origin.
    pub(crate) fn end_of_origins(&self) -> usize {
        self.first_origin + self.all.len() + 2 * self.boundaries.len()
    }

    /// Returns the regions that contain `address`, or end at it.
    fn around(&self, address: u64) -> impl Iterator<Item = &Region> {
        let after = self.sorted.partition_point(|&(index, _)| self.all[index].start <= address);
        let near = self.sorted[..after].iter().rev().take_while(move |it| it.1 >= address);
        near.map(|&(index, _)| &self.all[index]).filter(move |region| region.end() >= address)
    }

    #[inline]
    fn origin_of(&self, value: u64) -> Option<Origin> {
        if value < *self.boundaries.first()? || value > *self.boundaries.last()? {
            return None;
        }
        self.around(value).next().filter(|region| !region.is_part)?;
        let index = self.boundaries.binary_search(&value).map_or_else(|at| 2 * at - 1, |at| 2 * at);
        Some(Origin::new(self.first_origin + self.all.len() + index))
    }

    fn claim(&self, origin: Origin) -> Option<Claim<'_>> {
        let index = origin.index()?.checked_sub(self.first_origin)?;
        let Some(index) = index.checked_sub(self.all.len()) else {
            return Some(Claim::Region(&self.all[index]));
        };
        Some(Claim::Around(self.boundaries.get(index / 2)? + index as u64 % 2))
    }
}

/// All the global memory of a launch: its module's variables, and its arguments.
#[derive(Clone, Copy)]
pub(crate) struct Global<'a>(pub(crate) [&'a Regions; 2]);

impl<'a> Global<'a> {
    /// Infers the origin of a value that was loaded from memory.
    #[inline]
    pub(crate) fn origin_of(self, value: u64) -> Origin {
        let [variables, arguments] = self.0;
        arguments.origin_of(value).or_else(|| variables.origin_of(value)).unwrap_or_default()
    }

    /// Returns a region that has the byte at `address`.
    pub(crate) fn holding(self, address: u64) -> Option<&'a Region> {
        self.find(Origin::NONE, address, 1, false).ok()
    }

    /// Returns the region that allows an access. If there is none, the error has the region that
    /// the access was probably meant for, if that is known.
    pub(crate) fn find(
        self,
        origin: Origin,
        address: u64,
        bytes: u64,
        writes: bool,
    ) -> Result<&'a Region, Option<&'a Region>> {
        let allows = |it: &&Region| it.holds(address, bytes) && (it.is_writable || !writes);
        let pointer = match self.0.into_iter().find_map(|regions| regions.claim(origin)) {
            Some(Claim::Region(region)) => return Some(region).filter(allows).ok_or(Some(region)),
            Some(Claim::Around(pointer)) => pointer,
            None => address,
        };
        let candidates = || self.0.into_iter().flat_map(move |regions| regions.around(pointer));
        let meant = || candidates().find(|it| it.holds(address, 1)).or_else(|| candidates().next());
        candidates().find(allows).ok_or_else(meant)
    }
}
