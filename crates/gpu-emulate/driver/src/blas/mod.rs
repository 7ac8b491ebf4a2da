//! cuBLAS's handles and their settings.

mod matrix;
mod product;

use std::collections::BTreeSet;
use std::ffi::c_char;
use std::ops::Range;

use matrix::Type;

use crate::code::{Code, Result, require};
use crate::exit::check_for_held_streams;
use crate::machine::architectures;
use crate::world::{Handle, Locked, Table};

const NOT_INITIALIZED: Code = 1;
const ALLOC_FAILED: Code = 3;
const INVALID_VALUE: Code = 7;
const ARCH_MISMATCH: Code = 8;
const EXECUTION_FAILED: Code = 13;
pub const NOT_SUPPORTED: Code = 15;

#[derive(Default)]
pub struct Blas {
    pub handles: Table<Settings>,
    /// The types whose kernels each context has loaded.
    loaded: BTreeSet<(Handle, Type)>,
}

#[derive(Clone, Default)]
pub struct Settings {
    stream: Handle,
    /// `None` stands for cuBLAS's default pool.
    workspace: Option<Range<usize>>,
    math_mode: u32,
    /// Whether scalars are passed in device memory.
    has_device_pointers: bool,
}

impl Locked {
    fn settings(&mut self, handle: Handle) -> Result<&mut Settings> {
        self.blas.handles.get(handle).or(Err(NOT_INITIALIZED))
    }

    /// The real kernels are unloaded at exit, which waits for the device too.
    fn load_kernels(&mut self, context: Handle) -> Result {
        unsafe { libc::atexit(check_for_held_streams) };
        self.stall_everyone(context)
    }
}

export! {
    fn cublasGetProperty(world, property: u32, out: *mut i32) {
        let release = world.machine.toolkit() as i32;
        *out = *[release / 1000, release % 1000 / 10, 0].get(property as usize).ok_or(INVALID_VALUE)?;
    }

    fn cublasGetVersion_v2(world, _handle: Handle, out: *mut i32) {
        *out = world.machine.toolkit() as i32 * 10;
    }

    fn cublasCreate_v2(world, out: *mut Handle) {
        let (machine, context) = (world.machine, world.current().or(Err(NOT_INITIALIZED))?);
        world.check_capture_mode().or(Err(NOT_INITIALIZED))?;
        require(machine.toolkit() / 1000 <= machine.driver() / 1000, NOT_INITIALIZED)?;
        require(machine.architecture >= architectures(machine.toolkit())[0], ARCH_MISMATCH)?;
        world.load_kernels(context).or(Err(NOT_INITIALIZED))?;
        *out = world.blas.handles.add(Settings::default());
    }

    fn cublasDestroy_v2(world, handle: Handle) {
        world.blas.handles.remove(handle).or(Err(NOT_INITIALIZED))?;
        let _ = world.current().and_then(|context| world.drain(context));
    }

    fn cublasSetStream_v2(world, handle: Handle, stream: Handle) {
        let settings = world.settings(handle)?;
        (settings.stream, settings.workspace) = (stream, None);
    }

    fn cublasGetStream_v2(world, handle: Handle, out: *mut Handle) {
        *out = world.settings(handle)?.stream;
    }

    fn cublasSetMathMode(world, handle: Handle, mode: u32) {
        const NO_REDUCED_PRECISION: u32 = 16;
        require(mode & !NO_REDUCED_PRECISION <= 3, INVALID_VALUE)?;
        world.settings(handle)?.math_mode = mode;
    }

    fn cublasGetMathMode(world, handle: Handle, out: *mut u32) {
        *out = world.settings(handle)?.math_mode;
    }

    fn cublasSetPointerMode_v2(world, handle: Handle, mode: u32) {
        require(mode <= 1, INVALID_VALUE)?;
        world.settings(handle)?.has_device_pointers = mode == 1;
    }

    fn cublasGetPointerMode_v2(world, handle: Handle, out: *mut u32) {
        *out = world.settings(handle)?.has_device_pointers.into();
    }

    fn cublasSetWorkspace_v2(world, handle: Handle, address: usize, bytes: usize) {
        let fits = bytes == 0 || world.heap.holds(address, bytes);
        require(fits && address.is_multiple_of(256), INVALID_VALUE)?;
        world.settings(handle)?.workspace = Some(address..address + bytes);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasGetStatusName(status: Code) -> *const c_char {
    let name = match status {
        0 => c"CUBLAS_STATUS_SUCCESS",
        NOT_INITIALIZED => c"CUBLAS_STATUS_NOT_INITIALIZED",
        ALLOC_FAILED => c"CUBLAS_STATUS_ALLOC_FAILED",
        INVALID_VALUE => c"CUBLAS_STATUS_INVALID_VALUE",
        ARCH_MISMATCH => c"CUBLAS_STATUS_ARCH_MISMATCH",
        EXECUTION_FAILED => c"CUBLAS_STATUS_EXECUTION_FAILED",
        NOT_SUPPORTED => c"CUBLAS_STATUS_NOT_SUPPORTED",
        _ => c"CUBLAS_STATUS_INTERNAL_ERROR",
    };
    name.as_ptr()
}

/// Exports functions that describe a status by its name.
macro_rules! status_texts {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(status: Code) -> *const c_char {
            cublasGetStatusName(status)
        }
    )*};
}

status_texts!(cublasGetStatusString cublasLtGetStatusName cublasLtGetStatusString);
