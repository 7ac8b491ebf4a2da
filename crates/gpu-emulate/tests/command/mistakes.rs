//! A kernel's mistake gives a report, and CUDA's own code.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};

use crate::support::*;

#[test]
fn each_mistake_has_its_code_which_stays() {
    let cases: [(_, &[_]); 6] = [
        (
            ("st.u32 [y+4], 1;", 700),
            &["kernel `k`: write of 4 bytes at offset 4 of argument 2, which has 4 bytes"],
        ),
        (("ld.u32 v, [0];", 700), &["null pointer"]),
        (("st.u16 [y+1], 1;", 716), &["misaligned"]),
        (("trap;", 719), &["trap", "thread [0, 0, 0]"]),
        ((".shared .u32 s; st.shared.u32 [s], t;", 719), &["race on shared memory"]),
        (("st.u32 [y], t;", 719), &["race on global memory", "argument 2"]),
    ];
    each(&cases, |(body, code)| {
        assert_eq!(launch(kernel(body), 64, NULL, [upload(&[0u32]), upload(&[0u32])]), 0);
        assert_eq!(status!(cuCtxSynchronize()), code);
        assert_eq!(status!(cuMemAlloc_v2(&mut 0usize, 4usize)), code);
    });
}

#[test]
fn a_freed_argument_is_a_mistake_only_if_it_is_used() {
    let cases: [(_, &[_]); 2] =
        [(("", 0), &[]), ((COPY_WORD, 700), &["argument 1 points to memory that has been freed"])];
    each(&cases, |(body, code)| {
        let [x, y] = [upload(&[0u32]), upload(&[0u32])];
        cu!(cuMemFree_v2(x));
        assert_eq!(launch(kernel(body), 1, NULL, [x, y]), 0);
        assert_eq!(status!(cuCtxSynchronize()), code);
    });
}

#[test]
fn device_memory_is_unwritten_until_a_copy_or_a_fill() {
    let cases: [(_, &[_]); 3] = [
        (("nothing", 719), &["offset 0 of argument 1, which nothing has written"]),
        (("fill", 0), &[]),
        (("copy", 0), &[]),
    ];
    each(&cases, |(writer, code)| {
        let [x, y] = [made!(cuMemAlloc_v2(4usize)), upload(&[0u32])];
        match writer {
            "fill" => cu!(cuMemsetD32_v2(x, 7, 1usize)),
            "copy" => cu!(cuMemcpyDtoD_v2(x, y, 4usize)),
            _ => {}
        }
        assert_eq!(launch(kernel(COPY_WORD), 1, NULL, [x, y]), 0);
        assert_eq!(status!(cuCtxSynchronize()), code);
    });
}

#[test]
fn the_options_set_the_level_of_a_check() {
    if let Some(code) = case() {
        cu!(cuInit(0));
        made!(cuCtxCreate_v2(0, 0));
        let race = kernel("st.u32 [y], t;");
        for _ in 0..2 {
            launch(race, 32, NULL, [0, upload(&[0u32])]);
            if status!(cuCtxSynchronize()) != 0 {
                return assert_eq!(code, 719);
            }
        }
        return assert_eq!(code, 0);
    }
    for (option, code, status, warnings) in [
        ("--allow=races", 719, 9, 0),
        ("--allow=unwritten, Warp_Races", 0, 0, 0),
        ("--warn=warp-races", 0, 0, 1),
        ("--deny=race", 0, 2, 0),
    ] {
        let output = rerun(&["--error-exitcode=9", option], code);
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        assert_eq!(output.status.code(), Some(status), "{option}: {stderr}");
        assert!(
            stdout.contains("1 passed") || stderr.contains("no check named \"race\""),
            "{stdout}"
        );
        assert_eq!(stderr.matches("gpu-emulate: warning: kernel `k`: race").count(), warnings);
    }
}

#[test]
fn an_unsupported_instruction_fails_its_launch_alone() {
    reports(&["kernel `k` cannot run", "wgmma"], || {
        assert_eq!(launch(kernel("wgmma.fence.sync.aligned;"), 1, NULL, [0, 0]), 801);
        assert_copies(kernel(COPY_WORD));
    });
}

#[test]
fn a_report_on_cuda_c_names_its_line() {
    if toolkit_file("libnvrtc.so.13").is_none() {
        return;
    }
    let cases: [(_, &[_]); 2] = [
        (
            ("if (i <= n) x[i] = 0;", CUresult::CUDA_ERROR_ILLEGAL_ADDRESS),
            &["thread [100, 0, 0]", "default_program:3"],
        ),
        (("assert(i < n);", CUresult::CUDA_ERROR_ASSERT), &["assertion `i < n` failed"]),
    ];
    each(&cases, |(statement, code)| {
        let source = format!(
            "extern \"C\" __global__ void k(float* x, int n) {{\r\nint i = threadIdx.x;\r\n{statement}\r\n}}"
        );
        let context = CudaContext::new(0).unwrap();
        let module = context.load_module(cudarc::nvrtc::compile_ptx(source).unwrap()).unwrap();
        let (function, stream) = (module.load_function("k").unwrap(), context.default_stream());
        let mut x = stream.alloc_zeros::<f32>(100).unwrap();
        let mut launch = stream.launch_builder(&function);
        // SAFETY: the interpreter checks each access before it makes it.
        unsafe { launch.arg(&mut x).arg(&100).launch(LaunchConfig::for_num_elems(100)) }.unwrap();
        assert_eq!(stream.synchronize().unwrap_err().0, code);
    });
}
