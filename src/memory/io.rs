//! Copies from an `AsyncRead` and to an `AsyncWrite`. The reader or writer uses the pinned staging
//! blocks directly, while the device copies other blocks.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::copy::snapshot;
use super::staging::{CHUNK, block_for, chunk_len, room, stage};
use super::{View, ViewMut};
use crate::device::allocation::Allocation;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::stream::Stream;

/// Fills `to`, which must be the whole of a new buffer, with the next bytes of `reader`.
pub(super) async fn read<T: Element>(
    stream: &Stream,
    to: ViewMut<'_, T>,
    reader: impl AsyncRead,
) -> Result<()> {
    let mut reader = pin!(reader);
    let step = chunk_len::<T>(stream, CHUNK);
    for start in (0..to.0.len).step_by(step) {
        if start > 0 {
            // A reader that is always ready would otherwise keep the thread for the whole copy.
            tokio::task::yield_now().await;
        }
        let len = step.min(to.0.len - start);
        let block = block_for::<T>(stream, len).await?;
        let from = View::<T>::new(&block, len);
        // SAFETY: the block is idle, and has no other handle.
        let bytes = unsafe { from.region().slice_mut::<u8>() };
        let count =
            fill(reader.as_mut(), bytes).await.map_err(|error| Error::system("read", error))?;
        if count < len * size_of::<T>() {
            let found = start * size_of::<T>() + count;
            return Err(Error::ShortRead { expected: to.0.len * size_of::<T>(), found });
        }
        // Other tasks may have filled the queue during the read.
        stream.ready().await?;
        stage(stream, ViewMut(to.0.narrow(start..start + len)?), from)?;
    }
    Ok(())
}

/// Reads until `bytes` is full or the reader ends, and returns how many bytes it read.
async fn fill(mut reader: Pin<&mut impl AsyncRead>, bytes: &mut [u8]) -> io::Result<usize> {
    let mut buffer = ReadBuf::new(bytes);
    while buffer.remaining() > 0 {
        let before = buffer.remaining();
        poll_fn(|cx| reader.as_mut().poll_read(cx, &mut buffer)).await?;
        if buffer.remaining() == before {
            break;
        }
    }
    Ok(buffer.filled().len())
}

/// Writes the bytes of `from` to `writer`, and flushes the writer.
pub(super) async fn write<T: Element>(from: View<'_, T>, writer: impl AsyncWrite) -> Result<()> {
    /// How many chunks are downloaded or being written at once.
    const AHEAD: usize = 3;

    let mut writer = pin!(writer);
    let stream = &from.device().current_stream();
    let step = chunk_len::<T>(stream, CHUNK);
    room(stream).await?;
    // A graph that is launched between two chunks would leave a mix of old and new data.
    let is_shared = from.len > step && from.allocation.is_shared_with_graph();
    let snapshot = is_shared.then(|| snapshot(stream, from)).transpose()?;
    let from = snapshot.as_ref().map_or(from, |snapshot| View::new(snapshot, from.len));

    // An empty download is submitted too, so that it reports a fault.
    let mut starts = (0..from.len.max(1)).step_by(step).peekable();
    let mut staged = VecDeque::new();
    loop {
        while let Some(&start) = starts.peek().filter(|_| staged.len() < AHEAD) {
            let len = step.min(from.len - start);
            let bytes = len * size_of::<T>();
            // Copies that waited for pinned memory while they held some could deadlock at the limit.
            let block = if staged.is_empty() {
                block_for::<T>(stream, len).await?
            } else if let Some(block) = Allocation::try_staging(stream.device(), bytes).await {
                stream.ready().await?;
                block
            } else {
                break;
            };
            let place =
                stage(stream, ViewMut(View::new(&block, len)), from.narrow(start..start + len)?)?;
            staged.push_back((block, stream.state().completion(place)));
            starts.next();
        }
        let Some((block, downloaded)) = staged.pop_front() else { break };
        downloaded.await?;
        // SAFETY: the copy into the block has ended, and the block has no other handle.
        let bytes = unsafe { block.whole().slice::<u8>() };
        write_all(writer.as_mut(), bytes).await.map_err(|error| Error::system("write", error))?;
        tokio::task::yield_now().await;
    }
    poll_fn(|cx| writer.as_mut().poll_flush(cx))
        .await
        .map_err(|error| Error::system("write", error))
}

async fn write_all(mut writer: Pin<&mut impl AsyncWrite>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match poll_fn(|cx| writer.as_mut().poll_write(cx, bytes)).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            count => bytes = &bytes[count..],
        }
    }
    Ok(())
}
