//! The kernels that ship with the crate. They are PTX, so that they need only the driver;
//! `scripts/build_ptx.py` makes it from the sources beside it.

use std::collections::HashMap;

use cudarc::driver::sys::CUstream;

use super::module::{Entry, Module, Retired};
use crate::backend::LaunchConfig;
use crate::error::{Error, Result};

const PTX: &[&str] = &[include_str!("kernels/memory.ptx")];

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

    /// Launches a kernel in which a thread takes 16 of `bytes` at a time. All parameters of all
    /// built-in kernels are 64 bits wide.
    ///
    /// # Safety
    ///
    /// That of [`Entry::launch`].
    pub(super) unsafe fn launch(
        &self,
        stream: CUstream,
        name: &str,
        bytes: usize,
        args: &[u64],
    ) -> Result<()> {
        let entry = self.entries.get(name).ok_or_else(|| Error::unsupported(name))?;
        let config = LaunchConfig::for_len(bytes.div_ceil(16).min(self.most_blocks * 256));
        // SAFETY: the caller's promise.
        unsafe { entry.launch(stream, config, args.iter().map(bytemuck::bytes_of)) }
    }
}
