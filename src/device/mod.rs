//! Devices, and the streams and memory that each device owns.

pub(crate) mod allocation;
mod default;
pub(crate) mod dependents;
mod entries;
pub(crate) mod label;
mod loss;
mod memory_stats;
pub(crate) mod observe;
pub(crate) mod open;
pub(crate) mod out_of_memory;
pub(crate) mod pool;
mod reads;
mod refusing;
pub(crate) mod repeats;
pub(crate) mod state;
pub(crate) mod stream_state;
#[cfg(test)]
mod tests;
pub(crate) mod trace_log;
pub(crate) mod uses;
pub(crate) mod variables;
#[cfg(feature = "parallel")]
mod workers;

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use default::default_device;
pub use default::set_default_device;
pub use memory_stats::MemoryStats;
use out_of_memory::DroppedModules;
use pool::Pool;
use state::DeviceState;
use stream_state::{Settings, StreamState};
use tokio::sync::{Semaphore, oneshot};

use crate::backend::{Backend, Loader, Priority, QueueOptions, Reclaim, Target, Toolchain};
use crate::completion::{self, Place};
use crate::error::{Error, Result};
use crate::util::{fork, offload, threads};

/// A GPU, a CPU device, or a device of another back end.
///
/// This is a cheap handle. A device that was opened by name stays open for the life of the
/// process, and opening it again gives an equal handle.
#[derive(Clone)]
pub struct Device(Handle);

#[derive(Clone)]
enum Handle {
    /// The device is leaked, so that cloning a handle touches no reference count that threads would
    /// contend on.
    Static(&'static Inner),
    Counted(Arc<Inner>),
}

pub(crate) struct Inner {
    pub(crate) state: Arc<DeviceState>,
    pub(crate) default_stream: Arc<StreamState>,
    memory: Arc<Pool>,
    pinned: Arc<Pool>,
    pub(crate) dropped_modules: Arc<DroppedModules>,
    /// Limits how many loads of code run at once. A load may compile, so the limit is the number of
    /// cores.
    loads: Semaphore,
}

impl Deref for Handle {
    type Target = Inner;

    #[inline]
    fn deref(&self) -> &Inner {
        match self {
            Self::Static(inner) => inner,
            Self::Counted(inner) => inner,
        }
    }
}

impl Inner {
    fn new(name: String, backend: Arc<dyn Backend>) -> Result<Self> {
        // Start the standby helper threads and the reactor here, so that the device's work and
        // waits can make progress even if no further thread can be started.
        offload::start()?;
        completion::reactor().start()?;
        let state = DeviceState::new(name, Arc::clone(&backend));
        let options = QueueOptions { priority: Priority::Normal, is_default: true };
        let settings = Settings { name: Some("default".to_owned()), ..Settings::default() };
        let default_stream =
            StreamState::new(&state, settings, |progress| backend.queue(options, progress))?;
        let memory = Arc::new(Pool::device(&backend));
        let pinned = Arc::new(Pool::pinned());
        let dropped_modules = Arc::<DroppedModules>::default();
        let pool = Arc::downgrade(&memory);
        let modules = Arc::downgrade(&dropped_modules);
        state.free_spare.get_or_init(|| {
            Box::new(move |state, timeout| {
                if let Some((pool, modules)) = pool.upgrade().zip(modules.upgrade()) {
                    out_of_memory::free_device_memory(state, &pool, &modules, timeout);
                }
            })
        });
        out_of_memory::add_pinned_pool(&state, &pinned);
        let loads = Semaphore::new(threads::cores());
        Ok(Self { state, default_stream, memory, pinned, dropped_modules, loads })
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.default_stream.drain(());
        if !fork::is_child() {
            self.dropped_modules.close(&self.state);
        }
    }
}

impl Device {
    /// Creates a device that is not opened by name, such as a connection to a server. The device
    /// closes once its handles, streams and buffers are dropped and its work has ended.
    ///
    /// # Errors
    ///
    /// Whatever the back end returns when asked for its default queue, or [`Error::System`] if the
    /// crate's first threads cannot start.
    pub fn from_backend(name: impl Into<String>, backend: impl Backend) -> Result<Self> {
        Ok(Self(Handle::Counted(Arc::new(Inner::new(name.into(), Arc::new(backend))?))))
    }

    pub(crate) fn leaked(name: String, backend: Arc<dyn Backend>) -> Result<Self> {
        Ok(Self(Handle::Static(Box::leak(Box::new(Inner::new(name, backend)?)))))
    }

    pub(crate) fn inner(&self) -> &Inner {
        &self.0
    }

    /// Calls the back end. If the call runs out of memory, frees spare memory and retries. If the
    /// call reports that the device is lost, fails every waiter.
    pub(crate) fn call<T>(&self, mut call: impl FnMut(&dyn Backend) -> Result<T>) -> Result<T> {
        let state = &self.0.state;
        state.note(state.retry_on_oom(|| call(&*state.backend)))
    }

