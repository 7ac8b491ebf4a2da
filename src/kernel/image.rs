//! Loaded images. A load stalls the whole device, so lone kernels from the same image share one.

use std::sync::{Arc, LazyLock, Weak};

use crate::backend::{Function, Opaque};
use crate::device::{Device, Inner};
use crate::error::Result;
use crate::kernel_cache;
use crate::util::load_once::LoadOnce;

/// It stays loaded for as long as one of its kernels lives.
pub(super) struct Image {
    pub(super) raw: Opaque,
    functions: LoadOnce<String, Function>,
}

/// The images that lone kernels share, by the id of the device's default stream and the hash of the
/// image. An image that cannot be shared has an empty handle.
static LIVE: LazyLock<LoadOnce<(u64, blake3::Hash), Weak<Image>>> =
    LazyLock::new(LoadOnce::default);

impl Image {
    /// `kernel` is for messages. Blocks.
    pub(super) fn load(device: &Device, kernel: &str, image: &[u8]) -> Result<Arc<Self>> {
        // An unload waits for the device, which this load does anyway.
        let Inner { state, dropped_modules, .. } = device.inner();
        dropped_modules.collect(state);
        dropped_modules.query();
        dropped_modules.unload_idle();
        let raw = device.call(|backend| backend.load_module(kernel, image))?;
        kernel_cache::count_load();
        Ok(Arc::new(Self { raw, functions: LoadOnce::default() }))
    }

    /// Loads `image` for a lone kernel, or returns an earlier load of it that is still live. Blocks.
    ///
    /// An image whose kernels can write variables is never shared. What a new kernel found in those
    /// variables would otherwise depend on whether an earlier kernel is still alive.
    pub(super) fn shared(device: &Device, kernel: &str, image: &[u8]) -> Result<Arc<Self>> {
        let key = (device.inner().default_stream.id, blake3::hash(image));
        LIVE.retain(|_, module| module.strong_count() > 0);
        let mut loaded = None;
        let load = || {
            let new = loaded.insert(Self::load(device, kernel, image)?);
            Ok(if new.has_state(device) { Weak::new() } else { Arc::downgrade(new) })
        };
        let (shared, _) = LIVE.get_or_load(key, load).map_err(|error| error.for_kernel(kernel))?;
        loaded.or_else(|| shared.upgrade()).map_or_else(|| Self::load(device, kernel, image), Ok)
    }

    fn has_state(&self, device: &Device) -> bool {
        let backend = &device.inner().state.backend;
        backend.has_variables(&self.raw)
            && backend.writable_variables(&self.raw).is_none_or(|writable| !writable.is_empty())
    }

    pub(super) fn function(&self, device: &Device, name: &str) -> Result<Function> {
        let find = || device.call(|backend| backend.function(&self.raw, name));
        Ok(self.functions.get_or_load(name.to_owned(), find)?.0)
    }
}
