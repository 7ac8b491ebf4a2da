//! Threads for whatever may block: CPU streams, host functions, compilers and users' destructors.
//!
//! tokio's blocking pool is not used, since the crate works without a runtime and may outlive one.
//! There are several pools, so that a job never queues behind another job that is waiting for it,
//! or behind a much longer one.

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

/// Runs CPU streams and host functions, which may wait for anything.
pub(crate) static USER: Pool = Pool::new("gpu-helper", Threads(256), Ordinary);
/// Runs users' destructors. A destructor that calls the driver may block until a host function has
/// ended.
pub(crate) static DESTRUCTORS: Pool = Pool::new("gpu-helper", Threads(64), Ordinary);
/// Runs the crate's own jobs. The driver may block them until a host function has ended.
static OWN: Pool = Pool::new("gpu-helper", Threads(64), Ordinary);
/// Reports progress on behalf of driver callbacks. These jobs make no driver calls, because a
/// blocked driver call may be waiting for them.
pub(crate) static CALLBACKS: Pool = Pool::new("gpu-callback", Threads(8), Ordinary);
/// Runs compilations, which keep a core busy for seconds and wait for nothing.
pub(crate) static COMPILERS: Pool = Pool::new("gpu-compiler", OneForEachCore, Deep);
/// Runs the steps that come before a compilation and may make it unnecessary, such as a lookup in
/// the kernel cache.
pub(crate) static LOOKUPS: Pool = Pool::new("gpu-lookup", OneForEachCore, Deep);
/// Loads code onto devices, during which a driver may compile PTX. The pool is unbounded, but each
/// device uses at most one thread per core, so a stalled device does not delay the others.
pub(crate) static LOADERS: Pool = Pool::new("gpu-loader", Threads(usize::MAX), Deep);

/// Starts the standby threads, which ensure that every job runs even if the system refuses all
/// further threads.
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

/// Starts one of the crate's own jobs on another thread immediately, and returns a future of its
/// result.
pub(crate) fn run<T, F>(job: F) -> impl Future<Output = Result<T>> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T> + Send + 'static,
{
    OWN.run(job)
}

impl Pool {
    /// Queues `job` immediately, and returns a future of its result.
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

/// Spawns the future `steps`, which runs to completion whether or not anyone waits for it. The
/// future occupies no thread while it waits for another pool.
pub(crate) fn spawn_task(steps: impl Future<Output = ()> + Send + 'static) {
    Task::spawn(&OWN, Box::pin(steps.in_current_span()));
}

/// Spawns `steps` with [`spawn_task`] when first polled, and returns the result of `steps`.
pub(crate) async fn run_task<T: Send + 'static>(
    steps: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    start()?;
    let (sender, receiver) = oneshot::channel();
    spawn_task(async { drop(sender.send(steps.await)) });
    received(receiver).await
}

/// Awaits the result of a job. A job drops its sender without sending only if it panics.
pub(crate) async fn received<T>(receiver: oneshot::Receiver<Result<T>>) -> Result<T> {
    // Another executor may poll this future from inside a tokio task. That task's cooperative
    // budget is not renewed in the meantime, so a wait that depended on the budget would never end.
    let mut receiver = tokio::task::unconstrained(receiver);
    let panicked = |_| Error::HostPanic { message: "on a helper thread".to_owned() };
    watched(std::future::poll_fn(|cx| {
        fork::check()?;
        ending::watch_this_thread();
        std::pin::Pin::new(&mut receiver).poll(cx).map(|answer| answer.map_err(panicked)?)
    }))
    .await
}
