//! Builds a program, compiles it once, and runs it under each scheduler.

use std::time::Instant;

use gpu_futures::program::{Bindings, Compiler, Program, Scheduler};
use gpu_futures::{Buffer, Device, Generator, Result, kernel_cache};

const LEN: usize = 1 << 18;
const RUNS: u32 = 20;

/// Builds a program that computes the softmax of `x` at a given temperature, and the root mean
/// square of `x`.
fn build() -> Result<Program> {
    let builder = Program::builder();
    let x = builder.input::<f32>("x", LEN);
    let weights = (x / builder.parameter("temperature")).exp();
    builder.output("softmax", weights / weights.sum());
    builder.output("rms", ((x * x).sum() / LEN as f32).sqrt());
    builder.build()
}

#[tokio::main]
async fn main() -> Result<()> {
    let device = Device::best()?;
    let compiler = Compiler::new();
    let key = compiler.register(&build()?);
    let start = Instant::now();
    let launches = compiler.load(key, &device).await?.launches();
    let target = device.target()?;
    let time = start.elapsed();
    println!("program {key:.16}: {launches} launches for {target}, ready in {time:.1?}");

    let mut x = Buffer::<f32>::zeros(LEN)?;
    Generator::new(7).normal(&mut x, 0.0, 1.0)?;
    let values: Vec<_> = x.to_vec().await?.into_iter().map(f64::from).collect();
    let total: f64 = values.iter().map(|x| (x / 2.0).exp()).sum();
    let true_rms = (values.iter().map(|x| x * x).sum::<f64>() / LEN as f64).sqrt();
    let is_near = |found: f32, expected: f64| (f64::from(found) / expected - 1.0).abs() < 1e-5;

    for scheduler in [Scheduler::Sequential, Scheduler::Parallel, Scheduler::Replay] {
        let mut softmax = Buffer::<f32>::zeros(LEN)?;
        let mut rms = Buffer::<f32>::zeros(1)?;
        let mut bindings = Bindings::new();
        bindings.input("x", &x).parameter("temperature", 2.0f32);
        bindings.output("softmax", &mut softmax).output("rms", &mut rms);
        let start = Instant::now();
        for _ in 0..RUNS {
            let completion = compiler.run(key, scheduler, &mut bindings).await?;
            completion.await?;
        }
        let time = start.elapsed() / RUNS;

        let softmax = softmax.to_vec().await?;
        let rms = rms.to_vec().await?[0];
        assert!(softmax.iter().zip(&values).all(|(&p, x)| is_near(p, (x / 2.0).exp() / total)));
        assert!(is_near(rms, true_rms));
        println!("{:<10} {time:>8.1?} a run, and correct (rms {rms:.4})", format!("{scheduler:?}"));
    }
    println!("{:?}\nkernel cache: {:?}", compiler.stats(), kernel_cache::stats());
    Ok(())
}
