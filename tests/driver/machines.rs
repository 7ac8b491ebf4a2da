//! GPUs, drivers and toolkits that are not the newest, or do not match.

use gpu_futures::cuda::SharedEvent;
use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error, Event, Kernel, LaunchConfig, Result, Target};

use crate::log::Log;
use crate::stand_in::{self, Libraries};
use crate::support::*;
use crate::workload::workload;

async fn add_by_kernel() -> Result<Vec<i32>> {
    let add = Kernel::builder("add").cuda(KERNELS).load(&gpu()).await?;
    let (input, mut out) = (Buffer::full(2, 1)?, Buffer::<i32>::zeros(2)?);
    // SAFETY: both buffers have that length.
    unsafe { add.launch(LaunchConfig::for_len(2), (&input, &mut out, 2, 2u32)) }?;
    out.to_vec().await
}

async fn multiply_in_a_graph() -> Result<Vec<f32>> {
    let (from, mut to) = (Buffer::full(1, 3.0f32)?, Buffer::zeros(1)?);
    let shape = MatMulShape { rows: 1, inner: 1, columns: 1 };
    let product = || ops::matmul(&mut to, &from, &from, shape).map(drop);
    gpu().default_stream().capture(product)?.launch()?;
    to.to_vec().await
}

#[test]
fn a_toolkit_is_chosen_that_the_driver_and_the_gpu_accept() {
    let both = Libraries::Toolkits(&[12_040, 13_000]);
    // The driver, and the architecture.
    let machines = [
        (both, (13_000, 70)),
        (both, (12_020, 90)),
        (both, (13_000, 120)),
        (both, (12_080, 120)),
        (Libraries::Toolkits(&[12_080]), (12_080, 121)),
    ];
    stand_in::run_each_with(&machines, async |(driver, architecture)| {
        stand_in::set_version(driver);
        stand_in::set_architecture(architecture);
        assert_eq!(add_by_kernel().await, Ok(vec![3; 2]));
        assert_eq!(multiply_in_a_graph().await, Ok(vec![9.0]));
        let needs_ptx = (driver, architecture) == (12_080, 120);
        assert_eq!(stand_in::calls("nvrtcGetPTX"), usize::from(needs_ptx));
    });
}

#[test]
fn tegra_s_architectures_match_only_themselves() {
    // The GPU's architecture, and whether NVRTC 12.8 has no cubin for it.
    let machines = [(103, false), (101, false), (87, false), (88, true), (110, true)];
    let machines = machines.map(|machine| (Libraries::Toolkits(&[12_080]), machine));
    stand_in::run_each_with(&machines, async |(architecture, needs_ptx)| {
        stand_in::set_architecture(architecture);
        assert_eq!(add_by_kernel().await, Ok(vec![3; 2]));
        assert_eq!(stand_in::calls("nvrtcGetPTX"), usize::from(needs_ptx));
    });
}

#[test]
fn if_no_toolkit_fits_the_error_names_all_three_versions() {
    let newest = Libraries::Toolkits(&[13_000]);
    let machines = [(newest, (13_010, 70, "13.1")), (newest, (12_040, 90, "12.4"))];
    stand_in::run_each_with(&machines, async |(driver, architecture, release)| {
        stand_in::set_version(driver);
        stand_in::set_architecture(architecture);
        let errors = [add_by_kernel().await.unwrap_err(), multiply_in_a_graph().await.unwrap_err()];
        for (error, library) in errors.into_iter().zip(["NVRTC", "cuBLAS"]) {
            let gpu = format!("an sm_{architecture} GPU with a driver for CUDA {release}");
            let names = error.to_string().contains(&format!("{library} 13.0 does not fit {gpu}"));
            assert!(names && matches!(error, Error::LibraryMissing { .. }), "{error}");
        }
        // Code for another machine is not bound by this one's driver.
        let elsewhere = Target::Cuda { major: 8, minor: 0 };
        Kernel::builder("add").cuda(KERNELS).compile(elsewhere).await.unwrap();
    });
}

#[test]
fn real_releases_of_nvrtc_serve_the_oldest_and_the_newest_gpus() {
    let machines = [(13_000, 70), (12_000, 90), (12_080, 120), (13_000, 120)];
    let machines = machines.map(|machine| (Libraries::RealNvrtc, machine));
    stand_in::run_each_with(&machines, async |(driver, architecture)| {
        // SAFETY: loading NVRTC runs nothing that has preconditions.
        let is_there = |file: &&str| unsafe { libloading::Library::new(*file) }.is_ok();
        if !["libnvrtc.so.12", "libnvrtc.so.13"].iter().all(is_there) {
            return stand_in::skipped("it needs NVRTC 12 and 13");
        }
        stand_in::set_version(driver);
        stand_in::set_architecture(architecture);
        Kernel::builder("add").cuda(KERNELS).load(&gpu()).await.unwrap();
    });
}

