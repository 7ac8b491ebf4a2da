//! The driver's status codes.

use std::ffi::{CStr, c_char};

pub type Code = u32;
pub type Result<T = ()> = std::result::Result<T, Code>;

/// Defines the codes that this library returns, each with its description.
macro_rules! codes {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(pub const $name: Code = $code;)*
        const NAMES: &[(Code, &str)] = &[(0, "CUDA_SUCCESS\0"), $(($name, name!($name))),*];
        const TEXTS: &[(Code, &CStr)] = &[(0, c"no error"), $(($name, $text)),*];
    };
}

/// Names the other codes, since a program may ask about any code.
macro_rules! other_codes {
    ($($name:ident = $code:literal,)*) => {
        const OTHER_NAMES: &[(Code, &str)] = &[$(($code, name!($name))),*];
    };
}

macro_rules! name {
    ($name:ident) => {
        concat!("CUDA_ERROR_", stringify!($name), "\0")
    };
}

codes! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"initialization error";
    DEINITIALIZED = 4, c"driver shutting down";
    NO_DEVICE = 100, c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_IMAGE = 200, c"device kernel image is invalid";
    INVALID_CONTEXT = 201, c"invalid device context";
    NO_BINARY_FOR_GPU = 209, c"no kernel image is available for execution on the device";
    UNSUPPORTED_LIMIT = 215, c"the device has no such limit";
    PEER_ACCESS_UNSUPPORTED = 217, c"the devices cannot access each other";
    INVALID_PTX = 218, c"a PTX JIT compilation failed";
    UNSUPPORTED_PTX_VERSION = 222, c"the provided PTX was compiled with an unsupported toolchain";
    FILE_NOT_FOUND = 301, c"file not found";
    INVALID_HANDLE = 400, c"invalid resource handle";
    ILLEGAL_STATE = 401, c"the operation cannot be performed in the present state";
    NOT_FOUND = 500, c"named symbol not found";
    NOT_READY = 600, c"device not ready";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is already enabled";
    PEER_ACCESS_NOT_ENABLED = 705, c"peer access is not enabled";
    CONTEXT_IS_DESTROYED = 709, c"context is destroyed";
    ASSERT = 710, c"device-side assert triggered";
    HOST_MEMORY_ALREADY_REGISTERED = 712, c"the host memory is already registered";
    HOST_MEMORY_NOT_REGISTERED = 713, c"the host memory is not registered";
    MISALIGNED_ADDRESS = 716, c"misaligned address";
    LAUNCH_FAILED = 719, c"unspecified launch failure";
    COOPERATIVE_LAUNCH_TOO_LARGE = 720, c"too many blocks in cooperative launch";
    NOT_PERMITTED = 800, c"operation not permitted";
    NOT_SUPPORTED = 801, c"operation not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, c"operation not permitted when stream is capturing";
    STREAM_CAPTURE_INVALIDATED = 901, c"operation failed due to a previous error during capture";
    STREAM_CAPTURE_MERGE = 902, c"operation would merge separate capture sequences";
    STREAM_CAPTURE_UNMATCHED = 903, c"capture was not ended in the stream where it began";
    STREAM_CAPTURE_UNJOINED = 904, c"capturing stream has unjoined work";
    STREAM_CAPTURE_ISOLATION = 905, c"dependency created on uncaptured work in another stream";
    STREAM_CAPTURE_IMPLICIT = 906, c"the legacy stream would depend on a capturing stream";
    CAPTURED_EVENT = 907, c"operation not permitted on an event recorded in a capturing stream";
    STREAM_CAPTURE_WRONG_THREAD = 908, c"capture was not ended on the thread where it began";
    INVALID_CLUSTER_SIZE = 912, c"the cluster size is not valid for this launch";
    UNKNOWN = 999, c"unknown error";
}

other_codes! {
    PROFILER_DISABLED = 5, PROFILER_NOT_INITIALIZED = 6, PROFILER_ALREADY_STARTED = 7,
    PROFILER_ALREADY_STOPPED = 8, STUB_LIBRARY = 34, CALL_REQUIRES_NEWER_DRIVER = 36,
    DEVICE_UNAVAILABLE = 46, MULTICAST_RESOURCE_FULL = 47, DEVICE_NOT_LICENSED = 102,
    CONTEXT_ALREADY_CURRENT = 202, MAP_FAILED = 205, UNMAP_FAILED = 206, ARRAY_IS_MAPPED = 207,
    ALREADY_MAPPED = 208, ALREADY_ACQUIRED = 210, NOT_MAPPED = 211, NOT_MAPPED_AS_ARRAY = 212,
    NOT_MAPPED_AS_POINTER = 213, ECC_UNCORRECTABLE = 214, CONTEXT_ALREADY_IN_USE = 216,
    INVALID_GRAPHICS_CONTEXT = 219, NVLINK_UNCORRECTABLE = 220, JIT_COMPILER_NOT_FOUND = 221,
    JIT_COMPILATION_DISABLED = 223, UNSUPPORTED_EXEC_AFFINITY = 224, UNSUPPORTED_DEVSIDE_SYNC = 225,
    CONTAINED = 226, INSUFFICIENT_LOADER_VERSION = 227, INVALID_SOURCE = 300,
    SHARED_OBJECT_SYMBOL_NOT_FOUND = 302, SHARED_OBJECT_INIT_FAILED = 303, OPERATING_SYSTEM = 304,
    LOSSY_QUERY = 402, LAUNCH_OUT_OF_RESOURCES = 701, LAUNCH_TIMEOUT = 702,
    LAUNCH_INCOMPATIBLE_TEXTURING = 703, PRIMARY_CONTEXT_ACTIVE = 708, TOO_MANY_PEERS = 711,
    HARDWARE_STACK_ERROR = 714, ILLEGAL_INSTRUCTION = 715, INVALID_ADDRESS_SPACE = 717,
    INVALID_PC = 718, TENSOR_MEMORY_LEAK = 721, SYSTEM_NOT_READY = 802,
    SYSTEM_DRIVER_MISMATCH = 803, COMPAT_NOT_SUPPORTED_ON_DEVICE = 804, MPS_CONNECTION_FAILED = 805,
    MPS_RPC_FAILURE = 806, MPS_SERVER_NOT_READY = 807, MPS_MAX_CLIENTS_REACHED = 808,
    MPS_MAX_CONNECTIONS_REACHED = 809, MPS_CLIENT_TERMINATED = 810, CDP_NOT_SUPPORTED = 811,
    CDP_VERSION_MISMATCH = 812, TIMEOUT = 909, GRAPH_EXEC_UPDATE_FAILURE = 910,
    EXTERNAL_DEVICE = 911, FUNCTION_NOT_LOADED = 913, INVALID_RESOURCE_TYPE = 914,
    INVALID_RESOURCE_CONFIGURATION = 915, KEY_ROTATION = 916, STREAM_DETACHED = 917,
    GRAPH_RECAPTURE_FAILURE = 918, FABRIC_NOT_READY = 919,
}

pub fn require(condition: bool, otherwise: Code) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetErrorName(code: Code, out: *mut *const c_char) -> Code {
    let name = NAMES.iter().chain(OTHER_NAMES).find(|row| row.0 == code);
    *out = name.map_or(std::ptr::null(), |row| row.1.as_ptr().cast());
    if name.is_some() { 0 } else { INVALID_VALUE }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetErrorString(code: Code, out: *mut *const c_char) -> Code {
    let Some((_, text)) = TEXTS.iter().find(|row| row.0 == code) else {
        return cuGetErrorName(code, out);
    };
    *out = text.as_ptr();
    0
}
