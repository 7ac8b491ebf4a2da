//! Modules, functions and launches.

use std::ffi::c_char;
use std::sync::Arc;

use gpu_futures_ptx as ptx;

use crate::code::*;
use crate::context::{DEFAULT_SHARED, MOST_BLOCK, MOST_GRID, MOST_SHARED, MOST_THREADS};
use crate::control::text;
use crate::image::{self, Image, Kernel, Shape};
use crate::resources::Resources;
use crate::worker::Op;
use crate::world::{Handle, Locked};
use crate::{execute, variables};

const JIT_ERROR_LOG: u32 = 5;
const JIT_ERROR_LOG_SIZE: u32 = 6;
const MAX_THREADS_PER_BLOCK: u32 = 0;
const MAX_DYNAMIC_SHARED: u32 = 8;
const NON_PORTABLE_CLUSTER_SIZE_ALLOWED: u32 = 14;

pub struct Module {
    context: Handle,
    functions: Vec<Handle>,
    code: Option<Arc<ptx::Module>>,
    /// Those of a real cubin, which has no code that can run.
    variables: Vec<(String, Vec<u8>)>,
    /// The variables that the heap has been told of.
    addresses: Vec<usize>,
}

#[derive(Clone)]
pub struct Function {
    context: Handle,
    pub kernel: Arc<Kernel>,
    pub resources: Resources,
    pub most_shared: u32,
    pub most_cluster: u32,
}

impl Locked {
    unsafe fn load(&mut self, image: *const u8, log: &mut String) -> Result<Handle> {
        let context = self.current()?;
        self.check_capture_mode()?;
        let machine = self.machine;
        let Image { kernels, code } =
            self.compiling(|| image::read(image, machine)).map_err(|(code, why)| {
                *log = why;
                code
            })?;
        let resources = kernels.iter().map(|kernel| Resources::read(image, &kernel.name, machine));
        let resources = resources.collect::<Result<Vec<_>>>()?;
        self.stall_everyone(context)?;
        let functions = kernels.into_iter().zip(resources).map(|(kernel, resources)| {
            self.functions.add(Function {
                context,
                kernel: kernel.into(),
                resources,
                most_shared: DEFAULT_SHARED,
                most_cluster: 8,
            })
        });
        let functions = functions.collect();
        let (variables, addresses) = (variables::of_cubin(image), Vec::new());
        Ok(self.modules.add(Module { context, functions, code, variables, addresses }))
    }

    pub unsafe fn kernel_op(
        &mut self,
        function: Handle,
        mut shape: Shape,
        shared: u32,
        args: *const *const u8,
    ) -> Result<Op> {
        let Function { context, kernel, most_shared, .. } = self.functions.get(function)?.clone();
        require(self.current()? == context, INVALID_HANDLE)?;
        let within = |sizes: [u32; 3], most: [u32; 3]| {
            (0..3).all(|axis| (1..=most[axis]).contains(&sizes[axis]))
        };
        require(within(shape.grid, MOST_GRID) && within(shape.block, MOST_BLOCK), INVALID_VALUE)?;
        let threads: u32 = shape.block.iter().product();
        require(threads <= MOST_THREADS && shared <= most_shared, INVALID_VALUE)?;
        self.check_attributes(function, &mut shape, shared)?;

        let (mut values, mut touches) = (Vec::new(), Vec::new());
        for (index, parameter) in kernel.parameters.iter().enumerate() {
            let arg = *args.add(index);
            values.push(std::slice::from_raw_parts(arg, parameter.size).to_vec());
            // PTX does not say which parameters are pointers.
            if parameter.size == size_of::<usize>() {
                touches.push(arg.cast::<usize>().read_unaligned());
            }
        }
        let run = move || execute::run(&kernel, shape, shared, &values);
        Ok(Op::run(&touches, run))
    }
}

