//! Finding devices by name, and the toolchains of their targets. Only this file of the core names
//! a back end.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;

use super::Device;
use crate::backend::cpu::fused::Routine;
use crate::backend::cpu::workers::Workers;
use crate::backend::cpu::{self, Cpu};
use crate::backend::cuda::toolchain::CudaToolchain;
use crate::backend::cuda::{self, Gpu};
#[cfg(feature = "emulator")]
use crate::backend::emulator::{self, Emulator};
use crate::backend::fused::FusedLoop;
use crate::backend::{Backend, HostBody, Target, Toolchain};
use crate::error::{Error, Result};
use crate::fork;
use crate::load_once::LoadOnce;

const VARIABLE: &str = "GPU_FUTURES_DEVICE";

struct DeviceType {
    open: Box<dyn Fn(usize) -> Result<Arc<dyn Backend>> + Send + Sync>,
    /// Held during `open`, which may start a library that is not thread-safe.
    opening: Mutex<()>,
    opened: LoadOnce<usize, Device>,
}

impl DeviceType {
    fn new<B: Backend>(open: impl Fn(usize) -> Result<B> + Send + Sync + 'static) -> Arc<Self> {
        let open = Box::new(move |index| Ok(Arc::new(open(index)?) as Arc<dyn Backend>));
        Arc::new(Self { open, opening: Mutex::default(), opened: LoadOnce::default() })
    }

    /// A type with `count` devices, which are all alike.
    fn on_host<B: Backend>(
        title: &'static str,
        count: usize,
        open: fn() -> Result<B>,
    ) -> Arc<Self> {
        let name = canonical(title);
        Self::new(move |index| {
            if index < count {
                open()
            } else {
                Err(Error::DeviceUnavailable {
                    device: format!("{name}:{index}"),
                    reason: format!("the {title} devices are {name}:0 to {name}:{}", count - 1),
                })
            }
        })
    }

    fn device(&self, name: &str, index: usize) -> Result<Device> {
        let open = || {
            let _opening = self.opening.lock();
            let device = Device::lasting(format!("{name}:{index}"), (self.open)(index)?)?;
            note_opened(&device, true);
            Ok(device)
        };
        Ok(self.opened.get_or_load(index, open)?.0)
    }
}

/// The toolchain of a target that the crate knows. The host needs none.
pub(crate) fn toolchain(target: Target) -> Option<Arc<dyn Toolchain>> {
    match target {
        Target::Host => None,
        Target::Cuda { .. } => Some(Arc::new(CudaToolchain::new(target))),
    }
}

static TYPES: LazyLock<Mutex<BTreeMap<String, Arc<DeviceType>>>> = LazyLock::new(|| {
    let types = [
        ("cpu", DeviceType::on_host("CPU", cpu::COUNT, || Ok(Cpu::default()))),
        ("cuda", DeviceType::new(Gpu::open)),
        #[cfg(feature = "emulator")]
        ("emulator", DeviceType::on_host("emulator", emulator::COUNT, Emulator::new)),
    ];
    Mutex::new(types.map(|(name, kind)| (name.to_owned(), kind)).into())
});

fn canonical(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase();
    if name == "gpu" { "cuda".to_owned() } else { name }
}

impl Device {
    /// Opens `cuda:N` (also `gpu:N`), `cpu:N` for N in 0..8, or a device of a
    /// [registered](Self::register) type. No index means 0. Case and spaces do not matter. The
    /// feature `emulator` adds `emulator:N`, for N in 0..8.
    ///
    /// The first opening of a GPU blocks: it starts the driver, loads the built-in kernels and
    /// creates a pool of streams, so that later calls need not.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownDevice`], [`Error::DeviceUnavailable`], [`Error::LibraryMissing`] without a
    /// driver, or [`Error::System`] if the crate's first threads cannot start. It never falls back to
    /// another device. No failure is kept, so a later call tries again.
    pub fn open(name: &str) -> Result<Self> {
        fork::check()?;
        let (kind, index) = name.split_once(':').unwrap_or((name, "0"));
        let kind = canonical(kind);
        let found = TYPES.lock().get(&kind).cloned();
        match found.zip(index.trim().parse().ok()) {
            Some((found, index)) => found.device(&kind, index),
            None if kind == "emulator" && !cfg!(feature = "emulator") => {
                let reason = "gpu-futures was built without its feature `emulator`".to_owned();
                Err(Error::DeviceUnavailable { device: kind, reason })
            }
            None => Err(Error::UnknownDevice { name: name.to_owned(), known: Self::types() }),
        }
    }

