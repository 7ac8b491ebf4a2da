//! The memory that graphs share for their temporaries.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::{Arena, Graph};
use crate::capture;
use crate::device::Device;
use crate::device::allocation::Allocation;
use crate::error::{Error, Result};
use crate::stream::Stream;

/// Memory that several graphs share for their temporaries, for example one graph for each batch
/// size. The pool is as large as the largest graph needs. Launches of these graphs run one at a
/// time, on whichever streams they are queued. When the pool grows, each earlier graph moves its
/// temporaries to the new memory at its next use. Temporaries that foreign calls use cannot be
/// moved, so capture the largest graph with such calls first.
///
/// This is a cheap handle. The memory is freed when all handles and all of the pool's graphs have
/// been dropped.
///
/// ```
/// # use gpu_futures::{Buffer, Device, GraphPool, Result, Stream};
/// # fn main() -> Result<()> {
/// let device = Device::best()?;
/// let (pool, stream) = (GraphPool::new(&device), Stream::new(&device)?);
/// let step = |len| pool.capture(&stream, || Buffer::<u8>::zeros(len).map(drop));
/// let (small, large) = (step(1000)?, step(8000)?);
/// assert_eq!([small, large].map(|graph| graph.memory().temporaries), [8000; 2]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct GraphPool {
    device: Device,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The memory of temporaries that foreign calls use. These blocks are never replaced, because
    /// other libraries' nodes contain their addresses.
    blocks: Vec<Arc<Allocation>>,
    /// The memory for the temporaries that do not fit into `blocks`.
    arena: Option<Arena>,
}

impl GraphPool {
    /// A pool that has no memory yet.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), state: Arc::default() }
    }

    /// Like [`Stream::capture`], with the graph's temporaries in this pool.
    ///
    /// # Errors
    ///
    /// As [`Stream::capture`], [`Error::DeviceMismatch`], or [`Error::Capture`] if `f` launches a
    /// graph that has temporaries in this pool.
    pub fn capture(&self, stream: &Stream, f: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.device.check_same(stream.device(), "the stream of a pool's capture")?;
        let blocks = self.state.lock().blocks.clone();
        let known = blocks.len();
        let recording = capture::run(&self.device, stream.state(), blocks, || stream.in_scope(f))?;
        let added = recording.blocks()[known..].to_vec();
        added.iter().for_each(mark_as_temporary_storage);

        let mut state = self.state.lock();
        let known_arena = state.arena.as_ref().map(|arena| Arc::clone(&arena.lock()));
        if state.blocks.iter().chain(&known_arena).any(|memory| recording.uses(memory)) {
            return Err(Error::Capture {
                what: "launch a graph inside a capture into the same pool",
            });
        }
        let mut memory = None;
        let recorded = recording.finish(|bytes| {
            let large_enough = known_arena.filter(|arena| arena.bytes >= bytes);
            let make = || Allocation::on_device(stream, bytes).inspect(mark_as_temporary_storage);
            Ok(Arc::clone(memory.insert(large_enough.map_or_else(make, Ok)?)))
        })?;
        let arena = memory.map(|memory| {
            let arena =
                state.arena.get_or_insert_with(|| Arc::new(Mutex::new(Arc::clone(&memory))));
            *arena.lock() = memory;
            Arc::clone(arena)
        });
        let graph = Graph::new(&self.device, recorded, arena)?;
        state.blocks.extend(added);
        Ok(graph)
    }
}

/// Marks `allocation` as memory for temporaries. Temporaries carry no data from one launch to the
/// next, so a launch inherits no fault through this memory.
fn mark_as_temporary_storage(allocation: &Arc<Allocation>) {
    allocation.is_in_graph.store(true, Relaxed);
    allocation.uses.lock().passes_faults = false;
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GraphPool(on {})", self.device)
    }
}
