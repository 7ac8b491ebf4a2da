//! Random fills and the built-in operations, at 10240² elements.
//!
//!     cargo bench --bench builtins [-- random ops matmul]

mod support;

use std::hint::black_box;
use std::time::Instant;

use gpu_futures::ops::{self, MatMulOptions, MatMulShape};
use gpu_futures::{Buffer, Device, Event, Float, Generator, Result, Stream, Target, f16};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Normal};
use support::Goal::{AtLeast, AtMost};
use support::{quantile, report, rounds, size, wanted};

const ROUNDS: usize = 5;

fn len() -> usize {
    size(10240).pow(2)
}

/// PyTorch's times over a constant fill's, all on one H200: 0.187, 0.27 and 0.26 ms against 0.10.
/// They stand in for PyTorch, which does not run here, and hold only for a GPU like that one.
const TORCH_UNIFORM: f64 = 1.87;
const TORCH_INTEGERS: f64 = 2.7;
const TORCH_NORMAL: f64 = 2.6;

#[tokio::main]
async fn main() -> Result<()> {
    let device = Device::best()?;
    let _guard = Stream::new(&device)?.enter();
    let bench =
        Bench { is_gpu: matches!(device.target(), Ok(Target::Cuda { .. } | Target::Hip { .. })) };
    println!("on {device}, the median of {} rounds", rounds(ROUNDS));
    if wanted("random") {
        bench.random().await?;
    }
    if wanted("ops") {
        bench.ops().await?;
    }
    if wanted("matmul") {
        match ops::prepare_matmul(&device).await {
            Ok(()) => {
                bench.matmul().await?;
                bench.one_row::<f32>("f32", 768).await?;
                bench.one_row::<f32>("f32", 16384).await?;
                bench.one_row::<f16>("f16", 16384).await?;
            }
            Err(error) => println!("skipped the matrix product: {error}"),
        }
    }
    Ok(())
}

struct Bench {
    is_gpu: bool,
}

impl Bench {
    /// The milliseconds, on the device's clock, of the work that `queue` queues.
    async fn time<T>(&self, what: &str, mut queue: impl FnMut() -> Result<T>) -> Result<f64> {
        // On a GPU, enough in a row to hide the first launch's latency.
        let repeats = if self.is_gpu { 20 } else { 1 };
        let start = Event::timed();
        let end = Event::timed();
        let mut samples = Vec::new();
        for _ in 0..=rounds(ROUNDS) {
            start.record()?;
            let _results = (0..repeats).map(|_| queue()).collect::<Result<Vec<_>>>()?;
            end.record()?;
            end.completed().await?;
            samples.push(f64::from(start.elapsed_ms(&end)?) / f64::from(repeats));
        }
        Ok(median_after_warm_up(what, samples))
    }

    async fn random(&self) -> Result<()> {
        let mut floats = Buffer::<f32>::zeros(len())?;
        let mut ints = Buffer::<i32>::zeros(len())?;
        let mut rng = Generator::new(1);
        let fill = self.time("constant fill", || floats.fill(0.3)).await?;
        let uniform = self.time("uniform", || rng.uniform(&mut floats, 0.0..1.0)).await?;
        let normal = self.time("normal", || rng.normal(&mut floats, 3.0, 4.0)).await?;
        let integers = self.time("integers", || rng.integers(&mut ints, -127..128)).await?;
        self.time("integers, half rejected", || rng.integers(&mut ints, -1..)).await?;

        if self.is_gpu {
            report("uniform: time over a constant fill's", uniform / fill, AtMost(1.25));
            report("integers: time over a constant fill's", integers / fill, AtMost(1.25));
            for (what, time, torch, goal) in [
                ("uniform", uniform, TORCH_UNIFORM, 1.5),
                ("integers", integers, TORCH_INTEGERS, 1.5),
                ("normal", normal, TORCH_NORMAL, 1.6),
            ] {
                let what = format!("{what}: speed over PyTorch's, as recorded on an H200");
                report(&what, torch * fill / time, AtLeast(goal));
            }
        } else {
            let bell = Normal::new(3.0f32, 4.0).expect("the deviation is finite");
            let std_uniform = time_loop("a loop over StdRng", |rng| rng.random());
            let std_normal = time_loop("the same with rand_distr::Normal", |rng| bell.sample(rng));
            report("uniform: speed over StdRng's", std_uniform / uniform, AtLeast(3.0));
            report("normal: speed over StdRng's with Normal", std_normal / normal, AtLeast(4.0));
        }
        Ok(())
    }

