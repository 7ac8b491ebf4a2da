//! A module's functions and a library's kernels, with their attributes.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Arc;

use super::image::Kernel;
use crate::code::*;
use crate::device::{DEFAULT_SHARED, MOST_SHARED};
use crate::export::store;
use crate::report::unsupported;
use crate::world::{Handle, World};

const MAX_DYNAMIC_SHARED: u32 = 8;
const PREFERRED_CARVEOUT: u32 = 9;
const NON_PORTABLE_CLUSTER_SIZE_ALLOWED: u32 = 14;
const CLUSTER_SCHEDULING_POLICY: u32 = 15;
const PORTABLE_CLUSTER: u32 = 8;

#[derive(Clone, Copy)]
pub enum Owner {
    Module(Handle),
    Library(Handle),
}

#[derive(Clone)]
pub struct Function {
    pub owner: Owner,
    pub kernel: Arc<Kernel>,
    /// The attributes that the program has set on this function.
    own: BTreeMap<u32, u32>,
    /// The attributes of the library's kernel that this function was made from.
    inherited: BTreeMap<u32, u32>,
}

impl Function {
    pub fn inherit(&mut self, kernel: &Self) {
        self.inherited.clone_from(&kernel.own);
    }

    fn setting(&self, attribute: u32) -> Option<u32> {
        self.own.get(&attribute).or(self.inherited.get(&attribute)).copied()
    }

    /// The most dynamic shared memory that a launch may have.
    pub fn most_shared(&self) -> u32 {
        let default = DEFAULT_SHARED.saturating_sub(self.kernel.resources.shared);
        self.setting(MAX_DYNAMIC_SHARED).unwrap_or(default)
    }

    /// The most blocks that a cluster may have.
    pub fn most_cluster(&self) -> u32 {
        PORTABLE_CLUSTER << self.setting(NON_PORTABLE_CLUSTER_SIZE_ALLOWED).unwrap_or(0)
    }

    /// Returns a `CUfunction_attribute`.
    fn get(&self, attribute: u32) -> Result<u32> {
        let resources = &self.kernel.resources;
        Ok(match attribute {
            0 => resources.most_threads,
            1 => resources.shared,
            2 | 7 => 0, // CONST_SIZE_BYTES, CACHE_MODE_CA
            3 => resources.local,
            4 => resources.registers,
            5 | 6 => resources.architecture,
            MAX_DYNAMIC_SHARED => self.most_shared(),
            PREFERRED_CARVEOUT => self.setting(attribute).unwrap_or(-1i32 as u32),
            10 => resources.needs_cluster.into(),
            11..=13 => resources.cluster.map_or(0, |cluster| cluster[attribute as usize - 11]),
            NON_PORTABLE_CLUSTER_SIZE_ALLOWED | CLUSTER_SCHEDULING_POLICY => {
                self.setting(attribute).unwrap_or(0)
            }
            _ => return Err(INVALID_VALUE),
        })
    }

    fn set(&mut self, attribute: u32, value: u32) -> Result {
        let is_valid = match attribute {
            MAX_DYNAMIC_SHARED => value <= MOST_SHARED - self.kernel.resources.shared,
            PREFERRED_CARVEOUT => (-1..=100).contains(&(value as i32)),
            NON_PORTABLE_CLUSTER_SIZE_ALLOWED => value <= 1,
            CLUSTER_SCHEDULING_POLICY => value <= 2,
            11..=13 => return Err(unsupported("a required size of clusters")),
            _ => false,
        };
        require(is_valid, INVALID_VALUE)?;
        self.own.insert(attribute, value);
        Ok(())
    }
}

impl World {
    /// Returns the new handles by name.
    pub(super) fn add_functions(
        &mut self,
        owner: Owner,
        kernels: Vec<Kernel>,
    ) -> BTreeMap<String, Handle> {
        let add = |kernel: Kernel| {
            let name = kernel.name().into_owned();
            let (own, inherited) = Default::default();
            (name, self.functions.add(Function { owner, kernel: kernel.into(), own, inherited }))
        };
        kernels.into_iter().map(add).collect()
    }
}

// Both devices share the attributes of a library's kernel.
export! {
    fn cuFuncGetAttribute(world, out: *mut u32, attribute: u32, function: Handle) {
        *out = world.functions.get(function)?.get(attribute)?;
    }

    fn cuKernelGetAttribute(world, out: *mut u32, attribute: u32, kernel: Handle, _device: i32) {
        *out = world.functions.get(kernel)?.get(attribute)?;
    }

    fn cuFuncSetAttribute(world, function: Handle, attribute: u32, value: u32) {
        world.functions.get(function)?.set(attribute, value)?;
    }

    fn cuKernelSetAttribute(world, attribute: u32, value: u32, kernel: Handle, _device: i32) {
        world.functions.get(kernel)?.set(attribute, value)?;
    }

    fn cuFuncSetCacheConfig | cuKernelSetCacheConfig(world, function: Handle, config: u32) {
        world.functions.get(function)?;
        require(config <= 3, INVALID_VALUE)?;
    }

    fn cuFuncGetName | cuKernelGetName(world, out: *mut *const c_char, function: Handle) {
        *out = world.functions.get(function)?.kernel.symbol.as_ptr();
    }

    fn cuFuncGetModule(world, out: *mut Handle, function: Handle) {
        let Owner::Module(module) = world.functions.get(function)?.owner else { return Err(INVALID_HANDLE) };
        *out = module;
    }

    fn cuFuncGetParamInfo | cuKernelGetParamInfo(
        world,
        function: Handle,
        index: usize,
        offset: *mut usize,
        size: *mut usize,
    ) {
        let parameters = world.functions.get(function)?.kernel.parameters()?;
        let parameter = parameters.get(index).ok_or(INVALID_VALUE)?;
        store(offset.as_mut(), parameter.start);
        store(size.as_mut(), parameter.len());
    }

    fn cuFuncGetParamCount | cuKernelGetParamCount(world, function: Handle, out: *mut usize) {
        *out = world.functions.get(function)?.kernel.parameters()?.len();
    }
}
