//! A back end outside the crate, for any OpenCL 2 device that shares memory with the host. It uses only public
//! items. PoCL is such a device, and needs no GPU:
//!
//!     apt install pocl-opencl-icd ocl-icd-libopencl1
//!     cargo run --example opencl
//!
//! The program launches a kernel of OpenCL C, and then runs the conformance suite in every wait mode.

mod api;
mod device;
mod kernels;
mod queue;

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

    let square = Kernel::builder("square").source("opencl", SQUARE).load(&device).await?;
    let mut x = Buffer::from_vec(vec![1.0f32, 2.0, 3.0]).await?;
    // SAFETY: the kernel stays within the first three elements.
    unsafe { square.launch(LaunchConfig::for_len(3), (&mut x, 3u32)) }?;
    let squares = x.to_vec().await?;
    println!("{device} gives {squares:?}");
    assert_eq!(squares, [1.0, 4.0, 9.0]);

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
