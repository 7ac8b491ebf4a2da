//! Copies to and from ordinary memory, in chunks through pinned blocks.
//!
//! The driver's own copies of pageable memory block the thread. Each stream has its own budget of
//! staged bytes. A copy waits until the stream is under budget, but reserves none of the budget in
//! advance. So below the limit on pinned memory, a copy that is cancelled, leaked or stuck behind
//! other work cannot starve another copy.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::oneshot;

use super::allocate::chunk_len;
use super::copy::{direct_copy, snapshot};
use super::{View, ViewMut};
use crate::backend::Memory;
use crate::capture;
use crate::completion::Place;
use crate::device::allocation::Allocation;
use crate::device::pool::Purpose;
use crate::element::{self, Element};
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::util::offload;

/// The most bytes that one poll copies. That takes about 200 µs, even from pages that must first be
/// faulted in.
pub(super) const INLINE: usize = 256 << 10;
/// A download chunk up to this size is copied out by the thread that sees its place pass, instead
/// of by a helper thread.
const TINY: usize = 16 << 10;
/// How many bytes a helper thread copies at a time.
pub(super) const CHUNK: usize = 2 << 20;
/// How many threads one copy may use.
const THREADS: usize = 8;
/// How many bytes may be staged on a stream before a copy waits.
const BUDGET: usize = THREADS * CHUNK;

const UNRECORDABLE: &str = "capture a copy to or from ordinary memory";

/// Waits until a chunk of `len` elements may be staged on `stream`, and returns a block for it.
pub(super) async fn block_for<T>(stream: &Stream, len: usize) -> Result<Arc<Allocation>> {
    room(stream).await?;
    Allocation::pinned(stream.device(), len * size_of::<T>(), Purpose::Staging).await
}

/// Waits until `stream` has room in its queue and in its staging budget.
pub(super) async fn room(stream: &Stream) -> Result<()> {
    let state = stream.state();
    capture::refuse(UNRECORDABLE)?;
    stream.ready().await?;
    loop {
        let oldest = {
            let mut staged = state.staged.lock();
            staged.retain(|&(place, _)| place > state.timeline.passed());
            let total: usize = staged.iter().map(|&(_, bytes)| bytes).sum();
            staged.first().filter(|_| total >= BUDGET).map(|&(place, _)| place)
        };
        let Some(oldest) = oldest else { return Ok(()) };
        state.wait_for_room(oldest).await?;
    }
}

/// Queues a copy to or from a part of `block`, and counts the whole block against the stream's budget.
pub(super) fn stage<T: Element>(
    stream: &Stream,
    to: ViewMut<'_, T>,
    from: View<'_, T>,
    block: &Allocation,
) -> Result<Place> {
    capture::refuse(UNRECORDABLE)?;
    let place = direct_copy(stream, to, from)?;
    stream.state().staged.lock().push((place.number, block.bytes));
    Ok(place)
}

/// Copies `values` into `block`, and queues a copy from `block` to `to`. `block` must be idle
/// pinned memory with room for `values`, and `to` must have the length of `values`.
fn send<T: Element>(
    stream: &Stream,
    to: ViewMut<'_, T>,
    block: Arc<Allocation>,
    values: &[T],
) -> Result<()> {
    let from = View::<T>::new(&block, values.len());
    // SAFETY: the block is idle, and has no other handle.
    unsafe { from.region().slice_mut::<u8>() }.copy_from_slice(bytemuck::cast_slice(values));
    stage(stream, to, from, &block).map(drop)
}

pub(super) async fn upload_slice<T: Element>(
    stream: &Stream,
    to: ViewMut<'_, T>,
    values: &[T],
) -> Result<()> {
    Error::check_len("the source of the copy", to.0.len, values.len())?;
    if values.len() <= chunk_len::<T>(stream, INLINE) || !to.0.allocation.is_shared_with_graph() {
        return upload_chunks(stream, to, values).await;
    }
    // A graph that is launched between two chunks must not see a partial upload. So upload to
    // temporary device memory, and then write the target with a single copy.
    room(stream).await?;
    let staged = Allocation::on_device(stream, size_of_val(values))?;
    let staged = View::new(&staged, values.len());
    upload_chunks(stream, ViewMut(staged), values).await?;
    direct_copy(stream, to, staged).map(drop)
}

/// Uploads `values` in chunks, and yields between them. `to` must have the length of `values`.
async fn upload_chunks<T: Element>(
    stream: &Stream,
    to: ViewMut<'_, T>,
    values: &[T],
) -> Result<()> {
    let step = chunk_len::<T>(stream, INLINE);
    for (start, chunk) in (0..).step_by(step).zip(values.chunks(step)) {
        if start > 0 {
            tokio::task::yield_now().await;
        }
        let block = block_for::<T>(stream, chunk.len()).await?;
        send(stream, ViewMut(to.0.narrow(start..start + chunk.len())?), block, chunk)?;
    }
    Ok(())
}

