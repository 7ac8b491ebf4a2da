//! Setting every element of a view.

use super::ViewMut;
use crate::backend::{ElementType, Scalar, Work};
use crate::completion::Completion;
use crate::device::allocation::{Allocation, Use};
use crate::device::pool::FirstUse;
use crate::element::Element;
use crate::error::Result;
use crate::stream::Stream;

/// Queues setting every element of `to` to `value`. `stream` must be on the view's device.
pub(super) fn fill<T: Element>(
    stream: &Stream,
    to: ViewMut<'_, T>,
    value: T,
) -> Result<Completion> {
    let bytes = bytemuck::bytes_of(&value);
    let work = match Scalar::of(value) {
        Some(value) => Work::Fill { to: to.region(), value },
        None if to.is_empty() || bytes.iter().all(|&byte| byte == bytes[0]) => {
            Work::Fill { to: to.region().as_bytes(), value: Scalar::new(bytes[0]) }
        }
        None => return repeat(stream, to, bytes),
    };
    // SAFETY: the view is borrowed mutably, and the value has its region's type.
    unsafe { stream.submit(&work, &[to.write()]) }
}

/// Fills `to` with a structure, using only copies so that it works on any back end. The first
/// element is uploaded, and each further copy doubles the filled range.
fn repeat<T: Element>(stream: &Stream, to: ViewMut<'_, T>, value: &[u8]) -> Result<Completion> {
    let staged = Allocation::pinned_now(stream.device(), value.len(), FirstUse::Host)?;
    let all = to.region().as_bytes();
    let from = staged.region(ElementType::U8, 0, value.len());
    // SAFETY: the block is idle, and has no other handle.
    unsafe { from.slice_mut::<u8>() }.copy_from_slice(value);
    let mut works = vec![Work::Copy { to: all.narrow(0, from.len), from }];
    let mut filled = from.len;
    while filled < all.len {
        let len = filled.min(all.len - filled);
        works.push(Work::Copy { to: all.narrow(filled, len), from: all.narrow(0, len) });
        filled += len;
    }
    // SAFETY: the view is borrowed mutably, and no copy's source overlaps its target.
    unsafe { stream.submit_all("fill", all.len, &works, &[to.write(), Use::read(&staged)]) }
}
