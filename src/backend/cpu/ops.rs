//! Running random fills and arithmetic on the CPU.

use super::arithmetic::{self, Right};
use super::random::{self, Piece};
use crate::backend::host::workers::Workers;
use crate::backend::{BinaryOp, Region, Sampler, Work, host};
use crate::util::philox::Philox;

/// Runs any work except a launch.
///
/// # Safety
///
/// The contract of [`Queue::submit`](crate::backend::Queue::submit) holds, and earlier work ended.
pub(super) unsafe fn run(work: &Work<'_>, workers: &Workers) {
    // SAFETY: the caller's promise. `read` is called only on the work's own operands.
    let read = |from: &Region| unsafe { from.slice::<u8>() };
    // SAFETY: as above. `write` is called only on regions that the work writes, and each region has
    // only one borrow at a time.
    let write = |to: &Region| unsafe { to.slice_mut::<u8>() };
    let draw = |to: &Region, seed, position, distribution| {
        let sampler = Sampler::new(distribution, to.element).expect("the work was checked");
        let philox = Philox::new(seed);
        let element = to.element;
        random::fill(write(to), Piece { philox, position, element, sampler }, workers);
    };
    match work {
        Work::Random { to, seed, position, distribution } => {
            draw(to, *seed, *position, distribution);
        }
        Work::RandomFrom { to, generator, distribution } => {
            let state: &mut [u64] = bytemuck::cast_slice_mut(write(generator));
            draw(to, state[0], state[1], distribution);
            state[1] = state[1].wrapping_add(Sampler::blocks(to) as u64);
        }
        Work::Binary { op, to, left, right } => {
            let operands = (write(to), read(left), Right::Elements(read(right)));
            arithmetic::elementwise(*op, to.element, operands, workers);
        }
        Work::Scale { to, from, factor } => {
            let operands = (write(to), read(from), Right::Repeated(factor));
            arithmetic::elementwise(BinaryOp::Multiply, to.element, operands, workers);
        }
        Work::Sum { to, from } => {
            arithmetic::sum(from.element, bytemuck::cast_slice_mut(write(to)), read(from), workers);
        }
        // SAFETY: the caller's promise.
        _ => unsafe { host::work::run(work, workers) },
    }
}
