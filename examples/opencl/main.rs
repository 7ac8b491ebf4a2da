//! A back end outside the crate, for any OpenCL 2 device that shares memory with the host. It uses only public
//! items. PoCL is such a device, and needs no GPU:
//!
//!     apt install pocl-opencl-icd ocl-icd-libopencl1
//!     cargo run --example opencl
//!
//! It launches a kernel of OpenCL C, runs a fused program, and then runs the conformance suite in every wait mode.

mod api;
mod device;
mod kernels;
mod loops;
mod queue;

use gpu_futures::program::{Bindings, Compiler, Program, Scheduler};
use gpu_futures::{Buffer, Device, Error, Kernel, LaunchConfig, Result, WaitMode, testing};

const SQUARE: &str = "
kernel void square(global float* x, uint len) {
    size_t i = get_global_id(0);
    if (i < len) x[i] *= x[i];
}";

#[tokio::main]
async fn main() -> Result<()> {
    Device::register("opencl", device::OpenCl::open)?;
    let device = match Device::open("opencl") {
        Err(error @ (Error::LibraryMissing { .. } | Error::DeviceUnavailable { .. })) => {
            println!("skipped: {error}");
            return Ok(());
        }
        opened => opened?,
    };
    gpu_futures::set_default_device(&device);

    launch_a_kernel(&device).await?;
    run_a_program().await?;
    for mode in [WaitMode::Adaptive, WaitMode::Spin, WaitMode::Poll, WaitMode::Callback] {
        let report = testing::conformance_in(&device, mode);
        let (passed, skipped) = (report.passed.len(), report.skipped.len());
        println!(
            "{mode:?}: {passed} checks pass, and {skipped} need abilities that this back end lacks"
        );
        assert!(report.failed.is_empty(), "{report}");
        assert!(report.passed.contains(&"kernels_read_and_write_their_arguments"), "{report}");
    }
    Ok(())
}

async fn launch_a_kernel(device: &Device) -> Result<()> {
    let square = Kernel::builder("square").source("opencl", SQUARE).load(device).await?;
    let mut x = Buffer::from_vec(vec![1.0f32, 2.0, 3.0]).await?;
    // SAFETY: the kernel stays within the first three elements.
    unsafe { square.launch(LaunchConfig::for_len(3), (&mut x, 3u32)) }?;
    let squares = x.to_vec().await?;
    println!("{device} gives {squares:?}");
    assert_eq!(squares, [1.0, 4.0, 9.0]);
    Ok(())
}

async fn run_a_program() -> Result<()> {
    const LEN: usize = 10_000;
    let builder = Program::builder();
    let x = builder.input::<f32>("x", LEN);
    builder.output("y", (x * builder.parameter("gain") - 1.0) / 2.0 + x.sum());
    let compiler = Compiler::new();
    let key = compiler.register(&builder.build()?);

    let x = Buffer::from_vec([-1.0f32, 2.0].repeat(LEN / 2)).await?;
    for scheduler in [Scheduler::Sequential, Scheduler::Parallel, Scheduler::Replay] {
        let mut y = Buffer::<f32>::zeros(LEN)?;
        let mut bindings = Bindings::new();
        bindings.input("x", &x).parameter("gain", 3.0f32).output("y", &mut y);
        compiler.run(key, scheduler, &mut bindings).await?;
        drop(bindings);
        assert_eq!(y.to_vec().await?, [4998.0, 5002.5].repeat(LEN / 2));
    }
    Ok(())
}