    /// The device that `GPU_FUTURES_DEVICE` names if it is set, else the first usable GPU, else
    /// `cpu:0`. Skipping a GPU logs a warning through `tracing`, with the reason. The choice is made
    /// once, so that all buffers are on one device. To wait for a GPU, repeat [`open`](Self::open).
    ///
    /// # Errors
    ///
    /// Those of [`open`](Self::open) if the variable is set, and otherwise only [`Error::System`].
    pub fn best() -> Result<Self> {
        static FOUND: OnceLock<Device> = OnceLock::new();

        fork::check()?;
        if let Some(named) = named_device() {
            return Self::open(&named);
        }
        let find = || {
            let count = cuda::count().unwrap_or_else(|error| {
                if cuda::driver::hides_a_gpu(&error) {
                    tracing::warn!(%error, "passing over CUDA")
                } else {
                    tracing::info!(%error, "passing over CUDA")
                }
                0
            });
            let open = |device: String| {
                let warn = |error: &Error| tracing::warn!(device, %error, "passing over CUDA");
                Self::open(&device).inspect_err(warn).ok()
            };
            (0..count)
                .find_map(|index| open(format!("cuda:{index}")))
                .map_or_else(|| Self::open("cpu:0"), Ok)
        };
        match FOUND.get() {
            Some(device) => Ok(device.clone()),
            None => find().map(|device| FOUND.get_or_init(|| device).clone()),
        }
    }

    /// Adds a device type, so that `Device::open("name:N")` calls `open(N)`, once for each N
    /// that succeeds.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the name is taken, or is not made of ASCII letters, digits, `_`
    /// and `-`.
    pub fn register<B: Backend>(
        name: &str,
        open: impl Fn(usize) -> Result<B> + Send + Sync + 'static,
    ) -> Result<()> {
        let refuse = |why| Err(Error::invalid("device type", format!("{name:?} {why}")));
        let key = canonical(name);
        if key.is_empty() || !key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
            return refuse("must be made of ASCII letters, digits, `_` and `-`");
        }
        let mut types = TYPES.lock();
        if types.contains_key(&key) {
            return refuse("is registered already");
        }
        types.insert(key, DeviceType::new(open));
        Ok(())
    }

    /// Sets how many threads share a CPU device's built-in work: fills, copies and
    /// [`ops`](crate::ops). The default is one per core. Results do not depend on the count.
    ///
    /// On the emulator, it is how many threads share the blocks of each launch. With one, they run
    /// in order, so atomics have the same results every time.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless `count` is within `1..=1024`, and [`Error::Unsupported`] on any
    /// other device.
    pub fn set_workers(&self, count: usize) -> Result<()> {
        #[cfg(feature = "emulator")]
        if let Some(emulator) = self.backend::<Emulator>() {
            return emulator.machine.workers.set(count);
        }
        let other = || Error::unsupported(format!("a worker count: {self} is not a CPU device"));
        self.backend::<Cpu>().ok_or_else(other)?.workers.set(count)
    }

    /// Sets how many instructions each block of a kernel may execute on this emulator device, in the
    /// launches that start to run from now on. One that a warp executes together counts once. A
    /// launch that needs more fails with [`Error::Fault`]. The default is 2²⁸.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for 0, and [`Error::Unsupported`] on any other device.
    #[cfg(feature = "emulator")]
    pub fn set_instruction_budget(&self, instructions: u64) -> Result<()> {
        let other = || Error::unsupported(format!("a budget: {self} is not an emulator"));
        self.backend::<Emulator>().ok_or_else(other)?.machine.set_budget(instructions)
    }

    pub(crate) fn toolchain(&self) -> Option<Arc<dyn Toolchain>> {
        let backend = &self.inner().state.backend;
        backend.toolchain().or_else(|| toolchain(backend.target()?))
    }

    /// A loop as a CPU body, which any device that runs on the host can load.
    pub(crate) fn host_body(&self, fused: &FusedLoop) -> HostBody {
        static SHARED: LazyLock<Arc<Workers>> = LazyLock::new(Arc::default);
        let workers = self.backend::<Cpu>().map_or(&*SHARED, |cpu| &cpu.workers);
        Routine::new(fused).into_body(Arc::clone(workers))
    }

    /// The names of all device types, built-in and registered, in alphabetical order.
    pub fn types() -> Vec<String> {
        TYPES.lock().keys().cloned().collect()
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::open(name)
    }
}

static DEFAULT: Mutex<Option<Device>> = Mutex::new(None);
/// Counts the changes of `DEFAULT`, so that a thread can trust its copy without the lock.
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

/// Prefers a GPU that is open, because opening another would create a context on it.
fn implicit_default() -> Result<Device> {
    static CHOSEN: OnceLock<Device> = OnceLock::new();

    if named_device().is_some() {
        return Device::best();
    }
    let open = OPEN_GPUS.lock().iter().min_by_key(|(rank, _)| *rank).map(|(_, it)| it.clone());
    let device = open.map_or_else(Device::best, Ok)?;
    Ok(CHOSEN.get_or_init(|| device).clone())
}

fn named_device() -> Option<String> {
    let named = std::env::var_os(VARIABLE)?.to_string_lossy().into_owned();
    (!named.trim().is_empty()).then_some(named)
}

/// The open GPUs, each with its ordinal and whether its context is other than the primary one.
static OPEN_GPUS: Mutex<Vec<((usize, bool), Device)>> = Mutex::new(Vec::new());

pub(crate) fn open_gpus() -> Vec<Device> {
    OPEN_GPUS.lock().iter().map(|(_, device)| device.clone()).collect()
}

/// Makes `device` a candidate for the default device, if it is a GPU.
pub(crate) fn note_opened(device: &Device, is_primary: bool) {
    if let Some(gpu) = device.backend::<&Gpu>() {
        OPEN_GPUS.lock().push(((gpu.ordinal, !is_primary), device.clone()));
    }
}
