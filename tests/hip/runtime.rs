//! What differs on HIP. `tests/suite` covers what does not.
//!
//! The tests run on the GPU that `GPU_FUTURES_DEVICE` names if it is one of AMD's, and otherwise on the HIP face of
//! `gpu-emulate`.

use std::ffi::c_void;
use std::process::Command;
use std::ptr::null_mut;
use std::time::Duration;

use gpu_emulate::{Installation, Nvrtc, find_hiprtc};
use gpu_futures::testing::{Gate, conformance_in};
use gpu_futures::{
    Buffer, Device, Error, Kernel, LaunchConfig, Result, Stream, Target, WaitMode, hip,
};
use libloading::Library;
use tokio::time::timeout;

/// This only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

/// Returns the chosen AMD GPU, or else does as [`on_the_face`].
fn on_a_gpu() -> Option<Device> {
    let chosen = std::env::var_os("GPU_FUTURES_DEVICE").map(|_| Device::best().unwrap());
    chosen.filter(|device| matches!(device.target(), Ok(Target::Hip { .. }))).or_else(on_the_face)
}

/// Runs the calling test again in a process that has the stand-in. Returns the device in that process, and
/// `None` in this one once the other has passed.
fn on_the_face() -> Option<Device> {
    if std::env::var_os("GPU_EMULATE").is_some() {
        return Some(Device::open("hip:0").unwrap());
    }
    let nvrtc = Nvrtc::find().expect("the test needs NVRTC");
    let installation =
        Installation::new(env!("CARGO_TARGET_TMPDIR").as_ref(), Some(&nvrtc)).unwrap();
    let output = Command::new(std::env::current_exe().unwrap())
        .args([std::thread::current().name().unwrap(), "--exact", "--ignored", "--nocapture"])
        .envs([("GPU_EMULATE", "1"), ("GPU_EMULATE_ABORT", "1"), ("GPU_EMULATE_MACHINE", "amd=1")])
        .env("LD_LIBRARY_PATH", installation.hip_libraries())
        .env("GPU_EMULATE_NVRTC", nvrtc.builtins)
        .env("GPU_EMULATE_HIPRTC", find_hiprtc().expect("the test needs ROCm"))
        .env("GPU_FUTURES_CACHE", installation.root().join("kernels"))
        .output()
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}\n{stderr}");
    None
}

async fn store(device: &Device) -> Result<Kernel> {
    Kernel::builder("store")
        .cuda("__global__ void store(int* x, int at) { x[at] = 7; }")
        .load(device)
        .await
}

#[test]
#[ignore = "it needs ROCm"]
fn it_conforms_in_every_wait_mode() {
    let Some(device) = on_a_gpu() else { return };
    for mode in [WaitMode::Adaptive, WaitMode::Spin, WaitMode::Poll, WaitMode::Callback] {
        let report = conformance_in(&device, mode);
        let is_expected =
            |(_, why): &(_, String)| why.contains("matrix products") || why.contains("closures");
        assert!(report.failed.is_empty() && report.skipped.iter().all(is_expected), "{report}");
    }
}

