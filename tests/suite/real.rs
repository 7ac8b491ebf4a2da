//! The float types as `f64`, for tests that compare each of them with a reference.

use gpu_futures::{Float, bf16, f16};

pub trait Real: Float {
    const LIMIT: f64;
    const EPSILON: f64;

    /// The nearest value. Types narrower than `f32` round through it, as the devices do.
    fn of(value: f64) -> Self;
    fn wide(self) -> f64;
    /// The next value down.
    fn below(self) -> Self;
}

macro_rules! reals {
    ($($ty:ident: $of:expr, $wide:expr;)*) => {$(
        impl Real for $ty {
            const LIMIT: f64 = $wide($ty::MAX);
            const EPSILON: f64 = $wide($ty::EPSILON);

            fn of(value: f64) -> Self {
                $of(value)
            }

            fn wide(self) -> f64 {
                self.into()
            }

            fn below(self) -> Self {
                match self.wide() {
                    0.0 => -Self::from_bits(1),
                    value if value > 0.0 => Self::from_bits(self.to_bits() - 1),
                    _ => Self::from_bits(self.to_bits() + 1),
                }
            }
        }
    )*};
}

const fn double(value: f32) -> f64 {
    value as f64
}

reals! {
    f16: |value| f16::from_f32(value as f32), f16::to_f64_const;
    bf16: |value| bf16::from_f32(value as f32), bf16::to_f64_const;
    f32: |value| value as f32, double;
    f64: std::convert::identity, std::convert::identity;
}

/// Calls a generic async function with each of the types.
macro_rules! for_types {
    ($test:ident: $($ty:ty),*) => { $($test::<$ty>().await;)* };
}
pub(crate) use for_types;
