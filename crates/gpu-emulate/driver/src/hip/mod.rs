//! The HIP face: the functions of AMD's runtime that gpu-futures calls, on top of the CUDA functions.

mod hiprtc;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_char};
use std::sync::{Condvar, Mutex};

use crate::code::*;
use crate::device::{
    cuDeviceGet, cuDeviceGetAttribute, cuDeviceGetCount, cuDeviceTotalMem_v2, cuInit,
};
use crate::memory::copy::cuMemcpyAsync;
use crate::module::function::cuFuncGetAttribute;
use crate::module::launch::cuLaunchKernel;
use crate::report::misuse;
use crate::stream::event::*;
use crate::stream::signal::{cuLaunchHostFunc, cuStreamAddCallback};
use crate::stream::*;
use crate::world::Handle;
use crate::{context, graph, memory, module};

/// The waves of this architecture have 32 lanes, as the interpreter's warps do.
const ARCHITECTURE: &CStr = c"gfx1100";

thread_local! {
    /// The thread's current device, and whether its context has been made current.
    static DEVICE: Cell<(i32, bool)> = const { Cell::new((0, false)) };
}

fn checked(code: Code) -> Result {
    require(code == 0, code)
}

/// HIP needs no explicit start and has no contexts, so every call first enters its thread's device.
unsafe fn enter() -> Result {
    let (device, is_entered) = DEVICE.get();
    if !is_entered {
        let mut handle = 0;
        checked(cuInit(0))?;
        checked(context::cuDevicePrimaryCtxRetain(&mut handle, device))?;
        checked(context::cuCtxSetCurrent(handle))?;
        DEVICE.set((device, true));
    }
    Ok(())
}

macro_rules! hip {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($arg: $type),*) -> Code {
            let body = || -> Result { $body };
            enter().and_then(|()| body()).err().unwrap_or(0)
        }
    )*};
}

/// Defines the functions that differ from CUDA's only in their names.
macro_rules! renamed {
    ($($name:ident($($arg:ident: $type:ty),*) = $cuda:path;)*) => {
        hip! { $(fn $name($($arg: $type),*) { checked($cuda($($arg as _),*)) })* }
    };
}

renamed! {
    hipInit(flags: u32) = cuInit;
    hipGetDeviceCount(out: *mut i32) = cuDeviceGetCount;
    hipDeviceGet(out: *mut i32, ordinal: i32) = cuDeviceGet;
    hipDeviceTotalMem(out: *mut usize, device: i32) = cuDeviceTotalMem_v2;
    hipDeviceGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) = context::cuCtxGetStreamPriorityRange;
    hipDrvGetErrorString(code: Code, out: *mut *const c_char) = cuGetErrorString;
    hipMalloc(out: *mut usize, size: usize) = memory::cuMemAlloc_v2;
    hipFree(address: usize) = memory::cuMemFree_v2;
    hipHostFree(address: usize) = memory::cuMemFreeHost;
    hipStreamCreateWithPriority(out: *mut Handle, flags: u32, priority: i32) = cuStreamCreateWithPriority;
    hipStreamGetDevice(stream: Handle, out: *mut i32) = cuStreamGetDevice;
    hipStreamQuery(stream: Handle) = cuStreamQuery;
    hipStreamSynchronize(stream: Handle) = cuStreamSynchronize;
    hipStreamWaitEvent(stream: Handle, event: Handle, flags: u32) = cuStreamWaitEvent;
    hipStreamIsCapturing(stream: Handle, out: *mut u32) = graph::capture::cuStreamIsCapturing;
    hipThreadExchangeStreamCaptureMode(mode: *mut u32) = graph::capture::cuThreadExchangeStreamCaptureMode;
    hipEventCreateWithFlags(out: *mut Handle, flags: u32) = cuEventCreate;
    hipEventElapsedTime(out: *mut f32, start: Handle, end: Handle) = cuEventElapsedTime;
    hipModuleUnload(module: Handle) = module::cuModuleUnload;
    hipModuleGetFunction(out: *mut Handle, module: Handle, name: *const c_char) = module::cuModuleGetFunction;
    hipModuleGetGlobal(address: *mut usize, size: *mut usize, module: Handle, name: *const c_char) = module::cuModuleGetGlobal_v2;
    hipFuncGetAttribute(out: *mut u32, attribute: u32, function: Handle) = cuFuncGetAttribute;
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(out: *mut u32, function: Handle, threads: u32, shared: usize)
        = module::occupancy::cuOccupancyMaxActiveBlocksPerMultiprocessor;
}

