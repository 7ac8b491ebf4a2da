//! Recording work once, and launching all of it with one call.

mod dot;
mod parameter;
mod pool;
mod replay;
#[cfg(feature = "programs")]
mod template;
mod update;
mod version;

use std::fmt;
use std::sync::Arc;

pub use parameter::Parameter;
use parking_lot::Mutex;
pub use pool::GraphPool;
use replay::Replay;
use smallvec::SmallVec;
#[cfg(feature = "programs")]
pub(crate) use template::Template;
use version::Version;

use crate::backend::{Region, Work};
use crate::capture::{self, RandomFill, Recorded, RetainedAllocation};
use crate::completion::Completion;
use crate::device::Device;
use crate::device::allocation::{Allocation, Use};
use crate::error::Result;
use crate::stream::Stream;

/// Recorded work that can be launched any number of times. See
/// [`Stream::capture`](crate::Stream::capture).
///
/// This is a cheap handle, and its clones see each other's updates. A graph keeps its buffers and
/// kernels alive, and may be dropped while launches of it are queued. `Display` prints the graph in
/// Graphviz's language.
///
/// ```
/// # use gpu_futures::{Buffer, Device, Result, Stream};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let (mut from, mut to) = (Buffer::full(4, 1)?, Buffer::zeros(4)?);
/// let graph = Stream::new(&Device::best()?)?.capture(|| {
///     to.copy_from(&from)?;
///     to.view_mut(..1)?.fill(9)?;
///     Ok(())
/// })?;
/// from.fill(2)?;
/// graph.launch()?.await?;
/// assert_eq!(to.to_vec().await?, [9, 2, 2, 2]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Graph(Arc<Shared>);

/// The allocation that holds the movable temporaries of a pool's graphs. The pool replaces it with
/// a larger allocation when a new graph needs more room.
type Arena = Arc<Mutex<Arc<Allocation>>>;

struct Shared {
    device: Device,
    random_fills: Vec<RandomFill>,
    arena: Option<Arena>,
    /// An update holds this lock throughout. A launch holds it only to call `follow_arena` and to
    /// clone the `Arc`.
    version: Mutex<Arc<Version>>,
}

/// The memory that a [`Graph`] keeps alive, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphMemory {
    /// The device buffers that the graph uses, whether or not they still have other owners.
    pub buffers: usize,
    /// The device memory for the graph's temporaries, which is shared with the other graphs of its
    /// [`GraphPool`](crate::GraphPool).
    pub temporaries: usize,
    /// The pinned buffers that the graph uses.
    pub pinned: usize,
}

impl Graph {
    /// The movable temporaries of `recorded` must lie in the allocation that `arena` currently
    /// holds.
    fn new(device: &Device, recorded: Recorded, arena: Option<Arena>) -> Result<Self> {
        let Recorded { nodes, memory, parameters, random_fills } = recorded;
        let replay = Replay::new(device, nodes, parameters)?;
        let region = arena.as_ref().map(|arena| arena.lock().whole());
        let version = Mutex::new(Arc::new(Version::new(replay, memory, region)));
        Ok(Self(Arc::new(Shared { device: device.clone(), random_fills, arena, version })))
    }

    /// Returns the current version. Its temporaries may still have the addresses of an earlier
    /// arena.
    fn version(&self) -> Arc<Version> {
        Arc::clone(&self.0.version.lock())
    }

    /// Moves the temporaries of `version` to the pool's current arena, and returns that arena.
    ///
    /// A graph is moved only when it is next used, so that a pool need not update all of its graphs
    /// each time it grows. A launch or an update must call this method first, because the old
    /// arena's addresses may have been given to a buffer.
    fn follow_arena(&self, version: &mut Arc<Version>) -> Result<Option<RetainedAllocation>> {
        let Some((arena, from)) = self.0.arena.as_ref().zip(version.arena) else { return Ok(None) };
        let arena = Arc::clone(&arena.lock());
        let to = arena.whole();
        if from.address != to.address {
            let version = Arc::make_mut(version);
            version.relocate(self.device(), &from, &to)?;
            version.arena = Some(Region { len: from.len, ..to });
        }
        Ok(Some(RetainedAllocation::temporaries(arena)))
    }

