//! A block's shared memory. An *index* is a byte offset into that memory, whereas an *address* is
//! the pointer value that a kernel sees.

use std::collections::HashMap;
use std::ops::Range;

use super::fault::bytes;
use super::launch::Launch;
use super::phases::BarrierObject;
use super::races::{Page, pages_for};
use super::suspects::Suspect;
use super::words;
use crate::code::SharedVariable;
use crate::written::Written;

pub(super) struct Shared {
    words: Vec<u64>,
    /// The indices of each of the module's shared variables. The range is empty for a variable that
    /// the kernel does not refer to.
    variables: Vec<Range<usize>>,
    pub(super) history: Vec<Page>,
    pub(super) written: Written,
    /// The `mbarrier` objects, by index. Their bytes are opaque, so their state is kept here.
    pub(super) barriers: HashMap<u64, BarrierObject>,
    /// The bytes that hold suspect values.
    suspects: HashMap<u64, Suspect>,
}

impl Shared {
    pub(super) fn new(launch: &Launch<'_>) -> Self {
        let mut variables = launch.kernel.shared.clone();
        variables.resize(variables.len().max(SharedVariable::DYNAMIC + 1), 0..0);
        let start = variables.iter().map(|it| it.end).max().unwrap_or(0).next_multiple_of(16);
        let end = start + launch.shape.shared_bytes as usize;
        variables[SharedVariable::DYNAMIC] = start..end;
        Self {
            words: vec![0; end.div_ceil(8)],
            variables,
            history: pages_for(end as u64),
            written: Written::nothing(0..end.next_multiple_of(8) as u64),
            barriers: HashMap::new(),
            suspects: HashMap::new(),
        }
    }

    pub(super) fn start(&mut self) {
        // Cooperative groups rely on the driver to zero the reserved memory.
        let reserved = self.variables[SharedVariable::RESERVED].clone();
        self.words[reserved.start / 8..reserved.end / 8].fill(0);
        self.written.set(0..8 * self.words.len() as u64, false);
        self.written.set(reserved.start as u64..reserved.end as u64, true);
        self.history.iter_mut().for_each(Page::clear);
        self.barriers.clear();
        self.suspects.clear();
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
    pub(super) fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    pub(super) fn suspect(&self, index: u64, size: usize) -> Option<Suspect> {
        (index..index + size as u64).find_map(|byte| self.suspects.get(&byte).copied())
    }

    pub(super) fn set_suspect(&mut self, index: u64, size: usize, suspect: Option<Suspect>) {
        for byte in index..index + size as u64 {
            match suspect {
                Some(suspect) => self.suspects.insert(byte, suspect),
                None => self.suspects.remove(&byte),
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
