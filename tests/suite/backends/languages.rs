//! Kernels and programs on devices from outside the crate.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use futures::future::try_join_all;
use gpu_futures::backend::{
    Backend, ImageLoader, LoadedModule, Loader, Progress, Queue, QueueOptions, Toolchain,
};
use gpu_futures::program::{Bindings, Compiler, Program};
use gpu_futures::{
    Buffer, Device, Error, Kernel, LaunchConfig, Module, Result, Target, kernel_cache,
};

use super::calling::Calling;
use super::compiles::AnyKernel;
use super::stack::Stack;
use crate::program_results::SCHEDULERS;
use crate::support::{SM_90, isolated_with};

/// Runs `y = max(gain * x, 0) + sum(x)`, with enough elements for several partial sums.
async fn run_a_program(device: &Device) -> Result<()> {
    const LEN: usize = 10_000;
    let builder = Program::builder();
    let x = builder.input::<f64>("x", LEN);
    builder.output("y", (x * builder.parameter("gain")).max(0.0) + x.sum());
    let compiler = Compiler::new();
    let key = compiler.register(&builder.build()?);
    assert_eq!(compiler.load(key, device).await?.launches(), 3);

    let _guard = device.default_stream().enter();
    let x = Buffer::from_vec([-1.0, 2.0].repeat(LEN / 2)).await?;
    for scheduler in SCHEDULERS {
        let mut y = Buffer::<f64>::zeros(LEN)?;
        let mut bindings = Bindings::new();
        bindings.input("x", &x).parameter("gain", 3.0f64).output("y", &mut y);
        compiler.run(key, scheduler, &mut bindings).await?;
        drop(bindings);
        assert_eq!(y.to_vec().await?, [5000.0, 5006.0].repeat(LEN / 2));
    }
    Ok(())
}

#[tokio::test]
async fn a_device_with_its_own_language_runs_a_fused_program() -> Result<()> {
    let toy = Stack::default();
    run_a_program(&Device::from_backend("stack", toy.clone())?).await?;
    // The two sums have the same code.
    assert_eq!(toy.loads.load(Relaxed), 2);
    Ok(())
}

#[tokio::test]
async fn a_device_that_runs_on_the_host_runs_a_fused_program() -> Result<()> {
    run_a_program(&Device::from_backend("calling", Calling)?).await
}

#[tokio::test]
async fn kernels_of_one_source_are_compiled_and_loaded_once() -> Result<()> {
    if !isolated_with(&[("GPU_FUTURES_CACHE", "off")]) {
        return Ok(());
    }
    let toy = Stack::default();
    let device = Device::from_backend("stack", toy.clone())?;
    let source: String = (0..64).map(|n| format!("times{n}: @0 {n} * !1\r\n")).collect();
    let builder =
        |name: &str| Kernel::builder(name).cuda("not for this device").source(" Stack", &source);
    let load = |n| {
        let (builder, device) = (builder(&format!("times{n}")), &device);
        async move { builder.load(device).await }
    };
    let kernels = try_join_all((0..64).map(load)).await?;
    let counts = || (toy.compiles.load(Relaxed), toy.loads.load(Relaxed));
    assert_eq!((counts(), kernel_cache::stats().memory_hits), ((1, 1), 63));

    let _guard = device.default_stream().enter();
    let (x, mut y) = (Buffer::full(2, 1.5f64)?, Buffer::<f64>::zeros(2)?);
    // SAFETY: both buffers have two elements.
    unsafe { kernels[42].launch(LaunchConfig::for_len(2), (&x, &mut y, 2u64)) }?;
    assert_eq!(y.to_vec().await?, [63.0; 2]);

    assert!(matches!(builder("times64").load(&device).await, Err(Error::EntryNotFound { .. })));
    drop(kernels);
    load(0).await?;
    assert_eq!(counts(), (1, 2), "a module goes with its last kernel");
    Ok(())
}

#[tokio::test]
async fn a_back_end_that_knows_no_variables_has_modules_without_them() -> Result<()> {
    let toy = Stack::default();
    let device = Device::from_backend("stack", toy.clone())?;
    let module =
        Module::builder().source("stack", "a: @0 2 * !1\nb: @0 3 * !1").load(&device).await?;
    let _guard = device.default_stream().enter();
    let (mut x, mut y) = (Buffer::full(1, 7.0f64)?, Buffer::<f64>::zeros(1)?);
    // SAFETY: both buffers have one element.
    unsafe { module.kernel("a")?.launch(LaunchConfig::for_len(1), (&x, &mut y, 1u64)) }?;
    // SAFETY: as above.
    unsafe { module.kernel("b")?.launch(LaunchConfig::for_len(1), (&y, &mut x, 1u64)) }?;
    assert_eq!((x.to_vec().await?, toy.loads.load(Relaxed)), (vec![42.0], 1));
    assert!(matches!(module.variable::<u8>("v"), Err(Error::Unsupported { .. })));

    let on_cpu = Module::builder().cpu("unrelated", || ()).load(&Device::open("cpu")?).await?;
    assert!(on_cpu.kernel("c").unwrap_err().to_string().contains("unrelated"));
    assert!(module.kernel("c").unwrap_err().to_string().contains("Check the spelling"));
    Ok(())
}

#[tokio::test]
async fn a_kernel_needs_sound_source_in_the_device_s_language() -> Result<()> {
    let device = Device::from_backend("stack", Stack::default())?;
    let foreign = Kernel::builder("k").cuda("").cpu(|| ()).load(&device).await;
    assert!(matches!(foreign, Err(Error::NoBody { needs, .. }) if needs.contains("`source`")));
    let wrong = Kernel::builder("k").source("stack", "1 2 +").load(&device).await;
    assert!(matches!(wrong, Err(Error::Compile { log, .. }) if log == "no name: 1 2 +"));
    Ok(())
}

#[tokio::test]
async fn an_outside_device_for_cuda_code_loads_each_image_once() -> Result<()> {
    static LOADED: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
    struct Outside;

    // SAFETY: the queues are those of `Calling`.
    unsafe impl Backend for Outside {
        fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
            Calling.queue(options, progress)
        }

        fn capacity(&self) -> usize {
            0
        }

        fn loader(&self) -> Option<Loader<'_>> {
            Some(Loader::Images(self))
        }
    }

    impl ImageLoader for Outside {
        fn target(&self) -> Option<Target> {
            Some(SM_90)
        }

        fn toolchain(&self) -> Arc<dyn Toolchain> {
            gpu_futures::cuda::toolchain(SM_90).unwrap()
        }

        fn load(&self, _: &str, image: &[u8]) -> Result<Arc<dyn LoadedModule>> {
            LOADED.lock().unwrap().push(image.to_vec());
            Ok(Arc::new(AnyKernel))
        }
    }

    let device = Device::from_backend("outside", Outside)?;
    let mut live = Vec::new();
    for name in ["a", "b", "a"] {
        live.push(Kernel::builder(name).ptx("code").load(&device).await?);
    }
    let module = Module::builder().ptx("module").load(&device).await?;
    assert_eq!([module.kernel("c")?.name(), module.kernel("d")?.name()], ["c", "d"]);
    assert_eq!(*LOADED.lock().unwrap(), [&b"code"[..], b"module"]);
    Ok(())
}
