//! OpenCL C as a kernel language. An image is the binary of a built program.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use gpu_futures::backend::{
    Arg, Function, ImageLoader, LaunchLimits, LoadedModule, LoopGenerator, Source, Toolchain,
};
use gpu_futures::{Error, LaunchConfig, Result, Target};

use crate::api::*;
use crate::device::OpenCl;

const OFFSET: &str = "
kernel void offset(global const int* from, global int* to, int amount, uint len) {
    size_t i = get_global_id(0);
    if (i < len) to[i] = from[i] + amount;
}";

impl OpenCl {
    fn build(&self, program: &Owned, kernel: &str, options: &[String]) -> Result<()> {
        let failure = |log| Error::Compile { kernel: kernel.to_owned(), log };
        let options =
            CString::new(options.join(" ")).map_err(|error| failure(error.to_string()))?;
        // SAFETY: the list has one device, and there is no callback.
        if unsafe { cl!(clBuildProgram(program.handle, 1, &self.device, options.as_ptr(), 0, 0)) }
            .is_ok()
        {
            return Ok(());
        }
        let log = |size, to, needed| {
            // SAFETY: both calls below give a buffer of `size` bytes.
            unsafe {
                cl!(clGetProgramBuildInfo(
                    program.handle,
                    self.device,
                    PROGRAM_BUILD_LOG,
                    size,
                    to,
                    needed
                ))
            }
        };
        let mut size = 0;
        log(0, null_mut(), &raw mut size)?;
        let mut text = vec![0u8; size];
        log(size, text.as_mut_ptr().cast(), null_mut())?;
        Err(failure(String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned()))
    }
}

impl Toolchain for OpenCl {
    fn language(&self) -> &str {
        "opencl"
    }

    fn target(&self) -> String {
        format!("OpenCL device {:#x}", self.device)
    }

    fn compile(&self, kernel: &str, source: &Source) -> Result<Vec<u8>> {
        if !(source.headers.is_empty()
            && source.include_dirs.is_empty()
            && source.instances.is_empty())
        {
            return Err(Error::unsupported("headers and templates in OpenCL C"));
        }
        // A length of 0 would mean a C string, so the text gets a final line end.
        let text = format!("{}\n", source.text);
        // SAFETY: both lists have one entry.
        let program = unsafe {
            create!(
                clCreateProgramWithSource(self.context, 1, &text.as_ptr(), &text.len()),
                clReleaseProgram
            )
        }?;
        self.build(&program, kernel, &source.options)?;
        // SAFETY: the program is for one device, and so has one size.
        let mut binary =
            vec![
                0u8;
                unsafe { info!(clGetProgramInfo(program.handle, PROGRAM_BINARY_SIZES) as usize) }?
            ];
        let mut list = [binary.as_mut_ptr()];
        // SAFETY: the list has one buffer of that size.
        unsafe {
            cl!(clGetProgramInfo(
                program.handle,
                PROGRAM_BINARIES,
                size_of_val(&list),
                list.as_mut_ptr().cast(),
                null_mut()
            ))
        }?;
        Ok(binary)
    }

    /// OpenCL's drivers keep caches of their own.
    fn cache_key(&self, _: &Source) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn needs(&self) -> &'static str {
        "`source(\"opencl\", ..)`"
    }

    fn conformance_source(&self) -> Option<&str> {
        Some(OFFSET)
    }

    fn loop_generator(&self) -> Option<&dyn LoopGenerator> {
        Some(self)
    }
}

impl ImageLoader for OpenCl {
    fn target(&self) -> Option<Target> {
        None
    }

    fn toolchain(&self) -> Arc<dyn Toolchain> {
        Arc::new(*self)
    }

    fn load(&self, label: &str, image: &[u8]) -> Result<Arc<dyn LoadedModule>> {
        // SAFETY: each list has one entry.
        let program = unsafe {
            create!(
                clCreateProgramWithBinary(
                    self.context,
                    1,
                    &self.device,
                    &image.len(),
                    &image.as_ptr(),
                    0
                ),
                clReleaseProgram
            )
        }?;
        self.build(&program, label, &[])?;
        Ok(Arc::new(Program(program)))
    }
}

struct Program(Owned);

struct Kernel {
    /// A kernel object holds the arguments of its next launch, so launches take turns.
    object: Mutex<Owned>,
    parameters: usize,
}

impl LoadedModule for Program {
    fn function(&self, name: &str) -> Result<Function> {
        let missing = || Error::entry_not_found(name, Vec::new());
        let symbol = CString::new(name).map_err(|_| missing())?;
        // SAFETY: the program is live and built.
        let object = match unsafe {
            create!(clCreateKernel(self.0.handle, symbol.as_ptr()), clReleaseKernel)
        } {
            Err(error) if error.code() == Some(INVALID_KERNEL_NAME.unsigned_abs()) => {
                return Err(missing());
            }
            created => created?,
        };
        // SAFETY: the kernel is live, and this property has 32 bits.
        let parameters =
            unsafe { info!(clGetKernelInfo(object.handle, KERNEL_NUM_ARGS) as u32) }? as usize;
        let mut limits = LaunchLimits::default();
        limits.shared_bytes = 0;
        Ok(Function::new(name, None, limits, Kernel { object: Mutex::new(object), parameters }))
    }
}

/// # Safety
///
/// The contract of `Queue::submit` holds, and `queue` is live.
pub unsafe fn launch(
    queue: Handle,
    function: &Function,
    config: &LaunchConfig,
    args: &[Arg],
) -> Result<()> {
    let kernel = function.handle::<Kernel>().expect("this device loaded the kernel");
    if args.len() != kernel.parameters {
        let reason = format!("{} takes {} arguments", function.name(), kernel.parameters);
        return Err(Error::Invalid { what: "launch", reason });
    }
    let object = kernel.object.lock().unwrap();
    for (index, arg) in (0..).zip(args) {
        match arg {
            // SAFETY: the caller's promise.
            Arg::Read(it) | Arg::Write(it) => unsafe {
                cl!(clSetKernelArgSVMPointer(object.handle, index, it.pointer()))
            },
            // SAFETY: OpenCL checks the size, and copies the bytes.
            _ => unsafe {
                cl!(clSetKernelArg(object.handle, index, arg.bytes().len(), arg.bytes().as_ptr()))
            },
        }?;
    }
    let local = config.block.map(|threads| threads as usize);
    let global: [usize; 3] = std::array::from_fn(|axis| config.grid[axis] as usize * local[axis]);
    // SAFETY: the caller's promise, and both sizes have three axes.
    unsafe {
        cl!(clEnqueueNDRangeKernel(
            queue,
            object.handle,
            3,
            0,
            global.as_ptr(),
            local.as_ptr(),
            0,
            null(),
            null_mut()
        ))
    }
}
