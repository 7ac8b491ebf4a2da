//! Giving back what a device only keeps for reuse, when a call of its back end runs out of memory.

use std::any::{Any, TypeId};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

use super::pool::Pool;
use super::state::DeviceState;
use super::stream_state::StreamState;
use crate::backend::Opaque;
use crate::completion::Place;

/// A device's modules that have been dropped, each batch with the work that was queued before that.
#[derive(Default)]
pub(crate) struct DroppedModules(Mutex<Vec<(Vec<Place>, Opaque)>>);

impl DroppedModules {
    /// Takes over the modules that have been dropped since the last call. Returns whether any wait to
    /// be unloaded.
    pub(crate) fn collect(&self, device: &DeviceState) -> bool {
        let batch = device.backend.take_dropped_modules().map(|modules| (ends(device), modules));
        let mut batches = self.0.lock();
        batches.extend(batch);
        !batches.is_empty()
    }

    /// Asks the device how far it has got with the work that the modules wait for. Blocks.
    pub(crate) fn query(&self) {
        let places = Vec::from_iter(self.0.lock().iter().flat_map(|(places, _)| places.clone()));
        places.iter().for_each(|place| _ = place.query());
    }

    /// Unloads the modules whose work has passed. On CUDA this waits for the device.
    pub(crate) fn unload_idle(&self) {
        let is_idle = |(places, _): &mut (Vec<Place>, _)| places.iter().all(Place::has_passed);
        let idle = Vec::from_iter(self.0.lock().extract_if(.., is_idle));
        drop(idle);
    }
}

/// The end of the work that is queued on each of the device's streams.
pub(super) fn ends(device: &DeviceState) -> Vec<Place> {
    StreamState::all(device).iter().map(|stream| stream.last()).collect()
}

/// Frees spare device memory and dropped modules. It blocks for up to `patience` while work uses them.
pub(super) fn free_device_memory(
    device: &DeviceState,
    pool: &Pool,
    modules: &DroppedModules,
    patience: Duration,
) {
    // An unload waits for every stream, and a held one might be waiting for this thread.
    if modules.collect(device) && passes_within(ends(device), patience) {
        modules.unload_idle();
    } else {
        passes_within(pool.pending_uses(), patience);
    }
    device.backend.free_spare(pool.drain_idle().into_iter().map(|block| block.memory).collect());
}

/// The pinned pool of each device, with the type of its back end. A system's cap on pinned memory is
/// for all GPUs together.
static PINNED_POOLS: Mutex<Vec<(TypeId, Weak<Pool>)>> = Mutex::new(Vec::new());

fn backend_type(device: &DeviceState) -> TypeId {
    (&*device.backend as &dyn Any).type_id()
}

pub(super) fn add_pinned_pool(device: &DeviceState, pool: &Arc<Pool>) {
    let mut pools = PINNED_POOLS.lock();
    pools.retain(|(_, pool)| pool.strong_count() > 0);
    pools.push((backend_type(device), Arc::downgrade(pool)));
}

/// Frees the spare pinned memory of all devices like `device`. It blocks for up to `patience` while
/// work uses that memory, and on CUDA it then stalls the device.
pub(crate) fn free_pinned_memory(device: &DeviceState, patience: Duration) {
    let known = PINNED_POOLS.lock().clone();
    let alike = known.iter().filter(|(kind, _)| *kind == backend_type(device));
    let pools = Vec::from_iter(alike.filter_map(|(_, pool)| pool.upgrade()));
    passes_within(pools.iter().flat_map(|pool| pool.pending_uses()).collect(), patience);
    pools.iter().for_each(|pool| drop(pool.drain_idle()));
}

/// Leaves the queries to the reactor, since they wake tasks and the caller may hold a submit lock.
fn passes_within(places: Vec<Place>, patience: Duration) -> bool {
    let (sender, receiver) = mpsc::channel();
    Place::after_all(places, move || _ = sender.send(()));
    receiver.recv_timeout(patience).is_ok()
}
