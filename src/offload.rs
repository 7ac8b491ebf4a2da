//! Threads for whatever may block: CPU streams, host functions, compilers and users' destructors.
//!
//! tokio's blocking pool is not used, since the crate works without a runtime and may outlive one.
//! There are four pools, so that a job never queues behind another job that is waiting for it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use futures::channel::oneshot;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result, catch_panic};
use crate::fork;
use crate::suspension::watched;

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// CPU streams and host functions, which may wait for anything.
pub(crate) static USER: Pool = Pool::new("gpu-helper", 256);
/// Users' destructors. One that calls the driver may wait until a host function has ended.
pub(crate) static DESTRUCTORS: Pool = Pool::new("gpu-helper", 64);
/// The crate's own jobs. The driver may stall them until a host function has ended.
static OWN: Pool = Pool::new("gpu-helper", 64);
/// Reports from driver callbacks. A stall may be waiting for these, so they make no driver call.
pub(crate) static CALLBACKS: Pool = Pool::new("gpu-callback", 8);

thread_local!(static MAY_BLOCK: Cell<bool> = const { Cell::new(false) });

/// Whether the crate started this thread, so that blocking here delays no executor.
pub(crate) fn may_block() -> bool {
    MAY_BLOCK.get()
}

/// How many [`stalling`] calls are in progress.
static STALLS: AtomicUsize = AtomicUsize::new(0);

/// Makes a driver call that may block other threads' driver calls until running kernels end.
pub(crate) fn stalling<T>(call: impl FnOnce() -> T) -> T {
    STALLS.fetch_add(1, Relaxed);
    let result = call();
    STALLS.fetch_sub(1, Relaxed);
    result
}

/// Whether a driver query could block now. If so, a poll should leave queries to the reactor.
#[inline]
pub(crate) fn is_stalling() -> bool {
    STALLS.load(Relaxed) > 0
}

/// Starts a thread on which [`may_block`] is true.
pub(crate) fn start_thread(name: &str, run: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    fork::watch();
    let thread = thread::Builder::new().name(name.to_owned()).spawn(|| {
        MAY_BLOCK.set(true);
        run();
    });
    thread.map(drop)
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

/// Starts `job` on another thread now, and returns its result.
pub(crate) fn run<T, F>(job: F) -> impl Future<Output = Result<T>> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T> + Send + 'static,
{
    let (sender, receiver) = oneshot::channel();
    let span = tracing::Span::current();
    spawn(move || drop(sender.send(span.in_scope(job))));
    received(receiver)
}

/// The result of a job, which drops its sender only if it panics.
pub(crate) async fn received<T>(mut receiver: oneshot::Receiver<Result<T>>) -> Result<T> {
    let panicked = |_| Error::HostPanic { message: "on a helper thread".to_owned() };
    watched(std::future::poll_fn(|cx| {
        fork::check()?;
        std::pin::Pin::new(&mut receiver).poll(cx).map(|answer| answer.map_err(panicked)?)
    }))
    .await
}

/// Threads that are started on demand. Once all are busy, jobs queue.
pub(crate) struct Pool {
    name: &'static str,
    most_threads: usize,
    state: Mutex<State>,
    idle: Condvar,
}

struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    /// A thread has been woken or started, and has not checked `jobs` yet. That thread notifies the
    /// next if jobs remain, so short jobs need few threads and no job waits behind a blocked one.
    notified: bool,
}

impl Pool {
    const fn new(name: &'static str, most_threads: usize) -> Self {
        let state = Mutex::new(State { jobs: VecDeque::new(), threads: 0, notified: false });
        Self { name, most_threads, state, idle: Condvar::new() }
    }

    pub(crate) fn spawn(&'static self, job: impl FnOnce() + Send + 'static) {
        if fork::is_child() {
            return std::mem::forget(job);
        }
        let mut state = self.state.lock();
        state.jobs.push_back(Box::new(job));
        self.notify(state);
    }

    fn notify(&'static self, mut state: MutexGuard<'_, State>) {
        if state.notified || state.jobs.is_empty() {
            return;
        }
        state.notified = self.idle.notify_one();
        if state.notified || state.threads == self.most_threads {
            return;
        }
        state.notified = true;
        state.threads += 1;
        drop(state);
        if let Err(error) = start_thread(self.name, || self.work()) {
            let mut state = self.state.lock();
            state.notified = false;
            state.threads -= 1;
            drop(state);
            tracing::error!(%error, "cannot start a thread; jobs wait for a running one");
        }
    }

    fn work(&'static self) {
        let mut state = self.state.lock();
        state.notified = false;
        loop {
            if let Some(job) = state.jobs.pop_front() {
                self.notify(state);
                let _ = catch_panic(job);
                state = self.state.lock();
            } else if !self.idle.wait_for(&mut state, IDLE_TIMEOUT).timed_out() {
                state.notified = false;
            } else if state.jobs.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }
}
