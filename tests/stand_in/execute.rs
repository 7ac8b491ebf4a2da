//! Running a kernel, which the crate's emulator does.

use std::sync::Arc;

use gpu_futures_ptx::{Argument, Launch, Name, Region};

use crate::code::{LAUNCH_FAILED, Result};
use crate::control::violation;
use crate::image::{Kernel, Shape};
use crate::printf;
use crate::world::Locked;

/// A kernel of a module that has this variable finds its launch's attributes there, as two digits:
/// cooperative, and programmatic.
const ATTRIBUTES: &str = "stand_in_attributes";

/// The kernel may touch all allocated memory, but each pointer only its own allocation.
pub fn run(kernel: &Arc<Kernel>, shape: Shape, shared_bytes: u32, values: &[Vec<u8>]) -> Result {
    let Some((code, module)) = &kernel.code else { return Ok(()) };
    let code = code.as_ref().unwrap_or_else(|refusal| violation(format!("cannot run {refusal}")));
    let Shape { grid, block, cluster, cooperative, programmatic } = shape;
    if let Some(variable) = module.variable(ATTRIBUTES) {
        unsafe {
            *(variable.start as *mut i32) = 10 * i32::from(cooperative) + i32::from(programmatic)
        };
    }
    let memory = Locked::new().heap.allocated().into_iter().map(|(start, len)| {
        let (name, start, len) = (Name::Other("an allocation"), start as u64, len as u64);
        Argument::Declared(Region { name, start, len, is_writable: true, is_part: false })
    });
    let arguments = values.iter().map(|bytes| Argument::Value(bytes)).chain(memory);
    let cluster = Some(cluster).filter(|&size| size != [0; 3]);
    let shape = gpu_futures_ptx::Shape { grid, block, shared_bytes, cluster, cooperative };
    let launch = Launch::new(code, shape, arguments, u64::MAX, &printf::keep);
    unsafe { launch.run(2) }.map_err(|fault| {
        eprintln!("stand-in: kernel {:?}: {fault}", kernel.name);
        LAUNCH_FAILED
    })
}
