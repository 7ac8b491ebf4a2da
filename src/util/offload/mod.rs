//! Threads for whatever may block: CPU streams, host functions, compilers and users' destructors.
//!
//! tokio's blocking pool is not used, since the crate works without a runtime and may outlive one.
//! There are several pools, so that a job never queues behind another job that is waiting for it, or
//! behind a much longer one.

mod pool;
mod task;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pool::Pool;
use pool::Width::{OneForEachCore, Threads};
use task::Task;
use tokio::sync::oneshot;
use tracing::Instrument;

use super::fork;
use super::suspension::watched;
use super::threads::Stack::{Deep, Ordinary};
use super::threads::ending;
use crate::error::{Error, Result};

/// CPU streams and host functions, which may wait for anything.
pub(crate) static USER: Pool = Pool::new("gpu-helper", Threads(256), Ordinary);
/// Users' destructors. One that calls the driver may wait until a host function has ended.
pub(crate) static DESTRUCTORS: Pool = Pool::new("gpu-helper", Threads(64), Ordinary);
/// The crate's own jobs. The driver may stall them until a host function has ended.
static OWN: Pool = Pool::new("gpu-helper", Threads(64), Ordinary);
/// Reports from driver callbacks. A stall may be waiting for these, so they make no driver call.
pub(crate) static CALLBACKS: Pool = Pool::new("gpu-callback", Threads(8), Ordinary);
/// Compiles, which keep a core busy for seconds and wait for nothing.
pub(crate) static COMPILERS: Pool = Pool::new("gpu-compiler", OneForEachCore, Deep);
/// What comes before a compile and may make it needless, such as a lookup in the kernel cache.
pub(crate) static LOOKUPS: Pool = Pool::new("gpu-lookup", OneForEachCore, Deep);
/// Loads of code, for which a driver compiles PTX. Each device takes one thread for each core at
/// most, so a stalled device does not delay the others.
pub(crate) static LOADERS: Pool = Pool::new("gpu-loader", Threads(usize::MAX), Deep);

/// Makes sure that every job will run, even if the system refuses all further threads.
pub(crate) fn start() -> Result<()> {
    fork::check()?;
    pool::start_standby_threads()
}

/// How many [`stalling`] calls are in progress.
static STALLS: AtomicUsize = AtomicUsize::new(0);

/// Makes a driver call that may block other threads' driver calls until running kernels end.
pub(crate) fn stalling<T>(call: impl FnOnce() -> T) -> T {
    struct Stall;

    impl Drop for Stall {
        fn drop(&mut self) {
            STALLS.fetch_sub(1, Relaxed);
        }
    }

    STALLS.fetch_add(1, Relaxed);
    let _stall = Stall;
    call()
}

/// Whether a driver query could block now. If so, a poll should leave queries to the reactor.
#[inline]
pub(crate) fn is_stalling() -> bool {
    STALLS.load(Relaxed) > 0
}

/// Runs one of the crate's own jobs on another thread.
pub(crate) fn spawn(job: impl FnOnce() + Send + 'static) {
    OWN.spawn(job);
}

/// Drops `handle`. If it is the last handle, the value's destructor runs on another thread.
pub(crate) fn drop_if_last<T: Send + 'static>(handle: Option<Arc<T>>) {
    if let Some(last) = handle.and_then(Arc::into_inner) {
        spawn(|| drop(last));
    }
}

/// Starts one of the crate's own jobs on another thread now, and returns its result.
pub(crate) fn run<T, F>(job: F) -> impl Future<Output = Result<T>> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T> + Send + 'static,
{
    OWN.run(job)
}

impl Pool {
    /// Queues `job` now, and returns its result.
    pub(crate) fn run<T, F>(&'static self, job: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let span = tracing::Span::current();
        self.spawn(move || drop(sender.send(span.in_scope(job))));
        received(receiver)
    }
}

/// Starts `steps`, which go on to their end whether or not anyone waits for them. They hold no
/// thread while they wait for another pool.
pub(crate) fn spawn_task(steps: impl Future<Output = ()> + Send + 'static) {
    Task::spawn(&OWN, Box::pin(steps.in_current_span()));
}

/// Like [`spawn_task`] at the first poll, and returns the result of `steps`.
pub(crate) async fn run_task<T: Send + 'static>(
    steps: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    start()?;
    let (sender, receiver) = oneshot::channel();
    spawn_task(async { drop(sender.send(steps.await)) });
    received(receiver).await
}

/// The result of a job, which drops its sender only if it panics.
pub(crate) async fn received<T>(receiver: oneshot::Receiver<Result<T>>) -> Result<T> {
    // Another executor may poll this inside a tokio task. That task's budget is not renewed meanwhile,
    // so a wait that depended on the budget would never end.
    let mut receiver = tokio::task::unconstrained(receiver);
    let panicked = |_| Error::HostPanic { message: "on a helper thread".to_owned() };
    watched(std::future::poll_fn(|cx| {
        fork::check()?;
        ending::watch_this_thread();
        std::pin::Pin::new(&mut receiver).poll(cx).map(|answer| answer.map_err(panicked)?)
    }))
    .await
}