    /// Applies `change` to the current version. If `change` fails, it must leave the version
    /// unchanged.
    fn update(&self, change: impl FnOnce(&mut Version) -> Result<()>) -> Result<()> {
        let mut version = self.0.version.lock();
        let _arena = self.follow_arena(&mut version)?;
        change(Arc::make_mut(&mut version))
    }

    /// The device that the work was captured on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The number of recorded fills, copies, launches and foreign calls.
    pub fn len(&self) -> usize {
        self.version().replay.nodes.len()
    }

    /// Whether nothing was recorded.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the memory that the graph keeps alive. Memory that the driver and other libraries
    /// keep for the graph is not counted.
    pub fn memory(&self) -> GraphMemory {
        let mut memory = GraphMemory::default();
        let arena = self
            .0
            .arena
            .as_ref()
            .map(|arena| RetainedAllocation::temporaries(Arc::clone(&arena.lock())));
        for RetainedAllocation { allocation, has_temporaries, .. } in
            self.version().memory.iter().chain(&arena)
        {
            *match (allocation.is_pinned, has_temporaries) {
                (true, _) => &mut memory.pinned,
                (_, true) => &mut memory.temporaries,
                (_, false) => &mut memory.buffers,
            } += allocation.bytes;
        }
        memory
    }

    /// Queues all of the work on the current stream of the graph's device. The whole graph is
    /// ordered against other uses of its buffers, as a single kernel launch is. Inside a capture,
    /// the graph's work is recorded with its current parameters and buffers.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid), with nothing queued, if the graph would race with
    /// the host's `read` or `write` of a [`PinnedBuffer`](crate::PinnedBuffer).
    pub fn launch(&self) -> Result<Completion> {
        let (version, arena) = {
            let mut version = self.0.version.lock();
            let arena = self.follow_arena(&mut version)?;
            (Arc::clone(&version), arena)
        };
        let stream = self.device().current_stream();
        let replay = &version.replay;
        let state = stream.state();
        let memory = version.memory.iter().chain(&arena);
        if capture::is_active() {
            let parameters = replay.changes.parameter_uses();
            let random_fills = &self.0.random_fills;
            let place =
                capture::record_graph(state, replay.works(), memory, parameters, random_fills)?;
            return Ok(state.completion(place));
        }
        let uses: SmallVec<[_; 16]> = memory.map(RetainedAllocation::as_use).collect();
        if !self.0.random_fills.is_empty() {
            // SAFETY: as for `replay.launch` below.
            return unsafe { self.launch_with_fresh_numbers(replay, &stream, &uses) };
        }
        // SAFETY: the work was sound when it was recorded, and `uses` cover all of its memory.
        // Since then, every submission that uses that memory has locked it.
        unsafe { replay.launch(&stream, &uses) }
    }

    /// Launches `replay` with each random fill set to its generator's current position, and
    /// advances the generators. After an error the positions are restored where possible.
    ///
    /// # Safety
    ///
    /// That of [`Replay::launch`].
    unsafe fn launch_with_fresh_numbers(
        &self,
        replay: &Replay,
        stream: &Stream,
        uses: &[Use<'_>],
    ) -> Result<Completion> {
        let take = |random_fill: &RandomFill| random_fill.position.take(random_fill.blocks);
        let starts = Vec::from_iter(self.0.random_fills.iter().map(take));
        let fills = self.0.random_fills.iter().zip(&starts).map(|(random_fill, &start)| {
            let mut work = replay.changes.work(&replay.nodes, random_fill.node).into_owned();
            if let Work::Random { position, .. } = &mut work {
                *position = start;
            }
            (random_fill.node, work)
        });
        let moved = replay.with(self.device(), replay.changes.with_works(fills));
        // SAFETY: the caller's promise, and a fill is sound at any position.
        moved.and_then(|replay| unsafe { replay.launch(stream, uses) }).inspect_err(|_| {
            for (random_fill, &start) in self.0.random_fills.iter().zip(&starts).rev() {
                random_fill.position.give_back(start, random_fill.blocks);
            }
        })
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes on {})", self.len(), self.device())
    }
}
