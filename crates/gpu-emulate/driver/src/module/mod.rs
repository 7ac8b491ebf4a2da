//! Modules, and their variables.

pub mod cubin;
mod execute;
mod fatbin;
pub mod function;
mod image;
pub mod launch;
pub mod library;
pub mod occupancy;
pub mod printf;

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

use function::Owner;
pub use image::CUBIN_MARK;
use image::{Failure, Image, Variables};

use crate::code::*;
use crate::export::{CALL, array, store, text, write_text};
use crate::memory::heap::{Block, Kind};
use crate::report::report_once;
use crate::world::{Handle, Locked, World};

const JIT_INFO_LOG: u32 = 3;
const JIT_ERROR_LOG: u32 = 5;

pub struct Module {
    pub context: Handle,
    functions: BTreeMap<String, Handle>,
    variables: Variables,
    /// The addresses of the variables that the heap has been told of.
    addresses: Vec<usize>,
}

/// The `CUjit_option`s of a load, and their values. Only the logs have an effect.
#[derive(Clone, Copy, Default)]
struct JitOptions<'a>(&'a [u32], &'a [usize]);

impl JitOptions<'_> {
    unsafe fn new(options: *const u32, values: *const usize, count: u32) -> Self {
        Self(array(options, count as usize), array(values, count as usize))
    }

    /// Writes `text` to the buffer of the option `log`. The next option is that buffer's size.
    unsafe fn write(self, log: u32, text: &str) {
        let value = |option| Some(self.1[self.0.iter().position(|&it| it == option)?]);
        if let Some((buffer @ 1.., size)) = value(log).zip(value(log + 1)) {
            write_text(text, buffer as *mut u8, size as u32 as usize);
        }
    }
}

unsafe fn read_file(path: *const c_char) -> Result<Vec<u8>> {
    require(!path.is_null(), INVALID_VALUE)?;
    std::fs::read(OsStr::from_bytes(CStr::from_ptr(path).to_bytes())).or(Err(FILE_NOT_FOUND))
}

impl Locked {
    /// Reads an image, and says why if that fails.
    fn read(&mut self, bytes: &[u8], options: JitOptions) -> Result<Image> {
        let machine = self.machine;
        let image = self.compiling(|| image::read(bytes, machine));
        unsafe {
            options.write(JIT_INFO_LOG, "");
            options.write(JIT_ERROR_LOG, image.as_ref().err().map_or("", |failure| &failure.why));
        }
        image.map_err(|Failure { code, why }| {
            report_once(format!("{}: {why}", CALL.get()));
            code
        })
    }

    fn load(&mut self, bytes: &[u8], options: JitOptions) -> Result<Handle> {
        let context = self.current()?;
        self.check_capture_mode()?;
        let image = self.read(bytes, options)?;
        self.stall_everyone(context)?;
        Ok(self.add_module(context, image))
    }
}

impl World {
    fn add_module(&mut self, context: Handle, Image { kernels, variables }: Image) -> Handle {
        let functions = BTreeMap::new();
        let module =
            self.modules.add(Module { context, functions, variables, addresses: Vec::new() });
        let functions = self.add_functions(Owner::Module(module), kernels);
        self.modules.0.entry(module).and_modify(|module| module.functions = functions);
        module
    }

    pub fn remove_module(&mut self, handle: Handle) -> Result {
        let module = self.modules.remove(handle)?;
        module.addresses.iter().for_each(|&address| self.heap.remove(address));
        module
            .functions
            .into_values()
            .try_for_each(|function| self.functions.remove(function).map(drop))
    }

    /// Returns the address and the size of a variable, and lets copies reach it.
    fn variable(&mut self, module: Handle, name: &str) -> Result<(usize, usize)> {
        let module = self.modules.get(module)?;
        let (address, size) = module.variables.find(name).ok_or(NOT_FOUND)?;
        module.addresses.push(address);
        let context = module.context;
        let kind = Kind::Variable(self.device_of(context)?);
        self.heap.add(Block::borrowing(address, size, kind, context));
        Ok((address, size))
    }
}

export! {
    fn cuModuleLoad(world, out: *mut Handle, path: *const c_char) {
        *out = world.load(&read_file(path)?, JitOptions::default())?;
    }

    fn cuModuleLoadData | cuModuleLoadFatBinary(world, out: *mut Handle, image: *const u8) {
        *out = world.load(image::bytes_at(image)?, JitOptions::default())?;
    }

    fn cuModuleLoadDataEx(
        world,
        out: *mut Handle,
        image: *const u8,
        count: u32,
        options: *const u32,
        values: *const usize,
    ) {
        *out = world.load(image::bytes_at(image)?, JitOptions::new(options, values, count))?;
    }

    fn cuModuleUnload(world, module: Handle) {
        let context = world.modules.get(module)?.context;
        world.drain(context)?;
        world.remove_module(module)?;
    }

    fn cuModuleGetLoadingMode(_, out: *mut u32) {
        const EAGER: u32 = 1;
        *out = EAGER;
    }

    fn cuModuleGetFunction(world, out: *mut Handle, module: Handle, name: *const c_char) {
        *out = *world.modules.get(module)?.functions.get(&text(name)).ok_or(NOT_FOUND)?;
    }

    fn cuModuleGetFunctionCount(world, out: *mut u32, module: Handle) {
        *out = world.modules.get(module)?.functions.len() as u32;
    }

    fn cuModuleEnumerateFunctions(world, out: *mut Handle, room: u32, module: Handle) {
        let functions = world.modules.get(module)?.functions.values().take(room as usize);
        functions.enumerate().for_each(|(index, &function)| *out.add(index) = function);
    }

    fn cuModuleGetGlobal_v2(
        world,
        address: *mut usize,
        size: *mut usize,
        module: Handle,
        name: *const c_char,
    ) {
        let found = world.variable(module, &text(name))?;
        store(address.as_mut(), found.0);
        store(size.as_mut(), found.1);
    }
}
