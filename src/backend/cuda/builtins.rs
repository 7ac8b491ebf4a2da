//! The kernels that ship with the crate. They are PTX, so that they need only the driver;
//! `scripts/build_ptx.py` generates each PTX file from the source beside it.

use super::module::{Entry, Module, Retired};
use crate::backend::{ElementType, LaunchConfig};
use crate::error::{Error, Result};

const PTX: &[&str] = &[
    include_str!("kernels/memory.ptx"),
    include_str!("kernels/random.ptx"),
    include_str!("kernels/arithmetic.ptx"),
];

/// The threads in each block of a built-in kernel.
pub(super) const BLOCK: usize = 256;

/// The kernels for one operation. Most families have one kernel per element type.
#[derive(Clone, Copy, Debug)]
pub(super) enum Family {
    Fill,
    Copy,
    Elementwise,
    Sum,
    Uniform,
    Normal,
    Integers,
}

/// In the order of [`Family`].
const FAMILIES: [&str; 7] = ["fill", "copy", "elementwise", "sum", "uniform", "normal", "integers"];

pub(super) struct Builtins {
    /// By family and element type. A kernel whose name has no type works on `u8`.
    entries: [[Option<Entry>; ElementType::ALL.len()]; FAMILIES.len()],
    /// Enough blocks to keep the device busy. The kernels stride over the rest.
    most_blocks: usize,
}

impl Builtins {
    /// Needs the context entered.
    pub(super) fn load(multiprocessors: u32, retired: &Retired) -> Result<Self> {
        let mut builtins =
            Self { entries: Default::default(), most_blocks: multiprocessors as usize * 32 };
        for ptx in PTX {
            let module = Module::load("built-in kernels", ptx.as_bytes(), retired)?;
            for (name, _) in ptx.split(".entry ").skip(1).filter_map(|rest| rest.split_once('(')) {
                let (family, element) = name.split_once('_').unwrap_or((name, "u8"));
                let family = FAMILIES.iter().position(|known| *known == family);
                let element =
                    ElementType::ALL.iter().position(|known| known.to_string() == element);
                let (family, element) = family.zip(element).expect("a known family and type");
                builtins.entries[family][element] = Some(module.entry(name)?);
            }
        }
        Ok(builtins)
    }

    /// The shape for a kernel whose threads stride over `items`.
    pub(super) fn striding(&self, items: usize) -> LaunchConfig {
        LaunchConfig::for_len(items.min(self.most_blocks * BLOCK))
    }

    /// All parameters of all built-in kernels are 64 bits wide.
    pub(super) fn entry(&self, family: Family, element: ElementType) -> Result<&Entry> {
        let missing = || Error::unsupported(format!("{} of {element}", FAMILIES[family as usize]));
        self.entries[family as usize][element as usize].as_ref().ok_or_else(missing)
    }
}
