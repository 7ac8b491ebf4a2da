//! The macros that define the library's C functions, and the steps that every call takes.

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use crate::code::{Code, DEINITIALIZED, NOT_INITIALIZED, NOT_PERMITTED, Result, require};
use crate::module::printf;
use crate::report::misuse;
use crate::world::Locked;

/// Exports C functions. Each body gets the locked world, and succeeds unless it returns an error.
///
/// `fn a | b(..)` gives one function two names. `#[ptsz]` or `#[ptds]` adds the variant with that
/// suffix, for which the null stream means the calling thread's own stream.
macro_rules! export {
    ($($(#[$suffix:ident])? fn $($name:ident)|+($($parameters:tt)*) $body:block)*) => {
        $(export_names!([$($name)+] [$($suffix)?] ($($parameters)*) $body);)*
    };
}

macro_rules! export_names {
    ([$($name:ident)+] $suffix:tt $parameters:tt $body:block) => {
        $(export_one!($name $suffix $parameters $body);)+
    };
}

macro_rules! export_one {
    ($name:ident [] ($world:pat $(, $arg:ident: $type:ty)* $(,)?) $body:block) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($arg: $type),*) -> $crate::code::Code {
            $crate::export::call(stringify!($name), &mut |$world| {
                $body;
                Ok(())
            })
        }
    };
    ($name:ident [$suffix:ident] ($world:pat $(, $arg:ident: $type:ty)* $(,)?) $body:block) => {
        export_one!($name [] ($world $(, $arg: $type)*) $body);
        const _: () = {
            #[unsafe(export_name = concat!(stringify!($name), "_", stringify!($suffix)))]
            unsafe extern "C" fn per_thread($($arg: $type),*) -> $crate::code::Code {
                $crate::export::IS_PER_THREAD.set(true);
                let code = $name($($arg),*);
                $crate::export::IS_PER_THREAD.set(false);
                code
            }
        };
    };
}

// No thread-local of this library has a destructor, since programs call the driver from the
// destructors of their own thread-locals.
thread_local! {
    /// The function that this thread is in, or that queued the work which this thread is doing.
    pub static CALL: Cell<&'static str> = const { Cell::new("") };
    pub static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    pub static IS_PER_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub fn call(name: &'static str, body: &mut dyn FnMut(&mut Locked) -> Result) -> Code {
    CALL.set(name);
    if IS_IN_CALLBACK.get() {
        return misuse("a callback called the driver", NOT_PERMITTED);
    }
    let mut world = Locked::new();
    // A query waits for a stall only if it finds its event finished.
    if name != "cuEventQuery" && !name.starts_with("nvrtc") {
        world.wait_for_stalls();
    }
    printf::before_call(name);
    let admitted = world.note_call(name).and_then(|()| require_started(&mut world, name));
    let code = admitted.and_then(|()| body(&mut world)).err().unwrap_or(0);
    printf::after_call(name);
    world.note_return(name);
    code
}

fn require_started(world: &mut Locked, name: &str) -> Result {
    let needs_no_start = ["nvrtc", "cuInit", "cuDriverGetVersion", "cublasGetProperty"];
    if needs_no_start.iter().any(|prefix| name.starts_with(prefix)) {
        return Ok(());
    }
    if name.starts_with("cublas") || name.starts_with("curand") {
        world.start_runtime()?;
    }
    require(world.is_started, NOT_INITIALIZED)?;
    require(!world.is_exiting, DEINITIALIZED)
}

pub unsafe fn text(pointer: *const c_char) -> String {
    CStr::from_ptr(pointer).to_string_lossy().into_owned()
}

/// Returns a C array, which may be null if it is empty.
pub unsafe fn array<'a, T>(pointer: *const T, len: usize) -> &'a [T] {
    if len == 0 { &[] } else { std::slice::from_raw_parts(pointer, len) }
}

/// Writes as much of `text` as fits into a C string of `size` bytes.
pub unsafe fn write_text(text: &str, out: *mut u8, size: usize) {
    if let Some(room) = size.checked_sub(1) {
        let len = text.len().min(room);
        out.copy_from(text.as_ptr(), len);
        *out.add(len) = 0;
    }
}

/// Stores a result that the caller may have declined by passing a null pointer.
pub fn store<T>(out: Option<&mut T>, value: T) {
    if let Some(out) = out {
        *out = value;
    }
}
