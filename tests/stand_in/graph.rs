//! Graphs: their nodes, and launching them.

use std::collections::BTreeSet;
use std::slice::from_raw_parts;

use crate::code::*;
use crate::control::violation;
use crate::image::Shape;
use crate::launch::SavedLaunch;
use crate::memory::copy_op;
use crate::stream::Point;
use crate::worker::Op;
use crate::world::{Handle, Locked};

const HOST: u32 = 1;
const DEVICE: u32 = 2;

/// The low bits of a node's handle are its index plus one. Above them is its graph.
const NODE_BITS: u32 = 24;

// Of `CUgraphNodeType`. Only the nodes that allocate or free are told from kernels.
const KERNEL: u32 = 0;
const MEM_ALLOC: u32 = 10;

#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
}

#[derive(Clone, Default)]
pub struct Node {
    /// One, or all of a child graph's.
    pub ops: Vec<Op>,
    pub after: BTreeSet<usize>,
    pub launch: Option<SavedLaunch>,
    pub is_memory: bool,
}

pub struct Executable {
    graph: Graph,
    original: Handle,
    /// The end of its latest launch, which the next one follows on any stream.
    end: Option<Point>,
    is_in_a_call: bool,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub struct KernelNode {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    args: *const *const u8,
    /// `extra`, and the kernel and context that may stand in for `function`.
    others: [usize; 3],
}

/// `CUDA_MEMCPY3D`.
#[repr(C)]
pub struct CopyNode {
    from: CopyEnd,
    to: CopyEnd,
    size: [usize; 3],
}

#[repr(C)]
struct CopyEnd {
    origin: [usize; 4],
    kind: u32,
    host: usize,
    device: usize,
    /// The array, a reserved word, the pitch and the height.
    others: [usize; 4],
}

/// A node's graph and index.
pub fn locate(node: Handle) -> (Handle, usize) {
    (node >> NODE_BITS, (node % (1 << NODE_BITS)).wrapping_sub(1))
}

impl Graph {
    /// What `tips` depend on, in a legal order that runs later branches first. The order in which
    /// they were added would hide a missing dependency.
    pub fn schedule(&self, tips: impl Iterator<Item = usize>) -> Vec<&Node> {
        let (mut order, mut seen) = (Vec::new(), vec![false; self.nodes.len()]);
        let mut stack: Vec<_> = tips.map(|node| (node, false)).collect();
        while let Some((node, is_ready)) = stack.pop() {
            if is_ready {
                order.push(&self.nodes[node]);
            } else if !std::mem::replace(&mut seen[node], true) {
                stack.push((node, true));
                stack.extend(self.nodes[node].after.iter().map(|&node| (node, false)));
            }
        }
        order
    }

    fn ops(&self) -> Vec<Op> {
        self.schedule(0..self.nodes.len()).into_iter().flat_map(|node| node.ops.clone()).collect()
    }

    fn has_memory_nodes(&self) -> bool {
        self.nodes.iter().any(|node| node.is_memory)
    }
}

impl Locked {
    unsafe fn add_node(
        &mut self,
        graph: Handle,
        (after, count): (*const Handle, usize),
        node: Node,
    ) -> Result<Handle> {
        let nodes = &mut self.graphs.get(graph)?.nodes;
        let given = if count == 0 { &[] } else { from_raw_parts(after, count) };
        let is_known = |&(of, index): &(Handle, usize)| of == graph && index < nodes.len();
        let after: BTreeSet<_> =
            given.iter().map(|&node| locate(node)).filter(is_known).map(|it| it.1).collect();
        require(after.len() == count, INVALID_VALUE)?;
        nodes.push(Node { after, ..node });
        Ok(graph << NODE_BITS | nodes.len())
    }

    /// `shape` has the attributes that the node keeps.
    unsafe fn kernel_node(&mut self, node: &KernelNode, shape: Shape) -> Result<Node> {
        require(node.others == [0; 3], INVALID_VALUE)?;
        let &KernelNode { function, grid, block, shared, args, .. } = node;
        let shape = Shape { grid, block, ..shape };
        let ops = vec![self.kernel_op(function, shape, shared, args)?];
        let parameters = self.functions.get(function)?.kernel.parameters.iter().enumerate();
        let values =
            parameters.map(|(i, p)| from_raw_parts(*args.add(i), p.size).to_vec()).collect();
        Ok(Node {
            ops,
            launch: Some(SavedLaunch { function, shape, shared, values }),
            ..Node::default()
        })
    }

    fn copy_node(&mut self, node: &CopyNode, context: Handle) -> Result<Node> {
        self.healthy(context)?;
        let [bytes, height, depth] = node.size;
        require(bytes > 0 && height == 1 && depth == 1, INVALID_VALUE)?;
        let address = |end: &CopyEnd| {
            let address = if end.kind == HOST { end.host } else { end.device };
            let kind = if self.heap.is_pinned(address) { HOST } else { DEVICE };
            let fits = self.heap.holds(address, bytes) && end.kind == kind && end.origin == [0; 4];
            require(fits, INVALID_VALUE).map(|()| address)
        };
        let ops = vec![copy_op(address(&node.to)?, address(&node.from)?, bytes)];
        Ok(Node { ops, ..Node::default() })
    }

