//! Threads for whatever may block: CPU streams, host functions, compilers and users' destructors.
//!
//! tokio's blocking pool will not do, since the crate works without a runtime and outlives them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures::channel::oneshot;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result, catch_panic};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

struct Pool {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    /// A thread is on its way to `jobs`. Only one is called at a time, and it calls the next if
    /// jobs remain: a burst of short jobs needs few threads, yet none waits behind a blocked one.
    summoned: bool,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { jobs: VecDeque::new(), summoned: false });
static IDLE: Condvar = Condvar::new();

/// Runs `job` on another thread.
pub(crate) fn spawn(job: impl FnOnce() + Send + 'static) {
    let mut pool = POOL.lock();
    pool.jobs.push_back(Box::new(job));
    summon(pool);
}

/// Lets go of `handle`. If it was the last, the value's destructor runs on another thread.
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
pub(crate) async fn received<T>(receiver: oneshot::Receiver<Result<T>>) -> Result<T> {
    receiver.await.map_err(|_| Error::HostPanic { message: "on a helper thread".to_owned() })?
}

fn summon(mut pool: MutexGuard<'_, Pool>) {
    if pool.summoned || pool.jobs.is_empty() {
        return;
    }
    pool.summoned = true;
    if IDLE.notify_one() {
        return;
    }
    drop(pool);
    if let Err(error) = thread::Builder::new().name("gpu-helper".to_owned()).spawn(work) {
        tracing::error!(%error, "cannot start a thread; jobs wait for a running one");
        POOL.lock().summoned = false;
    }
}

fn work() {
    let mut pool = POOL.lock();
    pool.summoned = false;
    loop {
        if let Some(job) = pool.jobs.pop_front() {
            summon(pool);
            let _ = catch_panic(job);
            pool = POOL.lock();
        } else if !IDLE.wait_for(&mut pool, IDLE_TIMEOUT).timed_out() {
            pool.summoned = false;
        } else if pool.jobs.is_empty() {
            return;
        }
    }
}
