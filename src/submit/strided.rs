//! Copies of rows and ranges, for a queue that takes only plain copies.

use crate::backend::{Copy2d, CopyRange, Region, Work};
use crate::error::{Error, Result};

/// The most ranges in one call, on every device. The limit bounds the number of queue entries that
/// the call adds.
pub(crate) const MAX_RANGES: usize = 512 * CopyRange::MAX_COUNT;

/// Returns plain copies that are equivalent to `work`, which a queue has refused with `error`.
/// Returns an error if `error` is not `Error::Unsupported`, if `work` is not a copy of rows or
/// ranges, or if it has too many rows.
#[cold]
pub(super) fn plain_copies(work: &Work<'_>, error: Error) -> Result<Vec<Work<'static>>> {
    let copy = |to: Region, from: Region, range: CopyRange| Work::Copy {
        to: to.narrow(range.to, range.len),
        from: from.narrow(range.from, range.len),
    };
    match *work {
        _ if !matches!(error, Error::Unsupported { .. }) => Err(error),
        Work::CopyRanges { to, from, ref ranges } => {
            Ok(ranges.iter().map(|&range| copy(to, from, range)).collect())
        }
        Work::Copy2d { shape, .. } if shape.rows > MAX_RANGES => {
            Err(Error::unsupported(format!("copies of over {MAX_RANGES} rows")))
        }
        Work::Copy2d { to, from, shape: Copy2d { rows, columns, to_pitch, from_pitch } } => {
            let row = |row| CopyRange { to: row * to_pitch, from: row * from_pitch, len: columns };
            Ok((0..rows).map(|index| copy(to, from, row(index))).collect())
        }
        _ => Err(error),
    }
}