#[test]
fn a_stub_does_not_hide_the_driver() {
    let machines = [true, false].map(|has_driver| (Libraries::Stub { has_driver }, has_driver));
    stand_in::run_each_with(&machines, async |has_driver| match Device::open("cuda:0") {
        Ok(_) if has_driver => assert_eq!(Buffer::full(1, 7).unwrap().to_vec().await, Ok(vec![7])),
        Err(error) if !has_driver => assert!(error.to_string().contains("stub"), "{error}"),
        other => panic!("{other:?}"),
    });
}

#[test]
fn a_gpu_without_memory_pools_works() {
    const MIB: usize = 1 << 20;
    stand_in::run(async {
        stand_in::remove_memory_pools();
        stand_in::set_memory(64 * MIB);
        assert_eq!(Device::best(), Ok(gpu()));
        let opened = stand_in::live();
        workload().await.unwrap();
        settle_at(&opened, "the workload").await;
        assert_eq!(multiply_in_a_graph().await, Ok(vec![9.0]));
        gpu().trim().await.unwrap();

        // Each needs the room of the one before, which is too small to be reused.
        for len in [33 * MIB, 40 * MIB, 60 * MIB] {
            let buffer = Buffer::full(len, 7u8).unwrap();
            assert_eq!(buffer.view(len - 1..).unwrap().to_vec().await, Ok(vec![7]));
        }
        let stalls = stand_in::stalls();
        let frees = stalls.keys().filter(|key| key.starts_with("cuMemFree_v2"));
        assert_eq!(Vec::from_iter(frees), ["cuMemFree_v2 on gpu-helper"]);
    });
}

#[test]
fn a_missing_optional_function_fails_its_feature_alone() {
    const OPTIONAL: &[&str] = &[
        "cuIpcGetEventHandle",
        "cuIpcOpenEventHandle",
        "cuEventElapsedTime",
        "cuEventElapsedTime_v2",
        "cuGraphInstantiateWithFlags",
        "cuStreamAddCallback",
        "cuStreamWaitValue32_v2",
    ];
    stand_in::run_with(Libraries::Lacking(OPTIONAL), async {
        abort_on_panic();
        let (stream, event) = (stream_in(MODES[3]), Event::timed());
        let _guard = stream.enter();
        event.record().unwrap();
        let errors = [
            ("cuIpcGetEventHandle", SharedEvent::new(&gpu()).unwrap().export().unwrap_err()),
            ("cuEventElapsedTime", event.await_elapsed_ms(&event).await.unwrap_err()),
            ("cuStreamWaitValue32", Gate::hold(&stream).unwrap_err()),
            ("cuStreamWaitValue32", stream.launch_host(|| ()).unwrap_err()),
        ];
        for (function, error) in errors {
            assert!(matches!(&error, Error::Unsupported { what } if what.contains(function)));
        }
        assert_eq!(add_by_kernel().await, Ok(vec![3; 2]));
        assert_eq!(multiply_in_a_graph().await, Ok(vec![9.0]));
        gpu().trim().await.unwrap();
    });
}

#[test]
fn passing_over_a_gpu_warns_and_says_why() {
    let machines: [(fn(), _); 4] = [
        (|| stand_in::set_version(11_080), Some("it is for CUDA 11.8")),
        (|| stand_in::fail("cuInit", 1, 999), Some("cuInit failed")),
        (|| stand_in::fail("cuDevicePrimaryCtxRetain", 1, 2), Some("out of memory")),
        (|| stand_in::fail("cuInit", 1, 100), None),
    ];
    stand_in::run_each(&machines, async |(break_it, reason)| {
        let log = Log::install(tracing::Level::WARN);
        break_it();
        assert_ne!(Device::best().unwrap().to_string(), "cuda:0");
        let log = log.text();
        assert!(reason.map_or(log.is_empty(), |reason| log.contains(reason)), "{log}");
    });
}

#[test]
fn a_copy_of_many_gibibytes_between_devices_does_not_block() {
    const LEN: usize = 6 << 30;
    stand_in::run(async {
        stand_in::set_memory(2 * LEN);
        stand_in::remove_peer_access();
        let streams = [gpu(), Device::open("cuda:1").unwrap()].map(|gpu| gpu.default_stream());
        // The gates stay closed until the process ends, so that the memory is never touched.
        let _gates = streams.each_ref().map(|stream| Gate::hold(stream).unwrap());
        let [from, mut to] = streams.map(|s| s.in_scope(|| Buffer::<u8>::zeros(LEN)).unwrap());
        assert_eq!(to.copy_from(&from).unwrap().query(), Ok(false));
        assert!(stand_in::calls("cuMemcpyHtoDAsync_v2") > 1);
        // SAFETY: it takes a number.
        unsafe { libc::_exit(0) };
    });
}
