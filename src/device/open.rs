//! Opening devices by name.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;

use super::Device;
use crate::backend::cpu::{self, Cpu};
#[cfg(feature = "emulator")]
use crate::backend::emulator::{self, Emulator};
use crate::backend::gpu::Gpu;
use crate::backend::nvidia::driver;
use crate::backend::{Backend, gpu};
#[cfg(feature = "hip")]
use crate::backend::{amd, gpu::hip::HipGpu};
use crate::error::{Error, Result};
#[cfg(feature = "hip")]
use crate::kernel_cache;
use crate::util::fork;
use crate::util::load_once::LoadOnce;

const VARIABLE: &str = "GPU_FUTURES_DEVICE";

struct DeviceType {
    open: Box<dyn Fn(usize) -> Result<Arc<dyn Backend>> + Send + Sync>,
    /// This lock is held during `open`, which may initialize a library that is not thread-safe.
    opening: Mutex<()>,
    opened: LoadOnce<usize, Device>,
}

impl DeviceType {
    fn new<B: Backend>(open: impl Fn(usize) -> Result<B> + Send + Sync + 'static) -> Arc<Self> {
        let open = Box::new(move |index| Ok(Arc::new(open(index)?) as Arc<dyn Backend>));
        Arc::new(Self { open, opening: Mutex::default(), opened: LoadOnce::default() })
    }

    /// Creates a device type with `count` identical devices.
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
            let device = Device::leaked(format!("{name}:{index}"), (self.open)(index)?)?;
            note_opened(&device, true);
            Ok(device)
        };
        Ok(self.opened.get_or_load(index, open)?.0)
    }
}

static TYPES: LazyLock<Mutex<BTreeMap<String, Arc<DeviceType>>>> = LazyLock::new(|| {
    let types = [
        ("cpu", DeviceType::on_host("CPU", cpu::COUNT, || Ok(Cpu::default()))),
        ("cuda", DeviceType::new(Gpu::open)),
        #[cfg(feature = "hip")]
        ("hip", DeviceType::new(|index| HipGpu::open(index, kernel_cache::images_blocking))),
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
    /// [registered](Self::register) type. The index defaults to 0. Case, and spaces around the type
    /// or the index, are ignored. The feature `emulator` adds `emulator:N`, for N in 0..8, and the feature
    /// `hip` adds `hip:N`.
    ///
    /// The first call for a GPU blocks. It starts the driver, loads the built-in kernels and
    /// creates a pool of streams, so that later calls do not have to.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownDevice`], [`Error::DeviceUnavailable`], [`Error::LibraryMissing`] without a
    /// driver, or [`Error::System`] if the crate's first threads cannot start. This function never
    /// falls back to another device. Failures are not cached, so a later call tries again.
    pub fn open(name: &str) -> Result<Self> {
        fork::check()?;
        let (kind, index) = name.split_once(':').unwrap_or((name, "0"));
        let kind = canonical(kind);
        let found = TYPES.lock().get(&kind).cloned();
        match found.zip(index.trim().parse().ok()) {
            Some((found, index)) => found.device(&kind, index),
            None if ["emulator", "hip"].contains(&&*kind) && !Self::types().contains(&kind) => {
                let reason = format!("gpu-futures was built without its feature `{kind}`");
                Err(Error::DeviceUnavailable { device: kind, reason })
            }
            None => Err(Error::UnknownDevice { name: name.to_owned(), known: Self::types() }),
        }
    }

    /// Returns the device that `GPU_FUTURES_DEVICE` names if it is set, else the first usable GPU
    /// with NVIDIA's before AMD's, else `cpu:0`. Skipping a GPU logs a warning through `tracing`, with
    /// the reason. The choice is made only once, so that all buffers are on one device. To wait for a
    /// GPU to become usable, retry [`open`](Self::open) instead.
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
            let open = |device: String| {
                let warn = |error: &Error| {
                    let api = if device.starts_with("hip") { "HIP" } else { "CUDA" };
                    tracing::warn!(device, %error, "passing over {api}");
                };
                Self::open(&device).inspect_err(warn).ok()
            };
            cuda_gpus()
                .find_map(open)
                .or_else(|| hip_gpus().find_map(open))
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

fn cuda_gpus() -> impl Iterator<Item = String> {
    let count = gpu::count().unwrap_or_else(|error| {
        if driver::gpu_seems_present(&error) {
            tracing::warn!(%error, "passing over CUDA")
        } else {
            tracing::info!(%error, "passing over CUDA")
        }
        0
    });
    (0..count).map(|index| format!("cuda:{index}"))
}

fn hip_gpus() -> impl Iterator<Item = String> {
    #[cfg(feature = "hip")]
    let count = amd::runtime::count()
        .inspect_err(|error| tracing::info!(%error, "passing over HIP"))
        .unwrap_or(0);
    #[cfg(not(feature = "hip"))]
    let count = 0;
    (0..count).map(|index| format!("hip:{index}"))
}

pub(super) fn named_device() -> Option<String> {
    let named = std::env::var_os(VARIABLE)?.to_string_lossy().into_owned();
    (!named.trim().is_empty()).then_some(named)
}

/// The open GPUs. The key of each is its ordinal, and a flag that is true unless it has a primary
/// context of CUDA. The GPU with the lowest key is preferred as the default device.
pub(super) static OPEN_GPUS: Mutex<Vec<((usize, bool), Device)>> = Mutex::new(Vec::new());

pub(crate) fn open_gpus() -> Vec<Device> {
    OPEN_GPUS.lock().iter().map(|(_, device)| device.clone()).collect()
}

/// Makes `device` a candidate for the default device, if it is a GPU.
pub(crate) fn note_opened(device: &Device, is_primary: bool) {
    if let Some(gpu) = device.backend::<&Gpu>() {
        OPEN_GPUS.lock().push(((gpu.ordinal, !is_primary), device.clone()));
    }
    #[cfg(feature = "hip")]
    if let Some(HipGpu(gpu)) = device.backend() {
        OPEN_GPUS.lock().push(((gpu.ordinal, true), device.clone()));
    }
}
