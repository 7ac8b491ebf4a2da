//! Kernels' `printf` output, which is kept until a call that the programming guide says flushes it.

use std::sync::Mutex;

static OUTPUT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

pub fn keep(text: &[u8]) {
    OUTPUT.lock().unwrap().extend(text);
}

/// A launch flushes before its kernel runs.
pub fn before_call(name: &str) {
    if name.starts_with("cuLaunchKernel") {
        flush();
    }
}

pub fn after_call(name: &str) {
    let others = [
        "cuModuleLoad",
        "cuModuleUnload",
        "cuCtxDestroy",
        "cuDevicePrimaryCtxRelease",
        "cuMemcpyDtoH_v2",
    ];
    if name.contains("Synchronize") || others.iter().any(|prefix| name.starts_with(prefix)) {
        flush();
    }
}

/// Writes to C's `stdout`, and leaves that unflushed.
pub fn flush() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    let mut output = OUTPUT.lock().unwrap();
    unsafe { libc::fwrite(output.as_ptr().cast(), 1, output.len(), stdout) };
    output.clear();
}
