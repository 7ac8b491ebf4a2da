//! Sharing a launch's blocks among threads of the host.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::thread;

use super::block::Block;
use super::fault::{Cause, Fault, Report};
use super::footprint::Footprint;
use super::launch::{Launch, coordinates};

/// After this many instructions, a launch is long enough to pay for starting more threads.
const WORTH_SHARING: u64 = 10_000;
/// How many more instructions a block may execute once a later block has faulted. The earliest
/// block's fault is reported, so that the message does not depend on the timing of threads.
const GRACE: u64 = 1 << 22;
/// A thread takes up to this many blocks at a time. Neighbouring blocks use neighbouring memory, which
/// would otherwise move between the cores' caches all the time.
const LARGEST_BATCH: u64 = 64;

struct Grid<'a> {
    launch: &'a Launch<'a>,
    /// How many blocks a thread takes at a time.
    batch: u64,
    next: AtomicU64,
    /// The least index of a block that has faulted, or `u64::MAX`.
    first_faulted: AtomicU64,
    faults: Mutex<Vec<(u64, Box<Fault>)>>,
}

impl Launch<'_> {
    /// Runs the launch on this thread and up to `threads - 1` others.
    ///
    /// # Safety
    ///
    /// Each region is host memory that stays allocated and initialized during the call. During the
    /// call, only kernels may write a region, and only kernels may read a writable region. The same
    /// holds for the variables of the kernel's module.
    pub unsafe fn run(&self, threads: usize) -> Result<(), Report> {
        let entry = &self.kernel.entry;
        let block = self.shape.block;
        if let Some(required) = entry.required_block.filter(|&required| required != block) {
            let text = format!("the block is {block:?}, but must be {required:?}");
            return Err(Report { cause: Cause::Other, text });
        }
        let next = AtomicU64::new(0);
        let first_faulted = AtomicU64::new(u64::MAX);
        // Each thread gets many batches, so that all threads end at about the same time.
        let batch =
            (self.shape.blocks() / (LARGEST_BATCH * threads.max(1) as u64)).clamp(1, LARGEST_BATCH);
        let grid = Grid { launch: self, batch, next, first_faulted, faults: Mutex::default() };
        if self.shape.cooperative {
            grid.run_together()
        } else {
            grid.run_on(threads)
        }
        let faults = grid.faults.into_inner().unwrap_or_else(PoisonError::into_inner);
        let first = faults.iter().min_by_key(|(block, it)| (it.cause == Cause::Budget, *block));
        first.map_or(Ok(()), |(block, fault)| {
            Err(self.report(coordinates(*block, self.shape.grid), fault))
        })
    }

    /// Like [`run`](Self::run), and also returns the global memory that the launch accessed.
    ///
    /// # Safety
    ///
    /// The conditions of [`run`](Self::run) hold.
    pub unsafe fn run_recorded(mut self, threads: usize) -> Result<Footprint, Report> {
        self.recorder = Some(Mutex::default());
        // SAFETY: the caller's promise.
        unsafe { self.run(threads) }?;
        let recorder = self.recorder.unwrap_or_default().into_inner();
        Ok(recorder.unwrap_or_else(PoisonError::into_inner).finish())
    }
}

impl Grid<'_> {
    fn run_on(&self, threads: usize) {
        thread::scope(|scope| {
            let mut helpers = threads.saturating_sub(1) as u64;
            self.work(|| {
                let left = self.launch.shape.blocks().saturating_sub(self.next.load(Relaxed));
                for _ in 0..std::mem::take(&mut helpers).min(left) {
                    let builder = thread::Builder::new().name("gpu-emulator".to_owned());
                    // If a thread cannot be spawned, the other threads do its share of the work.
                    let _ = builder.spawn_scoped(scope, || self.work(|| ()));
                }
            });
        });
    }

    /// Runs blocks until none is left. Calls `on_busy` periodically once this thread has executed
    /// more than `WORTH_SHARING` instructions.
    fn work(&self, mut on_busy: impl FnMut()) {
        let mut block = Block::new(self.launch);
        let mut executed = 0u64;
        let batches = std::iter::repeat_with(|| self.next.fetch_add(self.batch, Relaxed));
        for index in batches.flat_map(|first| first..first + self.batch) {
            if index >= self.launch.shape.blocks() || self.first_faulted.load(Relaxed) < index {
                return;
            }
            block.start(index);
            let mut deadline = u64::MAX;
            loop {
                match block.advance() {
                    Ok(true) => break,
                    Ok(false) => {}
                    Err(fault) => return self.fail(index, fault),
                }
                match self.first_faulted.load(Relaxed) {
                    u64::MAX if executed + block.executed() > WORTH_SHARING => on_busy(),
                    u64::MAX => {}
                    faulted if faulted < index || block.executed() > deadline => return,
                    _ => deadline = deadline.min(block.executed() + GRACE),
                }
            }
            executed += block.executed();
            if executed > WORTH_SHARING {
                on_busy();
            }
        }
    }

    /// The blocks of a cooperative launch wait for each other, so they take turns on one thread.
    fn run_together(&self) {
        let start = |index| {
            let mut block = Block::new(self.launch);
            block.start(index);
            (index, block)
        };
        let mut blocks: std::collections::VecDeque<_> =
            (0..self.launch.shape.blocks()).map(start).collect();
        while let Some((index, mut block)) = blocks.pop_front() {
            match block.advance() {
                Ok(true) => {}
                Ok(false) => blocks.push_back((index, block)),
                Err(fault) => return self.fail(index, fault),
            }
        }
    }

    fn fail(&self, block: u64, fault: Box<Fault>) {
        self.first_faulted.fetch_min(block, Relaxed);
        self.faults.lock().unwrap_or_else(PoisonError::into_inner).push((block, fault));
    }
}
