//! Graphs: their nodes, and launching them.

pub mod capture;

use std::collections::BTreeSet;

use crate::code::*;
use crate::export::array;
use crate::memory::copy::{End, Source};
use crate::memory::heap::Kind;
use crate::module::launch::{Arguments, Launch, PROGRAMMATIC_STREAM_SERIALIZATION, Shape};
use crate::report::{misuse, unsupported};
use crate::stream::op::Op;
use crate::stream::order::Point;
use crate::world::{Handle, Locked};

const HOST: u32 = 1;
const DEVICE: u32 = 2;
const UNIFIED: u32 = 4;

// These are values of `CUgraphInstantiate_flags`.
const AUTO_FREE_ON_LAUNCH: u64 = 1;
const UPLOAD: u64 = 2;
const DEVICE_LAUNCH: u64 = 4;

/// The low bits of a node's handle are its index plus one. Above them is its graph.
const NODE_BITS: u32 = 24;

/// `CUgraphNodeType`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum NodeKind {
    #[default]
    Kernel = 0,
    Copy = 1,
    Fill = 2,
    Host = 3,
    Child = 4,
    Memory = 10,
}

#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
}

#[derive(Clone, Default)]
pub struct Node {
    /// The node's one operation, or all the operations of a child graph.
    pub ops: Vec<Op>,
    pub after: BTreeSet<usize>,
    /// A kernel node's work is made again from this when an attribute changes.
    pub launch: Option<Launch>,
    pub kind: NodeKind,
}

pub struct Executable {
    graph: Graph,
    original: Handle,
    /// The end of the latest launch, which the next launch follows on any stream.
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
    arguments: Arguments,
    /// A library's kernel, which is used if `function` is null.
    kernel: Handle,
    context: Handle,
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

/// `CUDA_GRAPH_INSTANTIATE_PARAMS`.
#[repr(C)]
pub struct Instantiation {
    flags: u64,
    upload_stream: Handle,
    failed_node: Handle,
    result: u32,
}

/// Returns a node's graph and index.
fn locate(node: Handle) -> (Handle, usize) {
    (node >> NODE_BITS, (node % (1 << NODE_BITS)).wrapping_sub(1))
}

impl Graph {
    /// Returns `tips` and the nodes that they depend on, in a legal order that runs later branches
    /// first. The order in which the nodes were added would hide a missing dependency.
    pub fn schedule(&self, tips: impl Iterator<Item = usize>) -> Vec<usize> {
        let (mut order, mut seen) = (Vec::new(), vec![false; self.nodes.len()]);
        let mut stack: Vec<_> = tips.map(|node| (node, false)).collect();
        while let Some((node, is_ready)) = stack.pop() {
            if is_ready {
                order.push(node);
            } else if !std::mem::replace(&mut seen[node], true) {
                stack.push((node, true));
                stack.extend(self.nodes[node].after.iter().map(|&node| (node, false)));
            }
        }
        order
    }

    fn ops(&self) -> Vec<Op> {
        self.schedule(0..self.nodes.len())
            .into_iter()
            .flat_map(|index| self.nodes[index].ops.clone())
            .collect()
    }

    fn has_cycle(&self) -> bool {
        let mut done = vec![false; self.nodes.len()];
        self.schedule(0..self.nodes.len()).into_iter().any(|index| {
            let is_early = self.nodes[index].after.iter().any(|&earlier| !done[earlier]);
            done[index] = true;
            is_early
        })
    }

    fn has_memory_nodes(&self) -> bool {
        self.nodes.iter().any(|node| node.kind == NodeKind::Memory)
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
        let given = array(after, count);
        let is_known = |&(of, index): &(Handle, usize)| of == graph && index < nodes.len();
        let after: BTreeSet<_> =
            given.iter().map(|&node| locate(node)).filter(is_known).map(|it| it.1).collect();
        require(after.len() == count, INVALID_VALUE)?;
        nodes.push(Node { after, ..node });
        Ok(graph << NODE_BITS | nodes.len())
    }

    /// `shape` has the attributes that the node keeps.
    unsafe fn kernel_node(&mut self, node: &KernelNode, shape: Shape) -> Result<Node> {
        let &KernelNode { function, grid, block, shared, arguments, kernel, .. } = node;
        let function = if function == 0 { kernel } else { function };
        let launch = self.prepare(function, Shape { grid, block, shared, ..shape }, arguments)?;
        let ops = vec![self.kernel_op(&launch)?];
        Ok(Node { ops, launch: Some(launch), ..Node::default() })
    }

    fn copy_node(&mut self, node: &CopyNode, context: Handle) -> Result<Node> {
        self.healthy(context)?;
        let [bytes, height, depth] = node.size;
        require(bytes > 0 && height > 0 && depth > 0, INVALID_VALUE)?;
        if height > 1
            || depth > 1
            || [&node.to, &node.from].iter().any(|it| it.origin[1..] != [0; 3])
        {
            return Err(unsupported("a copy of several rows"));
        }
        let end = |end: &CopyEnd| {
            let start = if end.kind == HOST { end.host } else { end.device };
            let address = start.wrapping_add(end.origin[0]);
            match (end.kind, self.heap.kind(address)) {
                (HOST, None | Some(Kind::Managed)) | (UNIFIED, _) => Ok(End::any(address, bytes)),
                (HOST | DEVICE, Some(kind)) if kind.is_pinned() == (end.kind == HOST) => {
                    Ok(End::device(address, bytes))
                }
                _ => Err(INVALID_VALUE),
            }
        };
        let ops = vec![self.copy_op(end(&node.to)?, end(&node.from)?, Source::ReadWhenRun)?];
        Ok(Node { ops, kind: NodeKind::Copy, ..Node::default() })
    }