/// The events that threads are synchronizing with. HIP holds an event's lock for all of that time.
static LOCKED_EVENTS: Mutex<BTreeSet<Handle>> = Mutex::new(BTreeSet::new());
static UNLOCKED: Condvar = Condvar::new();

/// The stream of each event's latest record, or `None` once that stream is destroyed. HIP reads it at each query.
static RECORDED_ON: Mutex<BTreeMap<Handle, Option<Handle>>> = Mutex::new(BTreeMap::new());

fn with_event_locked(event: Handle, call: impl FnOnce() -> Code) -> Result {
    if RECORDED_ON.lock().unwrap().get(&event) == Some(&None) {
        return Err(misuse(
            "the use of a HIP event whose stream has been destroyed",
            INVALID_VALUE,
        ));
    }
    drop(UNLOCKED.wait_while(LOCKED_EVENTS.lock().unwrap(), |locked| !locked.insert(event)));
    let code = call();
    LOCKED_EVENTS.lock().unwrap().remove(&event);
    UNLOCKED.notify_all();
    checked(code)
}

type Callback = extern "C" fn(Handle, Code, usize);

extern "C" fn report_success(stream: Handle, _: Code, data: usize) {
    let (callback, data) = *unsafe { Box::from_raw(data as *mut (Callback, usize)) };
    callback(stream, 0, data);
}

hip! {
    fn hipGetDevice(out: *mut i32) {
        *out = DEVICE.get().0;
        Ok(())
    }

    fn hipSetDevice(device: i32) {
        checked(cuDeviceGet(&mut 0, device))?;
        DEVICE.set((device, false));
        enter()
    }

    fn hipDeviceGetAttribute(out: *mut i32, attribute: u32, device: i32) {
        let in_cuda = match attribute {
            29..=31 => attribute - 24, // MaxGridDim
            63 => 16,                  // MultiprocessorCount
            74 => 8,                   // MaxSharedMemoryPerBlock
            87 => 10,                  // WarpSize
            _ => return Err(INVALID_VALUE),
        };
        checked(cuDeviceGetAttribute(out.cast(), in_cuda, device))
    }

    // Of all the properties, only `gcnArchName` is filled in.
    fn hipGetDevicePropertiesR0600(out: *mut [u8; 1472], device: i32) {
        checked(cuDeviceGet(&mut 0, device))?;
        let mut properties = [0; 1472];
        properties[1160..][..ARCHITECTURE.count_bytes()].copy_from_slice(ARCHITECTURE.to_bytes());
        *out = properties;
        Ok(())
    }

    fn hipHostMalloc(out: *mut usize, size: usize, flags: u32) {
        const COHERENT: u32 = 1 << 30;
        checked(memory::cuMemHostAlloc(out, size, flags & !COHERENT))
    }

    fn hipMemcpyAsync(to: usize, from: usize, size: usize, _kind: u32, stream: Handle) {
        checked(cuMemcpyAsync(to, from, size, stream))
    }

    fn hipStreamDestroy(stream: Handle) {
        checked(cuStreamSynchronize(stream))?;
        for on in RECORDED_ON.lock().unwrap().values_mut() {
            on.take_if(|on| *on == stream);
        }
        checked(cuStreamDestroy_v2(stream))
    }

    fn hipEventRecord(event: Handle, stream: Handle) {
        RECORDED_ON.lock().unwrap().insert(event, Some(stream));
        checked(cuEventRecord(event, stream))
    }

    fn hipEventDestroy(event: Handle) {
        RECORDED_ON.lock().unwrap().remove(&event);
        checked(cuEventDestroy_v2(event))
    }

    fn hipStreamAddCallback(stream: Handle, callback: Callback, data: usize, flags: u32) {
        let data = Box::into_raw(Box::new((callback, data))) as usize;
        checked(cuStreamAddCallback(stream, Some(report_success), data, flags))
    }

    fn hipLaunchHostFunc(stream: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        checked(cuLaunchHostFunc(stream, function, data))
    }

    fn hipEventQuery(event: Handle) {
        with_event_locked(event, || cuEventQuery(event))
    }

    fn hipEventSynchronize(event: Handle) {
        with_event_locked(event, || cuEventSynchronize(event))
    }

    fn hipModuleLoadData(out: *mut Handle, image: *const u8) {
        checked(module::cuModuleLoadData(out, hiprtc::ptx_of(image)?))
    }

    fn hipModuleLaunchKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: Handle,
        arguments: usize, extra: usize
    ) {
        require(gx.checked_mul(bx).is_some(), INVALID_VALUE)?;
        checked(cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, arguments as _, extra as _))
    }
}
