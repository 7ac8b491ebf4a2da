//! HIP's runtime, behind the table of CUDA's driver functions that the GPU back end calls.
//!
//! Most functions differ only in their names. A context is a device here, and its handle is the device's
//! number plus one.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::without_provenance_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::{CUcontext, CUdeviceptr, CUfunction, CUjit_option, CUmodule, CUstream};

use super::api::*;
use super::search;
use crate::backend::Target;
use crate::backend::nvidia::api::Api;
use crate::backend::nvidia::driver::error_text;
use crate::backend::nvidia::exit;
use crate::backend::nvidia::library::MISSING;
use crate::error::{Error, Result};
use crate::util::{fork, threads};

const TITLE: &str = "the HIP runtime";
const FILES: [&str; 3] = ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"];

static LOADED: OnceLock<(Hip, Api)> = OnceLock::new();

/// Loads the library on first use. A failure is not cached, since its cause may be temporary.
fn load() -> Result<&'static (Hip, Api)> {
    if let Some(loaded) = LOADED.get() {
        return Ok(loaded);
    }
    let hip = Hip::load(&search::open(TITLE, &FILES)?).map_err(|_| Error::LibraryMissing {
        library: TITLE,
        reason: "it lacks functions that HIP 6.0 has; upgrade to ROCm 6 or later".to_owned(),
    })?;
    let api = as_cuda(&hip);
    Ok(LOADED.get_or_init(|| (hip, api)))
}

#[inline]
pub(crate) fn api() -> Result<&'static Api> {
    load().map(|(_, api)| api)
}

/// Calls one of HIP's own functions, and checks its status.
macro_rules! hip {
    ($name:ident($($arg:expr),*)) => {
        check(stringify!($name), (load()?.0.$name)($($arg),*))
    };
}

/// Starts the runtime, and returns the number of GPUs.
pub(crate) fn count() -> Result<usize> {
    fork::check()?;
    fork::watch();
    let _delay = exit::delay()?;
    let mut count = 0;
    // The runtime starts its own threads, which must not inherit the caller's CPU affinity.
    // SAFETY: the flags must be zero.
    match threads::on_all_cores(|| unsafe { hip!(hipInit(0)) }) {
        Err(error) if error.code() == Some(hipErrorNoDevice) => return Ok(0),
        started => started?,
    }
    // SAFETY: the pointer is to a local.
    unsafe { hip!(hipGetDeviceCount(&mut count)) }.map(|()| count as usize)
}

/// Returns the architecture of a device, and the number of lanes in its waves.
pub(crate) fn describe(device: c_int) -> Result<(Target, u32)> {
    let (mut properties, mut lanes) = (Properties::ZERO, 0);
    // SAFETY: the pointer is to a local.
    unsafe { hip!(hipGetDevicePropertiesR0600(&mut properties, device)) }?;
    // SAFETY: as above.
    unsafe { hip!(hipDeviceGetAttribute(&mut lanes, hipDeviceAttributeWarpSize, device)) }?;
    let name = CStr::from_bytes_until_nul(&properties.architecture).unwrap_or_default();
    Ok((name.to_string_lossy().parse()?, lanes as u32))
}

/// Returns the handle that stands for a device's context.
pub(crate) fn context_of(device: c_int) -> CUcontext {
    without_provenance_mut(device as usize + 1)
}

/// # Safety
///
/// `stream` is live.
pub(crate) unsafe fn device_of(stream: CUstream) -> Result<c_int> {
    exit::check()?;
    let mut device = 0;
    // SAFETY: the stream is live, and the pointer is to a local.
    unsafe { hip!(hipStreamGetDevice(stream, &mut device)) }.map(|()| device)
}

/// Turns the status of a call into a `Result`. `call` is a name in either table.
#[inline]
pub(crate) fn check(call: &'static str, code: u32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error(call, code)) }
}

#[cold]
fn error(call: &'static str, code: u32) -> Error {
    if code == MISSING {
        return Error::unsupported(format!("{call} on HIP"));
    }
    let message = error_text(api(), code);
    let sticky = [
        hipErrorDeinitialized,
        hipErrorIllegalAddress,
        hipErrorLaunchTimeOut,
        hipErrorAssert,
        hipErrorLaunchFailure,
    ];
    if sticky.contains(&code) {
        let message =
            format!("{message} (HIP code {code}); restart the process to use any AMD GPU again");
        return Error::DeviceLost { code: Some(code), message };
    }
    let call = NAMES.iter().find(|(cuda, _)| *cuda == call).map_or(call, |(_, hip)| hip);
    Error::Driver { call, code, message }
}

/// Defines the table. A row with `by` names the adapter that calls HIP's function.
macro_rules! table {
    ($($cuda:ident = $hip:ident $(by $adapter:ident)?;)*) => {
        /// The function of HIP that stands for each function of CUDA.
        const NAMES: &[(&str, &str)] = &[$((stringify!($cuda), stringify!($hip))),*];

        fn as_cuda(hip: &Hip) -> Api {
            Api { $($cuda: table!(@ hip.$hip $(, $adapter)?),)* ..Api::ABSENT }
        }
    };
    (@ $direct:expr) => { $direct };
    (@ $direct:expr, $adapter:ident) => { $adapter };
}

