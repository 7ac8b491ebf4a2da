//! Checks that the operands of a piece of work are consistent with each other.

use super::builtin::sum_target;
use super::sampler::Sampler;
use super::{ElementType, Gemm, MatMulShape, MatrixLayout, Region, Work};
use crate::error::{Error, Result};

impl Work<'_> {
    /// Checks the types, lengths, parameters and overlap of the operands against what each variant
    /// documents. Apart from the exceptions below, work that passes is safe to run if its regions
    /// are aligned and lie within live memory.
    ///
    /// A launch always passes, because only its kernel knows what its arguments must be. Strided
    /// copies always pass too, because they are checked where they are built and never come from a
    /// remote peer. For a matrix product, the caller must ensure that no count is zero and that the
    /// target is not transposed.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Fill { to, value } => same_type("the value", to.element, value.element()),
            Self::Copy { to, from } => operand("the source of the copy", from, to, to.len),
            Self::Launch { .. } | Self::Copy2d { .. } | Self::CopyRanges { .. } => Ok(()),
            Self::Foreign { .. } => Err(Error::unsupported(self.name())),
            Self::Random { to, distribution, .. } => {
                Sampler::new(distribution, to.element).map(drop)
            }
            Self::RandomFrom { to, generator, distribution } => {
                same_type("the generator", ElementType::U64, generator.element)?;
                Error::check_len("the generator", 3, generator.len)?;
                check_disjoint("the generator", generator, to)?;
                Sampler::new(distribution, to.element).map(drop)
            }
            Self::Binary { to, left, right, .. } => {
                number(to)?;
                operand("the left operand", left, to, to.len)?;
                operand("the right operand", right, to, to.len)
            }
            Self::Scale { to, from, factor } => {
                number(to)?;
                same_type("the factor", to.element, factor.element())?;
                operand("the operand", from, to, to.len)
            }
            Self::Sum { to, from } => {
                number(from)?;
                let (element, len) = sum_target(from);
                same_type("the target of the sum", element, to.element)?;
                Error::check_len("the target of the sum", len, to.len)?;
                check_disjoint("the operand", from, to)
            }
            Self::Gemm { to, left, right, gemm } => batch([to, left, right], gemm),
        }
    }
}

const MAX_DIMENSION: usize = i32::MAX as usize;

impl MatMulShape {
    pub(crate) fn check_dimensions(self) -> Result<()> {
        if self.rows.max(self.inner).max(self.columns) > MAX_DIMENSION {
            let reason = format!("{self:?} has a dimension above {MAX_DIMENSION}");
            return Err(Error::invalid("matrix shape", reason));
        }
        Ok(())
    }
}

/// Checks that a matrix product has float elements and dimensions within the limit.
fn product(to: &Region, shape: MatMulShape) -> Result<()> {
    if to.element.float_limit().is_none() {
        let reason = format!("a matrix product needs floats, not {}", to.element);
        return Err(Error::invalid("element type", reason));
    }
    shape.check_dimensions()
}

/// Checks a batch of matrix products. `regions` are the products, the left matrices and the right
/// matrices.
fn batch(regions: [&Region; 3], gemm: &Gemm) -> Result<()> {
    let [to, ..] = regions;
    let batch = gemm.batch;
    product(to, gemm.shape)?;
    if batch > MAX_DIMENSION {
        return Err(Error::invalid(
            "batch",
            format!("{batch} products are more than {MAX_DIMENSION}"),
        ));
    }
    let names = ["the product", "the left matrix", "the right matrix"];
    for (index, (layout, [rows, columns])) in gemm.stored().into_iter().enumerate() {
        let what = names[index];
        let region = regions[index];
        let MatrixLayout { leading, stride, .. } = layout;
        if !(columns..=MAX_DIMENSION).contains(&leading) {
            let reason =
                format!("{what} has {leading}, but needs from {columns} to {MAX_DIMENSION}");
            return Err(Error::invalid("leading dimension", reason));
        }
        if [batch, rows, columns].contains(&0) {
            continue;
        }
        let one = (rows - 1) * leading + columns;
        let last = (batch - 1).saturating_mul(stride);
        if last.saturating_add(one) > region.len {
            return Error::check_len(what, last.saturating_add(one), region.len);
        }
        let is_side_by_side = stride >= columns && last + columns <= leading;
        if index > 0 {
            same_type(what, to.element, region.element).and(check_disjoint(what, region, to))?;
        } else if batch > 1 && stride < one && !is_side_by_side {
            let reason =
                format!("with {stride}, the products are neither consecutive nor side by side");
            return Err(Error::invalid("batch stride", reason));
        }
    }
    Ok(())
}

