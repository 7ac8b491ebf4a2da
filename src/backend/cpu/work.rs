//! Running one piece of work on the CPU.

use bytemuck::Pod;

use super::Workers;
use crate::backend::{HostBody, Region, Scalar, Work};

/// Elements in one worker's share of a job.
pub(super) const CHUNK: usize = 1 << 16;

/// # Safety
///
/// The contract of [`Queue::submit`](crate::backend::Queue::submit) holds, and it is `work`'s turn.
pub(super) unsafe fn run(work: &Work<'_>, workers: &Workers) {
    match work {
        Work::Fill { to, value } => {
            let fill = match value.bytes().len() {
                1 => fill::<u8>,
                2 => fill::<u16>,
                4 => fill::<u32>,
                _ => fill::<u64>,
            };
            // SAFETY: the caller's promise, with a type of the elements' size.
            unsafe { fill(to, value, workers) }
        }
        Work::Copy { to, from } => {
            // SAFETY: the caller's promise.
            let from = unsafe { from.slice::<u8>() };
            // SAFETY: the caller's promise.
            let to = unsafe { to.slice_mut::<u8>() };
            workers.for_chunks(to, 4 * CHUNK, |at, to| to.copy_from_slice(&from[at..][..to.len()]));
        }
        Work::Launch { function, args, .. } => {
            let body = function.handle::<HostBody>().expect("this device loaded the function");
            // SAFETY: the caller's promise.
            unsafe { body.call(args) }
        }
    }
}

/// # Safety
///
/// That of [`Region::slice_mut`].
unsafe fn fill<T: Pod + Send + Sync>(to: &Region, value: &Scalar, workers: &Workers) {
    let value = bytemuck::pod_read_unaligned::<T>(value.bytes());
    // SAFETY: the caller's promise.
    workers.for_chunks(unsafe { to.slice_mut() }, CHUNK, |_, to| to.fill(value));
}
