//! How late a 1 ms timer is on a runtime with one thread, beside each way of getting the vectors.

use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use embed::embedder::Embedder;

const PASSES: usize = 10;
const TICK: Duration = Duration::from_millis(1);

/// Prints the lateness of the ticks beside `pass`, and returns its mean in milliseconds.
async fn measure(name: &str, pass: impl AsyncFn() -> Result<()>) -> Result<f64> {
    let mut lateness = Vec::new();
    let mut timer = tokio::time::interval(TICK);
    let ticks = async {
        // The timer makes up for the ticks that it has missed, so each millisecond counts once.
        loop {
            let due = timer.tick().await;
            lateness.push(due.elapsed().as_secs_f64() * 1e3);
        }
    };
    let passes = async {
        let mut busy = Duration::ZERO;
        for _ in 0..PASSES {
            let start = Instant::now();
            pass().await?;
            busy += start.elapsed();
            tokio::time::sleep(5 * TICK).await;
        }
        anyhow::Ok(busy / PASSES as u32)
    };
    let time = tokio::select! {
        never = ticks => never,
        time = passes => time?,
    };
    lateness.sort_by(f64::total_cmp);
    let mean = lateness.iter().sum::<f64>() / lateness.len() as f64;
    let (median, worst) = (lateness[lateness.len() / 2], lateness[lateness.len() - 1]);
    println!(
        "{name}: {time:.1?} a pass; lateness in ms: median {median:.1}, mean {mean:.1}, worst {worst:.1}"
    );
    Ok(mean)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let embedder = Embedder::new(0).await?;
    let model = &embedder.model;
    let texts = vec!["A tokio program waits for the GPU as it waits for a socket."; 4];
    let texts = model.tokenizer.encode_batch(texts, true).map_err(Error::msg)?;
    let blocking = async || Ok(model.forward(&texts)?.to_vec2::<f32>().map(drop)?);
    let blocking = measure("candle's to_vec", blocking).await?;
    let awaited = measure("awaited", async || embedder.embed(&texts).await.map(drop)).await?;
    println!("mean lateness, awaited over blocking: {:.3}", awaited / blocking);
    Ok(())
}