/// Uploads `values`, on several helper threads if it is large. `to` must be the whole of a new
/// buffer, which the caller drops if this future is cancelled.
pub(super) async fn upload_vec<T: Element>(
    stream: &Stream,
    to: ViewMut<'_, T>,
    values: Vec<T>,
) -> Result<()> {
    if size_of_val(&*values) <= INLINE {
        return upload_slice(stream, to, &values).await;
    }
    let len = values.len();
    let step = chunk_len::<T>(stream, CHUNK);
    let values = Arc::new(DropOnHelper(Some(values)));
    let target = to.0.allocation;
    let chunk = |start: usize| {
        let values = Arc::clone(&values);
        let target = Arc::clone(target);
        let stream = stream.clone();
        async move {
            let range = start..len.min(start + step);
            let block = block_for::<T>(&stream, range.len()).await?;
            // After a cancellation the job may still write, but only to a buffer that is discarded.
            let job = move || {
                let chunk = &values.0.as_deref().unwrap_or_default()[range.clone()];
                send(&stream, ViewMut(View::new(&target, len).narrow(range)?), block, chunk)
            };
            offload::run(job).await
        }
    };
    in_parallel((0..len).step_by(step).map(chunk)).await
}

pub(super) async fn download<T: Element>(from: View<'_, T>) -> Result<Vec<T>> {
    let stream = from.device().current_stream();
    if let Some(values) = download_chunks(&stream, from).await? {
        return Ok(values);
    }
    let snapshot = snapshot(&stream, from)?;
    let values = download_chunks(&stream, View::new(&snapshot, from.len)).await?;
    Ok(values.expect("nothing else writes the snapshot"))
}

/// Downloads `from` in chunks. Returns `None` if the memory was written between two chunks, so that
/// the result would mix old and new data. A graph launch can cause that, since a graph writes
/// without borrowing the memory.
async fn download_chunks<T: Element>(stream: &Stream, from: View<'_, T>) -> Result<Option<Vec<T>>> {
    let step = chunk_len::<T>(stream, CHUNK);
    let download = Arc::new(Download::<T>::new(from.len)?);
    let writes = || from.allocation.uses.lock().writes;
    let writes_before = writes();
    let is_torn = &AtomicBool::new(false);
    let chunk = |start: usize| {
        let download = Arc::clone(&download);
        async move {
            let len = step.min(from.len - start);
            let block = block_for::<T>(stream, len).await?;
            let place = stage(
                stream,
                ViewMut(View::new(&block, len)),
                from.narrow(start..start + len)?,
                &block,
            )?;
            if from.len > step && writes() != writes_before {
                is_torn.store(true, Relaxed);
                return Ok(());
            }

            let (sender, receiver) = oneshot::channel();
            let copy_out = move |outcome: Result<()>| {
                // SAFETY: the copy into the block has passed, and this runs once per chunk.
                let copied =
                    outcome.and_then(|()| unsafe { download.put(start, View::new(&block, len)) });
                // Drop the block and the download handle before sending, so that both are released
                // when the receiver wakes.
                drop((block, download));
                let _ = sender.send(copied);
            };
            if len * size_of::<T>() <= TINY {
                place.then(copy_out)
            } else {
                place.then(|outcome| offload::spawn(|| copy_out(outcome)))
            }
            stream.state().completion(place).await?;
            offload::received(receiver).await
        }
    };
    // An empty download is submitted too, so that it reports a fault.
    let starts = (0..from.len.max(1)).step_by(step).take_while(|_| !is_torn.load(Relaxed));
    in_parallel(starts.map(chunk)).await?;
    if is_torn.load(Relaxed) {
        return Ok(None);
    }
    let download = Arc::into_inner(download).expect("every chunk has dropped its handle");
    // SAFETY: every chunk has been written.
    Ok(Some(unsafe { download.finish() }))
}

async fn in_parallel(chunks: impl Iterator<Item: Future<Output = Result<()>>>) -> Result<()> {
    futures_util::stream::iter(chunks).buffer_unordered(THREADS).try_collect().await
}

/// A vector that is freed on a helper thread if it is large, since unmapping takes milliseconds.
struct DropOnHelper<T: Send + 'static>(Option<Vec<T>>);

impl<T: Send> Drop for DropOnHelper<T> {
    fn drop(&mut self) {
        if let Some(large) = self.0.take_if(|values| values.capacity() * size_of::<T>() > CHUNK) {
            offload::spawn(|| drop(large));
        }
    }
}

/// The vector of a download, which several threads fill.
struct Download<T: Element> {
    /// The vector's length is zero until `finish`.
    values: DropOnHelper<T>,
    address: usize,
    len: usize,
}

impl<T: Element> Download<T> {
    fn new(len: usize) -> Result<Self> {
        let mut values = Vec::<T>::new();
        let requested = len * size_of::<T>();
        if requested > Memory::physical() || values.try_reserve_exact(len).is_err() {
            return Err(Error::OutOfMemory {
                requested,
                reason: "the host has too little memory".to_owned(),
            });
        }
        let address = values.as_mut_ptr().expose_provenance();
        Ok(Self { values: DropOnHelper(Some(values)), address, len })
    }

    /// # Safety
    ///
    /// `from` is host memory that no work uses. The `from.len()` elements that begin at `start` lie
    /// within the vector's capacity, and no other call writes them.
    unsafe fn put(&self, start: usize, from: View<'_, T>) -> Result<()> {
        // SAFETY: the caller's promise.
        let from = element::checked::<T>(unsafe { from.region().slice() })?;
        let to = std::ptr::with_exposed_provenance_mut::<T>(self.address).wrapping_add(start);
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        Ok(())
    }

    /// # Safety
    ///
    /// [`put`](Self::put) has written every element.
    unsafe fn finish(mut self) -> Vec<T> {
        let mut values = self.values.0.take().expect("only `finish` and `drop` take the vector");
        // SAFETY: the caller's promise, and `new` reserved `self.len` elements.
        unsafe { values.set_len(self.len) };
        values
    }
}
