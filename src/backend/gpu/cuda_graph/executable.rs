//! A graph that is ready to launch, in each of its versions.

use std::any::Any;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::build::Added;
use super::foreign::Foreign;
use super::handles::{Graph, Instance};
use crate::backend::gpu::blas::Workspace;
use crate::backend::gpu::event::OwnedEvent;
use crate::backend::gpu::queue::GpuQueue;
use crate::backend::gpu::vendor::Vendor;
use crate::backend::gpu::{Gpu, printf};
use crate::backend::nvidia::driver::cu;
use crate::backend::{Changes, GraphExec, Node, Opaque, Queue, Work, assign_branches};
use crate::error::{Error, Result};

/// The maximum number of matrix products that run concurrently. It equals the number of hardware
/// queues.
const WIDTH: usize = 8;

/// One version of a graph. All versions share one executable graph in the driver, so each launch
/// first updates that graph to match the version being launched.
pub(crate) struct Version {
    executable: Arc<Executable>,
    changes: Arc<Changes>,
}

struct Executable {
    gpu: &'static Gpu,
    nodes: Arc<[Node]>,
    /// The index of each node's workspace.
    branches: Vec<usize>,
    workspaces: Arc<Vec<Workspace>>,
    prints: bool,
    /// Locked for each launch and update, since the driver does not synchronize them.
    state: Mutex<State>,
}

struct State {
    /// The parts of the graph, which are launched one after another. There is only one part, unless
    /// some foreign work cannot be a child graph.
    parts: Vec<Part>,
    /// If there are several parts, this event marks the end of the last launch. The next launch
    /// waits for it, so that launches of the graph do not overlap.
    end: Option<OwnedEvent>,
    /// The changes that the driver has been given.
    applied: Arc<Changes>,
    /// The nodes that differ from `applied`, because an update failed after it had changed them.
    stale: BTreeSet<usize>,
}

struct Part {
    nodes: Range<usize>,
    /// `None` for one node that [stands alone](Foreign::needs_own_launch).
    built: Option<Built>,
}

struct Built {
    instance: Instance,
    added: Vec<Added>,
    /// The original graph is kept, because an update identifies a node by its handle in that graph.
    _graph: Graph,
}

impl Version {
    /// `nodes` must not be empty.
    pub(crate) fn new(gpu: &'static Gpu, nodes: &Arc<[Node]>) -> Result<Self> {
        let _entered = gpu.context.enter()?;
        Ok(Self { executable: Arc::new(Executable::new(gpu, nodes)?), changes: Arc::default() })
    }
}

impl GraphExec for Version {
    fn update(&self, changes: &Arc<Changes>) -> Result<Arc<dyn GraphExec>> {
        let executable = Arc::clone(&self.executable);
        // cuBLAS picks its kernels by the alignment of the operands. The driver accepts different
        // kernels in an update, but is reported to launch them with the old kernels' cluster shape.
        let is_realigned = |node: usize| {
            product_alignments(&executable.nodes[node].work).is_some_and(|original| {
                product_alignments(&changes.work(&executable.nodes, node)) != Some(original)
            })
        };
        let _entered = executable.gpu.context.enter()?;
        let mut state = executable.state.lock();
        if changes.differences(&state.applied).any(is_realigned) {
            return Err(Error::unsupported("an update that changes a matrix's alignment"));
        }
        let applied = executable.apply(&mut state, changes);
        drop(state);
        match applied {
            Ok(()) => Ok(Arc::new(Self { executable, changes: Arc::clone(changes) })),
            Err(error @ Error::DeviceLost { .. }) => Err(error),
            Err(error) => Err(Error::unsupported(format!("this update of a graph: {error}"))),
        }
    }

    unsafe fn launch(self: Arc<Self>, queue: &dyn Queue) -> Result<()> {
        let queue = (queue as &dyn Any).downcast_ref::<GpuQueue>();
        let queue = queue.expect("the queue belongs to the graph's device");
        let stream = queue.raw();
        let _entered = self.executable.gpu.context.enter()?;
        let executable = &*self.executable;
        let mut state = executable.state.lock();
        executable.apply(&mut state, &self.changes)?;
        // SAFETY: the caller's promise.
        let launched = unsafe { state.launch(&executable.nodes, stream) };
        if let Err(error) = &launched
            && state.parts.len() > 1
        {
            // Some parts may already be queued, and nothing tracks the memory of a failed launch,
            // so wait for those parts here.
            // SAFETY: the stream is live.
            unsafe { cu!(cuStreamSynchronize(stream)) }?;
            // The caller repeats a launch that ran out of memory, which would run the queued parts
            // twice. So report a different error.
            if error.is_out_of_memory() {
                let message = format!("the graph may have run in part: {error}");
                return Err(Error::Foreign { message });
            }
        }
        drop(state);
        launched?;
        if executable.prints {
            // SAFETY: the stream is live, and its context is entered.
            unsafe { printf::flush(Vendor::Nvidia, stream) };
        }
        if executable.workspaces.iter().any(Workspace::is_allocated) {
            queue.keep(Arc::clone(&executable.workspaces) as Opaque);
        }
        Ok(())
    }
}

