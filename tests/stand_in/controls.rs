//! The stand-in's controls, for a process that runs on it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::LazyLock;

pub type Counts = BTreeMap<String, usize>;

/// # Safety
///
/// `F` is the type of the function.
unsafe fn control<F: Copy>(name: &str) -> F {
    static LIBRARY: LazyLock<libloading::Library> = LazyLock::new(|| {
        // SAFETY: loading the stand-in runs nothing.
        unsafe { libloading::Library::new("libcuda.so.1") }.unwrap()
    });
    // SAFETY: the caller's promise.
    *unsafe { LIBRARY.get::<F>(name) }.unwrap()
}

/// Makes the `nth` next call whose name starts with `prefix` fail with `code`, counting from 1; 0
/// fails none. Codes 700 and 719 are sticky.
pub fn fail(prefix: &str, nth: usize, code: u32) {
    // SAFETY: that is its type.
    let fail = unsafe { control::<extern "C" fn(*const c_char, usize, u32)>("standInFail") };
    fail(CString::new(prefix).unwrap().as_ptr(), nth, code);
}

/// From now on, stream callbacks never fire.
pub fn mute_callbacks() {
    // SAFETY: that is its type.
    (unsafe { control::<extern "C" fn()>("standInMuteCallbacks") })();
}

/// Has another thread start a stall, as by loading a module, just as the `nth` next call whose name
/// starts with `prefix` returns.
pub fn stall_after(prefix: &str, nth: usize) {
    // SAFETY: that is its type.
    let stall = unsafe { control::<extern "C" fn(*const c_char, usize)>("standInStallAfter") };
    stall(CString::new(prefix).unwrap().as_ptr(), nth);
}

fn set(name: &CStr, value: usize) {
    // SAFETY: that is its type.
    (unsafe { control::<extern "C" fn(*const c_char, usize)>("standInSet") })(name.as_ptr(), value);
}

/// Sets the driver's version, which is 12040 for CUDA 12.4. NVRTC and cuBLAS follow it.
pub fn set_version(version: usize) {
    set(c"driver", version);
}

/// Sets the compute capability, which is 90 for 9.0.
pub fn set_architecture(architecture: usize) {
    set(c"architecture", architecture);
}

pub fn set_memory(bytes: usize) {
    set(c"memory", bytes);
}

/// From now on, each compile and each load of a module takes at least this long.
pub fn set_compile_time(time: std::time::Duration) {
    set(c"compile time", time.as_millis() as usize);
}

pub fn remove_memory_pools() {
    set(c"pools", 0);
}

pub fn remove_peer_access() {
    set(c"peers", 0);
}

/// From now on, a copy between devices succeeds although only its first page arrives.
pub fn corrupt_peer_copies() {
    set(c"iommu", 1);
}

pub fn remove_cooperative_launches() {
    set(c"cooperative", 0);
}

/// From now on, a launch of a real cubin succeeds and does nothing, instead of failing.
pub fn skip_cubins() {
    set(c"skip cubins", 1);
}

fn report(table: &str) -> Counts {
    // SAFETY: that is its type.
    let text = unsafe { control::<extern "C" fn() -> *const c_char>("standInReport") }();
    // SAFETY: it is a C string that lasts until this thread's next report.
    let text = unsafe { CStr::from_ptr(text) }.to_str().unwrap();
    let rows = text.lines().filter_map(|line| line.strip_prefix(table)?.split_once('\t'));
    let rows = rows.filter_map(|(_, row)| row.split_once('\t'));
    rows.map(|(key, count)| (key.to_owned(), count.parse().unwrap())).collect()
}

/// How often each function has been called.
pub fn all_calls() -> Counts {
    report("calls")
}

pub fn calls(function: &str) -> usize {
    all_calls().get(function).copied().unwrap_or(0)
}

/// The functions that threads of this name have called.
pub fn calls_on(thread: &str) -> Vec<String> {
    let (callers, suffix) = (report("callers"), format!(" on {thread}"));
    callers.keys().filter_map(|key| Some(key.strip_suffix(&suffix)?.to_owned())).collect()
}

/// Live handles by kind: `context`, `stream`, `event`, `module`, `graph`, `executable`, `program`,
/// `blas`, `memory` and `pinned`.
pub fn live() -> Counts {
    report("live")
}

/// The calls that can hold up their thread, with keys like `cuMemFreeHost on gpu-helper`. A
/// thread's name is cut to 15 bytes.
pub fn stalls() -> Counts {
    report("stalls")
}

/// How many threads are waiting for room in a stream's queue.
pub fn blocked() -> usize {
    report("blocked")[""]
}

/// How many threads are waiting for another's stall.
pub fn stalled() -> usize {
    report("stalled")[""]
}

/// The function that the last [`fail`] has hit, if it has.
pub fn failed() -> Option<String> {
    report("failed").into_keys().next()
}
