//! Awaits an event while the same thread goes on running another task.

use std::time::Duration;

use gpu_futures::{Buffer, Device, Event, Result, Stream};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let stream = Stream::new(&Device::best()?)?;
    let event = Event::new();
    let ones = {
        let _guard = stream.enter();
        let ones = Buffer::full(1 << 20, 1.0f32)?;
        // The sleep stands in for a long kernel.
        stream.launch_host(|| std::thread::sleep(Duration::from_millis(50)))?;
        event.record()?;
        ones
    };

    let ticker = tokio::spawn(async {
        loop {
            println!("the thread is free for other tasks");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    });
    event.await?;
    ticker.abort();

    println!("{stream} is done: the sum is {}", ones.to_vec().await?.iter().sum::<f32>());
    Ok(())
}