table! {
    cuCtxGetCurrent = hipGetDevice by get_context;
    cuCtxGetStreamPriorityRange = hipDeviceGetStreamPriorityRange;
    cuCtxSetCurrent = hipSetDevice by set_context;
    cuDeviceGet = hipDeviceGet;
    cuDeviceGetAttribute = hipDeviceGetAttribute by get_attribute;
    cuDeviceTotalMem_v2 = hipDeviceTotalMem;
    cuEventCreate = hipEventCreateWithFlags;
    cuEventDestroy_v2 = hipEventDestroy;
    cuEventElapsedTime_v2 = hipEventElapsedTime;
    cuEventQuery = hipEventQuery;
    cuEventRecord = hipEventRecord;
    cuFuncGetAttribute = hipFuncGetAttribute;
    cuFuncSetAttribute = hipFuncSetAttribute by needs_no_attribute;
    cuGetErrorString = hipDrvGetErrorString;
    cuLaunchHostFunc = hipLaunchHostFunc;
    cuLaunchKernel = hipModuleLaunchKernel;
    cuMemAlloc_v2 = hipMalloc;
    cuMemFree_v2 = hipFree;
    cuMemFreeHost = hipHostFree;
    cuMemHostAlloc = hipHostMalloc by alloc_coherent;
    cuMemcpyDtoDAsync_v2 = hipMemcpyAsync by copy;
    cuMemcpyDtoHAsync_v2 = hipMemcpyAsync by download;
    cuMemcpyHtoDAsync_v2 = hipMemcpyAsync by upload;
    cuModuleGetFunction = hipModuleGetFunction;
    cuModuleGetGlobal_v2 = hipModuleGetGlobal;
    cuModuleLoadDataEx = hipModuleLoadData by load_without_log;
    cuModuleUnload = hipModuleUnload;
    cuOccupancyMaxActiveBlocksPerMultiprocessor = hipModuleOccupancyMaxActiveBlocksPerMultiprocessor;
    cuStreamAddCallback = hipStreamAddCallback;
    cuStreamCreateWithPriority = hipStreamCreateWithPriority;
    cuStreamDestroy_v2 = hipStreamDestroy;
    cuStreamIsCapturing = hipStreamIsCapturing;
    cuStreamQuery = hipStreamQuery;
    cuStreamWaitEvent = hipStreamWaitEvent;
    cuThreadExchangeStreamCaptureMode = hipThreadExchangeStreamCaptureMode;
}

/// The adapters below are reached only through the loaded table. Each has the contract of its CUDA function.
fn loaded() -> &'static Hip {
    &LOADED.get().expect("the table has been loaded").0
}

unsafe extern "C" fn get_context(context: *mut CUcontext) -> u32 {
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    let code = unsafe { (loaded().hipGetDevice)(&mut device) };
    // SAFETY: the caller's promise.
    unsafe { context.write(context_of(device)) };
    code
}

unsafe extern "C" fn set_context(context: CUcontext) -> u32 {
    // SAFETY: the runtime checks the number.
    unsafe { (loaded().hipSetDevice)(context.addr() as c_int - 1) }
}

unsafe extern "C" fn get_attribute(
    value: *mut c_int,
    which: CUdevice_attribute,
    device: c_int,
) -> u32 {
    let which = match which {
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X => hipDeviceAttributeMaxGridDimX,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y => hipDeviceAttributeMaxGridDimY,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z => hipDeviceAttributeMaxGridDimZ,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => hipDeviceAttributeMultiprocessorCount,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => {
            hipDeviceAttributeMaxSharedMemoryPerBlock
        }
        // The back end uses neither of these on HIP.
        CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED | CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH => {
            // SAFETY: the caller's promise.
            unsafe { value.write(0) };
            return 0;
        }
        _ => return hipErrorInvalidValue,
    };
    // SAFETY: the caller's promise.
    unsafe { (loaded().hipDeviceGetAttribute)(value, which, device) }
}

/// A kernel may use all shared memory without asking, and HIP's function cannot take a module's kernel.
unsafe extern "C" fn needs_no_attribute(_: CUfunction, _: u32, _: c_int) -> u32 {
    0
}

/// Without the flag, an event does not make a kernel's writes to the memory visible to the host.
unsafe extern "C" fn alloc_coherent(pointer: Pointers, bytes: usize, flags: u32) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { (loaded().hipHostMalloc)(pointer, bytes, flags | hipHostMallocCoherent) }
}

unsafe extern "C" fn copy(
    to: CUdeviceptr,
    from: CUdeviceptr,
    bytes: usize,
    stream: CUstream,
) -> u32 {
    // SAFETY: the caller's promise. The runtime tells pinned memory from the device's by its address.
    unsafe { (loaded().hipMemcpyAsync)(to, from, bytes, hipMemcpyDefault, stream) }
}

unsafe extern "C" fn download(
    to: *mut c_void,
    from: CUdeviceptr,
    bytes: usize,
    stream: CUstream,
) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { copy(to.expose_provenance() as u64, from, bytes, stream) }
}

unsafe extern "C" fn upload(
    to: CUdeviceptr,
    from: *const c_void,
    bytes: usize,
    stream: CUstream,
) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { copy(to, from.expose_provenance() as u64, bytes, stream) }
}

unsafe extern "C" fn load_without_log(
    module: *mut CUmodule,
    image: *const c_void,
    _: u32,
    _: *mut CUjit_option,
    _: Pointers,
) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { (loaded().hipModuleLoadData)(module, image) }
}
