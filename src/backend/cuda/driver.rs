//! Starting the CUDA driver, and calling it without panics or side effects on the thread.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::{CUcontext, CUevent, CUfunction, CUstreamCaptureMode};

use super::library::Library;
use crate::error::{Error, Result};

/// Calls a driver function. Each one that is called this way is listed in `REQUIRED`.
macro_rules! cu {
    ($name:ident($($arg:expr),* $(,)?)) => {
        $crate::backend::cuda::driver::check(
            stringify!($name),
            ::cudarc::driver::sys::$name($($arg),*) as u32,
        )
    };
}
pub(crate) use cu;

const REQUIRED: &str = "cuCtxGetCurrent cuCtxGetStreamPriorityRange cuCtxSetCurrent cuDeviceGet \
    cuDeviceGetAttribute cuDeviceGetCount cuDeviceGetMemPool cuDevicePrimaryCtxRetain \
    cuDeviceTotalMem_v2 cuDriverGetVersion cuEventCreate cuEventDestroy_v2 cuEventQuery \
    cuEventRecord cuFuncGetAttribute cuFuncSetAttribute cuGraphDestroy cuGraphExecDestroy \
    cuGraphInstantiateWithFlags cuGraphLaunch cuInit cuIpcGetEventHandle cuIpcOpenEventHandle \
    cuLaunchKernel cuMemAllocAsync cuMemFreeAsync cuMemFreeHost cuMemHostAlloc cuMemPoolTrimTo \
    cuMemcpyDtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync_v2 cuModuleGetFunction \
    cuModuleLoadDataEx cuModuleUnload cuStreamAddCallback cuStreamBeginCapture_v2 \
    cuStreamCreateWithPriority cuStreamDestroy_v2 cuStreamEndCapture cuStreamIsCapturing \
    cuStreamQuery cuStreamSynchronize cuStreamWaitEvent cuStreamWaitValue32_v2 \
    cuThreadExchangeStreamCaptureMode";

const OLDEST_VERSION: i32 = 12_000;

pub(super) const INVALID_VALUE: u32 = 1;
pub(super) const OUT_OF_MEMORY: u32 = 2;
const DEINITIALIZED: u32 = 4;
pub(super) const NOT_FOUND: u32 = 500;
const NOT_READY: u32 = 600;

/// Set at exit, when the driver may already be tearing itself down.
static EXITING: AtomicBool = AtomicBool::new(false);

type ElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> u32;
type ParamInfo = unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> u32;
type ErrorString = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;

/// The functions whose cudarc bindings come and go with its version features.
pub(crate) struct Driver {
    pub(super) elapsed_time: ElapsedTime,
    /// Drivers before CUDA 12.4 lack it.
    pub(super) param_info: Option<ParamInfo>,
    /// Takes a number, since a new driver has codes that an old binding's enum does not.
    error_string: ErrorString,
}

static SYMBOLS: LazyLock<Result<Driver>> = LazyLock::new(|| {
    // The same files in the same order as cudarc tries them, so that both find the same one.
    let files = ["libcuda.so", "libcuda.so.1", "nvcuda.dll"];
    let library = Library::open("the CUDA driver", &files, "install NVIDIA's driver")?;
    for name in REQUIRED.split_whitespace() {
        // SAFETY: the function is never called through this type.
        unsafe { library.function::<unsafe extern "C" fn()>(name) }?;
    }
    // SAFETY: the type is that of `cuda.h`.
    let newer = unsafe { library.function("cuEventElapsedTime_v2") };
    Ok(Driver {
        // SAFETY: as above.
        elapsed_time: newer.or_else(|_| unsafe { library.function("cuEventElapsedTime") })?,
        // SAFETY: as above.
        param_info: unsafe { library.function("cuFuncGetParamInfo") }.ok(),
        // SAFETY: as above.
        error_string: unsafe { library.function("cuGetErrorString") }?,
    })
});

/// Loads and starts the driver. No other driver call may come before it has succeeded.
pub(crate) fn driver() -> Result<&'static Driver> {
    static STARTED: LazyLock<Result<()>> = LazyLock::new(start);
    STARTED.clone()?;
    SYMBOLS.as_ref().map_err(Clone::clone)
}