    async fn ops(&self) -> Result<()> {
        let mut a = Buffer::<f32>::zeros(len())?;
        let mut b = Buffer::zeros(len())?;
        let mut to = Buffer::zeros(len())?;
        Generator::new(1).fill_nonzero(&mut a)?;
        Generator::new(2).fill_nonzero(&mut b)?;
        // Bandwidths, in buffers read or written per millisecond.
        let copy = 2.0 / self.time("copy", || to.copy_from(&a)).await?;
        let add = 3.0 / self.time("add", || ops::add(&mut to, &a, &b)).await?;
        let sum = 1.0 / self.time("sum", || ops::sum(&a)).await?;
        for (what, bandwidth) in [("add", add), ("sum", sum)] {
            let what = format!("{what}: bandwidth over a copy's");
            if self.is_gpu {
                report(&what, bandwidth / copy, AtLeast(0.9))
            } else {
                println!("{what:<72} {:>9.3}", bandwidth / copy)
            }
        }
        Ok(())
    }

    async fn matmul(&self) -> Result<()> {
        let side = size(2048);
        let mut from = Buffer::<f32>::zeros(side * side)?;
        let mut to = Buffer::zeros(side * side)?;
        Generator::new(1).fill_nonzero(&mut from)?;
        let shape = MatMulShape { rows: side, inner: side, columns: side };
        let time = self
            .time(&format!("{side}² matmul"), || ops::matmul(&mut to, &from, &from, shape))
            .await?;
        println!("{:<72} {:>9.3}", "matmul: GFLOP/s", 2.0 * side.pow(3) as f64 / time / 1e6);
        Ok(())
    }

    /// Times one row by weights that exceed the processor's caches, as in a decode step.
    async fn one_row<T: Float>(&self, name: &str, columns: usize) -> Result<()> {
        let shape =
            MatMulShape { rows: 1, inner: size((1 << 26) / columns), columns: size(columns) };
        let mut weights = Buffer::<T>::zeros(shape.inner * shape.columns)?;
        let mut row = Buffer::zeros(shape.inner)?;
        let mut to = Buffer::zeros(shape.columns)?;
        Generator::new(1).fill_nonzero(&mut weights)?;
        Generator::new(2).fill_nonzero(&mut row)?;
        let read = if self.is_gpu {
            self.time("reading the weights", || ops::sum(&weights)).await?
        } else {
            time_read(weights.len() * size_of::<T>())
        };
        let plain = MatMulOptions::new();
        for (layout, options) in [("row-major", plain), ("transposed", plain.transpose_right())] {
            let what = format!("one row by {columns} columns of {layout} {name}");
            let multiply = || ops::matmul_with(&mut to, &row, &weights, shape, options);
            let time = self.time(&what, multiply).await?;
            report(&format!("{what}: time over reading them"), time / read, AtMost(1.5));
        }
        Ok(())
    }
}

/// The milliseconds that one thread takes to fill memory that it has touched before.
fn time_loop(what: &str, draw: impl Fn(&mut StdRng) -> f32) -> f64 {
    let mut rng = StdRng::seed_from_u64(1);
    let mut values = vec![0.0; len()];
    let samples = (0..=rounds(ROUNDS)).map(|_| {
        let start = Instant::now();
        values.iter_mut().for_each(|value| *value = draw(&mut rng));
        black_box(&mut values);
        start.elapsed().as_secs_f64() * 1e3
    });
    median_after_warm_up(what, samples.collect())
}

/// The milliseconds that all cores take to read `bytes` bytes once.
fn time_read(bytes: usize) -> f64 {
    let words = vec![1u64; bytes / 8];
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let samples = (0..=rounds(ROUNDS)).map(|_| {
        let start = Instant::now();
        std::thread::scope(|scope| {
            for part in black_box(&words).chunks(words.len().div_ceil(cores)) {
                scope.spawn(|| black_box(part.iter().fold(0, |all, word| all ^ word)));
            }
        });
        start.elapsed().as_secs_f64() * 1e3
    });
    median_after_warm_up("reading the weights", samples.collect())
}

fn median_after_warm_up(what: &str, mut samples: Vec<f64>) -> f64 {
    let median = quantile(&mut samples[1..], 0.5);
    println!("{what:<72} {median:>9.3} ms");
    median
}
