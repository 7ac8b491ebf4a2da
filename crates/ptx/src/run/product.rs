//! The arithmetic of tensor cores.
//!
//! PTX leaves the order and the precision of the sums open. Here a sum starts with the element of C, and adds
//! the exact products in the order of `k`. It is kept in `f64`, and is rounded to the type of D at the end.

use super::registers::Value;
use crate::float::Format;
use crate::tensor::Product;
use crate::types::Type;

/// Returns D. Each matrix has its elements by rows, and `b` is the transpose of B.
pub(super) fn multiply(product: &Product, [a, b, c]: [&[Value]; 3]) -> Vec<Value> {
    let (columns, inner) = (product.d.columns, product.a.columns);
    let [left, right] = [(a, product.a), (b, product.b)].map(|(matrix, fragment)| {
        Vec::from_iter(matrix.iter().map(|it| number(fragment.element, it.bits)))
    });
    // A suspect value spoils only the results that it takes part in.
    let [left_suspect, right_suspect] = [a, b].map(|matrix| {
        Vec::from_iter(matrix.chunks(inner).map(|row| row.iter().find_map(|it| it.suspect)))
    });
    let element = |(at, start): (usize, &Value)| {
        let (row, column) = (at / columns, at % columns);
        let factors = left[row * inner..][..inner].iter().zip(&right[column * inner..][..inner]);
        let bits = sum(product, number(product.c.element, start.bits), factors);
        let suspect = start.suspect.or(left_suspect[row]).or(right_suspect[column]);
        Value { bits, suspect, ..Value::default() }
    };
    c.iter().enumerate().map(element).collect()
}

/// Returns an element's value. Integers are exact in `f64` too, and so are their sums.
fn number(ty: Type, bits: u64) -> f64 {
    match ty.format() {
        // A tensor core ignores the 13 bits of an `f32` that a `tf32` lacks.
        Some(Format::TF32) => Format::TF32.widen(bits >> 13),
        Some(format) => format.widen(bits),
        None => ty.extend(bits) as i64 as f64,
    }
}

fn sum<'a>(
    product: &Product,
    start: f64,
    factors: impl Iterator<Item = (&'a f64, &'a f64)>,
) -> u64 {
    let Product { rounding, saturates, .. } = *product;
    let ty = product.d.element;
    if ty.format() == Some(Format::F64) {
        let fused = |sum, (&a, &b)| Format::F64.multiply_add(a, b, f64::from_bits(sum), rounding);
        return factors.fold(start.to_bits(), fused);
    }
    let total = factors.fold(start, |sum, (a, b)| sum + a * b);
    match ty.format() {
        Some(format) if total.is_nan() => format.nan(),
        Some(format) => format.narrow(total, rounding),
        None if saturates => ty.saturate(total as i128),
        None => total as i64 as u64,
    }
}
