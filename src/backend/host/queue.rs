//! A stream that runs on the host. It occupies a pool thread only while it has work to run.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::backend::{
    Changes, GraphExec, Graphs, Hold, HostFn, HostFunctions, Memory, Node, OrderedFree, Progress,
    Queue, Region, Timestamp, Timing, Work, WriteTracking,
};
use crate::error::{Error, Result, catch_panic};
use crate::util::offload;

/// How long a thread spins on an empty stream before it returns to the pool. This is about the cost
/// of waking a thread again.
const LINGER: Duration = Duration::from_micros(15);
/// An allocation of fewer bytes than this is not worth its own memory mapping.
const PAGE: usize = 4096;

/// Runs the work of a [`HostQueue`].
pub(crate) trait Executor: Send + Sync {
    /// Runs one piece of work. An `Err` faults the stream with that message.
    ///
    /// # Safety
    ///
    /// The contract of [`Queue::submit`] holds, and earlier work has ended.
    unsafe fn run(&self, work: &Work<'_>) -> Result<(), String>;

    /// Returns the executor's record of written bytes, if it keeps one.
    fn write_record(&self) -> Option<&dyn WriteRecord> {
        None
    }
}

/// A record of which bytes of a device's memory have been written.
pub(crate) trait WriteRecord {
    /// Adds a new allocation to the record, until the result is dropped.
    fn track(&self, memory: Memory, bytes: usize) -> Memory;

    /// Makes `region` count as unwritten.
    fn forget(&self, region: &Region);
}

enum Step {
    Work(Work<'static>),
    Graph(Arc<HostGraph>),
    Host(HostFn),
    Timestamp(Arc<HostTime>),
    Free(Memory),
    Unwritten(Region),
    Fault(&'static str),
    /// The flag is set when the hold is released, while `Shared::state` is locked.
    Hold(Arc<AtomicBool>),
    Mark(u64),
}

pub(crate) struct HostQueue(Arc<Shared>);

struct Shared {
    progress: Progress,
    executor: Arc<dyn Executor>,
    state: Mutex<State>,
    /// Tells a spinning thread that a mark was queued, so that the thread need not take the lock.
    marked: AtomicBool,
    /// How many steps that free memory are queued.
    frees: AtomicUsize,
}

#[derive(Default)]
struct State {
    steps: VecDeque<Step>,
    /// The stream's position. It is `None` while a thread has taken it to run the stream.
    cursor: Option<Cursor>,
}

#[derive(Default)]
struct Cursor {
    /// Steps that were taken from `State::steps` all at once, so that the state is locked less
    /// often.
    batch: VecDeque<Step>,
    passed: u64,
}

impl HostQueue {
    pub(crate) fn new(progress: Progress, executor: Arc<dyn Executor>) -> Self {
        let state = Mutex::new(State { cursor: Some(Cursor::default()), ..State::default() });
        Self(Arc::new(Shared {
            progress,
            executor,
            state,
            marked: AtomicBool::new(false),
            frees: AtomicUsize::new(0),
        }))
    }

    pub(crate) fn fault(&self, message: &'static str) {
        self.push(Step::Fault(message));
    }

    fn push(&self, step: Step) {
        self.0.state.lock().steps.push_back(step);
    }
}

impl Shared {
    /// Starts running the stream on a pool thread, unless the stream is already running or is held.
    fn resume(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if let Some(cursor) = state.cursor.take_if(|cursor| !cursor.is_held()) {
            drop(state);
            let this = Arc::clone(self);
            offload::USER.spawn(move || this.run(cursor));
        }
    }

    fn run(&self, mut cursor: Cursor) {
        loop {
            while !cursor.is_held()
                && let Some(step) = cursor.batch.pop_front()
            {
                self.take(step, &mut cursor.passed);
            }
            if cursor.batch.is_empty() {
                let start = Instant::now();
                while !self.marked.load(Relaxed) && start.elapsed() < LINGER {
                    std::hint::spin_loop();
                }
            }
            let mut state = self.state.lock();
            if cursor.batch.is_empty() {
                std::mem::swap(&mut cursor.batch, &mut state.steps);
                self.marked.store(false, Relaxed);
            }
            if cursor.batch.is_empty() || cursor.is_held() {
                state.cursor = Some(cursor);
                return;
            }
        }
    }

    /// Runs one step. `passed` is the last place that has passed, and a mark advances it.
    fn take(&self, step: Step, passed: &mut u64) {
        let place = *passed + 1;
        let fail = |message| self.progress.fail_until_cleared(place, Error::Fault { message });
        let run = |work: &Work<'_>| {
            // SAFETY: the caller of `submit` or `launch` promised that the work is sound when it
            // runs in stream order.
            catch_panic(|| unsafe { self.executor.run(work) })
                .map_err(|panic| format!("kernel {:?} panicked: {panic}", work.name()))?
        };
        // Dropping a step can run a user's destructor, so a panic in the drop is caught too.
        let caught = catch_panic(|| match step {
            Step::Mark(place) => {
                *passed = place;
                self.progress.reach(place);
            }
            Step::Hold(_) => {}
            Step::Free(memory) => {
                drop(memory);
                self.frees.fetch_sub(1, Relaxed);
            }
            Step::Unwritten(region) => {
                self.executor.write_record().into_iter().for_each(|record| record.forget(&region));
            }
            _ if self.progress.has_failed(place) => {}
            Step::Work(work) => run(&work).unwrap_or_else(fail),
            Step::Graph(graph) => {
                graph.changes.try_for_each(&graph.nodes, run).unwrap_or_else(fail);
            }
            Step::Host(function) => function(),
            Step::Timestamp(time) => _ = time.0.set(Instant::now()),
            Step::Fault(message) => fail(message.to_owned()),
        });
        caught.unwrap_or_else(|panic| fail(format!("a destructor panicked: {panic}")));
    }
}

impl Cursor {
    fn is_held(&self) -> bool {
        use std::sync::atomic::Ordering::Acquire;
        matches!(self.batch.front(), Some(Step::Hold(released)) if !released.load(Acquire))
    }
}

struct Release {
    shared: Arc<Shared>,
    released: Arc<AtomicBool>,
}

impl Drop for Release {
    fn drop(&mut self) {
        let state = self.shared.state.lock();
        self.released.store(true, std::sync::atomic::Ordering::Release);
        self.shared.resume(state);
    }
}

// SAFETY: only the thread that has the cursor runs steps. It runs them in order, and stops at a
// hold. A failed stream skips its work, but still stops at holds and reports marks.
unsafe impl Queue for HostQueue {
    fn alloc(&self, bytes: usize) -> Result<Memory> {
        // The memory pool counts a queued free as already done. So while a free is queued, a new
        // block must use no physical memory until the stream's work touches it. A fresh mapping
        // guarantees that, whereas the heap would zero the block immediately.
        let memory = if bytes >= PAGE && self.0.frees.load(Relaxed) > 0 {
            Memory::mapped(bytes)?
        } else {
            Memory::host(bytes)?
        };
        Ok(match self.0.executor.write_record() {
            Some(record) => record.track(memory, bytes),
            None => memory,
        })
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        self.push(Step::Work(work.to_static()));
        Ok(())
    }

