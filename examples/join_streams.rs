//! Gives each branch of a join its own stream. All branches read one buffer, and each waits
//! automatically for the stream that fills that buffer.

use futures::future::try_join_all;
use gpu_futures::{Buffer, Device, Result, Stream, current_stream};

async fn branch(shared: &Buffer<u32>, index: u32) -> Result<()> {
    let mut own = Buffer::zeros(shared.len())?;
    own.copy_from(shared)?;
    own.view_mut(..1)?.fill(index)?;
    let start = own.view(..3)?.to_vec().await?;
    assert_eq!(start, [index, 7, 7]);
    println!("{}: {start:?}", current_stream()?);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let device = Device::best()?;
    let streams = (0..4).map(|_| Stream::new(&device)).collect::<Result<Vec<_>>>()?;
    let shared = Buffer::full(1 << 22, 7)?;

    try_join_all(
        streams.iter().zip(0..).map(|(stream, index)| stream.scope(branch(&shared, index))),
    )
    .await?;
    try_join_all(streams.iter().map(Stream::completed)).await?;
    println!("joined {} streams", streams.len());
    Ok(())
}
