//! Prints which device a program gets on this machine, why any GPU is skipped, and which libraries
//! work.

use std::collections::BTreeSet;

use gpu_futures::{Device, Kernel, Result, Target, ops};

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().without_time().init();
    let device = Device::best()?;
    println!("device: {device}");
    let target = device.target()?;
    println!("target: {target}");
    if let Target::Cuda { .. } = target {
        let idle = Kernel::builder("idle").cuda(r#"extern "C" __global__ void idle() {}"#);
        let nvrtc = idle.load(&device).await;
        let cublas = ops::prepare_matmul(&device).await;
        for (library, outcome) in [("NVRTC", nvrtc.map(drop)), ("cuBLAS", cublas)] {
            println!("{library}: {}", outcome.map_or_else(|e| e.to_string(), |()| "works".into()));
        }
    }
    print_library_files();
    Ok(())
}

/// Prints the NVRTC and cuBLAS files that were loaded. This crate searches more folders than cudarc
/// does. To let cudarc find the same files, put their folders on the library path.
fn print_library_files() {
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let files = mappings.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let is_wanted = |file: &&str| file.contains("/libnvrtc.so") || file.contains("/libcublas.so");
    for file in BTreeSet::from_iter(files.filter(is_wanted)) {
        println!("library: {file}");
    }
}
