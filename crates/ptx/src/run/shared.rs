//! A block's shared memory. An *index* is a byte offset into that memory, whereas an *address* is
//! the pointer value that a kernel sees.

use std::collections::HashMap;
use std::ops::Range;

use super::fault::{Unwritten, bytes};
use super::launch::Launch;
use super::phases::BarrierObject;
use super::races::Races;
use super::words;
use crate::code::SharedVariable;
use crate::lanes::WARP;

pub(super) struct Shared {
    words: Vec<u64>,
    /// The indices of each of the module's shared variables. The range is empty for a variable that
    /// the kernel does not refer to.
    variables: Vec<Range<usize>>,
    pub(super) races: Races,
    /// The `mbarrier` objects, by index. Their bytes are opaque, so their state is kept here.
    pub(super) barriers: HashMap<u64, BarrierObject>,
    /// The bytes that were written with values derived from unwritten memory.
    unwritten: HashMap<u64, Unwritten>,
}

impl Shared {
    pub(super) fn new(launch: &Launch<'_>) -> Self {
        let mut variables = launch.kernel.shared.clone();
        variables.resize(variables.len().max(SharedVariable::DYNAMIC + 1), 0..0);
        let start = variables.iter().map(|it| it.end).max().unwrap_or(0).next_multiple_of(16);
        let end = start + launch.shape.shared_bytes as usize;
        variables[SharedVariable::DYNAMIC] = start..end;
        let races = Races::new(end, launch.kernel.granule, launch.threads().div_ceil(WARP));
        Self {
            words: vec![0; end.div_ceil(8)],
            variables,
            races,
            barriers: HashMap::new(),
            unwritten: HashMap::new(),
        }
    }

    pub(super) fn start(&mut self) {
        // Cooperative groups rely on the driver to zero the reserved memory.
        let reserved = self.variables[SharedVariable::RESERVED].clone();
        self.words[reserved.start / 8..reserved.end / 8].fill(0);
        self.races.start(reserved);
        self.barriers.clear();
        self.unwritten.clear();
    }

    /// The address and the indices of the variable that `address` belongs to.
    #[inline]
    pub(super) fn variable(&self, address: u64) -> Option<(u64, Range<usize>)> {
        let (variable, _) = SharedVariable::at(address);
        let indices = self.variables.get(variable)?.clone();
        Some((SharedVariable::address(variable), indices))
    }

    #[inline]
    pub(super) fn load(&self, index: u64, size: usize) -> u64 {
        words::extract(self.words[index as usize / 8], index, size)
    }

    /// Returns whether the memory held `value` already.
    #[inline]
    pub(super) fn store(&mut self, index: u64, size: usize, value: u64) -> bool {
        let word = &mut self.words[index as usize / 8];
        let new = words::insert(*word, index, size, value);
        std::mem::replace(word, new) == new
    }

    #[inline]
    pub(super) fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    pub(super) fn unwritten(&self, index: u64, size: usize) -> Option<Unwritten> {
        (index..index + size as u64).find_map(|byte| self.unwritten.get(&byte).copied())
    }

    pub(super) fn set_unwritten(&mut self, index: u64, size: usize, read: Option<Unwritten>) {
        for byte in index..index + size as u64 {
            match read {
                Some(read) => self.unwritten.insert(byte, read),
                None => self.unwritten.remove(&byte),
            };
        }
    }

    /// Describes an address for a report, with the name and the size of the variable that the
    /// address belongs to.
    pub(super) fn describe_address(&self, launch: &Launch<'_>, address: u64) -> String {
        let (variable, offset) = SharedVariable::at(address);
        match self.variables.get(variable) {
            Some(indices) if !indices.is_empty() || variable == SharedVariable::DYNAMIC => {
                let name = name(launch, variable);
                let size = bytes(indices.len() as u64);
                format!("offset {offset} of {name}, which has {size}")
            }
            _ => format!("address {address:#x}, which is outside the block's shared memory"),
        }
    }

    pub(super) fn describe_index(&self, launch: &Launch<'_>, index: u64) -> String {
        let index = index as usize;
        let variable = self.variables.iter().position(|it| it.contains(&index)).unwrap_or(0);
        format!("offset {} of {}", index - self.variables[variable].start, name(launch, variable))
    }
}

fn name(launch: &Launch<'_>, variable: usize) -> String {
    let name = &launch.kernel.module.decoded.shared[variable].name;
    match variable {
        SharedVariable::RESERVED | SharedVariable::DYNAMIC => format!("{name} shared memory"),
        _ => format!("shared variable `{name}`"),
    }
}
