//! Libraries, which are modules that belong to no context. A context loads one at its first use.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Arc;

use super::function::Owner;
use super::{JitOptions, image, read_file};
use crate::code::*;
use crate::export::{store, text};
use crate::world::{Handle, Locked};

pub struct Library {
    image: Arc<[u8]>,
    kernels: BTreeMap<String, Handle>,
    /// The module of each context that has used the library. A context's end removes the module.
    modules: BTreeMap<Handle, Handle>,
}

impl Locked {
    fn load_library(&mut self, bytes: &[u8], options: JitOptions) -> Result<Handle> {
        let kernels = self.read(bytes, options)?.kernels;
        let library =
            Library { image: bytes.into(), kernels: BTreeMap::new(), modules: BTreeMap::new() };
        let library = self.libraries.add(library);
        self.libraries.get(library)?.kernels = self.add_functions(Owner::Library(library), kernels);
        Ok(library)
    }

    fn loaded_module(&mut self, library: Handle, context: Handle) -> Result<Option<Handle>> {
        let module = self.libraries.get(library)?.modules.get(&context).copied();
        Ok(module.filter(|module| self.modules.0.contains_key(module)))
    }

    fn module_in(&mut self, library: Handle, context: Handle) -> Result<Handle> {
        if let Some(module) = self.loaded_module(library, context)? {
            return Ok(module);
        }
        let bytes = Arc::clone(&self.libraries.get(library)?.image);
        let image = self.read(&bytes, JitOptions::default())?;
        self.stall_everyone(context)?;
        // Another thread may have loaded the library meanwhile, and its variables may be in use.
        if let Some(module) = self.loaded_module(library, context)? {
            return Ok(module);
        }
        let module = self.add_module(context, image);
        self.libraries.get(library)?.modules.insert(context, module);
        Ok(module)
    }

    fn current_module(&mut self, library: Handle) -> Result<Handle> {
        let context = self.current()?;
        self.module_in(library, context)
    }

    /// Returns the function that a module's function or a library's kernel means in `context`.
    pub fn function_in(&mut self, handle: Handle, context: Handle) -> Result<Handle> {
        let given = self.functions.get(handle)?.clone();
        match given.owner {
            Owner::Module(module) => {
                require(self.modules.get(module)?.context == context, INVALID_HANDLE)
                    .map(|()| handle)
            }
            Owner::Library(library) => {
                let module = self.module_in(library, context)?;
                let function = self.modules.get(module)?.functions[&*given.kernel.name()];
                self.functions.get(function)?.inherit(&given);
                Ok(function)
            }
        }
    }
}

export! {
    fn cuLibraryLoadData(
        world,
        out: *mut Handle,
        image: *const u8,
        options: *const u32,
        values: *const usize,
        count: u32,
    ) {
        *out = world.load_library(image::bytes_at(image)?, JitOptions::new(options, values, count))?;
    }

    fn cuLibraryLoadFromFile(
        world,
        out: *mut Handle,
        path: *const c_char,
        options: *const u32,
        values: *const usize,
        count: u32,
    ) {
        *out = world.load_library(&read_file(path)?, JitOptions::new(options, values, count))?;
    }

    fn cuLibraryUnload(world, library: Handle) {
        let Library { kernels, modules, .. } = world.libraries.remove(library)?;
        kernels.into_values().try_for_each(|kernel| world.functions.remove(kernel).map(drop))?;
        for (context, module) in modules {
            // The module has to go even if its context has faulted.
            let _ = world.drain(context);
            if world.modules.0.contains_key(&module) {
                world.remove_module(module)?;
            }
        }
    }

    fn cuLibraryGetKernel(world, out: *mut Handle, library: Handle, name: *const c_char) {
        *out = *world.libraries.get(library)?.kernels.get(&text(name)).ok_or(NOT_FOUND)?;
    }

    fn cuLibraryGetKernelCount(world, out: *mut u32, library: Handle) {
        *out = world.libraries.get(library)?.kernels.len() as u32;
    }

    fn cuLibraryEnumerateKernels(world, out: *mut Handle, room: u32, library: Handle) {
        let kernels = world.libraries.get(library)?.kernels.values().take(room as usize);
        kernels.enumerate().for_each(|(index, &kernel)| *out.add(index) = kernel);
    }

    fn cuLibraryGetModule(world, out: *mut Handle, library: Handle) {
        *out = world.current_module(library)?;
    }

    fn cuLibraryGetGlobal(
        world,
        address: *mut usize,
        size: *mut usize,
        library: Handle,
        name: *const c_char,
    ) {
        let module = world.current_module(library)?;
        let found = world.variable(module, &text(name))?;
        store(address.as_mut(), found.0);
        store(size.as_mut(), found.1);
    }

    fn cuKernelGetFunction(world, out: *mut Handle, kernel: Handle) {
        let context = world.current()?;
        *out = world.function_in(kernel, context)?;
    }

    fn cuKernelGetLibrary(world, out: *mut Handle, kernel: Handle) {
        let Owner::Library(library) = world.functions.get(kernel)?.owner else { return Err(INVALID_HANDLE) };
        *out = library;
    }
}
