//! A fill's parameters, as back ends take them.

use std::ops::{Bound, RangeBounds};

use crate::backend::{Distribution, Scalar};
use crate::error::{Error, Result};
use crate::number::{Float, Integer};

pub(super) fn uniform<T: Float>(low: T, high: T) -> Distribution {
    Distribution::Uniform { low: Scalar::new(low), high: Scalar::new(high) }
}

pub(super) fn normal<T: Float>(mean: T, std: T) -> Distribution {
    Distribution::Normal { mean: Scalar::new(mean), std: Scalar::new(std) }
}

pub(super) fn integers<T: Integer>(low: T, high: T) -> Distribution {
    Distribution::Integers { low: Scalar::new(low), high: Scalar::new(high) }
}

pub(super) fn integers_in<T: Integer>(range: impl RangeBounds<T>) -> Result<Distribution> {
    let (least, greatest) = T::TYPE.integer_bounds().expect("the type is an integer");
    let inclusive = |bound: Bound<&T>, inward: i128, unbounded: i128| match bound {
        Bound::Included(&value) => value.into(),
        Bound::Excluded(&value) => value.into() + inward,
        Bound::Unbounded => unbounded,
    };
    let low = inclusive(range.start_bound(), 1, least);
    let high = inclusive(range.end_bound(), -1, greatest);
    match (T::try_from(low), T::try_from(high)) {
        (Ok(first), Ok(last)) if low <= high => Ok(integers(first, last)),
        _ => Err(Error::invalid("range", format!("{low}..{} is empty", high + 1))),
    }
}
