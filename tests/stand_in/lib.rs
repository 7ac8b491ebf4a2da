//! A stand-in for NVIDIA's driver, NVRTC, cuBLAS and NCCL, on which the real CUDA back end runs
//! without a GPU. `README.md` says what it models.
//!
//! The exported functions have the contracts of their namesakes in NVIDIA's headers. Handles are
//! numbers that are never used twice, and device addresses are host addresses.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn, clippy::missing_safety_doc)]

/// Exports C functions. Each body has the locked world, and ends in success unless it returns.
macro_rules! export {
    ($(fn $name:ident($world:pat $(, $arg:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($arg: $type),*) -> $crate::code::Code {
            $crate::control::call(stringify!($name), &mut |$world| {
                $body;
                Ok(())
            })
        }
    )*};
}

mod blas;
mod capture;
mod code;
mod compiler;
mod context;
mod control;
mod event;
mod execute;
mod graph;
mod hardware;
mod image;
mod launch;
mod lazy;
mod machine;
mod memory;
mod module;
mod nccl;
mod nvrtc;
mod peer;
mod printf;
mod resources;
mod stall;
mod stream;
mod variables;
mod worker;
mod world;
