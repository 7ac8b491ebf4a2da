//! The GPU code that is loaded. Loading stalls the whole device, so identical kernels share it.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;

use super::cache;
use crate::backend::{Code, Function};
use crate::device::Device;
use crate::error::Result;

/// Keeps a function findable. It is locked during the load, for which others so wait.
pub(super) type Lease = Arc<Slot>;
type Slot = Mutex<Option<Function>>;

/// A device's default state, an entry point and an image.
type Identity = (u64, String, blake3::Hash);

/// Loads `image`, unless a lease on it is still held. Blocks.
pub(super) fn load(device: &Device, name: &str, image: &[u8]) -> Result<(Function, Lease)> {
    static LIVE: LazyLock<Mutex<HashMap<Identity, Weak<Slot>>>> = LazyLock::new(Mutex::default);

    let inner = device.inner();
    let identity = (inner.default_stream.id, name.to_owned(), blake3::hash(image));
    let mut live = LIVE.lock();
    let lease = live.get(&identity).and_then(Weak::upgrade).unwrap_or_else(|| {
        let lease = Lease::default();
        live.retain(|_, slot| slot.strong_count() > 0);
        live.insert(identity, Arc::downgrade(&lease));
        lease
    });
    drop(live);

    let function = match &mut *lease.lock() {
        Some(function) => function.clone(),
        vacant => {
            let function = inner.state.note(inner.state.backend.load(name, Code::Cuda(image)))?;
            cache::count_load();
            vacant.insert(function).clone()
        }
    };
    Ok((function, lease))
}
