//! The driver's functions, as `cuda.h` declares them. Each returns its status as a number, since a
//! new driver has codes that an old binding's enum does not.

use std::ffi::{c_char, c_int, c_void};

use cudarc::driver::sys::*;

use super::library::functions;

type Callback = unsafe extern "C" fn(CUstream, u32, *mut c_void);
type Pointers = *mut *mut c_void;
type Nodes = *const CUgraphNode;

/// `CUDA_KERNEL_NODE_PARAMS_v2`, which cudarc lacks when it is built for an older toolkit.
#[repr(C)]
pub(crate) struct KernelNode {
    pub(crate) function: CUfunction,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    pub(crate) args: Pointers,
    /// `extra`, and the kernel and context that could stand in for `function`.
    pub(crate) unused: [usize; 3],
}

/// `CUlaunchConfig`, which cudarc also lacks when it is built for an older toolkit.
#[repr(C)]
pub(crate) struct Launch {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    pub(crate) stream: CUstream,
    pub(crate) attributes: *const LaunchAttribute,
    pub(crate) count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub(crate) struct LaunchAttribute {
    pub(crate) id: u32,
    pub(crate) value: AttributeValue,
}

/// `CUlaunchAttributeValue`, a union of which the crate uses only members made of `int`s.
#[repr(C, align(8))]
pub(crate) struct AttributeValue(pub(crate) [u32; 16]);

/// `CUgraphEdgeData`.
#[repr(C)]
pub(crate) struct EdgeData {
    pub(crate) from_port: u8,
    pub(crate) to_port: u8,
    pub(crate) kind: u8,
    pub(crate) reserved: [u8; 5],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct AccessDescription {
    pub(crate) kind: u32,
    pub(crate) device: CUdevice,
    pub(crate) flags: u32,
}

// A device cannot be opened without the functions of the first group. Each optional function serves
// a single feature. If a driver lacks one, as a driver made for tests may, only the call that needs
// it fails.
functions! {
    pub(crate) struct Api {
        fn cuCtxGetCurrent(*mut CUcontext);
        fn cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
        fn cuCtxSetCurrent(CUcontext);
        fn cuDeviceGet(*mut CUdevice, c_int);
        fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        fn cuDeviceGetCount(*mut c_int);
        fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        fn cuDeviceTotalMem_v2(*mut usize, CUdevice);
        fn cuEventCreate(*mut CUevent, u32);
        fn cuEventDestroy_v2(CUevent);
        fn cuEventQuery(CUevent);
        fn cuEventRecord(CUevent, CUstream);
        fn cuFuncGetAttribute(*mut c_int, u32, CUfunction);
        fn cuFuncSetAttribute(CUfunction, u32, c_int);
        fn cuGetErrorString(u32, *mut *const c_char);
        fn cuInit(u32);
        fn cuLaunchKernel(CUfunction, u32, u32, u32, u32, u32, u32, u32, CUstream, Pointers, Pointers);
        fn cuMemAllocAsync(*mut CUdeviceptr, usize, CUstream);
        fn cuMemFreeAsync(CUdeviceptr, CUstream);
        fn cuMemFreeHost(*mut c_void);
        fn cuMemHostAlloc(Pointers, usize, u32);
        fn cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
        fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
        fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
        fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        fn cuModuleLoadDataEx(*mut CUmodule, *const c_void, u32, *mut CUjit_option, Pointers);
        fn cuModuleUnload(CUmodule);
        fn cuStreamCreateWithPriority(*mut CUstream, u32, c_int);
        fn cuStreamDestroy_v2(CUstream);
        fn cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
        fn cuStreamQuery(CUstream);
        fn cuStreamSynchronize(CUstream);
        fn cuStreamWaitEvent(CUstream, CUevent, u32);
        fn cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    }
    optional {
        fn cuCtxEnablePeerAccess(CUcontext, u32);
        fn cuCtxGetDevice(*mut CUdevice);
        fn cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
        fn cuDeviceGetMemPool(*mut CUmemoryPool, CUdevice);
        fn cuDevicePrimaryCtxGetState(CUdevice, *mut u32, *mut c_int);
        fn cuEventElapsedTime(*mut f32, CUevent, CUevent);
        fn cuEventElapsedTime_v2(*mut f32, CUevent, CUevent);
        fn cuFuncGetParamInfo(CUfunction, usize, *mut usize, *mut usize);
        fn cuGraphAddChildGraphNode(*mut CUgraphNode, CUgraph, Nodes, usize, CUgraph);
        fn cuGraphAddDependencies_v2(CUgraph, Nodes, Nodes, *const EdgeData, usize);
        fn cuGraphAddKernelNode_v2(*mut CUgraphNode, CUgraph, Nodes, usize, *const KernelNode);
        fn cuGraphAddMemcpyNode(*mut CUgraphNode, CUgraph, Nodes, usize, *const CUDA_MEMCPY3D, CUcontext);
        fn cuGraphCreate(*mut CUgraph, u32);
        fn cuGraphDestroy(CUgraph);
        fn cuGraphExecChildGraphNodeSetParams(CUgraphExec, CUgraphNode, CUgraph);
        fn cuGraphExecDestroy(CUgraphExec);
        fn cuGraphExecKernelNodeSetParams_v2(CUgraphExec, CUgraphNode, *const KernelNode);
        fn cuGraphExecMemcpyNodeSetParams(CUgraphExec, CUgraphNode, *const CUDA_MEMCPY3D, CUcontext);
        fn cuGraphGetNodes(CUgraph, *mut CUgraphNode, *mut usize);
        fn cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
        fn cuGraphKernelNodeSetAttribute(CUgraphNode, u32, *const AttributeValue);
        fn cuGraphLaunch(CUgraphExec, CUstream);
        fn cuGraphNodeGetType(CUgraphNode, *mut u32);
        fn cuIpcGetEventHandle(*mut CUipcEventHandle, CUevent);
        fn cuIpcOpenEventHandle(*mut CUevent, CUipcEventHandle);
        fn cuLaunchHostFunc(CUstream, extern "C" fn(*mut c_void), *mut c_void);
        fn cuLaunchKernelEx(*const Launch, CUfunction, Pointers, Pointers);
        fn cuMemAlloc_v2(*mut CUdeviceptr, usize);
        fn cuMemFree_v2(CUdeviceptr);
        fn cuMemPoolSetAccess(CUmemoryPool, *const AccessDescription, usize);
        fn cuMemPoolTrimTo(CUmemoryPool, usize);
        fn cuModuleGetGlobal_v2(*mut CUdeviceptr, *mut usize, CUmodule, *const c_char);
        fn cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, CUfunction, c_int, usize);
        fn cuOccupancyMaxActiveClusters(*mut c_int, CUfunction, *const Launch);
        fn cuPointerGetAttribute(*mut CUdeviceptr, u32, CUdeviceptr);
        fn cuStreamAddCallback(CUstream, Callback, *mut c_void, u32);
        fn cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
        fn cuStreamEndCapture(CUstream, *mut CUgraph);
        fn cuStreamGetCtx(CUstream, *mut CUcontext);
        fn cuStreamWaitValue32_v2(CUstream, CUdeviceptr, u32, u32);
    }
}
