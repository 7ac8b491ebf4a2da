//! What the tests share.

#[path = "../common/mod.rs"]
mod common;

use std::process::Command;

pub use common::*;
use gpu_futures::testing::{Gate, fault};
use gpu_futures::{Device, Error, Kernel, KernelBuilder, Result, Stream, Target, WaitMode};
use tokio::sync::{Mutex, MutexGuard};

pub const MODES: [WaitMode; 4] =
    [WaitMode::Adaptive, WaitMode::Spin, WaitMode::Poll, WaitMode::Callback];

/// The device under test, and the right to use it.
///
/// On a GPU the tests take turns: loading a kernel waits for every stream, another test's held
/// ones too.
pub struct Rig {
    pub device: Device,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Rig {
    pub async fn new() -> Self {
        static TURN: Mutex<()> = Mutex::const_new(());
        let device = Device::best().unwrap();
        let _turn = if is_gpu(&device) { Some(TURN.lock().await) } else { None };
        Self { device, _turn }
    }

    pub fn blocking() -> Self {
        futures::executor::block_on(Self::new())
    }

    pub fn stream(&self) -> Stream {
        Stream::new(&self.device).unwrap()
    }

    pub fn streams<const N: usize>(&self) -> [Stream; N] {
        std::array::from_fn(|_| self.stream())
    }

    pub fn stream_in(&self, mode: WaitMode) -> Stream {
        Stream::builder(&self.device).wait_mode(mode).build().unwrap()
    }

    /// `len` on a real GPU or if [`is_full_size`], and otherwise a 64th of it.
    pub fn size(&self, len: usize) -> usize {
        let is_real = is_gpu(&self.device) && std::env::var_os("GPU_EMULATE").is_none();
        if is_real || is_full_size() { len } else { len / 64 }
    }

    /// Says that the test was skipped, unless the device is a GPU.
    pub fn skips_without_gpu(&self) -> bool {
        if !is_gpu(&self.device) {
            does_not_apply("it needs a GPU");
        }
        !is_gpu(&self.device)
    }

    /// Says that the test was skipped, unless the device is one of NVIDIA's GPUs.
    pub fn skips_without_nvidia(&self) -> bool {
        if is_amd(&self.device) {
            does_not_apply("it needs an NVIDIA GPU");
            return true;
        }
        self.skips_without_gpu()
    }

    /// `out[i] = input[i] + amount`, for `(&input, &mut out, amount, len)`.
    pub async fn add_kernel(&self) -> Kernel {
        let source = r#"extern "C" __global__ void add(const int* in, int* out, int amount, unsigned n) {
            unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < n) out[i] = (int)((unsigned)in[i] + (unsigned)amount);
        }"#;
        let body = |input: &[i32], out: &mut [i32], amount: i32, _: u32| {
            out.iter_mut().zip(input).for_each(|(out, input)| *out = input.wrapping_add(amount));
        };
        with_cuda(Kernel::builder("add").cpu(body), source).load(&self.device).await.unwrap()
    }
}

#[cfg(feature = "compile")]
pub fn with_cuda(builder: KernelBuilder, source: &str) -> KernelBuilder {
    builder.cuda(source)
}

/// Without a compiler, the tests of kernels run only their CPU bodies.
#[cfg(not(feature = "compile"))]
pub fn with_cuda(builder: KernelBuilder, _source: &str) -> KernelBuilder {
    builder
}

/// Whether it runs kernels' device code, rather than their CPU bodies.
pub fn runs_cuda(device: &Device) -> bool {
    matches!(device.target(), Ok(Target::Cuda { .. } | Target::Hip { .. }))
}

pub fn is_gpu(device: &Device) -> bool {
    runs_cuda(device) && !device.to_string().starts_with("emulator")
}

pub fn is_amd(device: &Device) -> bool {
    matches!(device.target(), Ok(Target::Hip { .. }))
}

/// A target to compile for with no device.
pub const SM_90: Target = Target::Cuda { major: 9, minor: 0 };