    fn child_node(&mut self, child: Handle) -> Result<Node> {
        let child = self.graphs.get(child)?;
        require(!child.has_memory_nodes(), NOT_SUPPORTED)?;
        Ok(Node { ops: child.ops(), ..Node::default() })
    }

    /// An executable graph's own copy of a node of its original, which must still exist.
    fn instantiated(&mut self, executable: Handle, node: Handle) -> Result<&mut Node> {
        let (graph, index) = locate(node);
        self.graphs.get(graph)?;
        let executable = self.idle(executable)?;
        require(executable.original == graph, INVALID_VALUE)?;
        executable.graph.nodes.get_mut(index).ok_or(INVALID_VALUE)
    }

    fn update_node(&mut self, executable: Handle, node: Handle, new: Node) -> Result {
        let old = self.instantiated(executable, node)?;
        require(old.ops.len() == new.ops.len(), INVALID_VALUE)?;
        require(old.launch.is_some() == new.launch.is_some(), INVALID_VALUE)?;
        (old.ops, old.launch) = (new.ops, new.launch);
        Ok(())
    }

    fn idle(&mut self, executable: Handle) -> Result<&mut Executable> {
        let executable = self.executables.get(executable)?;
        if executable.is_in_a_call {
            violation("two threads are using one graph".to_owned());
        }
        Ok(executable)
    }
}

export! {
    fn cuGraphCreate(world, out: *mut Handle, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        *out = world.graphs.add(Graph::default());
    }

    fn cuGraphAddKernelNode_v2(
        world,
        out: *mut Handle,
        graph: Handle,
        after: *const Handle,
        count: usize,
        node: &KernelNode,
    ) {
        let node = world.kernel_node(node, Shape::new(node.grid, node.block))?;
        *out = world.add_node(graph, (after, count), node)?;
    }

    fn cuGraphAddMemcpyNode(
        world,
        out: *mut Handle,
        graph: Handle,
        after: *const Handle,
        count: usize,
        node: &CopyNode,
        context: Handle,
    ) {
        let node = world.copy_node(node, context)?;
        *out = world.add_node(graph, (after, count), node)?;
    }

    fn cuGraphAddChildGraphNode(
        world,
        out: *mut Handle,
        graph: Handle,
        after: *const Handle,
        count: usize,
        child: Handle,
    ) {
        let node = world.child_node(child)?;
        *out = world.add_node(graph, (after, count), node)?;
    }

    fn cuGraphGetNodes(world, graph: Handle, nodes: *mut Handle, count: *mut usize) {
        let len = world.graphs.get(graph)?.nodes.len();
        *count = if nodes.is_null() { len } else { len.min(*count) };
        for index in (0..*count).filter(|_| !nodes.is_null()) {
            *nodes.add(index) = graph << NODE_BITS | (index + 1);
        }
    }

    fn cuGraphNodeGetType(world, node: Handle, out: *mut u32) {
        let (graph, index) = locate(node);
        *out = if world.graphs.get(graph)?.nodes[index].is_memory { MEM_ALLOC } else { KERNEL };
    }

    fn cuGraphInstantiateWithFlags(world, out: *mut Handle, original: Handle, _flags: u64) {
        world.current()?;
        let graph = world.graphs.get(original)?.clone();
        let is_first = world.executables.0.values().all(|other| other.original != original);
        require(is_first || !graph.has_memory_nodes(), NOT_SUPPORTED)?;
        *out = world.executables.add(Executable { graph, original, end: None, is_in_a_call: false });
    }

    fn cuGraphExecKernelNodeSetParams_v2(world, executable: Handle, node: Handle, new: &KernelNode) {
        let shape = world.instantiated(executable, node)?.launch.as_ref().ok_or(INVALID_VALUE)?.shape;
        let new = world.kernel_node(new, shape)?;
        world.update_node(executable, node, new)?;
    }

    fn cuGraphExecMemcpyNodeSetParams(
        world,
        executable: Handle,
        node: Handle,
        new: &CopyNode,
        context: Handle,
    ) {
        let new = world.copy_node(new, context)?;
        world.update_node(executable, node, new)?;
    }

    fn cuGraphExecChildGraphNodeSetParams(world, executable: Handle, node: Handle, child: Handle) {
        let new = world.child_node(child)?;
        world.update_node(executable, node, new)?;
    }

    fn cuGraphUpload(world, executable: Handle, stream: Handle) {
        world.executables.get(executable)?;
        world.resolve(stream)?;
    }

    fn cuGraphLaunch(world, graph: Handle, handle: Handle) {
        let (stream, _) = world.resolve(handle)?;
        world.refuse_capturing(stream)?;
        let executable = world.idle(graph)?;
        executable.is_in_a_call = true;
        let previous = executable.end.clone().map(Op::After);
        let ops: Vec<_> = previous.into_iter().chain(executable.graph.ops()).collect();
        world.unlocked(std::thread::yield_now);
        let launched = world.launch(handle, &ops);
        let end = world.streams.get(stream)?.end();
        let executable = world.executables.get(graph)?;
        (executable.end, executable.is_in_a_call) = (Some(end), false);
        launched?;
    }

    fn cuGraphDestroy(world, graph: Handle) {
        world.graphs.remove(graph)?;
    }

    fn cuGraphExecDestroy(world, executable: Handle) {
        world.executables.remove(executable)?;
    }
}
