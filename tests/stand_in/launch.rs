//! Launch attributes, in streams and in graphs, and occupancy.

use std::slice::from_raw_parts;

use crate::code::*;
use crate::context::{MOST_SHARED, MOST_THREADS, MULTIPROCESSORS};
use crate::graph::locate;
use crate::image::Shape;
use crate::world::{Handle, Locked, World};

const COOPERATIVE: u32 = 2;
const CLUSTER_DIMENSION: u32 = 4;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

/// `CUlaunchConfig`.
#[repr(C)]
pub struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    stream: Handle,
    attributes: *const Attribute,
    count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C)]
struct Attribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

/// A graph's kernel node, from which its work is made again when an attribute changes.
#[derive(Clone)]
pub struct SavedLaunch {
    pub function: Handle,
    pub shape: Shape,
    pub shared: u32,
    pub values: Vec<Vec<u8>>,
}

impl Shape {
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, cluster: [0; 3], cooperative: false, programmatic: false }
    }

    fn set(&mut self, id: u32, value: &[u32; 16]) -> Result {
        match (id, *value) {
            (COOPERATIVE, [on, ..]) => self.cooperative = on != 0,
            (CLUSTER_DIMENSION, [x, y, z, ..]) if x.min(y).min(z) > 0 => self.cluster = [x, y, z],
            (PROGRAMMATIC_STREAM_SERIALIZATION, [on, ..]) => self.programmatic = on != 0,
            _ => return Err(INVALID_VALUE),
        }
        Ok(())
    }
}

impl Config {
    unsafe fn shape(&self) -> Result<Shape> {
        let mut shape = Shape::new(self.grid, self.block);
        for index in 0..self.count as usize {
            let Attribute { id, value, .. } = &*self.attributes.add(index);
            shape.set(*id, value)?;
        }
        Ok(shape)
    }
}

impl World {
    fn active_blocks(&mut self, function: Handle, threads: u32, shared: u32) -> Result<u32> {
        let function = self.functions.get(function)?;
        require(threads > 0, INVALID_VALUE)?;
        if threads > MOST_THREADS || shared > function.most_shared {
            return Ok(0);
        }
        // The driver keeps 1 KiB of shared memory for each block.
        let by_shared = (MOST_SHARED + 1024) / (function.resources.shared + shared + 1024);
        Ok(by_shared.min(2048 / threads.next_multiple_of(32)).min(32))
    }

    /// Gives `shape` the kernel's own cluster. Returns how many fit, if the launch has clusters.
    fn active_clusters(
        &mut self,
        handle: Handle,
        shape: &mut Shape,
        shared: u32,
    ) -> Result<Option<u32>> {
        let function = self.functions.get(handle)?;
        let (required, most) = (function.resources.cluster, function.most_cluster);
        if shape.cluster == [0; 3] {
            shape.cluster = required;
        }
        if shape.cluster == [0; 3] {
            return require(!function.resources.needs_cluster, INVALID_CLUSTER_SIZE).map(|()| None);
        }
        require(self.machine.architecture >= 90, NOT_SUPPORTED)?;
        let size: u32 = shape.cluster.iter().product();
        let divides = (0..3).all(|axis| shape.grid[axis].is_multiple_of(shape.cluster[axis]));
        let agrees = required == [0; 3] || required == shape.cluster;
        require(divides && agrees && size <= most, INVALID_CLUSTER_SIZE)?;
        // As on a GPU, some multiprocessors are left over when the others are grouped.
        let blocks = self.active_blocks(handle, shape.block.iter().product(), shared)?;
        Ok(Some(blocks * (MULTIPROCESSORS - 1) / size))
    }

    pub fn check_attributes(&mut self, function: Handle, shape: &mut Shape, shared: u32) -> Result {
        let clusters = self.active_clusters(function, shape, shared)?;
        require(clusters != Some(0), INVALID_CLUSTER_SIZE)?;
        require(!shape.programmatic || self.machine.architecture >= 90, NOT_SUPPORTED)?;
        if !shape.cooperative {
            return Ok(());
        }
        require(self.machine.is_cooperative && !shape.programmatic, NOT_SUPPORTED)?;
        let most = match clusters {
            Some(count) => count * shape.cluster.iter().product::<u32>(),
            None => {
                self.active_blocks(function, shape.block.iter().product(), shared)?
                    * MULTIPROCESSORS
            }
        };
        let blocks: u128 = shape.grid.into_iter().map(u128::from).product();
        require(blocks <= most.into(), COOPERATIVE_LAUNCH_TOO_LARGE)
    }
}

impl Locked {
    /// Fails for a node that is no kernel.
    unsafe fn change_node(
        &mut self,
        node: Handle,
        change: impl FnOnce(&mut Shape) -> Result,
    ) -> Result {
        let (graph, index) = locate(node);
        let saved = self.graphs.get(graph)?.nodes[index].launch.as_mut().ok_or(INVALID_VALUE)?;
        change(&mut saved.shape)?;
        let SavedLaunch { function, shape, shared, values } = saved.clone();
        let args: Vec<_> = values.iter().map(Vec::as_ptr).collect();
        self.graphs.get(graph)?.nodes[index].ops =
            vec![self.kernel_op(function, shape, shared, args.as_ptr())?];
        Ok(())
    }
}

export! {
    fn cuLaunchKernelEx(world, config: &Config, function: Handle, args: *const *const u8, extra: usize) {
        require(extra == 0, INVALID_VALUE)?;
        require(world.resolve(config.stream)?.1 == world.current()?, INVALID_HANDLE)?;
        let op = world.kernel_op(function, config.shape()?, config.shared, args)?;
        world.launch(config.stream, &[op])?;
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        world,
        out: *mut u32,
        function: Handle,
        threads: u32,
        shared: usize,
    ) {
        world.current()?;
        *out = world.active_blocks(function, threads, shared as u32)?;
    }

    fn cuOccupancyMaxActiveClusters(world, out: *mut u32, function: Handle, config: &Config) {
        world.current()?;
        let clusters = world.active_clusters(function, &mut config.shape()?, config.shared)?;
        *out = clusters.ok_or(INVALID_CLUSTER_SIZE)?;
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
        let pairs = from_raw_parts(from, count).iter().zip(from_raw_parts(to, count));
        for (index, (&from, &to)) in pairs.enumerate() {
            let edge = if edges.is_null() { [0; 8] } else { *edges.add(index) };
            require(edge == [0; 8] || edge == PROGRAMMATIC, INVALID_VALUE)?;
            if edge == PROGRAMMATIC {
                world.change_node(from, |_| Ok(()))?;
                world.change_node(to, |shape| shape.set(PROGRAMMATIC_STREAM_SERIALIZATION, &[1; 16]))?;
            }
            let [from, to] = [from, to].map(|node| locate(node).1);
            require(world.graphs.get(graph)?.nodes[to].after.insert(from), INVALID_VALUE)?;
        }
    }
}
