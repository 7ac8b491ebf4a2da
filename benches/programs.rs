//! Fusion, replay, the kernel cache, and the cost of a warm run. Sections: `fusion`, `replay`,
//! `cache`, `warm`.

mod support;

use std::time::Instant;

use gpu_futures::program::{Bindings, Compiler, Program, Scheduler};
use gpu_futures::{
    Buffer, Completion, Device, Error, Kernel, LaunchConfig, Parameter, Result, Stream, Target,
    kernel_cache, ops,
};
use support::{Goal, median_seconds, quantile, report, rounds, size, wanted};

const SMALL: usize = 64;
const ADD: &str = r#"extern "C" __global__ void add(const float* x, const float* y, float* z, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) z[i] = x[i] + y[i];
}"#;

#[tokio::main]
async fn main() -> Result<()> {
    let device = Device::best()?;
    println!("on {device}");
    let all = async {
        if wanted("fusion") {
            fusion(&device).await?;
        }
        if wanted("replay") {
            replay(&device).await?;
            update(&device).await?;
        }
        if wanted("warm") {
            warm(&device).await?;
        }
        if wanted("cache") {
            cache(&device).await?;
        }
        Ok(())
    };
    Stream::new(&device)?.scope(all).await
}

async fn fusion(device: &Device) -> Result<()> {
    let len = size(1 << 24);
    let builder = Program::builder();
    let compiler = Compiler::new();
    let x = builder.input::<f32>("x", len);
    let y = builder.input("y", len);
    builder.output("z", ((((x + y) * 0.5 * x + y) * 1.5 * y) + x) * 0.25);
    let executable = compiler.load(compiler.register(&builder.build()?), device).await?;

    let x = Buffer::full(len, 1.25f32)?;
    let y = Buffer::full(len, 0.3f32)?;
    let [mut a, mut b, mut z] = [(); 3].map(|()| Buffer::<f32>::zeros(len).unwrap());
    let mut one_by_one = || {
        ops::add(&mut a, &x, &y)?;
        ops::scale(&mut b, &a, 0.5)?;
        ops::multiply(&mut a, &b, &x)?;
        ops::add(&mut b, &a, &y)?;
        ops::scale(&mut a, &b, 1.5)?;
        ops::multiply(&mut b, &a, &y)?;
        ops::add(&mut a, &b, &x)?;
        ops::scale(&mut b, &a, 0.25)
    };
    let apart = median_seconds(15, async || one_by_one().unwrap().await.unwrap()).await;
    let mut bindings = Bindings::new();
    bindings.input("x", &x).input("y", &y).output("z", &mut z);
    let mut run = || executable.run(Scheduler::Sequential, &mut bindings);
    let fused = median_seconds(15, async || run().unwrap().await.unwrap()).await;
    assert!(z.to_vec().await? == b.to_vec().await?);

    println!(
        "8 operations on {len} f32: {:.2} ms one by one, {:.2} ms fused",
        apart * 1e3,
        fused * 1e3
    );
    let goal = if device.target()? == Target::Host { 2.5 } else { 4.0 };
    report("fused, times faster than one by one", apart / fused, Goal::AtLeast(goal));
    Ok(())
}

async fn add_kernel(device: &Device) -> Result<Kernel> {
    let body = |x: &[f32], y: &[f32], z: &mut [f32], _: u32| {
        z.iter_mut().zip(x.iter().zip(y)).for_each(|(z, (x, y))| *z = x + y);
    };
    Kernel::builder("add").cuda(ADD).cpu(body).load(device).await
}

fn add(
    kernel: &Kernel,
    x: &Buffer<f32>,
    y: &Buffer<f32>,
    z: &mut Buffer<f32>,
) -> Result<Completion> {
    // SAFETY: all buffers here have `SMALL` elements.
    unsafe { kernel.launch(LaunchConfig::for_len(SMALL), (x, y, z, SMALL as u32)) }
}

/// The median seconds for each call of each way, with `batch` calls before each wait. The ways take
/// turns, so that a change in the machine's speed reaches all alike.
async fn compare<const WAYS: usize>(
    batch: usize,
    mut call: impl AsyncFnMut(usize) -> Result<Completion>,
) -> Result<[f64; WAYS]> {
    let mut samples = [(); WAYS].map(|()| Vec::new());
    for _ in 0..rounds(size(2000)) {
        for (way, samples) in samples.iter_mut().enumerate() {
            let start = Instant::now();
            for _ in 1..batch {
                call(way).await?;
            }
            call(way).await?.await?;
            samples.push(start.elapsed().as_secs_f64() / batch as f64);
        }
    }
    Ok(samples.map(|mut samples| quantile(&mut samples, 0.5)))
}

async fn replay(device: &Device) -> Result<()> {
    let kernel = add_kernel(device).await?;
    let x = Buffer::full(SMALL, 1.0)?;
    let mut z = Buffer::zeros(SMALL)?;
    let mut hundred = || {
        (1..100).try_for_each(|_| add(&kernel, &x, &x, &mut z).map(drop))?;
        add(&kernel, &x, &x, &mut z)
    };
    let graph = device.current_stream().capture(|| hundred().map(drop))?;
    let [launched, replayed] =
        compare(1, async |way| if way == 0 { hundred() } else { graph.launch() }).await?;
    println!(
        "100 small kernels: {:.1} µs launched, {:.1} µs replayed",
        launched * 1e6,
        replayed * 1e6
    );
    report("replayed, times faster than launched", launched / replayed, Goal::AtLeast(5.0));
    Ok(())
}