fn start() -> Result<()> {
    extern "C" fn at_exit() {
        EXITING.store(true, Relaxed);
        super::hold::release_all();
    }

    SYMBOLS.as_ref().map_err(Clone::clone)?;
    let mut version = 0;
    // SAFETY: the symbol exists, and the pointer is to a local.
    unsafe { cu!(cuDriverGetVersion(&mut version)) }?;
    if version < OLDEST_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Error::LibraryMissing {
            library: "the CUDA driver",
            reason: format!("it is for CUDA {major}.{minor}; upgrade to CUDA 12.0 or later"),
        });
    }
    // SAFETY: the symbol exists, and the flags must be zero.
    unsafe { cu!(cuInit(0)) }?;
    // SAFETY: the handler does not unwind. Added after the driver's own, it runs before them.
    unsafe { libc::atexit(at_exit) };
    Ok(())
}

/// Turns a driver's code into a result.
#[inline]
pub(crate) fn check(call: &'static str, code: u32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error(call, code)) }
}

/// Like [`check`], for a query: "not ready" is an answer.
pub(super) fn check_query(call: &'static str, code: u32) -> Result<bool> {
    if code == NOT_READY { Ok(false) } else { check(call, code).map(|()| true) }
}

#[cold]
fn error(call: &'static str, code: u32) -> Error {
    let mut text = std::ptr::null();
    if let Ok(driver) = &*SYMBOLS {
        // SAFETY: the pointer is to a local, which an unknown code leaves null.
        unsafe { (driver.error_string)(code, &mut text) };
    }
    let message = match text.is_null() {
        true => "unknown error".to_owned(),
        // SAFETY: the driver's messages are static C strings.
        false => unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned(),
    };
    // `cuda.h` says of these codes that the process must be restarted to use CUDA again.
    if matches!(code, DEINITIALIZED | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911) {
        let message = format!("{message} (CUDA code {code}); restart the process to use it again");
        return Error::DeviceLost { code: Some(code), message };
    }
    Error::Driver { call, code, message }
}

/// A handle of the driver's, which any thread may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Raw<T>(pub(crate) T);

// SAFETY: the driver is thread-safe, and the pointer is never read on our side.
unsafe impl<T> Send for Raw<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<*mut T> {}

/// A live context of a started driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Context(Raw<CUcontext>);

impl Context {
    /// # Safety
    ///
    /// [`driver`] has succeeded, and `raw` outlives every copy of the result.
    pub(crate) unsafe fn new(raw: CUcontext) -> Self {
        Self(Raw(raw))
    }

    /// Makes this context current, and relaxes the thread's capture mode so that our calls cannot
    /// ruin another thread's graph capture. The guard undoes both.
    pub(crate) fn enter(self) -> Result<Entered> {
        if EXITING.load(Relaxed) {
            let message = "the process is exiting".to_owned();
            return Err(Error::DeviceLost { code: Some(DEINITIALIZED), message });
        }
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        let mut entered = Entered { mode, previous: null_mut(), not_send: PhantomData };
        let mut current = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuCtxGetCurrent(&mut current)) }?;
        if current != self.0.0 {
            // SAFETY: the context is live.
            unsafe { cu!(cuCtxSetCurrent(self.0.0)) }?;
            entered.previous = current;
        }
        Ok(entered)
    }

    /// Runs the driver calls of a destructor, which has nobody to report to.
    pub(crate) fn clean_up(self, release: impl FnOnce() -> Result<()>) {
        if let Err(error @ Error::Driver { .. }) = self.enter().and_then(|_entered| release()) {
            tracing::warn!(%error, "cannot release a driver resource");
        }
    }
}

pub(crate) struct Entered {
    mode: CUstreamCaptureMode,
    /// Null if there is nothing to go back to. A thread that had no context keeps ours.
    previous: CUcontext,
    not_send: PhantomData<*mut ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if !self.previous.is_null() {
            // SAFETY: it was this thread's context a moment ago.
            let _ = unsafe { cu!(cuCtxSetCurrent(self.previous)) };
        }
        // SAFETY: the pointer is to a field.
        let _ = unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut self.mode)) };
    }
}
