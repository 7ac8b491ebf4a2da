//! HIP's functions, constants and layouts. `scripts/check_hip.py` compares this file with the published
//! bindings, and `tests/hip` loads every function from the real libraries.
//!
//! The handles have the types of CUDA's, since all of them are opaque pointers.

#![allow(non_upper_case_globals, reason = "the constants have the names of HIP's header")]

use std::ffi::{c_char, c_int, c_void};

use cudarc::driver::sys::*;

use crate::backend::nvidia::library::functions;

pub(super) type Pointers = *mut *mut c_void;
pub(super) type Program = *mut c_void;
type Texts = *const *const c_char;
type Callback = unsafe extern "C" fn(CUstream, u32, *mut c_void);
type HostFunction = extern "C" fn(*mut c_void);

pub(super) const hipErrorInvalidValue: u32 = 1;
pub(super) const hipErrorDeinitialized: u32 = 4;
pub(super) const hipErrorNoDevice: u32 = 100;
pub(super) const hipErrorIllegalAddress: u32 = 700;
pub(super) const hipErrorLaunchTimeOut: u32 = 702;
pub(super) const hipErrorAssert: u32 = 710;
pub(super) const hipErrorLaunchFailure: u32 = 719;

pub(super) const hipDeviceAttributeMaxGridDimX: u32 = 29;
pub(super) const hipDeviceAttributeMaxGridDimY: u32 = 30;
pub(super) const hipDeviceAttributeMaxGridDimZ: u32 = 31;
pub(super) const hipDeviceAttributeMultiprocessorCount: u32 = 63;
pub(super) const hipDeviceAttributeMaxSharedMemoryPerBlock: u32 = 74;
pub(super) const hipDeviceAttributeWarpSize: u32 = 87;

pub(super) const hipHostMallocCoherent: u32 = 1_073_741_824;
pub(super) const hipMemcpyDefault: u32 = 4;

/// `hipDeviceProp_tR0600`, of which the crate reads one field.
#[repr(C, align(8))]
pub(super) struct Properties {
    before: [u8; 1160],
    /// `gcnArchName`, such as `gfx90a:sramecc+:xnack-`.
    pub(super) architecture: [u8; 256],
    after: [u8; 56],
}

impl Properties {
    pub(super) const ZERO: Self =
        Self { before: [0; 1160], architecture: [0; 256], after: [0; 56] };
}

functions! {
    pub(super) struct Hip {
        fn hipDeviceGet(*mut c_int, c_int);
        fn hipDeviceGetAttribute(*mut c_int, u32, c_int);
        fn hipDeviceGetStreamPriorityRange(*mut c_int, *mut c_int);
        fn hipDeviceTotalMem(*mut usize, c_int);
        fn hipDrvGetErrorString(u32, *mut *const c_char);
        fn hipEventCreateWithFlags(*mut CUevent, u32);
        fn hipEventDestroy(CUevent);
        fn hipEventElapsedTime(*mut f32, CUevent, CUevent);
        fn hipEventQuery(CUevent);
        fn hipEventRecord(CUevent, CUstream);
        fn hipFree(CUdeviceptr);
        fn hipFuncGetAttribute(*mut c_int, u32, CUfunction);
        fn hipGetDevice(*mut c_int);
        fn hipGetDeviceCount(*mut c_int);
        fn hipGetDevicePropertiesR0600(*mut Properties, c_int);
        fn hipHostFree(*mut c_void);
        fn hipHostMalloc(Pointers, usize, u32);
        fn hipInit(u32);
        fn hipLaunchHostFunc(CUstream, HostFunction, *mut c_void);
        fn hipMalloc(*mut CUdeviceptr, usize);
        fn hipMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, u32, CUstream);
        fn hipModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        fn hipModuleGetGlobal(*mut CUdeviceptr, *mut usize, CUmodule, *const c_char);
        fn hipModuleLaunchKernel(CUfunction, u32, u32, u32, u32, u32, u32, u32, CUstream, Pointers, Pointers);
        fn hipModuleLoadData(*mut CUmodule, *const c_void);
        fn hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, CUfunction, c_int, usize);
        fn hipModuleUnload(CUmodule);
        fn hipSetDevice(c_int);
        fn hipStreamAddCallback(CUstream, Callback, *mut c_void, u32);
        fn hipStreamCreateWithPriority(*mut CUstream, u32, c_int);
        fn hipStreamDestroy(CUstream);
        fn hipStreamGetDevice(CUstream, *mut c_int);
        fn hipStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
        fn hipStreamQuery(CUstream);
        fn hipStreamWaitEvent(CUstream, CUevent, u32);
        fn hipThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    }
    optional {}
}

functions! {
    pub(super) struct Hiprtc {
        fn hiprtcAddNameExpression(Program, *const c_char);
        fn hiprtcCompileProgram(Program, c_int, Texts);
        fn hiprtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts);
        fn hiprtcDestroyProgram(*mut Program);
        fn hiprtcGetCode(Program, *mut u8);
        fn hiprtcGetCodeSize(Program, *mut usize);
        fn hiprtcGetLoweredName(Program, *const c_char, *mut *const c_char);
        fn hiprtcGetProgramLog(Program, *mut u8);
        fn hiprtcGetProgramLogSize(Program, *mut usize);
    }
    optional {}
}

functions! {
    pub(super) struct Comgr {
        fn amd_comgr_get_isa_count(*mut usize);
        fn amd_comgr_get_isa_name(usize, *mut *const c_char);
    }
    optional {}
}
