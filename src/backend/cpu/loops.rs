//! Implements each operation as a loop over one tile, in a form that the compiler vectorizes.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::backend::ElementType::{self, *};
use crate::backend::fused::{Binary, Operation, Unary};

/// Computes a tile from its operands' tiles. For a sum the target is one element, to which the
/// operand's elements are added.
pub(super) type Loop = Box<dyn Fn(&mut [u8], [&[u8]; 3]) + Send + Sync>;

/// Evaluates `$body` with `$T` defined as the Rust type of `$element`. A `bool` is represented as a
/// `u8`, since a buffer may hold any byte.
macro_rules! with_type {
    ($element:expr, $T:ident => $body:expr) => {
        with_type!($element, $T => $body; I32 i32, I64 i64, F32 f32, F64 f64, _ u8)
    };
    ($element:expr, $T:ident => $body:expr; $($variant:tt $ty:ty),*) => {
        match $element {
            $($variant => {
                type $T = $ty;
                $body
            })*
        }
    };
}

/// Returns the loop for `operation`. `from` is the type of the first operand, and `to` is the type
/// of the result.
pub(super) fn compile(operation: Operation, from: ElementType, to: ElementType) -> Loop {
    match operation {
        Operation::Unary(Unary::Cast, _) => cast(from, to),
        Operation::Select(_) if to == Bool => select(|value: u8| u8::from(value != 0)),
        Operation::Select(_) => with_type!(to, T => select(|value: T| value)),
        _ => match from {
            I32 => i32::compile(operation),
            I64 => i64::compile(operation),
            F32 => f32::compile(operation),
            _ => f64::compile(operation),
        },
    }
}

#[allow(clippy::unnecessary_cast, reason = "each type is cast to each")]
pub(super) fn cast(from: ElementType, to: ElementType) -> Loop {
    with_type!(from, A => match (from, to) {
        (Bool, _) | (_, Bool) => with_type!(to, B => unary(|a: A| u8::from(a != 0 as A) as B)),
        _ => with_type!(to, B => unary(|a: A| a as B)),
    })
}

/// Sets all elements of `tile` to `value`.
pub(super) fn splat(element: ElementType, tile: &mut [u8], value: &[u8]) {
    with_type!(element, T => cast_slice_mut::<u8, T>(tile).fill(bytemuck::pod_read_unaligned(value)));
}

trait Arithmetic {
    fn compile(operation: Operation) -> Loop;
}

macro_rules! arithmetic {
    ($($ty:ty),*: $ops:tt) => { $(arithmetic!(@one $ty $ops);)* };
    (@one $ty:ty { $($pattern:pat => $lowered:expr,)* }) => {
        impl Arithmetic for $ty {
            fn compile(operation: Operation) -> Loop {
                use Operation::{Binary as B, Unary as U};
                match operation {
                    B(Binary::Min, _) => binary(Self::min),
                    B(Binary::Max, _) => binary(Self::max),
                    B(Binary::Less, _) => binary(|a: Self, b| u8::from(a < b)),
                    B(Binary::LessOrEqual, _) => binary(|a: Self, b| u8::from(a <= b)),
                    B(Binary::Equal, _) => binary(|a: Self, b| u8::from(a == b)),
                    $($pattern => $lowered,)*
                    _ => unreachable!("no expression has this operation for this type"),
                }
            }
        }
    };
}

arithmetic!(f32, f64: {
    U(Unary::Neg, _) => unary(|a: Self| -a),
    U(Unary::Abs, _) => unary(Self::abs),
    U(Unary::Exp, _) => unary(Self::exp),
    U(Unary::Log, _) => unary(Self::ln),
    U(Unary::Sqrt, _) => unary(Self::sqrt),
    U(Unary::Tanh, _) => unary(Self::tanh),
    B(Binary::Add, _) => binary(|a: Self, b| a + b),
    B(Binary::Sub, _) => binary(|a: Self, b| a - b),
    B(Binary::Mul, _) => binary(|a: Self, b| a * b),
    B(Binary::Div, _) => binary(|a: Self, b| a / b),
    Operation::Sum(_) => sum::<Self, f64>(|a, b| a + b),
});

arithmetic!(i32, i64: {
    U(Unary::Neg, _) => unary(Self::wrapping_neg),
    U(Unary::Abs, _) => unary(Self::wrapping_abs),
    B(Binary::Add, _) => binary(Self::wrapping_add),
    B(Binary::Sub, _) => binary(Self::wrapping_sub),
    B(Binary::Mul, _) => binary(Self::wrapping_mul),
    B(Binary::Div, _) => binary(|a: Self, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
    Operation::Sum(_) => sum::<Self, i64>(i64::wrapping_add),
});

/// Returns a version of `f` that is compiled for AVX2 if this processor has AVX2, and the portable
/// version otherwise.
fn widest(f: impl Fn(&mut [u8], [&[u8]; 3]) + Send + Sync + 'static) -> Loop {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(f: &impl Fn(&mut [u8], [&[u8]; 3]), to: &mut [u8], from: [&[u8]; 3]) {
            f(to, from);
        }
        // SAFETY: the processor has AVX2.
        return Box::new(move |to, from| unsafe { with_avx2(&f, to, from) });
    }
    Box::new(f)
}

fn unary<A: Pod, R: Pod>(f: impl Fn(A) -> R + Send + Sync + 'static) -> Loop {
    widest(
        #[inline(always)]
        move |to, [a, ..]| {
            cast_slice_mut(to).iter_mut().zip(cast_slice(a)).for_each(|(to, &a)| *to = f(a));
        },
    )
}

fn binary<A: Pod, R: Pod>(f: impl Fn(A, A) -> R + Send + Sync + 'static) -> Loop {
    widest(
        #[inline(always)]
        move |to, [a, b, _]| {
            let operands = cast_slice(a).iter().zip(cast_slice(b));
            cast_slice_mut(to).iter_mut().zip(operands).for_each(|(to, (&a, &b))| *to = f(a, b));
        },
    )
}

fn select<T: Pod>(f: impl Fn(T) -> T + Send + Sync + 'static) -> Loop {
    widest(
        #[inline(always)]
        move |to, [conditions, yes, no]| {
            let operands = conditions.iter().zip(cast_slice(yes).iter().zip(cast_slice(no)));
            for (to, (&condition, (&yes, &no))) in cast_slice_mut(to).iter_mut().zip(operands) {
                *to = f(if condition != 0 { yes } else { no });
            }
        },
    )
}

fn sum<A: Pod, W: Pod + From<A>>(add: impl Fn(W, W) -> W + Send + Sync + 'static) -> Loop {
    widest(
        #[inline(always)]
        move |to, [a, ..]| {
            // Keep several running sums, because the compiler is not allowed to reorder float
            // additions and so cannot vectorize a single sum.
            let mut sums = [W::zeroed(); 8];
            let (rows, rest) = cast_slice::<u8, A>(a).as_chunks::<8>();
            for row in rows {
                sums.iter_mut().zip(row).for_each(|(sum, &a)| *sum = add(*sum, a.into()));
            }
            let total = bytemuck::from_bytes_mut(to);
            *total = sums.into_iter().chain(rest.iter().map(|&a| a.into())).fold(*total, &add);
        },
    )
}