async fn update(device: &Device) -> Result<()> {
    let source = r#"extern "C" __global__ void affine(const float* x, float* y, float a, float b) {
        y[threadIdx.x] = a * x[threadIdx.x] + b;
    }"#;
    let body = |x: &[f32], y: &mut [f32], a: f32, b: f32| {
        y.iter_mut().zip(x).for_each(|(y, x)| *y = a * x + b);
    };
    let kernel = Kernel::builder("affine").cuda(source).cpu(body).load(device).await?;
    let x = Buffer::full(SMALL, 1.0f32)?;
    let mut y = Buffer::<f32>::zeros(SMALL)?;
    let a = Parameter::new(1.0f32);
    let b = Parameter::new(0.0f32);
    let config = LaunchConfig::new([1; 3], [SMALL as u32, 1, 1]);
    // The first `users` kernels take the parameters.
    let mut hundred = |users: usize| {
        let launch = |_, index| {
            if index < users {
                // SAFETY: both buffers have an element for each thread.
                unsafe { kernel.launch(config, (&x, &mut y, &a, &b)) }.map(Some)
            } else {
                // SAFETY: as above.
                unsafe { kernel.launch(config, (&x, &mut y, 1.0f32, 0.0f32)) }.map(Some)
            }
        };
        (0..100).try_fold(None, launch).map(Option::unwrap)
    };
    let mut capture = |users| device.current_stream().capture(|| hundred(users).map(drop));
    let graphs = [capture(2)?, capture(100)?];
    let mut value = 0.0;
    let [launched, in_two, in_all] = compare(1, async |way| {
        let Some(graph) = graphs.get(way.wrapping_sub(1)) else { return hundred(0) };
        value += 1.0;
        graph.set(&a, value).and(graph.set(&b, value))?;
        graph.launch()
    })
    .await?;
    println!(
        "with two updated scalars: {:.1} µs launched; {:.1} µs replayed if 2 kernels take them, {:.1} if all do",
        launched * 1e6,
        in_two * 1e6,
        in_all * 1e6
    );
    for (users, replayed) in [("2", in_two), ("all", in_all)] {
        let name = format!("updated in {users} and replayed, times faster than launched");
        report(&name, launched / replayed, Goal::AtLeast(5.0));
    }
    Ok(())
}

async fn warm(device: &Device) -> Result<()> {
    let kernel = add_kernel(device).await?;
    let builder = Program::builder();
    let compiler = Compiler::new();
    builder.output("z", builder.input::<f32>("x", SMALL) + builder.input("y", SMALL));
    let key = compiler.register(&builder.build()?);
    let executable = compiler.load(key, device).await?;
    let [x, y, mut z] = [(); 3].map(|()| Buffer::<f32>::zeros(SMALL).unwrap());
    for (batch, how) in [(1, "each awaited"), (100, "100 before each wait")] {
        let [direct, loaded, by_key] = compare(batch, async |way| {
            if way == 0 {
                return add(&kernel, &x, &y, &mut z);
            }
            let mut bindings = Bindings::new();
            bindings.input("x", &x).input("y", &y).output("z", &mut z);
            match way {
                1 => executable.run(Scheduler::Sequential, &mut bindings),
                _ => compiler.run(key, Scheduler::Sequential, &mut bindings).await,
            }
        })
        .await?;
        println!("a direct launch, {how}: {:.2} µs", direct * 1e6);
        report("  Executable::run, times its cost", loaded / direct, Goal::AtMost(1.3));
        report("  Compiler::run by key, times its cost", by_key / direct, Goal::AtMost(1.3));
    }
    Ok(())
}

async fn cache(device: &Device) -> Result<()> {
    let target = match device.target()? {
        Target::Host => Target::Cuda { major: 9, minor: 0 },
        target => target,
    };
    let folder = tempfile::tempdir().unwrap();
    kernel_cache::set_directory(Some(folder.path().to_owned()));
    kernel_cache::set_memory_limit(0);
    // Each differs in its code, since NVRTC may have a cache of its own.
    let salt = rand::random_range(2..1 << 23);
    let kernels =
        (0..rounds(15)).map(|n| ADD.replace("+ y[i]", &format!("+ y[i] * {}.0f", salt + n)));
    let kernels: Vec<_> = kernels.map(|source| Kernel::builder("add").cuda(source)).collect();

    let mut medians = [0.0; 2];
    let earlier_hits = kernel_cache::stats().disk_hits;
    for median in &mut medians {
        let mut samples = Vec::new();
        for kernel in &kernels {
            let start = Instant::now();
            match kernel.compile(target).await {
                Err(error @ Error::LibraryMissing { .. }) => {
                    println!("skipped the kernel cache: {error}");
                    return Ok(());
                }
                compiled => drop(compiled?),
            }
            samples.push(start.elapsed().as_secs_f64());
        }
        *median = quantile(&mut samples, 0.5);
    }
    assert_eq!(kernel_cache::stats().disk_hits - earlier_hits, kernels.len() as u64);
    let [compiled, read] = medians;
    println!(
        "a kernel for {target}: {:.2} ms compiled, {:.3} ms from disk",
        compiled * 1e3,
        read * 1e3
    );
    report("a disk hit, times faster than compiling", compiled / read, Goal::AtLeast(20.0));
    Ok(())
}
