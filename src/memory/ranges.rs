//! Copies of several ranges in one submission.

use std::ops::{Range, RangeBounds};

use super::copy::direct_stream;
use super::{View, ViewMut};
use crate::backend::{Copy2d, CopyRange, Work};
use crate::completion::Completion;
use crate::device::allocation::{Allocation, Use};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::MAX_RANGES;

/// The maximum number of pieces that an overlapping copy is split into.
const MAX_PIECES: usize = 32;
/// The minimum size of a piece that is copied through a temporary block.
const PIECE_BYTES: usize = 1 << 20;

pub(super) fn copy_within<T: Element>(
    all: ViewMut<'_, T>,
    from_range: impl RangeBounds<usize>,
    to_start: usize,
) -> Result<Completion> {
    let from = all.0.narrow(from_range)?;
    let to = all.0.narrow(to_start..to_start.saturating_add(from.len))?;
    let stream = all.device().current_stream();
    let to = to.region();
    let from = from.region();
    let distance = to.address.abs_diff(from.address) as usize / to.element.size();
    let len = if distance == 0 { 0 } else { to.len };
    // A piece that is no longer than the distance does not overlap its own target.
    let (step, temporary) = if distance >= len.div_ceil(MAX_PIECES) {
        (distance.max(1), None)
    } else {
        let step = len.div_ceil(MAX_PIECES).max(PIECE_BYTES / to.element.size()).min(len);
        (step, Some(Allocation::on_device(&stream, step * to.element.size())?))
    };
    let mut starts = Vec::from_iter((0..len.max(1)).step_by(step));
    if to.address > from.address {
        starts.reverse();
    }
    let mut works = Vec::new();
    for start in starts {
        let [to, mut from] = [to, from].map(|end| end.narrow(start, step.min(len - start)));
        if let Some(temporary) = &temporary {
            let between = temporary.region(to.element, 0, to.len);
            works.push(Work::Copy { to: between, from: std::mem::replace(&mut from, between) });
        }
        works.push(Work::Copy { to, from });
    }
    let uses = Vec::from_iter(temporary.iter().map(Use::overwrite).chain([all.update()]));
    // SAFETY: the view is borrowed mutably, and no copy's source overlaps its target.
    unsafe { stream.submit_all("copy", to.byte_len(), &works, &uses) }
}

pub(super) fn copy_ranges<T: Element>(
    to: ViewMut<'_, T>,
    from: View<'_, T>,
    ranges: impl Iterator<Item = (Range<usize>, usize)>,
) -> Result<Completion> {
    let stream = common_stream(&to, &from)?;
    let mut checked = Vec::new();
    for (count, (range, start)) in (1..).zip(ranges) {
        if count > MAX_RANGES {
            return Err(Error::invalid("ranges", format!("there are more than {MAX_RANGES}")));
        }
        let len = from.narrow(range.clone())?.len;
        to.0.narrow(start..start.saturating_add(len))?;
        checked.extend((len > 0).then_some(CopyRange { to: start, from: range.start, len }));
    }
    checked.sort_unstable_by_key(|range| range.to);
    if let Some(pair) = checked.windows(2).find(|pair| pair[0].to + pair[0].len > pair[1].to) {
        return Err(Error::invalid("ranges", format!("two ranges write index {}", pair[1].to)));
    }
    let first_run = checked.chunk_by(|a, b| a.to + a.len == b.to).next().unwrap_or_default();
    let start = first_run.first().map_or(0, |range| range.to);
    let overwritten = start..first_run.last().map_or(0, |range| range.to + range.len);

    let target = to.region();
    let source = from.region();
    let batched = |ranges| Work::CopyRanges { to: target, from: source, ranges };
    let works = checked.chunks(CopyRange::MAX_COUNT).map(Into::into).map(batched).collect();
    let bytes = checked.iter().map(|range| range.len * target.element.size()).sum();
    // SAFETY: the ranges are within both views, and their targets do not overlap.
    unsafe { submit(&stream, to, from, overwritten, bytes, works) }
}

pub(super) fn copy_2d<T: Element>(
    to: ViewMut<'_, T>,
    from: View<'_, T>,
    shape: Copy2d,
) -> Result<Completion> {
    let stream = common_stream(&to, &from)?;
    let Copy2d { rows, columns, to_pitch, from_pitch } = shape;
    if rows == 0 || columns == 0 {
        // SAFETY: there is no work.
        return unsafe { submit(&stream, to, from, 0..0, 0, Vec::new()) };
    }
    if rows > 1 && to_pitch < columns {
        let reason = format!("rows of {columns} elements overlap at a `to_pitch` of {to_pitch}");
        return Err(Error::invalid("pitch", reason));
    }
    for (view, pitch) in [(to.0, to_pitch), (from, from_pitch)] {
        view.narrow(..(rows - 1).saturating_mul(pitch).saturating_add(columns))?;
    }
    let overwritten = 0..if to_pitch == columns { rows * columns } else { columns };
    // The pitch is irrelevant for a single row, and could overflow when converted to bytes.
    let [to_pitch, from_pitch] = if rows == 1 { [columns; 2] } else { [to_pitch, from_pitch] };
    let work = if [to_pitch, from_pitch] == [columns; 2] {
        let len = rows * columns;
        Work::Copy { to: to.region().narrow(0, len), from: from.region().narrow(0, len) }
    } else {
        let shape = Copy2d { rows, columns, to_pitch, from_pitch };
        Work::Copy2d { to: to.region(), from: from.region(), shape }
    };
    // SAFETY: the rows are within both views, and their targets do not overlap.
    unsafe { submit(&stream, to, from, overwritten, rows * columns * size_of::<T>(), vec![work]) }
}

fn common_stream<T: Element>(to: &ViewMut<'_, T>, from: &View<'_, T>) -> Result<Stream> {
    match direct_stream(to.0.allocation, from.allocation) {
        Some(stream) => Ok(stream),
        None => Err(to.device().check_same(from.device(), "the source of the copy").unwrap_err()),
    }
}

/// Submits `works` as one submission. They write every element of `to` in the range `overwritten`,
/// and may write other elements too.
///
/// # Safety
///
/// `works` copy from within `from` to within `to`, as [`Work`] describes. The device of `stream`
/// can access both views.
unsafe fn submit<T: Element>(
    stream: &Stream,
    to: ViewMut<'_, T>,
    from: View<'_, T>,
    overwritten: Range<usize>,
    bytes: usize,
    mut works: Vec<Work<'_>>,
) -> Result<Completion> {
    if works.is_empty() {
        // Queue an empty copy, so that the call is ordered and reports faults like any other copy.
        works.push(Work::Copy { to: to.region().narrow(0, 0), from: from.region().narrow(0, 0) });
    }
    let uses = [to.write_in(overwritten), from.read()];
    // SAFETY: the caller's promise, and the target is borrowed mutably.
    unsafe { stream.submit_all("copy of ranges", bytes, &works, &uses) }
}
