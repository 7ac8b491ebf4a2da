//! Threads that are started on demand, and what happens when the system refuses one.
//!
//! A job cannot fail, since it may be what releases a stream or frees memory. So two threads stand by
//! from the start. One asks for a refused thread again, and the other runs the jobs if the refusal lasts.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Result, catch_panic};
use crate::util::threads::Stack;
use crate::util::{fork, threads};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause between two attempts to start a thread that was refused.
const RETRY: Duration = Duration::from_millis(5);
/// How long a pool's jobs wait before a standby thread runs them. It does not do so at once, because it
/// runs one job at a time, and a job may block.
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
        RETRIER.look_after(self);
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

    fn is_overdue(&self) -> bool {
        self.state.lock().refused_at.is_some_and(|since| since.elapsed() >= PATIENCE)
    }

    /// Asks for a thread again. Another refusal puts the pool back on the retrier's list.
    fn retry(&'static self) {
        if self.is_overdue() {
            RUNNER.look_after(self);
        }
        std::thread::sleep(RETRY);
        self.notify(self.state.lock());
    }

    /// Runs one job, and then lets the other pools have a turn.
    fn run_overdue_job(&'static self) {
        let job = self.is_overdue().then(|| self.state.lock().jobs.pop_front()).flatten();
        if let Some(job) = job {
            let _ = catch_panic(job);
            RUNNER.look_after(self);
        }
    }
}

static RETRIER: Standby = Standby::new(Stack::Ordinary, Pool::retry);
/// Its stack is deep because it may have to run any pool's jobs.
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

    fn look_after(&self, pool: &'static Pool) {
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
