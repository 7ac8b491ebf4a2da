//! Names and ranges for NVIDIA's profilers, with the feature `nvtx`.
//!
//! NVTX is a protocol, not a library. A profiler names a library of its own in an environment
//! variable, and that library fills in the tables of functions that each user of NVTX offers it.
//! NVIDIA's `nvtx` crate is not used, because it needs libclang to build.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Acquire;
use std::{env, mem};

/// How many functions each of NVTX's modules has, by the module's number. Number 0 means none.
const SIZES: [u32; 7] = [0, 16, 9, 15, 7, 16, 7];
/// Each table has room for the largest module, and for the null entry that ends a table.
const ROOM: usize = 17;

// Each function is identified by its module, and by its number in that module.
const RANGE_START: (usize, usize) = (1, 5);
const RANGE_END: (usize, usize) = (1, 7);
const NAME_STREAM: (usize, usize) = (2, 5);

type Slot = AtomicPtr<c_void>;

/// The profiler stores its functions here.
static SLOTS: [[Slot; ROOM]; SIZES.len()] =
    [const { [const { Slot::new(null_mut()) }; ROOM] }; SIZES.len()];

/// The profiler finds the slots through these tables of their addresses.
static TABLES: LazyLock<[[Option<&Slot>; ROOM]; SIZES.len()]> = LazyLock::new(|| {
    let entry = |module: usize, function: usize| {
        (1..SIZES[module] as usize).contains(&function).then(|| &SLOTS[module][function])
    };
    std::array::from_fn(|module| std::array::from_fn(|function| entry(module, function)))
});

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: extern "C" fn(u32, Option<&mut *const c_void>, Option<&mut u32>) -> c_int,
}

/// `NvtxExportTableVersionInfo`.
#[repr(C)]
struct VersionInfo {
    size: usize,
    version: u32,
    reserved: u32,
    set_profiler_version: extern "C" fn(u32),
}

extern "C" fn module_table(
    module: u32,
    table: Option<&mut *const c_void>,
    size: Option<&mut u32>,
) -> c_int {
    let Some(&count @ 1..) = SIZES.get(module as usize) else { return 0 };
    table.into_iter().for_each(|table| *table = TABLES[module as usize].as_ptr().cast());
    size.into_iter().for_each(|size| *size = count);
    1
}

extern "C" fn export_table(id: u32) -> *const c_void {
    extern "C" fn ignore(_version: u32) {}
    static CALLBACKS: Callbacks = Callbacks { size: size_of::<Callbacks>(), module_table };
    static VERSION: VersionInfo = VersionInfo {
        size: size_of::<VersionInfo>(),
        version: 3,
        reserved: 0,
        set_profiler_version: ignore,
    };
    match id {
        1 => (&raw const CALLBACKS).cast(),
        3 => (&raw const VERSION).cast(),
        _ => null(),
    }
}

/// Loads the profiler's library, and returns whether it has filled in the slots.
fn attach() -> Option<bool> {
    type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;

    let path = env::var_os("NVTX_INJECTION64_PATH")?;
    // SAFETY: whoever started the process has asked for this library to be loaded.
    let library = Box::leak(Box::new(unsafe { libloading::Library::new(path) }.ok()?));
    // SAFETY: NVTX gives the function that type.
    let initialize = unsafe { library.get::<Initialize>("InitializeInjectionNvtx2") }.ok()?;
    // SAFETY: the tables have NVTX's layout, and live as long as the process.
    Some(unsafe { initialize(export_table) } != 0)
}

/// Returns a function of the profiler, if there is a profiler and it has that function.
///
/// # Safety
///
/// `F` is the function's type.
#[inline]
unsafe fn function<F>((module, function): (usize, usize)) -> Option<F> {
    static IS_ATTACHED: LazyLock<bool> = LazyLock::new(|| attach() == Some(true));

    let address =
        (cfg!(feature = "nvtx") && *IS_ATTACHED).then(|| SLOTS[module][function].load(Acquire));
    // SAFETY: the caller's promise.
    address
        .filter(|address| !address.is_null())
        .map(|address| unsafe { mem::transmute_copy(&address) })
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("no NUL character is left")
}

/// Names a `CUstream`. The profiler does not use the handle, except to recognize it.
pub(crate) fn name_stream(stream: *mut c_void, name: &str) {
    // SAFETY: that is the type of `nvtxNameCuStreamA`.
    if let Some(set) = unsafe { function::<extern "C" fn(*mut c_void, *const c_char)>(NAME_STREAM) }
    {
        set(stream, c_string(name).as_ptr());
    }
}

/// A range on the profiler's timeline. It ends when this is dropped, which may be on any thread.
#[derive(Default)]
pub(crate) struct Range(Option<u64>);

impl Range {
    /// Calls `name` only if a profiler is attached.
    #[inline]
    pub(crate) fn start(name: impl FnOnce() -> String) -> Self {
        // SAFETY: that is the type of `nvtxRangeStartA`.
        let start = unsafe { function::<extern "C" fn(*const c_char) -> u64>(RANGE_START) };
        Self(start.map(|start| start(c_string(&name()).as_ptr())))
    }
}

impl Drop for Range {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: that is the type of `nvtxRangeEnd`.
        let end = || unsafe { function::<extern "C" fn(u64)>(RANGE_END) };
        if let Some(id) = self.0
            && let Some(end) = end()
        {
            end(id);
        }
    }
}
