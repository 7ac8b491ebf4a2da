//! The device that is current where no scope, guard or setter has chosen one.

use std::cell::RefCell;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

use super::Device;
use super::open::{OPEN_GPUS, named_device};
use crate::error::Result;
use crate::util::fork;

static DEFAULT: Mutex<Option<Device>> = Mutex::new(None);
/// Counts the changes of `DEFAULT`, so that a thread can validate its cached copy without the lock.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Makes `device` the current device wherever no scope, guard or setter says otherwise.
///
/// Without this call, the default is chosen when it is first needed. It is the device that
/// `GPU_FUTURES_DEVICE` names, else the open GPU with the lowest index, else [`Device::best`].
pub fn set_default_device(device: &Device) {
    let replaced = DEFAULT.lock().replace(device.clone());
    GENERATION.fetch_add(1, Release);
    drop(replaced);
}

pub(crate) fn default_device() -> Result<Device> {
    thread_local!(static SEEN: RefCell<Option<(u64, Device)>> = const { RefCell::new(None) });

    fork::check()?;
    let generation = GENERATION.load(Acquire);
    let seen = SEEN.try_with(|seen| seen.borrow().clone().filter(|seen| seen.0 == generation));
    if let Ok(Some((_, device))) = seen {
        return Ok(device);
    }
    let chosen = DEFAULT.lock().clone();
    let device = chosen.map_or_else(implicit_default, Ok)?;
    let _ = SEEN.try_with(|seen| seen.replace(Some((generation, device.clone()))));
    Ok(device)
}

/// Chooses the default device when the user has set none. A GPU that is already open is preferred,
/// because opening another GPU would create a context on it.
fn implicit_default() -> Result<Device> {
    static CHOSEN: OnceLock<Device> = OnceLock::new();

    if named_device().is_some() {
        return Device::best();
    }
    let open = OPEN_GPUS.lock().iter().min_by_key(|(rank, _)| *rank).map(|(_, it)| it.clone());
    let device = open.map_or_else(Device::best, Ok)?;
    Ok(CHOSEN.get_or_init(|| device).clone())
}
