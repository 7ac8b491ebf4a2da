//! Loaded images. A load stalls the whole device, so lone kernels (those loaded without a `Module`)
//! share one load of the same image.

use std::sync::{Arc, LazyLock, Weak};

use crate::backend::{Function, LoadedModule, Loader, Variables};
use crate::device::{Device, Inner};
use crate::error::{Error, Result};
#[cfg(feature = "compile")]
use crate::kernel_cache;
use crate::util::fork;
use crate::util::load_once::LoadOnce;

/// An image that stays loaded for as long as one of its kernels lives.
pub(super) struct Image {
    pub(super) module: Arc<dyn LoadedModule>,
    functions: LoadOnce<String, Function>,
}

/// The id of a device's default stream, and the bytes of an image.
type Key = (u64, Arc<[u8]>);

/// The images that lone kernels share. An image that cannot be shared has an empty `Weak`.
static LIVE: LazyLock<LoadOnce<Key, Weak<Image>>> = LazyLock::new(LoadOnce::default);

impl Image {
    /// Loads `image`. `label` is the image's name in messages. This blocks the calling thread.
    pub(super) fn load(device: &Device, label: &str, image: &[u8]) -> Result<Arc<Self>> {
        let Some(Loader::Images(loader)) = device.loader() else {
            return Err(Error::unsupported("compiled code"));
        };
        // Unloading waits for the device, and so does this load. So dropped modules can be unloaded
        // here without an extra stall.
        let Inner { state, dropped_modules, .. } = device.inner();
        dropped_modules.collect(state);
        dropped_modules.query();
        dropped_modules.unload_idle();
        let module = device.call(|_| loader.load(label, image))?;
        #[cfg(feature = "compile")]
        kernel_cache::count_load();
        Ok(Arc::new(Self { module, functions: LoadOnce::default() }))
    }

    /// Loads `image` for a lone kernel, or returns an earlier load of it that is still live. This
    /// blocks the calling thread.
    ///
    /// An image whose kernels can write variables is never shared. Otherwise the values that a new
    /// kernel finds in those variables would depend on whether an earlier kernel is still alive.
    pub(super) fn shared(device: &Device, kernel: &str, image: &Arc<[u8]>) -> Result<Arc<Self>> {
        let key = (device.inner().default_stream.id, Arc::clone(image));
        forget_dropped_images();
        let mut loaded = None;
        let load = || {
            let new = loaded.insert(Self::load(device, kernel, image)?);
            Ok(if new.has_writable_variables() { Weak::new() } else { Arc::downgrade(new) })
        };
        let (shared, _) = LIVE.get_or_load(key, load).map_err(|error| error.for_kernel(kernel))?;
        loaded.or_else(|| shared.upgrade()).map_or_else(|| Self::load(device, kernel, image), Ok)
    }

    /// The image's variables, unless it is known to have none.
    pub(super) fn variables(&self) -> Option<&dyn Variables> {
        self.module.variables().filter(|variables| !variables.is_empty())
    }

    fn has_writable_variables(&self) -> bool {
        self.variables().is_some_and(|all| all.writable().is_none_or(|some| !some.is_empty()))
    }

    pub(super) fn function(&self, device: &Device, name: &str) -> Result<Function> {
        let find = || device.call(|_| self.module.function(name));
        Ok(self.functions.get_or_load(name.to_owned(), find)?.0)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the map's lock.
        if !fork::is_child() {
            forget_dropped_images();
        }
    }
}

fn forget_dropped_images() {
    LIVE.retain(|_, image| image.strong_count() > 0);
}
