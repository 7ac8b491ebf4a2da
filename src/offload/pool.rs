//! Threads that are started on demand, and what happens when the system refuses one.
//!
//! A job cannot fail, since it may be what releases a stream or frees memory. So one thread stands by
//! from the start. It tries a refused thread again, and runs the jobs itself if the refusal lasts.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Result, catch_panic};
use crate::fork;
use crate::threads::{self, Stack};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause between two attempts to start a thread that was refused.
const RETRY: Duration = Duration::from_millis(5);
/// How long a pool's jobs wait before the standby thread runs them. It does not do so at once,
/// because it can start no thread while a job blocks.
const PATIENCE: Duration = Duration::from_secs(1);

type Job = Box<dyn FnOnce() + Send>;

/// How many threads a pool may have.
#[derive(Clone, Copy)]
pub(super) enum Width {
    Threads(usize),
    OneForEachCore,
}

/// Once all of a pool's threads are busy, its jobs queue.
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
    /// A thread has been woken or started, and has not checked `jobs` yet. That thread notifies the
    /// next if jobs remain, so short jobs need few threads and no job waits behind a blocked one.
    notified: bool,
    /// When a thread was first refused, if none of the pool's threads has taken a job since.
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
        STANDBY.look_after(self);
        if is_first_refusal {
            // A subscriber's panic must not end the standby thread.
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

    /// The next job, if the jobs have waited too long for a thread.
    fn overdue_job(&self) -> Option<Job> {
        let mut state = self.state.lock();
        state.refused_at.filter(|since| since.elapsed() >= PATIENCE)?;
        state.jobs.pop_front()
    }
}

pub(super) static STANDBY: Standby = Standby {
    is_started: Mutex::new(false),
    refused: Mutex::new(Vec::new()),
    wake: Condvar::new(),
};

pub(super) struct Standby {
    is_started: Mutex<bool>,
    /// The pools that were refused a thread.
    refused: Mutex<Vec<&'static Pool>>,
    wake: Condvar,
}

impl Standby {
    pub(super) fn start(&'static self) -> Result<()> {
        let mut is_started = self.is_started.lock();
        if !*is_started {
            // The stack is deep because the thread may have to run any pool's jobs.
            threads::start("gpu-standby", Stack::Deep, || self.work()).map_err(threads::refused)?;
            *is_started = true;
        }
        Ok(())
    }

    fn look_after(&self, pool: &'static Pool) {
        let mut refused = self.refused.lock();
        if !refused.iter().any(|known| std::ptr::eq(*known, pool)) {
            refused.push(pool);
            self.wake.notify_one();
        }
    }

    fn work(&self) {
        loop {
            let mut refused = self.refused.lock();
            self.wake.wait_while(&mut refused, |refused| refused.is_empty());
            let pools = std::mem::take(&mut *refused);
            drop(refused);

            let mut has_run_a_job = false;
            for pool in pools {
                if let Some(job) = pool.overdue_job() {
                    let _ = catch_panic(job);
                    has_run_a_job = true;
                }
                // Another refusal puts the pool back on the list.
                pool.notify(pool.state.lock());
            }
            if !has_run_a_job {
                std::thread::sleep(RETRY);
            }
        }
    }
}
