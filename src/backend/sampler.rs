//! The constants that turn random words into the values of a distribution. They are computed here
//! for all devices, so that every device draws the same numbers. `docs/random.md` describes the
//! mapping.

use super::{Distribution, ElementType, Region, Scalar};
use crate::error::{Error, Result};

/// A [`Distribution`] as the constants of its formula.
///
/// For element types narrower than `f64`, each float constant is exactly representable as an `f32`,
/// and the arithmetic is done in `f32`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each formula defines its constants")]
pub enum Sampler {
    /// `min((offset + unit * span) * scale, top)`.
    Uniform { offset: f64, span: f64, scale: f64, top: f64 },
    /// `mean + z * std`, clamped to `±limit`.
    Normal { mean: f64, std: f64, limit: f64 },
    /// `low` plus the high half of `word * (range + 1)`. If the low half of that product is below
    /// `threshold`, the word is rejected and another is drawn.
    Integers { low: u64, range: u64, threshold: u64 },
}

impl Sampler {
    /// Returns the number of elements that one Philox block of 128 bits produces.
    pub fn per_block(element: ElementType) -> usize {
        if element.size() == 8 { 2 } else { 4 }
    }

    /// Returns the number of Philox blocks by which a fill of `to` advances a generator's position.
    pub fn blocks(to: &Region) -> usize {
        to.len.div_ceil(Self::per_block(to.element))
    }

    /// Computes the constants. Returns an error if the distribution's parameters are invalid, or if
    /// it cannot produce elements of type `element`.
    pub fn new(distribution: &Distribution, element: ElementType) -> Result<Self> {
        let mistyped = |kind: &str| {
            let reason =
                format!("it needs {kind} elements, and parameters of the element type {element}");
            Error::invalid("distribution", reason)
        };
        let typed = |scalar: Scalar| (scalar.element() == element).then_some(scalar);
        let float = |scalar| typed(scalar).and_then(|s| s.float()).ok_or_else(|| mistyped("float"));
        let integer =
            |scalar| typed(scalar).and_then(|s| s.integer()).ok_or_else(|| mistyped("integer"));
        match *distribution {
            Distribution::Uniform { low, high: bound } => {
                let low = float(low)?;
                let high = float(bound)?;
                let refuse = |why| Error::invalid("range", format!("{low:?}..{high:?} is {why}"));
                let top = bound.float_below().filter(|_| low.is_finite());
                let top = top.ok_or_else(|| refuse("not finite"))?;
                if low >= high {
                    return Err(refuse("empty"));
                }
                let distance = |low: f64, high: f64| match element {
                    ElementType::F64 => high - low,
                    _ => f64::from(high as f32 - low as f32),
                };
                // If the distance between the bounds overflows, both are halved. Such bounds are
                // large, so halving them is exact.
                let scale = if distance(low, high).is_finite() { 1.0 } else { 2.0 };
                let offset = low / scale;
                let span = distance(low / scale, high / scale);
                Ok(Self::Uniform { offset, span, scale, top })
            }
            Distribution::Normal { mean, std } => {
                let mean = float(mean)?;
                let std = float(std)?;
                if !mean.is_finite() {
                    return Err(Error::invalid("mean", format!("{mean:?} is not finite")));
                }
                if !std.is_finite() || std < 0.0 {
                    let reason = format!("{std:?} is negative or not finite");
                    return Err(Error::invalid("standard deviation", reason));
                }
                let limit = element.float_limit().ok_or_else(|| mistyped("float"))?;
                Ok(Self::Normal { mean, std, limit })
            }
            Distribution::Integers { low, high } => {
                let low = integer(low)?;
                let high = integer(high)?;
                if low > high {
                    return Err(Error::invalid("range", format!("{low}..={high} is empty")));
                }
                let words = 1i128 << (128 / Self::per_block(element));
                let range = (high - low) as u64;
                let threshold = (words % (high - low + 1)) as u64;
                Ok(Self::Integers { low: low as u64, range, threshold })
            }
        }
    }
}
