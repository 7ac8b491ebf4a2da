//! Frees spare memory and dropped modules when a call to the back end runs out of memory.

use std::any::Any;
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::pool::{Block, Pool};
use super::state::DeviceState;
use super::stream_state::StreamState;
use crate::backend::{Opaque, Reclaim};
use crate::completion::Place;
use crate::util::offload;

/// A device's dropped modules that are not unloaded yet, in batches. Each batch lists the work that
/// was queued before it was collected, which may still use its modules.
#[derive(Default)]
pub(crate) struct DroppedModules(Mutex<Vec<(Vec<Place>, Opaque)>>);

impl DroppedModules {
    /// Takes from the back end the modules that were dropped since the last call. Returns whether
    /// any modules are waiting to be unloaded.
    pub(crate) fn collect(&self, device: &DeviceState) -> bool {
        let dropped = device.backend.reclaim().and_then(Reclaim::take_dropped_modules);
        let batch = dropped.map(|modules| (ends(device), modules));
        let mut batches = self.0.lock();
        batches.extend(batch);
        !batches.is_empty()
    }

    /// Queries the device for the progress of the work that may still use the modules. This may
    /// block the calling thread.
    pub(crate) fn query(&self) {
        let places = Vec::from_iter(self.0.lock().iter().flat_map(|(places, _)| places.clone()));
        places.iter().for_each(|place| _ = place.query());
    }

    /// Unloads all of the modules on a helper thread, once the device's work so far has passed.
    pub(super) fn close(&self, device: &DeviceState) {
        if self.collect(device) {
            let batches = std::mem::take(&mut *self.0.lock());
            Place::after_all(ends(device), || offload::spawn(|| drop(batches)));
        }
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

/// Frees spare device memory and dropped modules. This blocks for up to `timeout` while work still
/// uses them.
pub(super) fn free_device_memory(
    device: &DeviceState,
    pool: &Pool,
    modules: &DroppedModules,
    timeout: Duration,
) {
    let now = Instant::now();
    let stalls_to_free = device.backend.reclaim().is_some_and(Reclaim::stalls_to_free);
    let has_modules = modules.collect(device);
    let idle_timeout = if has_modules || pool.has_spare() { timeout } else { Duration::ZERO };
    let may_stall = (has_modules || stalls_to_free) && is_idle_by(device, now + idle_timeout);
    if may_stall {
        modules.unload_idle();
    }
    if may_stall || !stalls_to_free {
        passes_by(pool.pending_uses(), now + timeout);
        Block::free_all(pool.drain_idle(), &*device.backend);
    }
}

/// Every device with its pinned pool. The list is global because the system's limit on pinned
/// memory applies to all GPUs together.
static PINNED_POOLS: Mutex<Vec<(Weak<DeviceState>, Weak<Pool>)>> = Mutex::new(Vec::new());

pub(super) fn add_pinned_pool(device: &Arc<DeviceState>, pool: &Arc<Pool>) {
    let mut pools = PINNED_POOLS.lock();
    pools.retain(|(_, pool)| pool.strong_count() > 0);
    pools.push((Arc::downgrade(device), Arc::downgrade(pool)));
}

/// Frees the spare pinned memory of all devices with the same type of back end as `device`. This
/// blocks for up to `timeout` until those devices are idle, and otherwise frees nothing.
pub(crate) fn free_pinned_memory(device: &DeviceState, timeout: Duration) {
    let backend_type = |device: &DeviceState| (&*device.backend as &dyn Any).type_id();
    let known = PINNED_POOLS.lock().clone();
    let deadline = Instant::now() + timeout;
    let live = known.iter().filter_map(|(owner, pool)| owner.upgrade().zip(pool.upgrade()));
    let alike =
        Vec::from_iter(live.filter(|(owner, _)| backend_type(owner) == backend_type(device)));
    if alike.iter().any(|(_, pool)| pool.has_spare())
        && alike.iter().all(|(owner, _)| is_idle_by(owner, deadline))
    {
        alike.iter().for_each(|(_, pool)| drop(pool.drain_idle()));
    }
}

/// Blocks until the device is idle or `deadline` is reached, and returns whether it is idle. Only
/// then may the caller make a call that synchronizes with the device, since a held stream might be
/// waiting for the caller.
fn is_idle_by(device: &DeviceState, deadline: Instant) -> bool {
    // The caller may be in the middle of a submission that has put its stream on hold. `ends`
    // covers only finished submissions, so holds need a check of their own.
    passes_by(ends(device), deadline) && !StreamState::all(device).iter().any(|it| it.is_held())
}

/// Blocks until all `places` have passed or `deadline` is reached, and returns whether they passed.
/// The reactor makes the queries, because a query can wake tasks and the caller may hold a submit
/// lock.
fn passes_by(places: Vec<Place>, deadline: Instant) -> bool {
    let (sender, receiver) = mpsc::channel();
    Place::after_all(places, move || _ = sender.send(()));
    receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok()
}