export! {
    fn cuModuleLoadData(world, out: *mut Handle, image: *const u8) {
        *out = world.load(image, &mut String::new())?;
    }

    fn cuModuleLoadDataEx(
        world,
        out: *mut Handle,
        image: *const u8,
        count: u32,
        options: *const u32,
        values: *const usize,
    ) {
        let mut log = String::new();
        let loaded = world.load(image, &mut log);
        let value = |option| {
            (0..count as usize).find(|&i| *options.add(i) == option).map(|i| *values.add(i))
        };
        if let Some((buffer, size @ 1..)) = value(JIT_ERROR_LOG).zip(value(JIT_ERROR_LOG_SIZE)) {
            let (buffer, len) = (buffer as *mut u8, log.len().min(size - 1));
            buffer.copy_from(log.as_ptr(), len);
            *buffer.add(len) = 0;
        }
        *out = loaded?;
    }

    fn cuModuleUnload(world, handle: Handle) {
        let context = world.modules.get(handle)?.context;
        world.drain(context)?;
        let module = world.modules.remove(handle)?;
        module.addresses.iter().for_each(|&address| world.heap.remove_variable(address));
        for function in module.functions {
            world.functions.remove(function)?;
        }
    }

    fn cuModuleGetGlobal_v2(
        world,
        address: *mut usize,
        size: *mut usize,
        module: Handle,
        name: *const c_char,
    ) {
        let module = world.modules.get(module)?;
        let real = module.variables.iter_mut().find(|(known, _)| *known == text(name));
        let real = real.map(|(_, bytes)| (bytes.as_mut_ptr() as usize, bytes.len()));
        let own = module.code.as_ref().and_then(|code| code.variable(&text(name)));
        let own = own.map(|it| (it.start as usize, (it.end - it.start) as usize));
        (*address, *size) = real.or(own).ok_or(NOT_FOUND)?;
        module.addresses.push(*address);
        let context = module.context;
        let device = world.contexts.get(context)?.device;
        world.heap.add_variable(*address, *size, device);
    }

    fn cuModuleGetFunction(world, out: *mut Handle, module: Handle, name: *const c_char) {
        let (name, functions) = (text(name), world.modules.get(module)?.functions.clone());
        let found = functions.into_iter().find(|f| world.functions.0[f].kernel.name == name);
        *out = found.ok_or(NOT_FOUND)?;
    }

    fn cuFuncGetAttribute(world, out: *mut u32, attribute: u32, function: Handle) {
        let function = world.functions.get(function)?;
        *out = match attribute {
            MAX_THREADS_PER_BLOCK => MOST_THREADS,
            MAX_DYNAMIC_SHARED => function.most_shared,
            1 => function.resources.shared,
            3 => function.resources.local,
            4 => function.resources.registers,
            5 => function.resources.architecture,
            10 => function.resources.needs_cluster.into(),
            11..=13 => function.resources.cluster[attribute as usize - 11],
            _ => 0,
        };
    }

    fn cuFuncSetAttribute(world, function: Handle, attribute: u32, value: u32) {
        let function = world.functions.get(function)?;
        match attribute {
            MAX_DYNAMIC_SHARED if value <= MOST_SHARED - function.resources.shared => {
                function.most_shared = value;
            }
            NON_PORTABLE_CLUSTER_SIZE_ALLOWED if value <= 1 => function.most_cluster = 8 << value,
            _ => return Err(INVALID_VALUE),
        }
    }

    fn cuFuncGetParamInfo(
        world,
        function: Handle,
        index: usize,
        offset: *mut usize,
        size: *mut usize,
    ) {
        let parameters = &world.functions.get(function)?.kernel.parameters;
        let parameter = parameters.get(index).ok_or(INVALID_VALUE)?;
        (*offset, *size) = (parameter.offset, parameter.size);
    }

    fn cuLaunchKernel(
        world,
        function: Handle,
        gx: u32, gy: u32, gz: u32,
        bx: u32, by: u32, bz: u32,
        shared: u32,
        stream: Handle,
        args: *const *const u8,
        extra: usize,
    ) {
        require(extra == 0, INVALID_VALUE)?;
        require(world.resolve(stream)?.1 == world.current()?, INVALID_HANDLE)?;
        let shape = Shape::new([gx, gy, gz], [bx, by, bz]);
        let op = world.kernel_op(function, shape, shared, args)?;
        world.launch(stream, &[op])?;
    }
}
