//! Kernels and programs on devices from outside the crate.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use futures::future::try_join_all;
use gpu_futures::backend::{
    Backend, ImageLoader, LoadedModule, Loader, Progress, Queue, QueueOptions, Toolchain,
};
use gpu_futures::program::{Bindings, Compiler, Program};
use gpu_futures::{Buffer, Device, Error, Kernel, Module, Result, Target, kernel_cache};

use super::calling::Calling;
use super::names::{Kernels, Names};
use crate::program_results::SCHEDULERS;
use crate::support::{SM_90, isolated_with};

/// This length takes several partial sums.
const LEN: usize = 10_000;

/// Returns `y = max(gain * x, 0) + sum(x)`.
fn program() -> Result<Program> {
    let builder = Program::builder();
    let x = builder.input::<f64>("x", LEN);
    builder.output("y", (x * builder.parameter("gain")).max(0.0) + x.sum());
    builder.build()
}

#[tokio::test]
async fn a_program_s_equal_loops_are_loaded_once() -> Result<()> {
    let (names, compiler) = (Names::default(), Compiler::new());
    let device = Device::from_backend("names", names.clone())?;
    let loaded = compiler.load(compiler.register(&program()?), &device).await?;
    // The two sums have the same code.
    assert_eq!((loaded.launches(), names.loads.load(Relaxed)), (3, 2));
    Ok(())
}

#[tokio::test]
async fn a_device_that_runs_on_the_host_runs_a_fused_program() -> Result<()> {
    let (device, compiler) = (Device::from_backend("calling", Calling)?, Compiler::new());
    let key = compiler.register(&program()?);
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
async fn kernels_of_one_source_are_compiled_and_loaded_once() -> Result<()> {
    if !isolated_with(&[("GPU_FUTURES_CACHE", "off")]) {
        return Ok(());
    }
    let names = Names::default();
    let device = Device::from_backend("names", names.clone())?;
    let source: String = (0..64).map(|n| format!("times{n}\r\n")).collect();
    let builder =
        |name: &str| Kernel::builder(name).cuda("not for this device").source(" Names", &source);
    let load = |n| {
        let (builder, device) = (builder(&format!("times{n}")), &device);
        async move { builder.load(device).await }
    };
    let kernels = try_join_all((0..64).map(load)).await?;
    let counts = || (names.compiles.load(Relaxed), names.loads.load(Relaxed));
    assert_eq!((counts(), kernel_cache::stats().memory_hits), ((1, 1), 63));

    assert_eq!(kernels[42].name(), "times42");
    assert!(matches!(builder("times64").load(&device).await, Err(Error::EntryNotFound { .. })));
    drop(kernels);
    load(0).await?;
    assert_eq!(counts(), (1, 2), "a module goes with its last kernel");
    Ok(())
}

#[tokio::test]
async fn a_back_end_that_knows_no_variables_has_modules_without_them() -> Result<()> {
    let names = Names::default();
    let device = Device::from_backend("names", names.clone())?;
    let module = Module::builder().source("names", "a b").load(&device).await?;
    assert_eq!([module.kernel("a")?.name(), module.kernel("b")?.name()], ["a", "b"]);
    assert_eq!(names.loads.load(Relaxed), 1);
    assert!(matches!(module.variable::<u8>("v"), Err(Error::Unsupported { .. })));

    let on_cpu = Module::builder().cpu("unrelated", || ()).load(&Device::open("cpu")?).await?;
    assert!(on_cpu.kernel("c").unwrap_err().to_string().contains("unrelated"));
    assert!(module.kernel("c").unwrap_err().to_string().contains("Check the spelling"));
    Ok(())
}

#[tokio::test]
async fn a_kernel_needs_sound_source_in_the_device_s_language() -> Result<()> {
    let device = Device::from_backend("names", Names::default())?;
    let foreign = Kernel::builder("k").cuda("").cpu(|| ()).load(&device).await;
    assert!(matches!(foreign, Err(Error::NoBody { needs, .. }) if needs.contains("`source`")));
    let wrong = Kernel::builder("k").source("names", " ").load(&device).await;
    assert!(matches!(wrong, Err(Error::Compile { log, .. }) if log == "no names"));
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
            Ok(Arc::new(Kernels::new(image)))
        }
    }

    let device = Device::from_backend("outside", Outside)?;
    let mut live = Vec::new();
    for name in ["a", "b", "a"] {
        live.push(Kernel::builder(name).ptx("a b").load(&device).await?);
    }
    let module = Module::builder().ptx("c d").load(&device).await?;
    assert_eq!([module.kernel("c")?.name(), module.kernel("d")?.name()], ["c", "d"]);
    assert_eq!(*LOADED.lock().unwrap(), [b"a b", b"c d"]);
    Ok(())
}
