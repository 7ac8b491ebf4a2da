//! Loading modules, and looking up their kernels and variables.

use std::ffi::{CString, c_void};
use std::ops::Range;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use cudarc::driver::sys::CUjit_option::*;
use cudarc::driver::sys::{CUfunction, CUmodule};
use parking_lot::Mutex;

use super::context::Context;
use super::occupancy;
use super::vendor::{Vendor, call};
use crate::backend::nvidia::driver::{INVALID_VALUE, NOT_FOUND, Raw};
use crate::backend::nvidia::image::inspect::Printing;
use crate::backend::nvidia::image::{NEEDS_LINKING, UNRESOLVED, is_truncated};
use crate::backend::{Function, KernelAttributes, LaunchLimits};
use crate::error::{Error, Result};
use crate::util::offload::stalling;

/// Modules whose last handle has been dropped. Unloading a module waits for the device, so it is
/// deferred to the next load, to `trim`, or to a call that runs out of memory. Deferring it also
/// means that a launch need not keep its module alive.
pub(super) type Retired = Arc<Mutex<Vec<Raw<CUmodule>>>>;

/// Retired modules, which are unloaded when this value is dropped. Their launches must have passed
/// by then.
pub(super) struct Unloading {
    context: Context,
    modules: Vec<Raw<CUmodule>>,
}

impl Unloading {
    pub(super) fn take(context: Context, retired: &Retired) -> Option<Self> {
        let modules = std::mem::take(&mut *retired.lock());
        (!modules.is_empty()).then(|| Self { context, modules })
    }
}

impl Drop for Unloading {
    fn drop(&mut self) {
        for module in &self.modules {
            // SAFETY: a retired module has no handle left, and its launches have passed.
            self.context
                .clean_up(|| unsafe { call!(self.context.vendor(), cuModuleUnload(module.0)) });
        }
    }
}

/// A loaded module. The context must be entered for its methods.
pub(super) struct Module {
    vendor: Vendor,
    raw: Raw<CUmodule>,
    retired: Retired,
    printing: Printing,
}

/// The handle of a [`Function`] on a GPU.
pub(super) struct Entry {
    raw: Raw<CUfunction>,
    prints: bool,
    pub(super) attributes: KernelAttributes,
    module: Arc<Module>,
}

impl Module {
    /// Loads PTX, a cubin or a code object. Loading stalls all launches until the running kernels end.
    pub(super) fn load(
        vendor: Vendor,
        name: &str,
        image: &[u8],
        retired: &Retired,
    ) -> Result<Arc<Self>> {
        if is_truncated(image) {
            return Err(Error::invalid("cubin", format!("the image of {name:?} is truncated")));
        }
        let printing = Printing::of(image);
        // Copy the image, because PTX must end in a NUL byte and a cubin must be aligned.
        let mut padded = vec![0u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut padded)[..image.len()].copy_from_slice(image);

        let mut log = vec![0u8; 8192];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast::<c_void>(), without_provenance_mut(log.len())];
        let mut raw = null_mut();
        let image = padded.as_ptr().cast();
        // SAFETY: both arrays have two entries, and all pointers outlive the call.
        let loaded = stalling(|| unsafe {
            call!(
                vendor,
                cuModuleLoadDataEx(&mut raw, image, 2, options.as_mut_ptr(), values.as_mut_ptr())
            )
        });
        match loaded {
            Ok(()) => {
                Ok(Arc::new(Self { vendor, raw: Raw(raw), retired: Arc::clone(retired), printing }))
            }
            Err(error @ Error::Driver { .. }) if log[0] != 0 && !error.is_out_of_memory() => {
                let log = String::from_utf8_lossy(&log);
                let log = format!("{error}\n{}", log.split('\0').next().unwrap_or_default());
                let advice = if log.contains(UNRESOLVED) { NEEDS_LINKING } else { "" };
                Err(Error::Compile { kernel: name.to_owned(), log: log + advice })
            }
            Err(error) => Err(error),
        }
    }

    pub(super) fn entry(self: &Arc<Self>, name: &str) -> Result<Entry> {
        let missing = || Error::entry_not_found(name, Vec::new());
        let symbol = CString::new(name).map_err(|_| missing())?;
        let mut raw = null_mut();
        // SAFETY: the module is live, and both pointers are to locals.
        match unsafe {
            call!(self.vendor, cuModuleGetFunction(&mut raw, self.raw.0, symbol.as_ptr()))
        } {
            Ok(()) => Ok(Entry {
                raw: Raw(raw),
                prints: self.printing.includes(name),
                attributes: KernelAttributes::default(),
                module: Arc::clone(self),
            }),
            Err(error) if error.code() == Some(NOT_FOUND) => Err(missing()),
            Err(error) => Err(error),
        }
    }

    /// Returns the address range of the variable with this symbol, if there is one.
    pub(super) fn variable(&self, symbol: &str) -> Result<Option<Range<u64>>> {
        let Ok(symbol) = CString::new(symbol) else { return Ok(None) };
        let mut start = 0;
        let mut bytes = 0;
        let module = self.raw.0;
        // SAFETY: the module is live, and all pointers are to locals.
        match unsafe {
            call!(
                self.vendor,
                cuModuleGetGlobal_v2(&mut start, &mut bytes, module, symbol.as_ptr())
            )
        } {
            Ok(()) => Ok(Some(start..start + bytes as u64)),
            Err(error) if error.code() == Some(NOT_FOUND) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        self.retired.lock().push(self.raw);
    }
}

impl Entry {
    #[inline]
    pub(super) fn of(function: &Function) -> Result<&Self> {
        function.handle().ok_or_else(|| Error::unsupported("another device's kernel"))
    }

    pub(super) fn raw(&self) -> CUfunction {
        self.raw.0
    }

    /// Whether the kernel may call `printf`.
    pub(super) fn prints(&self) -> bool {
        self.prints
    }

    /// Turns the entry into a [`Function`]. `limits` are the limits of the device. Without `sizes`, the
    /// driver is asked for the sizes of the parameters.
    pub(super) fn into_function(
        mut self,
        name: &str,
        limits: LaunchLimits,
        sizes: Option<Vec<usize>>,
    ) -> Result<Function> {
        let kernel = (self.module.vendor, self.raw.0);
        self.attributes = occupancy::attributes(kernel)?;
        let limits = occupancy::limits(kernel, limits)?;
        let sizes = if sizes.is_some() { sizes } else { self.parameter_sizes(name)? };
        Ok(Function::new(name, sizes, limits, self))
    }

    fn parameter_sizes(&self, kernel: &str) -> Result<Option<Vec<usize>>> {
        let mut sizes = Vec::new();
        loop {
            let mut offset = 0;
            let mut size = 0;
            // SAFETY: the function is live, and both pointers are to locals.
            match unsafe {
                call!(
                    self.module.vendor,
                    cuFuncGetParamInfo(self.raw.0, sizes.len(), &mut offset, &mut size)
                )
            } {
                Ok(()) => sizes.push(size),
                Err(error) if error.code() == Some(INVALID_VALUE) => return Ok(Some(sizes)),
                Err(Error::Unsupported { .. }) => break,
                Err(error) => return Err(error),
            }
        }
        tracing::warn!(kernel, "a driver before CUDA 12.4 cannot tell a kernel's parameters");
        Ok(None)
    }
}
