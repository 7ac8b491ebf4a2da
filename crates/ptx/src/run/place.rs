//! The bytes of one lane's access, and how a report names them.

use std::ops::Range;

use super::turn::Turn;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Memory {
    Global,
    Shared,
    Local,
}

impl Memory {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Global => "global",
            Self::Shared => "shared",
            Self::Local => "local",
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) memory: Memory,
    /// The host's address for global memory, and otherwise an index into the memory.
    pub(super) address: u64,
    pub(super) bytes: u64,
}

impl Place {
    pub(super) fn addresses(self) -> Range<u64> {
        self.address..self.address + self.bytes
    }
}

impl Turn<'_> {
    pub(super) fn describe_place(&self, Place { memory, address, .. }: Place) -> String {
        match memory {
            Memory::Global => match self.launch.global().holding(address) {
                Some(region) => format!("offset {} of {}", address - region.start, region.name),
                None => format!("address {address:#x}"),
            },
            Memory::Shared => self.shared.describe_index(self.launch, address),
            Memory::Local => format!("offset {address} of the thread's local memory"),
        }
    }
}
