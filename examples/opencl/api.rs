//! The part of `cl.h` that the back end uses.

use std::ffi::{c_char, c_void};
use std::sync::LazyLock;

use gpu_futures::{Error, Result};

/// Every object of OpenCL is a pointer, which any thread may use.
pub type Handle = usize;
pub type Status = i32;

pub const DEVICE_TYPE_ALL: u64 = 0xffff_ffff;
pub const DEVICE_GLOBAL_MEM_SIZE: u32 = 0x101f;
pub const DEVICE_SVM_CAPABILITIES: u32 = 0x1053;
pub const DEVICE_SVM_FINE_GRAIN_BUFFER: u64 = 1 << 1;
pub const MEM_READ_WRITE: u64 = 1;
pub const MEM_SVM_FINE_GRAIN_BUFFER: u64 = 1 << 10;
pub const PROGRAM_BINARY_SIZES: u32 = 0x1165;
pub const PROGRAM_BINARIES: u32 = 0x1166;
pub const PROGRAM_BUILD_LOG: u32 = 0x1183;
pub const KERNEL_NUM_ARGS: u32 = 0x1191;
pub const EVENT_COMMAND_EXECUTION_STATUS: u32 = 0x11d3;
pub const COMPLETE: Status = 0;
pub const INVALID_KERNEL_NAME: Status = -46;

type Events = *const Handle;
type Out = *mut c_void;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case, reason = "the fields have the names of OpenCL's functions")]
        #[allow(improper_ctypes_definitions, reason = "OpenCL only passes a doorbell on")]
        pub struct Api {
            $(pub $name: unsafe extern "system" fn($($argument),*) -> $result,)*
            _library: libloading::Library,
        }

        fn load() -> Result<Api, libloading::Error> {
            let file = if cfg!(windows) { "OpenCL.dll" } else { "libOpenCL.so.1" };
            // SAFETY: loading the library runs nothing that has preconditions.
            let library = unsafe { libloading::Library::new(file) }?;
            // SAFETY: the declarations are those of `cl.h`.
            Ok(Api { $($name: *unsafe { library.get(stringify!($name)) }?,)* _library: library })
        }
    };
}

functions! {
    fn clGetPlatformIDs(u32, *mut Handle, *mut u32) -> Status;
    fn clGetDeviceIDs(Handle, u64, u32, *mut Handle, *mut u32) -> Status;
    fn clGetDeviceInfo(Handle, u32, usize, Out, *mut usize) -> Status;
    fn clCreateContext(usize, u32, *const Handle, usize, usize, *mut Status) -> Handle;
    fn clSVMAlloc(Handle, u64, usize, u32) -> *mut u8;
    fn clSVMFree(Handle, *mut u8) -> ();
    fn clCreateCommandQueueWithProperties(Handle, Handle, usize, *mut Status) -> Handle;
    fn clReleaseCommandQueue(Handle) -> Status;
    fn clFlush(Handle) -> Status;
    fn clEnqueueSVMMemFill(Handle, *mut u8, *const u8, usize, usize, u32, Events, *mut Handle) -> Status;
    fn clEnqueueSVMMemcpy(Handle, u32, *mut u8, *const u8, usize, u32, Events, *mut Handle) -> Status;
    fn clEnqueueNDRangeKernel(Handle, Handle, u32, usize, *const usize, *const usize, u32, Events, *mut Handle) -> Status;
    fn clEnqueueBarrierWithWaitList(Handle, u32, Events, *mut Handle) -> Status;
    fn clEnqueueMarkerWithWaitList(Handle, u32, Events, *mut Handle) -> Status;
    fn clCreateUserEvent(Handle, *mut Status) -> Handle;
    fn clSetUserEventStatus(Handle, Status) -> Status;
    fn clSetEventCallback(Handle, Status, extern "system" fn(Handle, Status, fn()), fn()) -> Status;
    fn clGetEventInfo(Handle, u32, usize, Out, *mut usize) -> Status;
    fn clReleaseEvent(Handle) -> Status;
    fn clCreateProgramWithSource(Handle, u32, *const *const u8, *const usize, *mut Status) -> Handle;
    fn clCreateProgramWithBinary(Handle, u32, *const Handle, *const usize, *const *const u8, usize, *mut Status) -> Handle;
    fn clBuildProgram(Handle, u32, *const Handle, *const c_char, usize, usize) -> Status;
    fn clGetProgramBuildInfo(Handle, Handle, u32, usize, Out, *mut usize) -> Status;
    fn clGetProgramInfo(Handle, u32, usize, Out, *mut usize) -> Status;
    fn clReleaseProgram(Handle) -> Status;
    fn clCreateKernel(Handle, *const c_char, *mut Status) -> Handle;
    fn clGetKernelInfo(Handle, u32, usize, Out, *mut usize) -> Status;
    fn clSetKernelArg(Handle, u32, usize, *const u8) -> Status;
    fn clSetKernelArgSVMPointer(Handle, u32, *const u8) -> Status;
    fn clReleaseKernel(Handle) -> Status;
}

pub fn api() -> Result<&'static Api> {
    static API: LazyLock<Result<Api, libloading::Error>> = LazyLock::new(load);
    API.as_ref()
        .map_err(|error| Error::LibraryMissing { library: "OpenCL", reason: error.to_string() })
}

pub fn check(call: &'static str, status: Status) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::Driver {
            call,
            code: status.unsigned_abs(),
            message: format!("OpenCL status {status}"),
        }),
    }
}

/// Calls a function that returns a status.
macro_rules! cl {
    ($name:ident($($argument:expr),*)) => {
        $crate::api::api().and_then(|api| $crate::api::check(stringify!($name), (api.$name)($($argument),*)))
    };
}
pub(crate) use cl;

/// Calls a function that creates an object, and whose last parameter gets the status.
macro_rules! create {
    ($name:ident($($argument:expr),*), $release:ident) => {
        $crate::api::api().and_then(|api| {
            let mut status = 0;
            let handle = (api.$name)($($argument,)* &mut status);
            $crate::api::check(stringify!($name), status)?;
            Ok($crate::api::Owned { handle, release: api.$release })
        })
    };
}
pub(crate) use create;

/// Calls a function that gives one number of type `$type`.
macro_rules! info {
    ($name:ident($($argument:expr),*) as $type:ty) => {{
        let mut value: $type = 0;
        let out = (&raw mut value).cast();
        $crate::api::cl!($name($($argument,)* size_of::<$type>(), out, std::ptr::null_mut())).map(|()| value)
    }};
}
pub(crate) use info;

/// A reference to an object. OpenCL keeps the object for as long as queued work needs it.
pub struct Owned {
    pub handle: Handle,
    pub release: unsafe extern "system" fn(Handle) -> Status,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `self` owns this reference.
        unsafe { (self.release)(self.handle) };
    }
}
