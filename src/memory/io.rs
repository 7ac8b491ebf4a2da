//! Copies from an `AsyncRead` and to an `AsyncWrite`. The reader or writer uses the pinned staging
//! blocks directly, while the device copies other blocks.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::{io, mem};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::allocate::chunk_len;
use super::copy::snapshot;
use super::staging::{CHUNK, block_for, room, stage};
use super::{View, ViewMut};
use crate::device::allocation::Allocation;
use crate::device::pool::Purpose;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::stream::Stream;

/// Fills `to`, which must be the whole of a new buffer, with the next bytes of `reader`.
///
/// Whenever the reader is pending, what it has given so far is queued. So a stalled reader keeps no
/// pinned memory from other copies.
pub(super) async fn read(
    stream: &Stream,
    to: ViewMut<'_, u8>,
    reader: impl AsyncRead,
) -> Result<()> {
    let mut reader = pin!(reader);
    let expected = to.0.len;
    let mut found = 0;
    let mut has_waited = true;
    while found < expected {
        let len = chunk_len::<u8>(stream, CHUNK).min(expected - found);
        // The query lets the pool hand out the latest block again, which is still in the processor's cache.
        let _ = stream.state().last().try_query();
        let block = block_for::<u8>(stream, len).await?;
        // SAFETY: the block is idle, and has no other handle.
        let mut bytes = ReadBuf::new(unsafe { block.whole().slice_mut::<u8>() });
        let filled = poll_fn(|cx| Poll::Ready(poll_fill(reader.as_mut(), cx, &mut bytes))).await;
        let filled = filled.map_err(|error| Error::system("read", error))?;
        let count = bytes.filled().len();
        if filled.is_ready() && count < len {
            return Err(Error::ShortRead { expected, found: found + count });
        }
        if count > 0 {
            let to = ViewMut(to.0.narrow(found..found + count)?);
            stage(stream, to, View::new(&block, count), &block)?;
            found += count;
        }
        drop(block);
        if filled.is_pending() {
            until_woken().await;
        } else if !has_waited {
            // A reader that is always ready would otherwise keep the thread for the whole copy.
            tokio::task::yield_now().await;
        }
        has_waited = filled.is_pending();
    }
    Ok(())
}

/// Reads until `bytes` is full or the reader ends.
fn poll_fill(
    mut reader: Pin<&mut impl AsyncRead>,
    cx: &mut Context<'_>,
    bytes: &mut ReadBuf<'_>,
) -> Poll<io::Result<()>> {
    loop {
        let before = bytes.remaining();
        ready!(reader.as_mut().poll_read(cx, bytes))?;
        if bytes.remaining() == before || bytes.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
    }
}

/// Is pending once. The caller must have arranged for its task to be woken.
fn until_woken() -> impl Future<Output = ()> {
    let mut is_woken = false;
    poll_fn(
        move |_| if mem::replace(&mut is_woken, true) { Poll::Ready(()) } else { Poll::Pending },
    )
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
                room(stream).await?;
                Allocation::pinned(stream.device(), bytes, Purpose::Writer).await?
            } else if let Some(block) = Allocation::try_for_writer(stream.device(), bytes).await {
                stream.ready().await?;
                block
            } else {
                break;
            };
            let place = stage(
                stream,
                ViewMut(View::new(&block, len)),
                from.narrow(start..start + len)?,
                &block,
            )?;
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
