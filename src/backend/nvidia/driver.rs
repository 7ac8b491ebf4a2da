//! Starting the CUDA driver, and calling it without panics.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

use super::api::Api;
use super::exit::{self, DEINITIALIZED};
use super::library::{Library, MISSING, Version};
use crate::backend::Target;
use crate::error::{Error, Result};
use crate::util::{fork, threads};

/// Calls a driver function. If the function is optional and the driver lacks it, the result is
/// [`Error::Unsupported`].
macro_rules! cu {
    ($name:ident($($arg:expr),* $(,)?)) => {
        match $crate::backend::nvidia::driver::api() {
            Ok(api) => $crate::backend::nvidia::driver::check(stringify!($name), (api.$name)($($arg),*)),
            Err(error) => Err(error),
        }
    };
}
pub(crate) use cu;

const TITLE: &str = "the CUDA driver";
const OLDEST: Version = Version { major: 12, minor: 0 };

pub(crate) const INVALID_VALUE: u32 = 1;
pub(crate) const OUT_OF_MEMORY: u32 = 2;
const STUB_LIBRARY: u32 = 34;
const NO_DEVICE: u32 = 100;
pub(crate) const NOT_FOUND: u32 = 500;
pub(crate) const INVALID_CLUSTER_SIZE: u32 = 912;

static LIBRARY: OnceLock<(Library, Version)> = OnceLock::new();
static API: OnceLock<Api> = OnceLock::new();

/// Returns the driver's library, and loads it on first use. A failure is not cached, here or in
/// [`start`], since its cause may be temporary.
fn library() -> Result<(Library, Version)> {
    match LIBRARY.get() {
        Some(loaded) => Ok(*loaded),
        None => load_library().map(|loaded| *LIBRARY.get_or_init(|| loaded)),
    }
}

fn load_library() -> Result<(Library, Version)> {
    let _delay = exit::delay()?;
    // Load libcuda.so.1 first. A toolkit's stub has that soname, so if the stub were loaded first,
    // the loader would return it for libcuda.so.1 too. But prefer libcuda.so, as cudarc does,
    // unless it is a stub.
    let files = ["libcuda.so.1", "libcuda.so", "nvcuda.dll"];
    let found = files.map(|file| Library::open(TITLE, file));
    let driver = found.iter().flatten().rev().find_map(|&library| {
        type GetVersion = unsafe extern "C" fn(*mut c_int) -> u32;
        // SAFETY: the type is that of `cuda.h`.
        let get = unsafe { library.function::<GetVersion>("cuDriverGetVersion") };
        let mut number = 0;
        // SAFETY: the pointer is to a local, and this call needs no `cuInit`.
        let code = unsafe { get.ok()?(&mut number) };
        let version = Version { major: number / 1000, minor: number % 1000 / 10 };
        (code != STUB_LIBRARY).then_some((library, version))
    });
    driver.ok_or_else(|| {
        let cause = if found.iter().any(Option::is_some) {
            "only a toolkit's stub was found".to_owned()
        } else {
            format!("none of {} could be loaded", files.join(", "))
        };
        Error::LibraryMissing {
            library: TITLE,
            reason: format!("{cause}; install NVIDIA's driver"),
        }
    })
}

#[inline]
pub(crate) fn api() -> Result<&'static Api> {
    API.get().map_or_else(load_api, Ok)
}

#[cold]
fn load_api() -> Result<&'static Api> {
    let (library, version) = library()?;
    if version < OLDEST {
        let reason = format!("it is for CUDA {version}; upgrade to CUDA {OLDEST} or later");
        return Err(Error::LibraryMissing { library: TITLE, reason });
    }
    Api::load(&library).map(|api| API.get_or_init(|| api))
}

/// Returns the CUDA release that the driver supports, if there is a driver. This does not start the
/// driver.
pub(crate) fn version() -> Option<Version> {
    library().ok().map(|(_, version)| version)
}

/// Whether the driver exports the function `name`. This is for functions newer than CUDA 12.0.
pub(crate) fn exports(name: &str) -> bool {
    // SAFETY: the function is not called.
    library().is_ok_and(|(library, _)| unsafe { library.function::<extern "C" fn()>(name) }.is_ok())
}

/// Loads and starts the driver. No other driver call may be made until this function has succeeded.
///
/// `cuInit` fails for a while after a boot, until MPS or the fabric manager has started.
pub(crate) fn start() -> Result<()> {
    static STARTED: AtomicBool = AtomicBool::new(false);

    if STARTED.load(Acquire) {
        return fork::check();
    }
    fork::watch();
    let _delay = exit::delay()?;
    // The driver starts its own threads, which must not inherit the caller's CPU affinity.
    // SAFETY: the flags must be zero.
    threads::on_all_cores(|| unsafe { cu!(cuInit(0)) })?;
    exit::run_first();
    STARTED.store(true, Release);
    Ok(())
}

/// Whether the machine seems to have a GPU, although [`start`] has failed with `error`.
pub(crate) fn gpu_seems_present(error: &Error) -> bool {
    error.code() != Some(NO_DEVICE)
        && (LIBRARY.get().is_some() || std::path::Path::new("/dev/nvidiactl").exists())
}

/// Turns the status code of a driver call into a `Result`.
#[inline]
pub(crate) fn check(call: &'static str, code: u32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error(call, code)) }
}

/// Returns the driver's own words for a status code.
pub(crate) fn error_text(api: Result<&Api>, code: u32) -> String {
    let mut text = std::ptr::null();
    if let Ok(api) = api {
        // SAFETY: the pointer is to a local, which an unknown code leaves null.
        unsafe { (api.cuGetErrorString)(code, &mut text) };
    }
    if text.is_null() {
        return "unknown error".to_owned();
    }
    // SAFETY: the driver's messages are static C strings.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

#[cold]
fn error(call: &'static str, code: u32) -> Error {
    if code == MISSING {
        return Error::unsupported(format!("{call}, which its driver lacks"));
    }
    let message = error_text(api(), code);
    // According to `cuda.h`, after these codes the process must be restarted to use CUDA again.
    if matches!(code, DEINITIALIZED | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911) {
        let message = format!("{message} (CUDA code {code}); restart the process to use it again");
        return Error::DeviceLost { code: Some(code), message };
    }
    Error::Driver { call, code, message }
}

/// A driver handle, which any thread may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Raw<T>(pub(crate) T);

// SAFETY: the driver is thread-safe, and the crate never dereferences the pointer.
unsafe impl<T> Send for Raw<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<*mut T> {}

/// The targets of the GPUs that are open.
pub(crate) static OPEN: Mutex<Vec<Target>> = Mutex::new(Vec::new());

pub(crate) fn is_open(target: Target) -> bool {
    OPEN.lock().contains(&target)
}

/// The number in a name such as `sm_90`.
pub(crate) fn architecture(target: Target) -> u32 {
    match target {
        Target::Cuda { major, minor } => major.saturating_mul(10).saturating_add(minor),
        Target::Host | Target::Hip { .. } => 0,
    }
}
