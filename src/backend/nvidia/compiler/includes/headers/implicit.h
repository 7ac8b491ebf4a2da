// What nvcc declares in every file, through cuda_runtime.h and the host's headers.
#pragma once
#include <gpu-futures/algorithm>
#include <gpu-futures/float.h>
#include <gpu-futures/limits.h>
#include <gpu-futures/math.h>
#include <gpu-futures/stdint.h>
#include <gpu-futures/stdio.h>
#include <gpu-futures/stdlib.h>
#include <gpu-futures/string.h>

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

#ifdef __CUDACC_RTC__
// Host functions are compiled as device functions that no kernel calls, and so are dropped. Their
// launches still instantiate templates, as with nvcc. What they call has no body here.
#undef __host__
#define __host__

// NVRTC takes <<<...>>> only where these are declared.
extern "C" {
__device__ void* cudaGetParameterBufferV2(void*, dim3, dim3, unsigned);
__device__ cudaError_t cudaLaunchDeviceV2(void*, cudaStream_t);
}

#define GPU_FUTURES_HOST(name) template <class... A> cudaError_t cuda##name(A...);
GPU_FUTURES_HOST(DeviceGetAttribute) GPU_FUTURES_HOST(DeviceReset) GPU_FUTURES_HOST(DeviceSynchronize)
GPU_FUTURES_HOST(EventCreate) GPU_FUTURES_HOST(EventCreateWithFlags) GPU_FUTURES_HOST(EventDestroy)
GPU_FUTURES_HOST(EventElapsedTime) GPU_FUTURES_HOST(EventRecord) GPU_FUTURES_HOST(EventSynchronize)
GPU_FUTURES_HOST(Free) GPU_FUTURES_HOST(FreeAsync) GPU_FUTURES_HOST(FreeHost)
GPU_FUTURES_HOST(FuncGetAttributes) GPU_FUTURES_HOST(FuncSetAttribute) GPU_FUTURES_HOST(FuncSetCacheConfig)
GPU_FUTURES_HOST(GetDevice) GPU_FUTURES_HOST(GetDeviceCount) GPU_FUTURES_HOST(GetDeviceProperties)
GPU_FUTURES_HOST(GetLastError) GPU_FUTURES_HOST(HostAlloc) GPU_FUTURES_HOST(LaunchCooperativeKernel)
GPU_FUTURES_HOST(LaunchKernel) GPU_FUTURES_HOST(Malloc) GPU_FUTURES_HOST(MallocAsync)
GPU_FUTURES_HOST(MallocHost) GPU_FUTURES_HOST(MallocManaged) GPU_FUTURES_HOST(Memcpy)
GPU_FUTURES_HOST(MemcpyAsync) GPU_FUTURES_HOST(MemcpyFromSymbol) GPU_FUTURES_HOST(MemcpyToSymbol)
GPU_FUTURES_HOST(MemcpyToSymbolAsync) GPU_FUTURES_HOST(Memset) GPU_FUTURES_HOST(MemsetAsync)
GPU_FUTURES_HOST(OccupancyMaxActiveBlocksPerMultiprocessor) GPU_FUTURES_HOST(OccupancyMaxPotentialBlockSize)
GPU_FUTURES_HOST(PeekAtLastError) GPU_FUTURES_HOST(SetDevice) GPU_FUTURES_HOST(StreamCreate)
GPU_FUTURES_HOST(StreamCreateWithFlags) GPU_FUTURES_HOST(StreamDestroy)
GPU_FUTURES_HOST(StreamSynchronize) GPU_FUTURES_HOST(StreamWaitEvent)
template <class... A> const char* cudaGetErrorName(A...);
template <class... A> const char* cudaGetErrorString(A...);
#endif
