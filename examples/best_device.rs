//! Says which device a program gets here, why it passes over a GPU, and which libraries work.

use gpu_futures::{Device, Kernel, Result, Target, ops};

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().without_time().init();
    let device = Device::best()?;
    println!("device: {device}");
    if let target @ Target::Cuda { .. } = device.target()? {
        println!("target: {target}");
        let idle = Kernel::builder("idle").cuda(r#"extern "C" __global__ void idle() {}"#);
        let (nvrtc, cublas) = (idle.load(&device).await, ops::prepare_matmul(&device).await);
        for (library, outcome) in [("NVRTC", nvrtc.map(drop)), ("cuBLAS", cublas)] {
            println!("{library}: {}", outcome.map_or_else(|e| e.to_string(), |()| "works".into()));
        }
    }
    Ok(())
}
