//! Estimates π on several streams, and prints a histogram of a normal fill.
//!
//!     cargo run --release --example random

use futures::future::try_join_all;
use gpu_futures::{Buffer, Device, Generator, Result, Stream, ops};

const STREAMS: u64 = 4;
const POINTS: usize = 1 << 22;

#[tokio::main]
async fn main() -> Result<()> {
    let device = Device::best()?;
    println!("on {device}");

    // Each stream has its own seed, so the result does not depend on which runs first.
    let mut estimates = Vec::new();
    for seed in 0..STREAMS {
        estimates.push(Stream::new(&device)?.scope(estimate_pi(Generator::new(seed))));
    }
    let estimates = try_join_all(estimates).await?;
    for (stream, estimate) in estimates.iter().enumerate() {
        println!("stream {stream}: π ≈ {estimate:.5}");
    }
    println!("together: π ≈ {:.5}\n", estimates.iter().sum::<f64>() / STREAMS as f64);

    histogram(Generator::new(STREAMS)).await
}

/// Four times the share of points in the unit square that lie within 1 of its corner.
async fn estimate_pi(mut generator: Generator) -> Result<f64> {
    let mut coordinate = Buffer::<f32>::zeros(POINTS)?;
    let mut squares = [Buffer::zeros(POINTS)?, Buffer::zeros(POINTS)?];
    for square in &mut squares {
        generator.uniform(&mut coordinate, 0.0..1.0)?;
        ops::multiply(square, &coordinate, &coordinate)?;
    }
    let mut distances = Buffer::zeros(POINTS)?;
    ops::add(&mut distances, &squares[0], &squares[1])?;

    // All of the above was only queued. This is the first wait.
    let inside = distances.to_vec().await?.into_iter().filter(|&squared| squared < 1.0).count();
    Ok(4.0 * inside as f64 / POINTS as f64)
}

async fn histogram(mut generator: Generator) -> Result<()> {
    let mut values = Buffer::<f32>::zeros(POINTS)?;
    generator.normal(&mut values, 0.0, 1.0)?;
    println!("{POINTS} normal values, with a mean of {:.4}:", ops::mean(&values)?.await?);

    let mut counts = [0usize; 17];
    for value in values.to_vec().await? {
        counts[(2.0 * value + 8.5).clamp(0.0, 16.0) as usize] += 1;
    }
    for (bin, count) in counts.into_iter().enumerate() {
        let centre = bin as f32 / 2.0 - 4.0;
        println!("{centre:>5.1} {count:>7} {}", "#".repeat(count * 300 / POINTS));
    }
    Ok(())
}