    /// Runs `load`, which loads code on this device, on a thread that may block and may compile.
    pub(crate) async fn load<T: Send + 'static>(
        &self,
        load: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _permit = self.0.loads.acquire().await;
        let device = self.clone();
        offload::LOADERS.run(move || load(&device)).await
    }

    pub(crate) fn pool(&self, is_pinned: bool) -> &Pool {
        if is_pinned { &self.0.pinned } else { &self.0.memory }
    }

    pub(crate) fn runs_on_host(&self) -> bool {
        matches!(self.loader(), Some(Loader::Closures(_)))
    }

    pub(crate) fn loader(&self) -> Option<Loader<'_>> {
        self.0.state.backend.loader()
    }

    /// The compiler of the device's language, if the device takes compiled code.
    pub(crate) fn toolchain(&self) -> Option<Arc<dyn Toolchain>> {
        match self.loader()? {
            Loader::Images(loader) => Some(loader.toolchain()),
            _ => None,
        }
    }

    pub(crate) fn backend<B: Backend>(&self) -> Option<&B> {
        (&*self.0.state.backend as &dyn Any).downcast_ref()
    }

    /// Checks that `other` is this device. `what` names the object on `other`, for the error.
    #[inline]
    pub(crate) fn check_same(&self, other: &Self, what: impl fmt::Display) -> Result<()> {
        if self == other { Ok(()) } else { Err(self.mismatch(other, &what)) }
    }

    #[cold]
    pub(crate) fn mismatch(&self, other: &Self, what: &dyn fmt::Display) -> Error {
        let what = what.to_string();
        let expected = self.to_string();
        let found = other.to_string();
        Error::DeviceMismatch { what, expected, found }
    }

    /// The target that kernels and programs are compiled to for this device.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device cannot load compiled code.
    pub fn target(&self) -> Result<Target> {
        let none = || Error::unsupported(format!("compiled code: {self} has no target"));
        self.loader().and_then(Loader::target).ok_or_else(none)
    }

    /// How much of the device's own memory is in use.
    pub fn memory_stats(&self) -> MemoryStats {
        self.0.memory.stats()
    }

    /// How much pinned host memory is in use, by pinned buffers and by copies in flight. A dropped pinned
    /// buffer counts until the work that uses it has ended.
    pub fn pinned_stats(&self) -> MemoryStats {
        self.0.pinned.pinned_stats()
    }

    /// Limits the host memory that the crate pins for this device from now on. The default limit is the
    /// machine's physical memory.
    ///
    /// At the limit, [`PinnedBuffer::zeros`](crate::PinnedBuffer::zeros) and copies to or from ordinary
    /// memory wait for the pinned memory that is on its way back: that of other copies, and of dropped
    /// buffers whose work has not ended. They fail with [`Error::OutOfMemory`] if live pinned buffers
    /// leave no room.
    pub fn set_pinned_limit(&self, bytes: usize) {
        self.0.pinned.set_pinned_limit(bytes);
    }

    /// Limits the device memory that the crate reserves from now on. The default limit is the
    /// device's capacity, which on the CPU is the machine's physical memory.
    ///
    /// While the limit is below the capacity, the sizes of new buffers are not rounded up. So a
    /// buffer is never refused if it and the live buffers together are within the limit.
    pub fn set_memory_limit(&self, bytes: usize) {
        self.0.memory.set_limit(bytes);
    }

    /// Limits how much device memory from dropped buffers is kept for reuse, to leave more for
    /// other libraries. The excess is freed on a helper thread, as soon as no work uses it.
    pub fn set_spare_limit(&self, bytes: usize) {
        self.0.memory.set_spare_limit(bytes);
    }

    /// Sets how long the device memory of a dropped buffer is kept for reuse. Memory that is not
    /// reused is freed after between one and two times `timeout`. With `None` it never expires. The
    /// default is 10 seconds, or `None` on a GPU without memory pools, where freeing stalls the
    /// device.
    pub fn set_spare_timeout(&self, timeout: Option<Duration>) {
        self.0.memory.set_spare_timeout(timeout);
    }

    /// Gives dropped buffers, pinned memory and dropped kernels back to the system, once the work
    /// queued so far has ended.
    ///
    /// On CUDA this stalls every thread's launches until running kernels end, so call it when the
    /// device is idle.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. Once started, it finishes even if the future is dropped.
    pub async fn trim(&self) -> Result<()> {
        fork::check()?;
        let device = self.clone();
        self.0.dropped_modules.collect(&self.0.state);
        let mut pending = self.0.memory.pending_uses();
        pending.extend(self.0.pinned.pending_uses());
        pending.extend(out_of_memory::ends(&self.0.state));
        let (sender, receiver) = oneshot::channel();
        let release = move || {
            drop((device.0.memory.drain_idle(), device.0.pinned.drain_idle()));
            device.0.dropped_modules.unload_idle();
            let state = &device.0.state;
            let trimmed = state.backend.reclaim().map_or(Ok(()), Reclaim::trim);
            let _ = sender.send(state.note(trimmed));
        };
        Place::after_all(pending, || offload::spawn(release));
        offload::received(receiver).await
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.inner(), other.inner())
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.inner(), state);
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.state.name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
