//! Fills, copies and matrix products on the host. On a GPU, the driver and cuBLAS do this work.

use bytemuck::Pod;

use super::CHUNK;
#[cfg(feature = "ops")]
use super::matmul;
use super::workers::Workers;
use crate::backend::{Copy2d, CopyRange, Region, Scalar, Work};

/// # Safety
///
/// The contract of [`Queue::submit`](crate::backend::Queue::submit) holds, and earlier work ended.
pub(crate) unsafe fn run(work: &Work<'_>, workers: &Workers) {
    // SAFETY: the caller's promise. `read` is called only on the work's own operands.
    let read = |from: &Region| unsafe { from.slice::<u8>() };
    // SAFETY: as above. `write` is called only on regions that the work writes, and each region has
    // only one borrow at a time.
    let write = |to: &Region| unsafe { to.slice_mut::<u8>() };
    match work {
        Work::Fill { to, value } => {
            let fill = match value.bytes().len() {
                1 => fill::<u8>,
                2 => fill::<u16>,
                4 => fill::<u32>,
                _ => fill::<u64>,
            };
            // SAFETY: the caller's promise, and the chosen type has the same size as the elements.
            unsafe { fill(to, value, workers) }
        }
        Work::Copy { to, from } => {
            let to = write(to);
            let from = read(from);
            workers.for_chunks(to, 4 * CHUNK, |at, to| to.copy_from_slice(&from[at..][..to.len()]));
        }
        #[cfg(feature = "ops")]
        // SAFETY: the caller's promise.
        Work::Gemm { to, left, right, gemm } => unsafe {
            matmul::multiply([*to, *left, *right], gemm, workers);
        },
        Work::Copy2d { to, from, shape } => {
            let Copy2d { rows, columns, to_pitch, from_pitch } = *shape;
            let size = to.element.size();
            let to = write(&to.narrow(0, (rows - 1) * to_pitch + columns));
            let from = read(from);
            let width = columns * size;
            let pitch = to_pitch * size;
            let band = (4 * CHUNK).div_ceil(width).min(rows) * pitch;
            workers.for_chunks_costing(rows * width, to, band, |at, to| {
                for (row, to) in (at / pitch..).zip(to.chunks_mut(pitch)) {
                    to[..width].copy_from_slice(&from[row * from_pitch * size..][..width]);
                }
            });
        }
        Work::CopyRanges { to, from, ranges } => {
            for &CopyRange { to: start, from: source, len } in ranges.iter() {
                write(&to.narrow(start, len)).copy_from_slice(read(&from.narrow(source, len)));
            }
        }
        _ => {
            unreachable!("each device runs its own kernels, and no other library shares its queues")
        }
    }
}

/// # Safety
///
/// The contract of [`Region::slice_mut`] holds for `to`.
unsafe fn fill<T: Pod + Send + Sync>(to: &Region, value: &Scalar, workers: &Workers) {
    let value = bytemuck::pod_read_unaligned::<T>(value.bytes());
    // SAFETY: the caller's promise.
    workers.for_chunks(unsafe { to.slice_mut() }, CHUNK, |_, to| to.fill(value));
}
