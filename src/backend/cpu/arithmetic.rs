//! Elementwise operations and sums on the CPU. Each operand is a byte slice that is aligned for its
//! element type, and comes from work that has been checked.

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::backend::host::CHUNK;
use crate::backend::host::workers::Workers;
use crate::backend::{BinaryOp, ElementType, Scalar};

/// The right side of an elementwise operation.
#[derive(Clone, Copy)]
pub(super) enum Right<'a> {
    Elements(&'a [u8]),
    Repeated(&'a Scalar),
}

trait Arithmetic: Pod {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
}

macro_rules! arithmetic {
    ($add:path, $multiply:path: $($ty:ty),*) => {$(
        impl Arithmetic for $ty {
            #[inline]
            fn add(self, other: Self) -> Self {
                $add(self, other)
            }

            #[inline]
            fn multiply(self, other: Self) -> Self {
                $multiply(self, other)
            }
        }
    )*};
}

arithmetic!(Self::wrapping_add, Self::wrapping_mul: u8, u16, u32, u64);
arithmetic!(std::ops::Add::add, std::ops::Mul::mul: f16, bf16, f32, f64);

pub(super) fn elementwise(
    op: BinaryOp,
    element: ElementType,
    (to, left, right): (&mut [u8], &[u8], Right<'_>),
    workers: &Workers,
) {
    use ElementType::*;
    // Wrapping arithmetic gives the same bits for signed and unsigned types.
    let combine = match element {
        Bool | I8 | U8 => combine::<u8>,
        I16 | U16 => combine::<u16>,
        I32 | U32 => combine::<u32>,
        I64 | U64 => combine::<u64>,
        F16 => combine::<f16>,
        Bf16 => combine::<bf16>,
        F32 => combine::<f32>,
        F64 => combine::<f64>,
        Structure { .. } => unreachable!("checked work has no arithmetic on structures"),
    };
    workers.for_chunks(to, 4 * CHUNK, |at, to| {
        let right = match right {
            Right::Elements(right) => Right::Elements(&right[at..]),
            repeated => repeated,
        };
        combine(op, to, &left[at..], right);
    });
}

fn combine<T: Arithmetic>(op: BinaryOp, to: &mut [u8], left: &[u8], right: Right<'_>) {
    fn apply<T: Pod>(to: &mut [u8], left: &[u8], right: Right<'_>, op: impl Fn(T, T) -> T) {
        let pairs = cast_slice_mut::<u8, T>(to).iter_mut().zip(cast_slice(left));
        match right {
            Right::Elements(right) => {
                pairs.zip(cast_slice(right)).for_each(|((to, &a), &b)| *to = op(a, b));
            }
            Right::Repeated(right) => {
                let b = pod_read_unaligned(right.bytes());
                pairs.for_each(|(to, &a)| *to = op(a, b));
            }
        }
    }

    match op {
        BinaryOp::Add => apply(to, left, right, T::add),
        BinaryOp::Multiply => apply(to, left, right, T::multiply),
    }
}

/// Writes the words of one partial sum.
type PartialSum = fn(&mut [u64], &[u8]);

/// Writes the partial sums of `from` to `to`. Each partial sum covers a fixed range of elements,
/// whichever worker computes it.
pub(super) fn sum(element: ElementType, to: &mut [u64], from: &[u8], workers: &Workers) {
    use ElementType::*;
    let (words, sum): (usize, PartialSum) = match element {
        I8 => (2, sum_narrow::<i8>),
        Bool | U8 => (2, sum_narrow::<u8>),
        I16 => (2, sum_narrow::<i16>),
        U16 => (2, sum_narrow::<u16>),
        I32 => (2, sum_narrow::<i32>),
        U32 => (2, sum_narrow::<u32>),
        I64 => (2, sum_wide::<i64>),
        U64 => (2, sum_wide::<u64>),
        F16 => (1, |to, from| to[0] = sum_halves::<f16>(from).to_bits()),
        Bf16 => (1, |to, from| to[0] = sum_halves::<bf16>(from).to_bits()),
        F32 => (1, |to, from| to[0] = sum_floats::<f32>(cast_slice(from)).to_bits()),
        F64 => (1, |to, from| to[0] = sum_floats::<f64>(cast_slice(from)).to_bits()),
        Structure { .. } => unreachable!("checked work has no arithmetic on structures"),
    };
    let share = (from.len() / element.size()).div_ceil(to.len() / words).max(1) * element.size();
    workers.for_chunks_costing(from.len(), to, words, |at, to| {
        sum(to, from.chunks(share).nth(at / words).unwrap_or(&from[..0]));
    });
}

fn sum_narrow<T: Pod + Into<i64>>(to: &mut [u64], from: &[u8]) {
    let sum: i64 = cast_slice::<u8, T>(from).iter().map(|&value| value.into()).sum();
    to.copy_from_slice(&[sum as u64, 0]);
}

fn sum_wide<T: Pod + Into<i128>>(to: &mut [u64], from: &[u8]) {
    let sum: i128 = cast_slice::<u8, T>(from).iter().map(|&value| value.into()).sum();
    to.copy_from_slice(&[u64::from(sum as u32), (sum >> 32) as u64]);
}

fn sum_floats<T: Copy + Into<f64>>(from: &[T]) -> f64 {
    // Keep several running sums, because the compiler is not allowed to reorder float additions and
    // so cannot vectorize a single sum.
    let mut lanes = [0.0; 16];
    let (rows, rest) = from.as_chunks::<16>();
    for row in rows {
        lanes.iter_mut().zip(row).for_each(|(lane, &value)| *lane += value.into());
    }
    lanes.into_iter().chain(rest.iter().map(|&value| value.into())).sum()
}

fn sum_halves<H: Pod>(from: &[u8]) -> f64
where
    [H]: HalfFloatSliceExt,
{
    let mut wide = [0.0; 1024];
    let runs = cast_slice::<u8, H>(from).chunks(wide.len()).map(|run| {
        run.convert_to_f32_slice(&mut wide[..run.len()]);
        sum_floats(&wide[..run.len()])
    });
    runs.sum()
}