impl Executable {
    fn new(gpu: &'static Gpu, nodes: &Arc<[Node]>) -> Result<Self> {
        let branches = assign_branches(nodes.iter().map(|node| &node.after[..]), WIDTH);
        let workspaces = Arc::new(Vec::from_iter((0..WIDTH).map(|_| gpu.workspace())));
        let mut parts = Vec::<Part>::new();
        for run in
            nodes.chunk_by(|a, b| separate_foreign(a).is_none() && separate_foreign(b).is_none())
        {
            let start = parts.last().map_or(0, |last| last.nodes.end);
            let build = || Built::new(gpu, start, run, &branches, &workspaces);
            let built = separate_foreign(&run[0]).is_none().then(build).transpose()?;
            parts.push(Part { nodes: start..start + run.len(), built });
        }
        let end = (parts.len() > 1).then(|| OwnedEvent::new(gpu.context, OwnedEvent::UNTIMED));
        let state = Mutex::new(State {
            parts,
            end: end.transpose()?,
            applied: Arc::default(),
            stale: BTreeSet::new(),
        });
        let prints = nodes.iter().any(|node| printf::needs_flush(&node.work));
        Ok(Self { gpu, nodes: Arc::clone(nodes), branches, workspaces, prints, state })
    }

    /// Updates the driver's graph so that it has exactly `changes`, and undoes any other changes.
    /// The context must be entered.
    fn apply(&self, state: &mut State, changes: &Arc<Changes>) -> Result<()> {
        let State { parts, applied, stale, .. } = state;
        if Arc::ptr_eq(applied, changes) && stale.is_empty() {
            return Ok(());
        }
        for node in BTreeSet::from_iter(changes.differences(applied).chain(stale.iter().copied())) {
            let index = parts.partition_point(|part| part.nodes.end <= node);
            let Part { nodes, built } = &mut parts[index];
            let Built { instance, added, .. } =
                built.as_mut().expect("foreign work is not changed");
            let added = added[node - nodes.start];
            let work = changes.work(&self.nodes, node);
            // SAFETY: the node belongs to the graph that is stored with the instance.
            unsafe {
                instance.update(self.gpu, &self.workspaces[self.branches[node]], added, &work)
            }?;
            stale.insert(node);
        }
        stale.clear();
        *applied = Arc::clone(changes);
        Ok(())
    }
}

impl State {
    /// # Safety
    ///
    /// The contract of [`GraphExec::launch`] holds, `stream` is live, and its context is entered.
    unsafe fn launch(&mut self, nodes: &[Node], stream: CUstream) -> Result<()> {
        // SAFETY: the stream is live.
        self.end.iter().try_for_each(|end| unsafe { end.make_wait(stream) })?;
        for part in &mut self.parts {
            match (&mut part.built, separate_foreign(&nodes[part.nodes.start])) {
                // SAFETY: the caller's promise.
                (Some(built), _) => unsafe { built.instance.launch(stream) },
                // SAFETY: as above.
                (None, foreign) => unsafe { foreign.expect("the part is foreign").launch(stream) },
            }?;
        }
        // SAFETY: the stream is live.
        self.end.iter().try_for_each(|end| unsafe { end.record(stream) })
    }
}

impl Built {
    /// Builds the driver's graph for one part. `nodes` are the part's nodes, of which the first has
    /// index `start`. Edges from earlier parts are left out, because those parts have finished
    /// before this part begins.
    fn new(
        gpu: &Gpu,
        start: usize,
        nodes: &[Node],
        branches: &[usize],
        workspaces: &[Workspace],
    ) -> Result<Self> {
        let graph = Graph::new(gpu.context)?;
        let mut added = Vec::new();
        let mut tails = [None; WIDTH];
        let mut is_shared = [false; WIDTH];
        for ((index, Node { work, after }), &branch) in (start..).zip(nodes).zip(&branches[start..])
        {
            let mut after = after.clone();
            let tail = tails[branch].replace(index).filter(|tail| !after.contains(tail));
            // The matrix products of a branch share a workspace, so they must not overlap. From the
            // branch's first product on, each node therefore depends on the branch's previous node.
            after.extend(tail.filter(|_| is_shared[branch]));
            is_shared[branch] |= matches!(work, Work::Gemm { .. });
            after.sort_unstable();
            let in_part = |&earlier: &usize| Some(added[earlier.checked_sub(start)?]);
            let after: Vec<Added> = after.iter().filter_map(in_part).collect();
            added.push(graph.add(gpu, &workspaces[branch], work, &after)?);
        }
        Ok(Self { instance: graph.instantiate(false)?, added, _graph: graph })
    }
}

/// Returns the node's foreign work, if that work cannot be a child graph and must be launched
/// separately.
fn separate_foreign(node: &Node) -> Option<&Foreign> {
    let Work::Foreign { captured, .. } = &node.work else { return None };
    Some(Foreign::of(captured)).filter(|foreign| foreign.needs_own_launch)
}

/// Returns the base-2 logarithm of the alignment of each operand of a matrix product. The alignment
/// is capped at 256 bytes, which is the most that cuBLAS considers.
fn product_alignments(work: &Work<'_>) -> Option<[u32; 3]> {
    let Work::Gemm { to, left, right, .. } = work else {
        return None;
    };
    Some([to, left, right].map(|operand| (operand.address | 256).trailing_zeros()))
}