/// Checks that the region's element type supports arithmetic.
fn number(region: &Region) -> Result<()> {
    match region.element {
        ElementType::Bool | ElementType::Structure { .. } => {
            Err(Error::invalid("element type", format!("`{}` has no arithmetic", region.element)))
        }
        _ => Ok(()),
    }
}

fn same_type(what: &str, expected: ElementType, found: ElementType) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    Err(Error::invalid("element type", format!("{what} is {found}, but must be {expected}")))
}

/// Checks that `from` has `len` elements of the same type as `to`, and does not overlap `to`.
fn operand(what: &str, from: &Region, to: &Region, len: usize) -> Result<()> {
    same_type(what, to.element, from.element)?;
    Error::check_len(what, len, from.len)?;
    check_disjoint(what, from, to)
}

/// Checks that `from` does not overlap `to`.
fn check_disjoint(what: &str, from: &Region, to: &Region) -> Result<()> {
    let end = |region: &Region| {
        u128::from(region.address) + region.len as u128 * region.element.size() as u128
    };
    let start = u128::from(from.address.max(to.address));
    if from.on_host == to.on_host && start < end(from).min(end(to)) {
        return Err(Error::invalid("operands", format!("{what} overlaps the target")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use ElementType::{Bool, F32, F64, I32, I64};

    use super::*;
    use crate::backend::{BinaryOp, Distribution, Scalar};

    fn at(address: u64, len: usize, element: ElementType) -> Region {
        Region::new(address, len, element)
    }

    /// The public functions cannot build any of this invalid work, but a remote peer can send it.
    #[test]
    fn work_that_types_would_forbid_is_refused() {
        let to = at(0, 4, F32);
        let from = at(16, 4, F32);
        let zero = Scalar::new(0.0f32);
        let one = Scalar::new(1.0f32);
        let op = BinaryOp::Add;
        let random = |to, distribution| Work::Random { to, seed: 0, position: 0, distribution };
        let shape = MatMulShape { rows: 2, inner: 2, columns: 2 };
        let layout = MatrixLayout { is_transposed: false, leading: 2, stride: 0 };
        let gemm = Gemm {
            shape,
            alpha: 1.0,
            beta: 0.0,
            batch: 1,
            to: layout,
            left: layout,
            right: layout,
        };
        let bools = at(32, 4, Bool);
        let ints = at(48, 4, I32);

        let good = [
            Work::Copy { to, from },
            Work::Binary { op, to, left: from, right: from },
            Work::Sum { to: at(0, 1, F64), from },
            Work::Sum { to: at(0, 2, I64), from: ints },
            Work::Gemm { to, left: from, right: from, gemm },
            random(to, Distribution::Uniform { low: zero, high: one }),
        ];
        good.iter().for_each(|work| assert_eq!(work.check(), Ok(()), "{work:?}"));

        let bad = [
            Work::Fill { to: ints, value: one },
            Work::Copy { to, from: at(12, 4, F32) },
            Work::Copy { to, from: ints },
            Work::Binary { op, to, left: from, right: to },
            Work::Binary { op, to: at(0, 4, Bool), left: bools, right: bools },
            Work::Scale { to, from, factor: Scalar::new(1.0f64) },
            Work::Sum { to: at(0, 0, F64), from },
            Work::Sum { to: at(0, 1, I64), from: ints },
            Work::Sum { to: at(0, 2, I64), from: bools },
            Work::Sum { to: at(16, 1, F64), from },
            Work::Gemm { to: at(0, 4, I32), left: ints, right: ints, gemm },
            Work::Gemm { to, left: to, right: from, gemm },
            random(ints, Distribution::Uniform { low: zero, high: one }),
            random(at(0, 4, F64), Distribution::Normal { mean: zero, std: one }),
            random(to, Distribution::Integers { low: zero, high: one }),
        ];
        bad.iter().for_each(|work| assert!(work.check().is_err(), "{work:?}"));
    }
}
