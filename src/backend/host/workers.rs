//! Sharing one job among threads.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rayon::prelude::*;
use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};
use crate::util::threads;
use crate::util::threads::Stack;

/// The threads that share the built-in work of one device. Users' kernels never run on them,
/// since a kernel that blocked would delay other streams.
#[derive(Default)]
pub(crate) struct Workers(Mutex<Option<Arc<ThreadPool>>>);

impl Workers {
    /// Below this many bytes, handing work to other threads costs more than it saves.
    const WORTH_SHARING: usize = 1 << 18;

    const MAX_THREADS: usize = 1024;

    /// Replaces the pool with one of `count` threads. A job that has begun finishes on the old
    /// pool.
    pub(crate) fn set(&self, count: usize) -> Result<()> {
        if !(1..=Self::MAX_THREADS).contains(&count) {
            let reason = format!("{count} is not within 1..={}", Self::MAX_THREADS);
            return Err(Error::invalid("worker count", reason));
        }
        *self.0.lock() = Some(Self::build(count)?);
        Ok(())
    }

    /// Returns the number of threads that would share a job that takes as long as copying `bytes`.
    #[cfg(feature = "emulator")]
    pub(crate) fn count_for(&self, bytes: usize) -> usize {
        self.for_job(bytes).map_or(1, |pool| pool.current_num_threads())
    }

    fn build(count: usize) -> Result<Arc<ThreadPool>> {
        let start =
            |worker: ThreadBuilder| threads::start("gpu-worker", Stack::Ordinary, || worker.run());
        let pool = ThreadPoolBuilder::new().num_threads(count).spawn_handler(start).build();
        pool.map(Arc::new).map_err(|error| threads::refused(io::Error::other(error)))
    }

    /// Returns the pool for a job that takes as long as copying `bytes`, and starts the pool if
    /// necessary. Returns `None` if the job should run on the calling thread.
    fn for_job(&self, bytes: usize) -> Option<Arc<ThreadPool>> {
        if bytes <= Self::WORTH_SHARING {
            return None;
        }
        let mut pool = self.0.lock();
        if pool.is_none() {
            // The pool only adds speed, so a failure to start its threads is not an error. The job
            // then runs on the calling thread, and the next job tries to start the pool again.
            *pool = Self::build(threads::cores()).ok();
        }
        pool.clone()
    }

    /// Calls `f` with each number below `count`. The job takes about as long as copying `bytes`.
    pub(crate) fn for_each(&self, count: usize, bytes: usize, f: impl Fn(usize) + Sync) {
        match (count > 1).then(|| self.for_job(bytes)).flatten() {
            Some(pool) => pool.install(|| (0..count).into_par_iter().for_each(&f)),
            None => (0..count).for_each(f),
        }
    }

    /// Splits `out` into pieces of `chunk` elements, and calls `f` with the start index of each
    /// piece and the piece itself.
    pub(crate) fn for_chunks<T: Send>(
        &self,
        out: &mut [T],
        chunk: usize,
        f: impl Fn(usize, &mut [T]) + Sync,
    ) {
        self.for_chunks_costing(size_of_val(out), out, chunk, f);
    }

    /// Like [`for_chunks`](Self::for_chunks), for a job that takes as long as copying `bytes`.
    pub(crate) fn for_chunks_costing<T: Send>(
        &self,
        bytes: usize,
        out: &mut [T],
        chunk: usize,
        f: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let each = |(index, piece): (usize, &mut [T])| f(index * chunk, piece);
        match self.for_job(bytes) {
            Some(pool) => pool.install(|| out.par_chunks_mut(chunk).enumerate().for_each(each)),
            None => out.chunks_mut(chunk).enumerate().for_each(each),
        }
    }
}
