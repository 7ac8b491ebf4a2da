//! How a device gets its kernels.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Function, HostBody, Target, Toolchain};
use crate::error::Result;

/// The form of code that a device accepts, together with the loader for that form.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Loader<'a> {
    /// The device runs compiled code, such as PTX.
    Images(&'a dyn ImageLoader),
    /// The device runs the kernels' CPU bodies.
    ///
    /// The memory from [`Queue::alloc`](super::Queue::alloc) must then be initialized host memory
    /// that nothing else uses, and the queues must be able to copy to and from any host memory.
    Closures(&'a dyn ClosureLoader),
    /// The device's kernels are already loaded, in this module, and the device accepts no other
    /// code.
    Preloaded(&'a dyn LoadedModule),
}

/// A device that runs compiled code.
pub trait ImageLoader {
    /// Returns what [`Device::target`](crate::Device::target) reports. This is `None` if the crate
    /// does not know the device's language.
    fn target(&self) -> Option<Target>;

    /// Returns the compiler of the device's language. [`cuda::toolchain`](crate::cuda::toolchain)
    /// returns the compiler for CUDA C.
    fn toolchain(&self) -> Arc<dyn Toolchain>;

    /// Loads an image with all of its kernels. `label` names the image in messages. This is called
    /// on a thread that may block.
    fn load(&self, label: &str, image: &[u8]) -> Result<Arc<dyn LoadedModule>>;
}

/// A device that runs CPU bodies.
pub trait ClosureLoader {
    /// Makes a body ready to launch. This may be called on a tokio worker, and must not block.
    fn function(&self, name: &str, body: &HostBody) -> Result<Function>;
}

/// Code that a device has loaded. The crate may drop it while launches of its kernels are queued.
pub trait LoadedModule: Send + Sync {
    /// Returns the kernel with this name. This may be called on a tokio worker, so slow work
    /// belongs in [`ImageLoader::load`].
    fn function(&self, name: &str) -> Result<Function>;

    /// Offers access to the module's variables. With `None`,
    /// [`Module::variable`](crate::Module::variable) returns an error.
    fn variables(&self) -> Option<&dyn Variables> {
        None
    }
}

/// The variables of a [`LoadedModule`]. They must be device memory that the queues can copy to and
/// from while the module lives, and that only the module's kernels touch.
pub trait Variables {
    /// Whether the module is known to have no variables. Otherwise the crate orders the module's
    /// launches against the copies to and from its variables.
    fn is_empty(&self) -> bool;

    /// Returns the start address of each variable that kernels can write, or `None` if those
    /// variables are not known. After a failed launch, reading one of the listed variables fails.
    /// With `None`, reading any variable then fails. This is called on a thread that may block.
    fn writable(&self) -> Option<Vec<u64>>;

    /// Returns the address range of the variable with this name. This must not wait for the device.
    fn find(&self, name: &str) -> Result<Range<u64>>;
}

impl Loader<'_> {
    /// What [`Device::target`](crate::Device::target) reports for a device with this loader.
    pub fn target(self) -> Option<Target> {
        match self {
            Self::Images(loader) => loader.target(),
            Self::Closures(_) => Some(Target::Host),
            Self::Preloaded(_) => None,
        }
    }
}

impl fmt::Debug for Loader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Images(_) => "Images",
            Self::Closures(_) => "Closures",
            Self::Preloaded(_) => "Preloaded",
        })
    }
}