    fn node(&mut self, node: Handle) -> Result<&mut Node> {
        let (graph, index) = locate(node);
        self.graphs.get(graph)?.nodes.get_mut(index).ok_or(INVALID_VALUE)
    }

    /// Changes the launch of a node. Fails for a node that is no kernel.
    fn change_node(&mut self, node: Handle, change: impl FnOnce(&mut Shape) -> Result) -> Result {
        let launch = self.node(node)?.launch.as_mut().ok_or(INVALID_VALUE)?;
        change(&mut launch.shape)?;
        let launch = launch.clone();
        self.node(node)?.ops = vec![self.kernel_op(&launch)?];
        Ok(())
    }

    fn instantiate(&mut self, original: Handle, flags: u64) -> Result<Handle> {
        self.current()?;
        let conflicting = AUTO_FREE_ON_LAUNCH | DEVICE_LAUNCH;
        require(flags < 16 && flags & conflicting != conflicting, INVALID_VALUE)?;
        let graph = self.graphs.get(original)?.clone();
        require(!graph.has_cycle(), INVALID_VALUE)?;
        let is_first = self.executables.0.values().all(|other| other.original != original);
        require(is_first || !graph.has_memory_nodes(), NOT_SUPPORTED)?;
        Ok(self.executables.add(Executable { graph, original, end: None, is_in_a_call: false }))
    }

    fn child_node(&mut self, child: Handle) -> Result<Node> {
        let child = self.graphs.get(child)?;
        require(!child.has_memory_nodes(), NOT_SUPPORTED)?;
        Ok(Node { ops: child.ops(), kind: NodeKind::Child, ..Node::default() })
    }

    /// Returns an executable graph's own copy of a node of its original, which must still exist.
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
        require(old.kind == new.kind, INVALID_VALUE)?;
        (old.ops, old.launch) = (new.ops, new.launch);
        Ok(())
    }

    fn idle(&mut self, executable: Handle) -> Result<&mut Executable> {
        let executable = self.executables.get(executable)?;
        if executable.is_in_a_call {
            return Err(misuse("two threads are using one graph", ILLEGAL_STATE));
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
        let node = world.kernel_node(node, Shape::default())?;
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
        for index in 0..if nodes.is_null() { 0 } else { *count } {
            *nodes.add(index) = if index < len { graph << NODE_BITS | (index + 1) } else { 0 };
        }
        *count = if nodes.is_null() { len } else { len.min(*count) };
    }

    fn cuGraphNodeGetType(world, node: Handle, out: *mut u32) {
        *out = world.node(node)?.kind as u32;
    }

    fn cuGraphInstantiateWithFlags(world, out: *mut Handle, original: Handle, flags: u64) {
        require(flags & UPLOAD == 0, INVALID_VALUE)?;
        *out = world.instantiate(original, flags)?;
    }

    #[ptsz]
    fn cuGraphInstantiateWithParams(world, out: *mut Handle, original: Handle, report: *mut Instantiation) {
        let instantiated = world.instantiate(original, (*report).flags);
        ((*report).failed_node, (*report).result) = (0, instantiated.is_err().into());
        *out = instantiated?;
    }

    fn cuGraphKernelNodeSetAttribute(world, node: Handle, id: u32, value: &[u32; 16]) {
        require(id != PROGRAMMATIC_STREAM_SERIALIZATION, INVALID_VALUE)?;
        world.change_node(node, |shape| shape.set(id, value))?;
    }

    fn cuGraphAddDependencies_v2(
        world,
        graph: Handle,
        from: *const Handle,
        to: *const Handle,
        edges: *const [u8; 8],
        count: usize,
    ) {
        const PROGRAMMATIC: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];
        for (index, (&from, &to)) in array(from, count).iter().zip(array(to, count)).enumerate() {
            let edge = if edges.is_null() { [0; 8] } else { *edges.add(index) };
            require(edge == [0; 8] || edge == PROGRAMMATIC, INVALID_VALUE)?;
            require([from, to].iter().all(|&node| locate(node).0 == graph), INVALID_VALUE)?;
            if edge == PROGRAMMATIC {
                world.change_node(from, |_| Ok(()))?;
                world.change_node(to, |shape| shape.set(PROGRAMMATIC_STREAM_SERIALIZATION, &[1; 16]))?;
            }
            world.node(from)?;
            require(world.node(to)?.after.insert(locate(from).1), INVALID_VALUE)?;
        }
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

    #[ptsz]
    fn cuGraphUpload(world, executable: Handle, stream: Handle) {
        world.executables.get(executable)?;
        world.resolve(stream)?;
    }

    #[ptsz]
    fn cuGraphLaunch(world, graph: Handle, handle: Handle) {
        let (stream, _) = world.resolve(handle)?;
        world.refuse_capturing(stream)?;
        let executable = world.idle(graph)?;
        executable.is_in_a_call = true;
        let previous = executable.end.clone().map(Op::After);
        let ops: Vec<_> = previous.into_iter().chain(executable.graph.ops()).collect();
        // Yielding gives another thread that uses this graph the chance to be noticed.
        world.unlocked(std::thread::yield_now);
        let launched = world.launch(handle, &ops);
        let end = world.streams.get(stream)?.end.clone();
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