#[tokio::test]
#[ignore = "it needs ROCm"]
async fn held_streams_delay_no_other_although_they_outnumber_the_hardware_queues() -> Result<()> {
    let Some(device) = on_a_gpu() else { return Ok(()) };
    let mut held = Vec::new();
    for value in 0..12 {
        let stream = Stream::new(&device)?;
        let gate = Gate::hold(&stream)?;
        held.push((gate, stream.in_scope(|| Buffer::full(4, value))?));
    }
    // Loading a kernel waits for all work that the device has.
    let free = Stream::new(&device)?.scope(async {
        let (kernel, mut x) = (store(&device).await?, Buffer::<i32>::zeros(2)?);
        // SAFETY: the buffer has that element.
        unsafe { kernel.launch(LaunchConfig::for_len(1), (&mut x, 1)) }?;
        x.to_vec().await
    });
    assert_eq!(timeout(PATIENCE, free).await.unwrap()?, [0, 7]);
    for (value, (gate, buffer)) in (0..).zip(held) {
        drop(gate);
        assert_eq!(Stream::new(&device)?.scope(buffer.to_vec()).await?, [value; 4]);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "it needs ROCm"]
async fn a_fault_fails_its_wait_although_callbacks_report_success() -> Result<()> {
    // Only the stand-in is sure to notice this kernel's stray write.
    let Some(device) = on_the_face() else { return Ok(()) };
    let (kernel, other) = (store(&device).await?, Stream::new(&Device::open("hip:1")?)?);
    let _guard = Stream::builder(&device).wait_mode(WaitMode::Callback).build()?.enter();
    let mut x = Buffer::<i32>::zeros(1)?;
    let gate = Gate::hold(&device.current_stream())?;
    // SAFETY: the stand-in checks each access before it makes it.
    let launch = unsafe { kernel.launch(LaunchConfig::for_len(1), (&mut x, 1 << 20)) }?;
    drop(gate);
    let outcome = timeout(PATIENCE, launch).await.unwrap();
    assert!(matches!(outcome, Err(Error::DeviceLost { code: Some(700), .. })), "{outcome:?}");
    let elsewhere = other.scope(async { Buffer::<u8>::zeros(1)?.to_vec().await }).await;
    assert!(matches!(elsewhere, Err(Error::DeviceLost { .. })), "{elsewhere:?}");
    Ok(())
}

#[tokio::test]
#[ignore = "it needs ROCm"]
async fn a_bad_launch_is_refused_at_the_call_even_behind_a_hold() -> Result<()> {
    let Some(device) = on_a_gpu() else { return Ok(()) };
    let (kernel, _guard) = (store(&device).await?, Stream::new(&device)?.enter());
    let (mut x, _gate) = (Buffer::<i32>::zeros(1)?, Gate::hold(&device.current_stream())?);
    // SAFETY: the buffer has that element.
    let huge =
        unsafe { kernel.launch(LaunchConfig::new([1 << 24, 1, 1], [256, 1, 1]), (&mut x, 0)) };
    assert!(huge.unwrap_err().to_string().contains("under 2³² threads"));
    // SAFETY: as above.
    let wide = unsafe { kernel.launch(LaunchConfig::for_len(1), (&mut x, 0u64)) };
    assert!(matches!(wide, Err(Error::Arguments { .. })), "{wide:?}");
    Ok(())
}

#[tokio::test]
#[ignore = "it needs ROCm"]
async fn a_code_object_loads_unless_it_is_truncated() -> Result<()> {
    let Some(device) = on_a_gpu() else { return Ok(()) };
    let source = "template <class T> __global__ void twice(T* x) { *x *= 2; }";
    let image = Kernel::builder("twice<float>").hip(source).compile(device.target()?).await?;
    let kernel = Kernel::builder("twice<float>").code_object(&image).load(&device).await?;
    let mut x = Buffer::full(1, 4.0f32)?;
    // SAFETY: the buffer has one element, for one thread.
    unsafe { kernel.launch(LaunchConfig::new([1; 3], [1; 3]), (&mut x,)) }?;
    assert_eq!(x.to_vec().await?, [8.0]);
    let truncated = Kernel::builder("twice<float>").code_object(&image[..500]).load(&device).await;
    assert!(matches!(truncated, Err(Error::Invalid { .. })), "{truncated:?}");
    Ok(())
}

/// Returns the library that the crate has loaded.
fn runtime() -> Library {
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut files = mappings.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let file = files.find(|file| file.contains("/libamdhip64.so")).unwrap_or("libamdhip64.so");
    // SAFETY: the library is loaded already.
    unsafe { Library::new(file) }.unwrap()
}

/// Calls a function of the runtime whose parameters have the types of these arguments.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr),*)) => {{
        // SAFETY: the test passes the types that HIP's header has.
        let function = unsafe { $library.get::<extern "C" fn($(call!(@ $argument)),*) -> u32>(stringify!($name)) };
        assert_eq!(function.unwrap()($($argument),*), 0, stringify!($name));
    }};
    (@ $argument:expr) => { _ };
}

#[tokio::test]
#[ignore = "it needs ROCm"]
async fn raw_streams_and_events_complete_with_their_work() -> Result<()> {
    static OPEN: std::sync::Barrier = std::sync::Barrier::new(2);
    extern "C" fn block(_: *mut c_void) {
        OPEN.wait();
    }

    let Some(device) = on_a_gpu() else { return Ok(()) };
    let runtime = runtime();
    let [mut stream, mut event] = [null_mut::<c_void>(); 2];
    call!(runtime.hipStreamCreateWithPriority(&raw mut stream, 1u32, 0i32));
    call!(runtime.hipEventCreateWithFlags(&raw mut event, 0u32));
    call!(runtime.hipLaunchHostFunc(stream, block as extern "C" fn(_), 0usize));
    call!(runtime.hipEventRecord(event, stream));
    // SAFETY: the stream is live.
    let of_stream = unsafe { hip::raw_stream_completed(stream) };
    // SAFETY: the event is live.
    let of_event = unsafe { hip::raw_event_completed(&device, event) };
    call!(runtime.hipEventDestroy(event));
    assert_eq!((of_stream.query()?, of_event.query()?), (false, false));
    OPEN.wait();
    call!(runtime.hipStreamDestroy(stream));
    timeout(PATIENCE, futures::future::try_join(of_stream, of_event)).await.unwrap().map(drop)
}

#[tokio::test]
#[ignore = "it needs ROCm"]
async fn a_fault_ends_the_wait_for_a_raw_stream() -> Result<()> {
    extern "C" fn block(_: *mut c_void) {
        std::thread::sleep(2 * PATIENCE);
    }

    let Some(device) = on_the_face() else { return Ok(()) };
    let (kernel, mut x) = (store(&device).await?, Buffer::<i32>::zeros(1)?);
    let (runtime, mut stream) = (runtime(), null_mut::<c_void>());
    device.completed().await?;
    // The stream is on the other GPU, so that it shares no hardware queue with the kernel.
    call!(runtime.hipSetDevice(1i32));
    call!(runtime.hipStreamCreateWithPriority(&raw mut stream, 1u32, 0i32));
    call!(runtime.hipLaunchHostFunc(stream, block as extern "C" fn(_), 0usize));
    // SAFETY: the stream is live.
    let completed = unsafe { hip::raw_stream_completed(stream) };
    assert!(!completed.query()?);
    // SAFETY: the stand-in checks each access before it makes it.
    unsafe { kernel.launch(LaunchConfig::for_len(1), (&mut x, 1 << 20)) }?;
    let outcome = timeout(PATIENCE, completed).await.unwrap();
    assert!(matches!(outcome, Err(Error::DeviceLost { code: Some(700), .. })), "{outcome:?}");
    Ok(())
}
