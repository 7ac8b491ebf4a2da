//! Times work by the device's own clock, without blocking a thread.

use gpu_futures::{Buffer, Error, Event, Result, current_device};

#[tokio::main]
async fn main() -> Result<()> {
    let mut buffer = Buffer::<f32>::zeros(1 << 25)?;
    let start = Event::timed();
    let end = Event::timed();

    start.record()?;
    for round in 0..10 {
        buffer.fill(round as f32)?;
    }
    end.record()?;

    if start.elapsed_ms(&end) == Err(Error::NotReady) {
        println!("queued; the device is still working");
    }
    let ms = start.await_elapsed_ms(&end).await?;
    let rate = 10.0 * size_of::<f32>() as f32 * buffer.len() as f32 / ms / 1e6;
    println!("10 fills on {} took {ms:.3} ms: {rate:.1} GB/s", current_device()?);
    Ok(())
}