/// Says that the test was skipped, unless NVRTC can be loaded.
#[cfg(feature = "compile")]
pub async fn skips_without_nvrtc() -> bool {
    // This cannot compile, so it leaves nothing in the kernel cache.
    let probe = Kernel::builder("probe").cuda("\0").compile(SM_90).await;
    let is_missing = matches!(probe, Err(Error::LibraryMissing { .. }));
    if is_missing {
        skipped("it needs NVRTC");
    }
    is_missing
}

/// Says that the test was skipped, unless NVRTC can be loaded and is NVIDIA's own.
#[cfg(feature = "compile")]
pub async fn skips_without_real_nvrtc() -> bool {
    if std::env::var_os("GPU_EMULATE").is_some() {
        does_not_apply("it needs NVIDIA's NVRTC, not the stand-in");
        return true;
    }
    skips_without_nvrtc().await
}

/// Whether NVIDIA's NVRTC can be loaded, and finds NVIDIA's headers.
#[cfg(feature = "compile")]
pub async fn has_headers() -> bool {
    // This never compiles, so it leaves nothing in the kernel cache.
    let source = "#if __has_include(<cuda_fp16.h>) && __has_include(<cuda/std/limits>) && \
        __has_include(<crt/host_defines.h>)\n#error installed\n#endif\n#include <absent.h>";
    let error = Kernel::builder("probe").cuda(source).compile(SM_90).await.unwrap_err();
    error.to_string().contains("#error directive: installed")
}

/// Says that the test was skipped, unless [`has_headers`].
#[cfg(feature = "compile")]
pub async fn skips_without_headers() -> bool {
    let is_missing = !has_headers().await;
    if is_missing {
        skipped("it needs NVIDIA's NVRTC and headers");
    }
    is_missing
}

/// Whether cuBLAS, or whatever else the device needs, is there.
#[cfg(feature = "ops")]
pub async fn can_multiply(rig: &Rig) -> bool {
    match gpu_futures::ops::prepare_matmul(&rig.device).await {
        Err(Error::LibraryMissing { .. }) => skipped("it needs cuBLAS"),
        Err(Error::Unsupported { .. }) if is_amd(&rig.device) => {
            does_not_apply("HIP has no matrix products");
        }
        prepared => return prepared.map(|()| true).unwrap(),
    }
    false
}

pub fn cpu_stream(index: usize) -> Stream {
    Stream::new(&Device::open(&format!("cpu:{index}")).unwrap()).unwrap()
}

/// Makes `stream` fault, on any device, once the gate is opened.
pub fn fault_behind_a_gate(stream: &Stream) -> Gate {
    let source = cpu_stream(6);
    let gate = Gate::hold(&source).unwrap();
    fault(&source).unwrap();
    stream.wait_stream(&source).unwrap();
    gate
}

#[track_caller]
pub fn assert_fault<T: std::fmt::Debug>(result: Result<T>, text: &str) {
    assert!(
        matches!(&result, Err(Error::Fault { message }) if message.contains(text)),
        "{result:?}"
    );
}

/// Returns a command that starts this program again. A program for another processor needs the emulator that
/// `GPU_FUTURES_TEST_RUNNER` names.
pub fn this_program() -> Command {
    let program = std::env::current_exe().unwrap();
    let Some(runner) = std::env::var_os("GPU_FUTURES_TEST_RUNNER") else {
        return Command::new(program);
    };
    let mut command = Command::new(runner);
    command.arg(program);
    command
}

/// Runs the calling test again in a process of its own, for tests of what a whole process shares.
/// Returns `true` in that process, and `false` in this one once the other has passed.
pub fn isolated() -> bool {
    isolated_with(&[])
}

pub fn isolated_with(variables: &[(&str, &str)]) -> bool {
    const MARK: &str = "GPU_FUTURES_ISOLATED";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let test = test_name();
    let mut command = this_program();
    command.args([&test, "--exact", "--nocapture"]).env(MARK, "1").envs(variables.iter().copied());
    let output = command.output().unwrap();
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains("running 1 test"), "{stdout}\n{stderr}");
    false
}