    fn hold(&self) -> Result<Hold> {
        let released = Arc::new(AtomicBool::new(false));
        self.push(Step::Hold(Arc::clone(&released)));
        Ok(Box::new(Release { shared: Arc::clone(&self.0), released }))
    }

    fn mark(&self, place: u64, _: bool) {
        let mut state = self.0.state.lock();
        state.steps.push_back(Step::Mark(place));
        self.0.marked.store(true, Relaxed);
        self.0.resume(state);
    }

    fn timing(&self) -> Option<&dyn Timing> {
        Some(self)
    }

    fn host_functions(&self) -> Option<&dyn HostFunctions> {
        Some(self)
    }

    fn ordered_free(&self) -> Option<&dyn OrderedFree> {
        Some(self)
    }

    fn write_tracking(&self) -> Option<&dyn WriteTracking> {
        self.0.executor.write_record().map(|_| self as _)
    }
}

impl WriteTracking for HostQueue {
    fn mark_unwritten(&self, region: Region) {
        self.push(Step::Unwritten(region));
    }
}

impl Timing for HostQueue {
    fn timestamp(&self) -> Result<Arc<dyn Timestamp>> {
        let time = Arc::new(HostTime(OnceLock::new()));
        self.push(Step::Timestamp(Arc::clone(&time)));
        Ok(time)
    }
}

impl HostFunctions for HostQueue {
    fn run_on_host(&self, function: HostFn) {
        self.push(Step::Host(function));
    }
}

impl OrderedFree for HostQueue {
    unsafe fn free(&self, memory: Memory) -> Option<Memory> {
        self.0.frees.fetch_add(1, Relaxed);
        self.push(Step::Free(memory));
        None
    }
}

/// The time at which a queue reached a timestamp. It is unset until then.
struct HostTime(OnceLock<Instant>);

impl Timestamp for HostTime {
    fn elapsed_ms(&self, end: &dyn Timestamp) -> Result<f32> {
        let end = (end as &dyn Any).downcast_ref::<Self>().and_then(|end| end.0.get());
        let (&start, &end) = self.0.get().zip(end).ok_or(Error::NotReady)?;
        // Subtracting instants saturates at zero, so one of the two terms is zero.
        let seconds = (end - start).as_secs_f64() - (start - end).as_secs_f64();
        Ok((seconds * 1e3) as f32)
    }
}

/// Makes graphs that a [`HostQueue`] runs as a single step.
pub(crate) struct HostGraphs;

struct HostGraph {
    nodes: Arc<[Node]>,
    changes: Arc<Changes>,
}

impl Graphs for HostGraphs {
    fn instantiate(&self, nodes: &Arc<[Node]>) -> Result<Arc<dyn GraphExec>> {
        Ok(Arc::new(HostGraph { nodes: Arc::clone(nodes), changes: Arc::default() }))
    }
}

impl GraphExec for HostGraph {
    fn update(&self, changes: &Arc<Changes>) -> Result<Arc<dyn GraphExec>> {
        Ok(Arc::new(Self { nodes: Arc::clone(&self.nodes), changes: Arc::clone(changes) }))
    }

    unsafe fn launch(self: Arc<Self>, queue: &dyn Queue) -> Result<()> {
        let queue = (queue as &dyn Any).downcast_ref::<HostQueue>();
        queue.expect("the queue belongs to the graph's device").push(Step::Graph(self));
        Ok(())
    }
}
