//! Checking and queueing a kernel's launch.

use std::ops::Range;
use std::sync::Arc;

use super::execute;
use super::image::{Body, HOW_TO_GET_PTX};
use crate::code::*;
use crate::device::{MOST_BLOCK, MOST_GRID};
use crate::export::array;
use crate::report::{report_once, unsupported};
use crate::stream::op::Op;
use crate::world::{Handle, Locked};

const COOPERATIVE: u32 = 2;
const CLUSTER_DIMENSION: u32 = 4;
pub const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
/// These launch attributes, such as the priority, cannot change a result.
const HINTS: [u32; 9] = [0, 1, 3, 5, 8, 9, 10, 14, 16];

#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// The bytes of dynamic shared memory.
    pub shared: u32,
    pub cluster: Option<[u32; 3]>,
    pub is_cooperative: bool,
    pub is_programmatic: bool,
}

impl Shape {
    pub fn threads(self) -> u32 {
        self.block.into_iter().fold(1, u32::saturating_mul)
    }

    /// Applies a launch attribute.
    pub fn set(&mut self, id: u32, value: &[u32; 16]) -> Result {
        match (id, *value) {
            (COOPERATIVE, [on, ..]) => self.is_cooperative = on != 0,
            (CLUSTER_DIMENSION, [x, y, z, ..]) => {
                require(x.min(y).min(z) > 0, INVALID_VALUE)?;
                self.cluster = Some([x, y, z]);
            }
            (PROGRAMMATIC_STREAM_SERIALIZATION, [on, ..]) => self.is_programmatic = on != 0,
            _ if HINTS.contains(&id) => {}
            _ => return Err(unsupported(format!("launch attribute {id}"))),
        }
        Ok(())
    }
}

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

impl Config {
    pub unsafe fn shape(&self) -> Result<Shape> {
        let &Self { grid, block, shared, .. } = self;
        let mut shape = Shape { grid, block, shared, ..Shape::default() };
        for Attribute { id, value, .. } in array(self.attributes, self.count as usize) {
            shape.set(*id, value)?;
        }
        Ok(shape)
    }
}

/// The two ways of passing arguments: a pointer to each, or a list that names one buffer with all.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Arguments {
    each: *const *const u8,
    extra: *const usize,
}

impl Arguments {
    unsafe fn read(self, parameters: &[Range<usize>]) -> Result<Vec<Vec<u8>>> {
        if self.extra.is_null() {
            require(!self.each.is_null() || parameters.is_empty(), INVALID_VALUE)?;
            let pointers = array(self.each, parameters.len());
            require(!pointers.contains(&std::ptr::null()), INVALID_VALUE)?;
            let pointers = pointers.iter().zip(parameters);
            return Ok(pointers.map(|(&value, it)| array(value, it.len()).to_vec()).collect());
        }
        require(self.each.is_null(), INVALID_VALUE)?;
        let (mut start, mut len, mut pair) = (0, 0, self.extra);
        while *pair != 0 {
            match *pair {
                1 => start = *pair.add(1),
                2 => len = *(*pair.add(1) as *const usize),
                _ => return Err(INVALID_VALUE),
            }
            pair = pair.add(2);
        }
        require(start != 0 || len == 0, INVALID_VALUE)?;
        let buffer = array(start as *const u8, len);
        parameters
            .iter()
            .map(|it| Ok(buffer.get(it.clone()).ok_or(INVALID_VALUE)?.to_vec()))
            .collect()
    }
}

/// A function with its shape, and with a copy of its arguments.
#[derive(Clone)]
pub struct Launch {
    function: Handle,
    pub shape: Shape,
    values: Arc<[Vec<u8>]>,
}

impl Locked {
    /// Prepares a launch in the current context.
    pub unsafe fn prepare(
        &mut self,
        function: Handle,
        shape: Shape,
        arguments: Arguments,
    ) -> Result<Launch> {
        let context = self.current()?;
        self.prepare_in(context, function, shape, arguments)
    }

    unsafe fn prepare_in(
        &mut self,
        context: Handle,
        function: Handle,
        shape: Shape,
        arguments: Arguments,
    ) -> Result<Launch> {
        let function = self.function_in(function, context)?;
        let values = arguments.read(self.functions.get(function)?.kernel.parameters()?)?.into();
        Ok(Launch { function, shape, values })
    }

    /// Checks a launch against the limits of the device and of its function, and returns its work.
    pub fn kernel_op(&mut self, launch: &Launch) -> Result<Op> {
        let Launch { function, mut shape, values } = launch.clone();
        let (machine, function) = (self.machine, self.functions.get(function)?);
        let within = |sizes: [u32; 3], most: [u32; 3]| {
            (0..3).all(|axis| (1..=most[axis]).contains(&sizes[axis]))
        };
        require(within(shape.grid, MOST_GRID) && within(shape.block, MOST_BLOCK), INVALID_VALUE)?;
        require(shape.threads() <= function.kernel.resources.most_threads, INVALID_VALUE)?;
        require(shape.shared <= function.most_shared(), INVALID_VALUE)?;
        function.check_residency(&mut shape, machine)?;
        let kernel = Arc::clone(&function.kernel);
        if matches!(kernel.body, Body::Cubin { .. }) && !machine.skips_cubins {
            let name = kernel.name();
            report_once(format!(
                "kernel `{name}` cannot run: it is machine code from a cubin. {HOW_TO_GET_PTX}"
            ));
            return Err(NO_BINARY_FOR_GPU);
        }
        Ok(Op::run(move |world, stream| execute::run(world, stream, &kernel, shape, &values)))
    }

    unsafe fn launch_kernel(
        &mut self,
        function: Handle,
        shape: Shape,
        arguments: Arguments,
        stream: Handle,
    ) -> Result {
        let (resolved, context) = self.resolve(stream)?;
        // A library's kernel takes its context from the stream, and needs none to be current.
        if matches!(self.functions.get(function)?.owner, super::Owner::Module(_)) {
            require(self.current()? == context, INVALID_HANDLE)?;
        }
        let launch = self.prepare_in(context, function, shape, arguments)?;
        let op = self.kernel_op(&launch)?;
        self.launch(stream, &[op])?;
        self.note_captured(resolved, launch)
    }
}

export! {
    #[ptsz]
    fn cuLaunchKernel(
        world,
        function: Handle,
        gx: u32, gy: u32, gz: u32,
        bx: u32, by: u32, bz: u32,
        shared: u32,
        stream: Handle,
        each: *const *const u8,
        extra: *const usize,
    ) {
        let shape = Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared, ..Shape::default() };
        world.launch_kernel(function, shape, Arguments { each, extra }, stream)?;
    }

    #[ptsz]
    fn cuLaunchCooperativeKernel(
        world,
        function: Handle,
        gx: u32, gy: u32, gz: u32,
        bx: u32, by: u32, bz: u32,
        shared: u32,
        stream: Handle,
        each: *const *const u8,
    ) {
        let (grid, block) = ([gx, gy, gz], [bx, by, bz]);
        let shape = Shape { grid, block, shared, is_cooperative: true, ..Shape::default() };
        world.launch_kernel(function, shape, Arguments { each, extra: std::ptr::null() }, stream)?;
    }

    #[ptsz]
    fn cuLaunchKernelEx(
        world,
        config: &Config,
        function: Handle,
        each: *const *const u8,
        extra: *const usize,
    ) {
        world.launch_kernel(function, config.shape()?, Arguments { each, extra }, config.stream)?;
    }
}
