//! The files of the `gpu-emulate` command, for that command and for this project's tests.

#![cfg(target_os = "linux")]

mod installation;
mod nvrtc;

pub use installation::Installation;
pub use nvrtc::{Nvrtc, find_hiprtc};
