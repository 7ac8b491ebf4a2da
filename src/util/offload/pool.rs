//! Threads that are started on demand, and what happens when the system refuses one.
//!
//! Spawning a job must not fail, since the job may be the one that releases a stream or frees
//! memory. So two standby threads are started in advance. One retries starting a thread that the
//! system refused, and the other runs the queued jobs if the system keeps refusing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Result, catch_panic};
use crate::util::threads::Stack;
use crate::util::{fork, threads};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause between two attempts to start a thread that was refused.
const RETRY: Duration = Duration::from_millis(5);
/// How long a pool's jobs wait after a refusal before a standby thread runs them. The standby
/// thread is a last resort, because it runs one job at a time and a job may block.
const FALLBACK_DELAY: Duration = Duration::from_secs(1);

type Job = Box<dyn FnOnce() + Send>;

/// How many threads a pool may have.
#[derive(Clone, Copy)]
pub(super) enum Width {
    Threads(usize),
    OneForEachCore,
}

/// A thread pool. Once it has its maximum number of threads and all are busy, further jobs queue.
pub(crate) struct Pool {
    name: &'static str,
    width: Width,
    stack: Stack,
    state: Mutex<State>,
    idle: Condvar,
}

struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    /// Whether a thread has been woken or started, and has not checked `jobs` yet. That thread
    /// notifies another thread if jobs remain, so short jobs need few threads and no job waits
    /// behind a blocked one.
    notified: bool,
    /// The time when the system first refused to start a thread. It is cleared when one of the
    /// pool's threads takes a job.
    refused_at: Option<Instant>,
}

impl Pool {
    pub(super) const fn new(name: &'static str, width: Width, stack: Stack) -> Self {
        let state = State { jobs: VecDeque::new(), threads: 0, notified: false, refused_at: None };
        Self { name, width, stack, state: Mutex::new(state), idle: Condvar::new() }
    }

    pub(crate) fn spawn(&'static self, job: impl FnOnce() + Send + 'static) {
        if fork::is_child() {
            return std::mem::forget(job);
        }
        let mut state = self.state.lock();
        state.jobs.push_back(Box::new(job));
        self.notify(state);
    }

    fn most_threads(&self) -> usize {
        match self.width {
            Width::Threads(count) => count,
            Width::OneForEachCore => threads::cores(),
        }
    }

    /// Wakes or starts a thread for the queued jobs, unless a thread has been notified already.
    fn notify(&'static self, mut state: MutexGuard<'_, State>) {
        if state.notified || state.jobs.is_empty() {
            return;
        }
        state.notified = self.idle.notify_one();
        if state.notified || state.threads == self.most_threads() {
            return;
        }
        state.notified = true;
        state.threads += 1;
        drop(state);
        let Err(error) = threads::start(self.name, self.stack, || self.work()) else { return };

        let mut state = self.state.lock();
        state.notified = false;
        state.threads -= 1;
        let is_first_refusal = state.refused_at.is_none();
        state.refused_at.get_or_insert_with(Instant::now);
        drop(state);
        RETRIER.enqueue(self);
        if is_first_refusal {
            // This may run on a standby thread, which must survive a panic in a tracing subscriber.
            let _ = catch_panic(|| tracing::warn!(%error, "cannot start a thread; trying again"));
        }
    }

    fn work(&'static self) {
        let mut state = self.state.lock();
        state.notified = false;
        loop {
            if let Some(job) = state.jobs.pop_front() {
                state.refused_at = None;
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

    fn is_overdue(&self) -> bool {
        self.state.lock().refused_at.is_some_and(|since| since.elapsed() >= FALLBACK_DELAY)
    }

    /// Tries again to start a thread. Another refusal puts the pool back on the list of `RETRIER`.
    fn retry(&'static self) {
        if self.is_overdue() {
            RUNNER.enqueue(self);
        }
        std::thread::sleep(RETRY);
        self.notify(self.state.lock());
    }

    /// Runs one job if the pool is overdue. The pool then goes to the back of the list of `RUNNER`,
    /// so that other pools get a turn.
    fn run_overdue_job(&'static self) {
        let job = self.is_overdue().then(|| self.state.lock().jobs.pop_front()).flatten();
        if let Some(job) = job {
            let _ = catch_panic(job);
            RUNNER.enqueue(self);
        }
    }
}

static RETRIER: Standby = Standby::new(Stack::Ordinary, Pool::retry);
/// This thread has a deep stack, because it may have to run the jobs of any pool.
static RUNNER: Standby = Standby::new(Stack::Deep, Pool::run_overdue_job);

pub(super) fn start_standby_threads() -> Result<()> {
    RETRIER.start().and_then(|()| RUNNER.start())
}

/// A thread that sleeps until a pool needs it.
struct Standby {
    stack: Stack,
    help: fn(&'static Pool),
    is_started: Mutex<bool>,
    pools: Mutex<VecDeque<&'static Pool>>,
    wake: Condvar,
}

impl Standby {
    const fn new(stack: Stack, help: fn(&'static Pool)) -> Self {
        let pools = Mutex::new(VecDeque::new());
        Self { stack, help, is_started: Mutex::new(false), pools, wake: Condvar::new() }
    }

    fn start(&'static self) -> Result<()> {
        let mut is_started = self.is_started.lock();
        if !*is_started {
            threads::start("gpu-standby", self.stack, || self.work()).map_err(threads::refused)?;
            *is_started = true;
        }
        Ok(())
    }

    /// Adds `pool` to the pools that this thread will help, unless it is listed already.
    fn enqueue(&self, pool: &'static Pool) {
        let mut pools = self.pools.lock();
        if !pools.iter().any(|known| std::ptr::eq(*known, pool)) {
            pools.push_back(pool);
            self.wake.notify_one();
        }
    }

    fn work(&self) {
        let mut pools = self.pools.lock();
        loop {
            match pools.pop_front() {
                Some(pool) => MutexGuard::unlocked(&mut pools, || (self.help)(pool)),
                None => self.wake.wait(&mut pools),
            }
        }
    }
}
