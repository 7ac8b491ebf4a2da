//! A fixed number of streams, leased in FIFO order.

use std::ops::Deref;
use std::sync::Arc;

use futures_util::future::Either;
use futures_util::{StreamExt, future};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{LeaseHandle, Stream, StreamBuilder};
use crate::completion::Place;
use crate::error::{Error, Result};
use crate::submit;
use crate::util::suspension::watched;
use crate::util::{fork, offload};

const MAX_STREAMS: usize = 4096;

/// A fixed set of streams, which tasks lease in the order of their requests.
///
/// A stream returns to the pool only when its work has ended, so the pool bounds the work in flight
/// even when tasks are cancelled. A faulted stream is replaced. This is a cheap handle.
///
/// ```
/// # use gpu_futures::{Buffer, Device, Result, Stream, StreamPool};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let pool = StreamPool::new(Stream::builder(&Device::best()?), 4)?;
/// let lease = pool.lease().await?;
/// let ones = lease.scope(async { Buffer::full(3, 1u8)?.to_vec().await }).await?;
/// # assert_eq!(ones, [1; 3]);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct StreamPool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    builder: StreamBuilder,
    /// The idle streams. There is at least one for each permit that is free or has just been
    /// acquired, except where a faulted stream could not be replaced.
    idle: Mutex<Vec<Stream>>,
    permits: Arc<Semaphore>,
    size: usize,
}

impl StreamPool {
    /// Creates `size` streams with the settings of `builder`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless `size` is from 1 to 4,096.
    pub fn new(builder: StreamBuilder, size: usize) -> Result<Self> {
        if !(1..=MAX_STREAMS).contains(&size) {
            return Err(Error::invalid(
                "pool size",
                format!("{size} is not from 1 to {MAX_STREAMS}"),
            ));
        }
        let idle = Mutex::new((0..size).map(|_| builder.build()).collect::<Result<_>>()?);
        Ok(Self(Arc::new(Shared { builder, idle, permits: Arc::new(Semaphore::new(size)), size })))
    }

    /// Waits for an idle stream.
    ///
    /// # Errors
    ///
    /// Fails if a faulted stream cannot be replaced, as on a lost device.
    ///
    /// # Cancel safety
    ///
    /// The future joins the queue at its first poll, and dropping it loses its position. Leaking
    /// the future while it waits permanently removes one stream from the pool.
    pub async fn lease(&self) -> Result<StreamLease> {
        fork::check()?;
        let permit =
            watched(Arc::clone(&self.0.permits).acquire_owned()).await.expect("semaphore is open");
        let idle = self.0.idle.lock().pop();
        let healthy = idle.filter(|stream| !stream.state().timeline.is_faulted());
        let stream = healthy.map_or_else(|| self.0.builder.build(), Ok)?;
        let pool = Arc::clone(&self.0);
        let permit = Some(permit);
        let lease: LeaseHandle = Arc::new(Lease { stream: stream.clone(), pool, permit });
        Ok(StreamLease { stream: stream.under_lease(&lease), _lease: lease })
    }

    /// Calls `f` for each of `items`, and yields the results in the order of the items.
    ///
    /// Each call of `f`, and the future that it returns, runs in a [`scope`](Stream::scope) of a lease
    /// of its own. So items overlap on the device, and at most as many as the pool has streams are
    /// running or waiting to be yielded. An item's error does not end the others.
    ///
    /// ```
    /// # use gpu_futures::{Buffer, Device, Result, Stream, StreamPool};
    /// use futures::{TryStreamExt, stream};
    ///
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// let pool = StreamPool::new(Stream::builder(&Device::best()?), 4)?;
    /// let filled = pool.map(stream::iter(1..=3), |n| async move { Buffer::full(n, 7u8)?.to_vec().await });
    /// assert_eq!(filled.try_collect::<Vec<_>>().await?, [&[7][..], &[7, 7], &[7, 7, 7]]);
    /// # Ok(()) }
    /// ```
    ///
    /// As with `buffered`, nothing is spawned: the futures may borrow, and run only while the result is
    /// polled. Meanwhile they may keep all but one of the pool's streams. So give each stage of a pipeline a
    /// pool of its own, or two stages could keep every stream while a third waits for one.
    ///
    /// # Cancel safety
    ///
    /// Dropping a call of `next` loses nothing. Dropping the result drops the running futures, each in
    /// its scope. Their work goes on, and each stream returns to the pool when its work has ended.
    pub fn map<I, F, Fut, T, E>(
        &self,
        items: I,
        mut f: F,
    ) -> impl futures_util::Stream<Item = Result<T, E>> + Unpin + use<I, F, Fut, T, E>
    where
        I: futures_util::Stream,
        F: FnMut(I::Item) -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let pool = self.clone();
        let leased = items.then(move |item| {
            let pool = pool.clone();
            async move { (pool.lease().await, item) }
        });
        let running = leased.map(move |(lease, item)| match lease {
            Ok(lease) => Either::Left(lease.scope(lease.in_scope(|| f(item)))),
            Err(error) => Either::Right(future::ready(Err(error.into()))),
        });
        Box::pin(running.buffered(self.0.size))
    }

    /// How many streams could be leased without waiting.
    pub fn available(&self) -> usize {
        self.0.permits.available_permits()
    }
}

/// A [`Stream`] leased from a [`StreamPool`]. Dropping the lease never waits.
///
/// A scope, task or guard that was made from the lease prolongs the lease, so `lease.spawn(job)`
/// keeps the stream out of the pool until the job and its work have ended.
#[derive(Debug)]
pub struct StreamLease {
    stream: Stream,
    _lease: LeaseHandle,
}

/// Returns a stream to its pool when it is dropped.
struct Lease {
    stream: Stream,
    pool: Arc<Shared>,
    /// `None` only during the drop.
    permit: Option<OwnedSemaphorePermit>,
}

impl Deref for StreamLease {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let stream = self.stream.clone();
        let pool = Arc::clone(&self.pool);
        let permit = self.permit.take();
        let give_back = |end: Place, stream| {
            end.try_query();
            end.after(move || {
                pool.idle.lock().push(stream);
                drop(permit);
            });
        };
        if stream.state().ends_at_last_mark() {
            return give_back(stream.state().last(), stream);
        }
        // Other code may have queued work on this stream. Marking the end of that work takes a new
        // submission, which can block, so a helper thread does it.
        offload::spawn(|| {
            give_back(submit::end(stream.state()).unwrap_or_else(|_| stream.state().last()), stream)
        });
    }
}
