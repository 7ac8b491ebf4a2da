//! The element types that have arithmetic.

use std::fmt;

use half::{bf16, f16};

use crate::element::{Element, ElementType, Scalar};

/// An [`Element`] with arithmetic: any integer or float type, but not `bool` or a structure.
pub trait Number: Element {
    /// The type of a sum of these elements: `i128` for integers and `f64` for floats.
    type Sum: Total;
}

/// The integers of 8 to 64 bits.
pub trait Integer: Number<Sum = i128> + Into<i128> + TryFrom<i128> {}

/// [`f16`](struct@f16), [`bf16`], `f32` and `f64`.
pub trait Float: Number<Sum = f64> {}

/// The type of a sum: `i128` or `f64`. This trait is not exported.
pub trait Total: Copy + fmt::Debug + PartialOrd + Send + Sync + 'static {
    /// Adds up the words that a [`Work::Sum`](crate::backend::Work::Sum) wrote.
    fn from_partials(words: &[u64]) -> Self;

    /// The nearest `f64`.
    fn approximate(self) -> f64;
}

impl Total for f64 {
    fn from_partials(words: &[u64]) -> Self {
        words.iter().fold(0.0, |sum, &bits| sum + f64::from_bits(bits))
    }

    fn approximate(self) -> f64 {
        self
    }
}

impl Total for i128 {
    fn from_partials(words: &[u64]) -> Self {
        let signed = |word: u64| i128::from(word as i64);
        words.chunks_exact(2).map(|pair| signed(pair[0]) + (signed(pair[1]) << 32)).sum()
    }

    fn approximate(self) -> f64 {
        self as f64
    }
}

macro_rules! numbers {
    ($kind:ident, $sum:ty: $($ty:ty),*) => {$(
        impl Number for $ty {
            type Sum = $sum;
        }

        impl $kind for $ty {}
    )*};
}

numbers!(Integer, i128: i8, u8, i16, u16, i32, u32, i64, u64);
numbers!(Float, f64: f16, bf16, f32, f64);

impl ElementType {
    /// The least and greatest values, if this is an integer type.
    pub(crate) fn integer_bounds(self) -> Option<(i128, i128)> {
        let count = || 1i128 << (8 * self.size());
        match self {
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => Some((-count() / 2, count() / 2 - 1)),
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => Some((0, count() - 1)),
            _ => None,
        }
    }

    /// Whether this is `f16`, `bf16`, `f32` or `f64`.
    pub fn is_float(self) -> bool {
        self.float_limit().is_some()
    }

    /// The greatest finite value, if this is a float type.
    pub(crate) fn float_limit(self) -> Option<f64> {
        match self {
            Self::F16 => Some(f16::MAX.into()),
            Self::Bf16 => Some(bf16::MAX.into()),
            Self::F32 => Some(f32::MAX.into()),
            Self::F64 => Some(f64::MAX),
            _ => None,
        }
    }
}

impl Scalar {
    /// The value's bits, extended with zeros.
    pub(crate) fn word(&self) -> u64 {
        let mut bytes = [0; 8];
        bytes[..self.bytes().len()].copy_from_slice(self.bytes());
        u64::from_le_bytes(bytes)
    }

    /// The exact value, if it is an integer.
    pub(crate) fn integer(&self) -> Option<i128> {
        let (least, greatest) = self.element().integer_bounds()?;
        let value = i128::from(self.word());
        Some(if value > greatest { value + 2 * least } else { value })
    }

    /// The exact value, if it is a float.
    pub(crate) fn float(&self) -> Option<f64> {
        float_from_word(self.element(), self.word())
    }

    /// The next lower value that the scalar's own type can represent, if the scalar is a finite
    /// float.
    pub(crate) fn float_below(&self) -> Option<f64> {
        let sign = 1 << (8 * self.element().size() - 1);
        let word = match self.float().filter(|value| value.is_finite())? {
            0.0 => sign | 1,
            value if value > 0.0 => self.word() - 1,
            _ => self.word() + 1,
        };
        float_from_word(self.element(), word)
    }
}

fn float_from_word(element: ElementType, word: u64) -> Option<f64> {
    match element {
        ElementType::F16 => Some(f16::from_bits(word as u16).into()),
        ElementType::Bf16 => Some(bf16::from_bits(word as u16).into()),
        ElementType::F32 => Some(f32::from_bits(word as u32).into()),
        ElementType::F64 => Some(f64::from_bits(word)),
        _ => None,
    }
}
