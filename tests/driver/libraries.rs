//! Machines whose libraries are missing, old or real.

use gpu_futures::{Buffer, Device, Error, Event, Kernel, LaunchConfig, Target};

use crate::stand_in::{self, Libraries};
use crate::support::*;

const PTX: &str = ".version 8.0\n.target sm_60\n.address_size 64\n\
    .visible .entry idle(.param .u64 data, .param .u32 len) { ret; }";

/// Checks that naming the GPU fails with `why`, and that a program which names no device works.
async fn falls_back(why: &str) -> Error {
    abort_on_panic();
    let error = Device::open("cuda:0").unwrap_err();
    assert!(error.to_string().contains(why), "{error}\n{error:?}");
    assert_eq!(Device::open("gpu").unwrap_err(), error);
    assert_eq!(Device::best().unwrap().to_string(), "cpu:0");
    assert_eq!(Buffer::full(2, 7u8).unwrap().to_vec().await.unwrap(), [7, 7]);
    error
}

#[test]
fn no_driver() {
    stand_in::run_with(Libraries::None, async {
        assert!(matches!(falls_back("install").await, Error::LibraryMissing { .. }));
        // cudarc's own formatting of this would panic.
        let theirs = cudarc::driver::DriverError(cudarc::driver::sys::CUresult::CUDA_ERROR_UNKNOWN);
        assert!(Error::from(theirs).to_string().contains("999"));
    });
}

#[test]
fn a_driver_that_lacks_a_function() {
    stand_in::run_with(Libraries::Lacking(&["cuMemAllocAsync"]), async {
        assert!(matches!(falls_back("cuMemAllocAsync").await, Error::LibraryMissing { .. }));
    });
}

#[test]
fn a_driver_for_cuda_11() {
    stand_in::run(async {
        stand_in::set_version(11_080);
        assert!(matches!(falls_back("11.8").await, Error::LibraryMissing { .. }));
        assert_eq!(stand_in::calls("cuInit"), 0);
    });
}

#[test]
fn a_driver_without_a_gpu() {
    if stand_in::case().is_some() {
        // SAFETY: the process has no other thread that reads the environment yet.
        unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", "") };
    }
    stand_in::run(async {
        assert_eq!(falls_back("no CUDA-capable device").await.code(), Some(100));
    });
}

#[test]
fn a_driver_that_is_not_ready_yet_is_started_again() {
    stand_in::run(async {
        for code in [802, 805] {
            stand_in::fail("cuInit", 1, code);
            assert_eq!(Device::open("cuda:0").unwrap_err().code(), Some(code));
        }
        assert_eq!(Device::best().unwrap(), gpu());
        assert_eq!(Buffer::full(2, 7u8).unwrap().to_vec().await.unwrap(), [7, 7]);
    });
}

#[test]
fn a_compile_without_a_device_does_not_start_the_driver() {
    stand_in::run_with(Libraries::RealNvrtc, async {
        let target = Target::Cuda { major: 8, minor: 0 };
        match Kernel::builder("add").cuda(KERNELS).compile(target).await {
            Err(error @ Error::LibraryMissing { .. }) => stand_in::skipped(&error.to_string()),
            compiled => assert_eq!((compiled.map(drop), stand_in::calls("cuInit")), (Ok(()), 0)),
        }
    });
}

#[test]
fn the_best_device_is_the_first_gpu_that_opens() {
    stand_in::run(async {
        stand_in::fail("cuDevicePrimaryCtxRetain", 1, 2);
        assert_eq!(Device::best().unwrap().to_string(), "cuda:1");
        let error = Device::open("cuda:2").unwrap_err();
        assert!(matches!(error, Error::DeviceUnavailable { .. }), "{error}");
    });
}

#[test]
fn a_driver_for_cuda_12_0_launches_and_keeps_time() {
    let newer = &["cuFuncGetParamInfo", "cuEventElapsedTime_v2"];
    stand_in::run_with(Libraries::Lacking(newer), async {
        stand_in::set_version(12_000);
        let (add, start, end) = (kernel("add").await, Event::timed(), Event::timed());
        let (input, mut out) = (Buffer::full(3, 1).unwrap(), Buffer::<i32>::zeros(3).unwrap());
        start.record().unwrap();
        // SAFETY: both buffers have that length.
        unsafe { add.launch(LaunchConfig::for_len(3), (&input, &mut out, 2, 3u32)) }.unwrap();
        end.record().unwrap();
        assert_eq!(out.to_vec().await.unwrap(), [3, 3, 3]);
        assert!(start.elapsed_ms(&end).unwrap() >= 0.0);
        assert_eq!(stand_in::calls("cuEventElapsedTime"), 1);
    });
}

#[test]
fn without_nvrtc_only_cuda_c_fails() {
    stand_in::run_with(Libraries::DriverOnly, async {
        abort_on_panic();
        let error = Kernel::builder("add").cuda(KERNELS).load(&gpu()).await.unwrap_err();
        assert!(matches!(error, Error::LibraryMissing { library: "NVRTC", .. }), "{error}");
        assert!(error.to_string().contains("PTX"), "{error}");
        Kernel::builder("idle").ptx(PTX).load(&gpu()).await.unwrap();
        let buffer = Buffer::full(2, 7u8).unwrap();
        assert_eq!((buffer.device(), buffer.to_vec().await.unwrap()), (&gpu(), vec![7, 7]));
    });
}

#[test]
fn ptx_that_the_driver_refuses_gives_its_log() {
    stand_in::run(async {
        for (ptx, why) in [("not PTX".to_owned(), "syntax"), (PTX.replace("8.0", "99.0"), "222")] {
            let error = Kernel::builder("idle").ptx(ptx).load(&gpu()).await.unwrap_err();
            assert!(matches!(&error, Error::Compile { log, .. } if log.contains(why)), "{error}");
        }
    });
}

#[test]
fn real_nvrtc_gives_logs_and_cubins() {
    stand_in::run_with(Libraries::RealNvrtc, async {
        let load = async |source| Kernel::builder("add").cuda(source).load(&gpu()).await;
        let add = match load(KERNELS).await {
            Err(error @ Error::LibraryMissing { .. }) => {
                return stand_in::skipped(&error.to_string());
            }
            loaded => loaded.unwrap(),
        };
        assert_eq!(stand_in::calls("nvrtcCompileProgram"), 0, "this is the stand-in's NVRTC");
        let (input, mut out) = (Buffer::full(3, 1).unwrap(), Buffer::<i32>::zeros(3).unwrap());
        // SAFETY: the launch is refused.
        let wide = unsafe { add.launch(LaunchConfig::for_len(3), (&input, &mut out, 2, 3u64)) };
        assert!(
            matches!(&wide, Err(Error::Arguments { reason, .. }) if reason.contains("argument 4"))
        );

        let error =
            load("extern \"C\" __global__ void add() {\n  misspelt = 1;\n}").await.unwrap_err();
        let Error::Compile { log, .. } = &error else { panic!("{error}") };
        assert!(log.contains("(2)") && log.contains("\"misspelt\" is undefined"), "{log}");

        let error = load("__global__ void other() {}").await.unwrap_err();
        assert!(matches!(error, Error::EntryNotFound { .. }), "{error}");
        assert!(error.to_string().contains("extern \"C\""));
    });
}
