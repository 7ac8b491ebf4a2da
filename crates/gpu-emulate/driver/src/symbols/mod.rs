//! Finding a function by its name, and the functions that only say that they are not implemented.

/// Exports functions that say once that they are not implemented, and return `$status`. A name that
/// is also implemented is a compile error.
macro_rules! not_implemented {
    ($status:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> $crate::code::Code {
            $crate::symbols::say_not_implemented(stringify!($name));
            $status
        }
    )*};
}

mod driver;
mod libraries;

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use crate::code::*;
use crate::export::{store, text};
use crate::report::report_once;

/// The flag `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD: u64 = 2;

/// The identifier of the private table that NVIDIA's runtime cannot start without.
const RUNTIME_TABLE: [u8; 16] = 0x6bd5fb6c_5bf4_e74a_8987_d93912fd9df9u128.to_be_bytes();

/// For the functions that changed after CUDA 10, the releases that brought `_v2`, `_v3` and so on.
/// Any other function is given in its newest version.
const VERSIONS: &[(&str, &[i32])] = &[
    ("cuCtxCreate", &[3020, 11040, 12050]),
    ("cuCtxGetDevice", &[13000]),
    ("cuCtxSynchronize", &[13000]),
    ("cuDeviceGetUuid", &[11040]),
    ("cuDevicePrimaryCtxRelease", &[11000]),
    ("cuDevicePrimaryCtxReset", &[11000]),
    ("cuDevicePrimaryCtxSetFlags", &[11000]),
    ("cuEventElapsedTime", &[12080]),
    ("cuGetProcAddress", &[12000]),
    ("cuGraphAddDependencies", &[12030]),
    ("cuGraphAddKernelNode", &[12000]),
    ("cuGraphAddNode", &[12030, 13040]),
    ("cuGraphExecKernelNodeSetParams", &[12000]),
    ("cuGraphExecUpdate", &[12000]),
    ("cuGraphGetEdges", &[12030]),
    ("cuGraphInstantiate", &[11000]),
    ("cuGraphKernelNodeGetParams", &[12000]),
    ("cuGraphKernelNodeSetParams", &[12000]),
    ("cuGraphNodeGetDependencies", &[12030]),
    ("cuGraphNodeGetDependentNodes", &[12030]),
    ("cuGraphNodeSetParams", &[13040]),
    ("cuGraphRemoveDependencies", &[12030]),
    ("cuIpcOpenMemHandle", &[11000]),
    ("cuLaunchHostFunc", &[13010]),
    ("cuMemAdvise", &[12020]),
    ("cuMemPrefetchAsync", &[12020]),
    ("cuMemcpy3DBatchAsync", &[13000]),
    ("cuMemcpyBatchAsync", &[13000]),
    ("cuMulticastBindAddr", &[13010]),
    ("cuMulticastBindMem", &[13010]),
    ("cuStreamBatchMemOp", &[11070]),
    ("cuStreamBeginCapture", &[10010]),
    ("cuStreamGetCaptureInfo", &[11030, 12030]),
    ("cuStreamGetCtx", &[12050]),
    ("cuStreamUpdateCaptureDependencies", &[12030]),
    ("cuStreamWaitValue32", &[11070]),
    ("cuStreamWaitValue64", &[11070]),
    ("cuStreamWriteValue32", &[11070]),
    ("cuStreamWriteValue64", &[11070]),
];

fn say_not_implemented(name: &str) {
    report_once(format!("{name} is not implemented"));
}

/// Looks in this library alone, since the program may export a function of the same name.
fn own_symbol(name: &str) -> Option<*mut c_void> {
    static THIS: LazyLock<usize> = LazyLock::new(|| unsafe {
        let mut info = std::mem::zeroed();
        libc::dladdr(own_symbol as *const c_void, &mut info);
        libc::dlopen(info.dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD) as usize
    });
    let name = CString::new(name).ok()?;
    Some(unsafe { libc::dlsym(*THIS as *mut c_void, name.as_ptr()) }).filter(|it| !it.is_null())
}

/// Returns the version of a driver's function that a program for `release` expects.
fn find(name: &str, release: i32, flags: u64) -> Option<*mut c_void> {
    if !name.strip_prefix("cu")?.starts_with(|c: char| c.is_ascii_uppercase()) {
        return None;
    }
    let newest = match VERSIONS.iter().find(|(known, _)| *known == name) {
        Some((_, releases)) => 1 + releases.iter().filter(|&&since| since <= release).count(),
        None => 3,
    };
    let versions = (2..=newest).rev().map(|version| format!("{name}_v{version}"));
    let suffixes = if flags & PER_THREAD != 0 { &["_ptsz", "_ptds", ""][..] } else { &[""] };
    let mut versions = versions.chain([name.to_owned()]);
    versions.find_map(|it| suffixes.iter().find_map(|suffix| own_symbol(&format!("{it}{suffix}"))))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    out: *mut *mut c_void,
    release: i32,
    flags: u64,
) -> Code {
    *out = find(&text(name), release, flags).unwrap_or(null_mut());
    if (*out).is_null() { NOT_FOUND } else { 0 }
}

/// Unlike the first version, this one succeeds for an unknown name, and says so in `status`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    out: *mut *mut c_void,
    release: i32,
    flags: u64,
    status: *mut u32,
) -> Code {
    *out = find(&text(name), release, flags).unwrap_or(null_mut());
    store(status.as_mut(), (*out).is_null().into());
    0
}

/// NVIDIA's libraries ask for undocumented tables of functions. NVRTC can do without its table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetExportTable(out: *mut usize, id: &[u8; 16]) -> Code {
    *out = 0;
    if *id != RUNTIME_TABLE {
        return NOT_FOUND;
    }
    report_once(
        "the program called NVIDIA's runtime library, libcudart, as `cudaMalloc` and `<<<...>>>` do. \
         That library uses undocumented parts of the driver, so all of its calls fail. Only the driver \
         API works under gpu-emulate"
            .to_owned(),
    );
    NOT_SUPPORTED
}
