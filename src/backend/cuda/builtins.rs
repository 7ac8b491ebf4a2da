//! The kernels that ship with the crate. They are PTX, so that they need only the driver;
//! `scripts/build_ptx.py` makes it from the sources beside it.

use std::collections::HashMap;

use super::module::{Entry, Module, Retired};
use crate::backend::LaunchConfig;
use crate::error::{Error, Result};

const PTX: &[&str] = &[
    include_str!("kernels/memory.ptx"),
    include_str!("kernels/random.ptx"),
    include_str!("kernels/arithmetic.ptx"),
];

/// The threads in each block of a built-in kernel.
pub(super) const BLOCK: usize = 256;

pub(super) struct Builtins {
    entries: HashMap<&'static str, Entry>,
    /// Enough blocks to keep the device busy. The kernels stride over the rest.
    most_blocks: usize,
}

impl Builtins {
    /// Needs the context entered.
    pub(super) fn load(multiprocessors: u32, retired: &Retired) -> Result<Self> {
        let mut entries = HashMap::new();
        for ptx in PTX {
            let module = Module::load("built-in kernels", ptx.as_bytes(), retired)?;
            for (name, _) in ptx.split(".entry ").skip(1).filter_map(|rest| rest.split_once('(')) {
                entries.insert(name, module.entry(name)?);
            }
        }
        Ok(Self { entries, most_blocks: multiprocessors as usize * 32 })
    }

    /// The shape for a kernel whose threads stride over `items`.
    pub(super) fn striding(&self, items: usize) -> LaunchConfig {
        LaunchConfig::for_len(items.min(self.most_blocks * BLOCK))
    }

    /// All parameters of all built-in kernels are 64 bits wide.
    pub(super) fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| Error::unsupported(name))
    }
}
