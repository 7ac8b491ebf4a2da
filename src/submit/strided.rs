//! Copies of rows and ranges, for a queue that takes only plain copies.

use crate::backend::{Copy2d, CopyRange, Region, Work};
use crate::error::{Error, Result};

/// The most ranges in one call, on every device. The limit bounds the entries that the call queues.
pub(crate) const MOST_RANGES: usize = 512 * CopyRange::MOST;

/// Returns plain copies that do the same as `work`, which a queue has refused with `error`. If there are
/// none, or the error has another cause than a missing ability, returns an error.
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
        Work::Copy2d { shape, .. } if shape.rows > MOST_RANGES => {
            Err(Error::unsupported(format!("copies of over {MOST_RANGES} rows")))
        }
        Work::Copy2d { to, from, shape: Copy2d { rows, columns, to_pitch, from_pitch } } => {
            let row = |row| CopyRange { to: row * to_pitch, from: row * from_pitch, len: columns };
            Ok((0..rows).map(|index| copy(to, from, row(index))).collect())
        }
        _ => Err(error),
    }
}
