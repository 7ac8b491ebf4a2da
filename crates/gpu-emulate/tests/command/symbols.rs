//! Every function exists, however a program looks for it.

use std::ffi::{CStr, CString};
use std::fs;
use std::process::Command;

use crate::support::*;

fn by_name(name: &str) -> Option<usize> {
    // SAFETY: the symbol is only compared.
    unsafe { DRIVER.get::<*const ()>(name) }.ok().map(|symbol| symbol.addr())
}

/// Returns the address that `cuGetProcAddress` gives, or 0.
fn by_query(name: &str, release: i32, flags: u64) -> usize {
    let (name, mut address, mut found) = (CString::new(name).unwrap(), 1usize, 9u32);
    cu!(cuGetProcAddress_v2(name.as_ptr(), &raw mut address, release, flags, &raw mut found));
    assert_eq!(found, u32::from(address == 0));
    address
}

/// NVIDIA's header has a type such as `PFN_cuMemAlloc_v3020` for each version of each function.
#[test]
fn every_function_of_the_header_is_found_in_each_of_its_versions() {
    let Some(header) = toolkit_file("../include/cudaTypedefs.h") else { return };
    reports_nothing(|| {
        let header = fs::read_to_string(header).unwrap();
        let types = header
            .split("*PFN_")
            .skip(1)
            .filter_map(|rest| rest.split_once(')')?.0.rsplit_once("_v"));
        let mut count = 0;
        for (name, version) in types {
            let (release, suffix) = version.split_at(version.find('_').unwrap_or(version.len()));
            let flags = if suffix.is_empty() { 0 } else { 2 };
            let address = by_query(name, release.parse().unwrap(), flags);
            let mut symbols =
                ["", "_v2", "_v3", "_v4"].map(|it| format!("{name}{it}{suffix}")).into_iter();
            assert!(symbols.any(|symbol| by_name(&symbol) == Some(address)), "{name} {version}");
            count += 1;
        }
        assert!(count > 600);
    });
}

#[test]
fn a_query_gives_the_version_of_its_release() {
    reports_nothing(|| {
        for (name, release, flags, symbol) in [
            ("cuMemAlloc", 12_000, 0, "cuMemAlloc_v2"),
            ("cuCtxCreate", 11_030, 0, "cuCtxCreate_v2"),
            ("cuCtxCreate", 12_040, 0, "cuCtxCreate_v3"),
            ("cuCtxCreate", 13_000, 0, "cuCtxCreate_v4"),
            ("cuCtxSynchronize", 12_090, 0, "cuCtxSynchronize"),
            ("cuMemcpyHtoD", 13_000, 2, "cuMemcpyHtoD_v2_ptds"),
            ("cuStreamQuery", 13_000, 2, "cuStreamQuery_ptsz"),
            ("cuInit", 13_000, 2, "cuInit"),
        ] {
            assert_eq!(Some(by_query(name, release, flags)), by_name(symbol), "{symbol}");
        }
        assert_eq!(
            ["cuNothing", "malloc", "cublasGemmEx"].map(|it| by_query(it, 13_000, 0)),
            [0; 3]
        );
    });
}

#[test]
fn a_function_that_is_not_implemented_says_so_once() {
    reports(&["cuArrayCreate_v2 is not implemented"], || {
        assert_eq!([(); 3].map(|()| status!(cuArrayCreate_v2(NULL, NULL))), [801; 3]);
        // SAFETY: the function gives a static C string.
        let name = |pointer: usize| unsafe { CStr::from_ptr(pointer as *const _) };
        let mut pointer = 0;
        for (code, expected) in
            [(801, c"CUDA_ERROR_NOT_SUPPORTED"), (46, c"CUDA_ERROR_DEVICE_UNAVAILABLE")]
        {
            cu!(cuGetErrorName(code, &raw mut pointer));
            assert_eq!(name(pointer), expected);
        }
    });
}

#[test]
fn a_caller_of_the_runtime_is_told_why_it_fails() {
    let Some(file) = toolkit_file("libcudart.so.13") else { return };
    each(&[(false, &[]), (true, &["libcudart", "driver API"])], |calls| {
        // SAFETY: loading NVIDIA's runtime has no preconditions.
        let runtime = unsafe { libloading::Library::new(&file) }.unwrap();
        // SAFETY: that is the function's type.
        let malloc =
            unsafe { runtime.get::<extern "C" fn(&mut usize, usize) -> u32>("cudaMalloc") };
        assert!(!calls || malloc.unwrap()(&mut 0, 4) == 801);
        assert_copies(kernel(COPY_WORD));
    });
}

/// The second cuBLAS has a version on its symbol, as NVIDIA's has.
#[test]
fn a_linked_program_runs_and_asks_for_nvidia_s_libraries() {
    let folder = tempfile::tempdir().unwrap();
    let main = "int cuInit(unsigned), cublasGetProperty(int, int*);
        int main() { int major = 0; return cuInit(0) || cublasGetProperty(0, &major) || major < 12; }";
    for (name, text) in [
        ("main.c", main),
        ("theirs.c", "int cublasGetProperty() { return 1; }"),
        ("theirs.map", "libcublas.so.12 { global: *; };"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let script = "cc main.c -o ours -lcuda -lcublas && ./ours &&
        cc -shared theirs.c -o libcublas.so -Wl,-soname,libcublas.so.12,--version-script,theirs.map &&
        cc main.c -o theirs -L. -lcuda -lcublas && ./theirs";
    let output = gpu_emulate().args(["sh", "-c", script]).current_dir(&folder).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{}", text(&output.stderr));
    let needed = Command::new("ldd").arg("ours").current_dir(&folder).output().unwrap();
    assert!(
        ["libcuda.so.1 ", "libcublas.so.13 "].iter().all(|it| text(&needed.stdout).contains(it))
    );
}
