//! Which code loads, and what a module is.

use std::ffi::CString;

use super::raw::*;
use crate::stand_in;

const MAJOR: u32 = 75;
const MINOR: u32 = 76;

fn load(image: &[u8]) -> u32 {
    status!(cuModuleLoadData([0usize].as_mut_ptr(), image.as_ptr()))
}

fn architecture(gpu: Gpu) -> usize {
    made!(cuDeviceGetAttribute(MAJOR, gpu.device)) * 10
        + made!(cuDeviceGetAttribute(MINOR, gpu.device))
}

#[test]
fn ptx_may_be_no_newer_than_the_driver_or_the_gpu() {
    const UNSUPPORTED_PTX_VERSION: u32 = 222;
    run(|gpu| {
        let ptx = |version: &str, target: &str| {
            let head = format!(".version {version}\n.target {target}\n.address_size 64\n");
            load(format!("{head}.visible .entry idle() {{ ret; }}\0").as_bytes())
        };
        assert_eq!(ptx("8.0", "sm_60"), 0);
        assert_eq!(ptx("9.9", "sm_60"), UNSUPPORTED_PTX_VERSION);
        assert!(architecture(gpu) >= 120 || ptx("8.7", "sm_120") != 0);
    });
}

#[test]
fn a_cubin_loads_only_on_its_own_major_architecture() {
    const NO_BINARY_FOR_GPU: u32 = 209;
    run(|gpu| {
        let Some(nvrtc) = library(&["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12"]) else {
            return stand_in::skipped("it needs NVRTC");
        };
        let cubin = |architecture: usize| {
            let source = c"extern \"C\" __global__ void idle() {}".as_ptr();
            let option = CString::new(format!("-arch=sm_{architecture}")).unwrap();
            let (mut program, mut size, none) = (0usize, 0usize, 0usize);
            cu!(nvrtc => nvrtcCreateProgram(&raw mut program, source, c"a.cu".as_ptr(), 0, none, none));
            cu!(nvrtc => nvrtcCompileProgram(program, 1, [option.as_ptr()].as_ptr()));
            cu!(nvrtc => nvrtcGetCUBINSize(program, &raw mut size));
            let mut cubin = vec![0u8; size];
            cu!(nvrtc => nvrtcGetCUBIN(program, cubin.as_mut_ptr()));
            cubin
        };
        let own = architecture(gpu);
        assert_eq!(load(&cubin(own)), 0);
        assert_eq!(load(&cubin(if own / 10 == 8 { 75 } else { 80 })), NO_BINARY_FOR_GPU);
    });
}

#[test]
fn each_module_has_its_own_variables() {
    run(|gpu| {
        let (twin, word) = (function(made!(cuModuleLoadData(PTX.as_ptr())), c"count"), Word::new());
        let counts = [gpu.count, gpu.count, twin].map(|kernel| {
            launch(kernel, 0, word.0);
            cu!(cuCtxSynchronize());
            word.get()
        });
        assert_eq!(counts, [1, 2, 1]);
    });
}

#[test]
fn a_kernel_tells_its_parameters() {
    const INVALID_VALUE: u32 = 1;
    run(|gpu| {
        if made!(cuDriverGetVersion()) < 12_040 {
            return stand_in::skipped("it needs CUDA 12.4");
        }
        let (mut offset, mut size) = (9usize, 9usize);
        let answers = [0usize, 1].map(|index| {
            status!(cuFuncGetParamInfo(gpu.count, index, &raw mut offset, &raw mut size))
        });
        assert_eq!((answers, size), ([0, INVALID_VALUE], 8));
    });
}
