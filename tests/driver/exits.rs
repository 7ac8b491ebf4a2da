//! Leaving the process while cancelled work is still in NVIDIA's libraries.

use std::time::Duration;

use futures::future::join_all;
use gpu_futures::testing::Gate;
use gpu_futures::{Kernel, Target};
use tokio::time::timeout;

use crate::stand_in::{self, Libraries};
use crate::support::*;

const SM_80: Target = Target::Cuda { major: 8, minor: 0 };

fn source(number: usize) -> String {
    format!("extern \"C\" __global__ void k(float* x) {{ *x = sinf(*x + {number}); }}")
}

/// The stand-in aborts if an exit handler finds a compile or a load under way.
#[test]
fn exit_waits_for_a_cancelled_compile_or_load() {
    let calls = ["nvrtcCompileProgram", "cuModuleLoadDataEx"];
    let cases = calls.map(|call| [(call, true), (call, false)]).concat();
    stand_in::run_each(&cases, async |(call, main_thread_exits)| {
        let (device, builder) = (gpu(), Kernel::builder("add").cuda(KERNELS));
        if call == "cuModuleLoadDataEx" {
            builder.compile(device.target().unwrap()).await.unwrap();
        }
        // The load waits for this stream, which only the exit releases.
        std::mem::forget(Gate::hold(&device.default_stream()).unwrap());
        stand_in::set_compile_time(Duration::from_millis(200));
        let (before, mut load) = (stand_in::calls(call), Box::pin(builder.load(&device)));
        assert!(poll_once(&mut load).is_pending());
        eventually("the call has begun", || stand_in::calls(call) > before).await;
        if !main_thread_exits {
            std::process::exit(0);
        }
    });
}

/// The timeouts end before NVRTC is loaded, while it loads, and during its first compiles.
#[test]
fn exit_succeeds_whenever_real_compiles_are_cancelled() {
    let step = if stand_in::is_full_size() { 1 } else { 12 };
    let cases = Vec::from_iter((0..100).step_by(step).map(|millis| (Libraries::RealNvrtc, millis)));
    stand_in::run_each_with(&cases, async |millis| {
        let compile = async |number| Kernel::builder("k").cuda(source(number)).compile(SM_80).await;
        let _ = timeout(Duration::from_millis(millis), join_all((0..4).map(compile))).await;
    });
}
