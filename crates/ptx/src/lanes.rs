//! Values and masks for the 32 lanes of a warp.

use std::ops::Range;

pub(crate) const WARP: usize = 32;

/// A set of lanes, with lane 0 in the lowest bit.
pub(crate) type Mask = u32;

/// A value for each lane. Bits above the width of the value's type are unspecified, and readers
/// discard them.
pub(crate) type Lanes = [u64; WARP];

/// The lanes of `mask`, in rising order.
#[inline]
pub(crate) fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[inline]
pub(crate) fn first(mask: Mask) -> usize {
    mask.trailing_zeros() as usize % WARP
}

/// Calls `f` with each lane of `mask`. A whole warp gets a loop that the compiler can vectorize.
#[inline(always)]
pub(crate) fn for_lanes(mask: Mask, mut f: impl FnMut(usize)) {
    if mask == Mask::MAX {
        for lane in 0..WARP {
            f(lane);
        }
    } else {
        for lane in lanes(mask) {
            f(lane);
        }
    }
}

/// The lanes of `mask` for which `holds` is true.
#[inline(always)]
pub(crate) fn select(mask: Mask, mut holds: impl FnMut(usize) -> bool) -> Mask {
    let mut selected = 0;
    for_lanes(mask, |lane| selected |= Mask::from(holds(lane)) << lane);
    selected
}

/// Calls `f` with ranges that together cover the `size` bytes at each lane's address. Neighbouring lanes
/// usually access neighbouring bytes, which make one range. `mask` is not empty.
#[inline]
pub(crate) fn for_runs(mask: Mask, addresses: &Lanes, size: u64, mut f: impl FnMut(Range<u64>)) {
    let mut run = addresses[first(mask)]..addresses[first(mask)];
    for_lanes(mask, |lane| {
        let address = addresses[lane];
        if (run.start..=run.end).contains(&address) {
            run.end = run.end.max(address + size);
        } else {
            f(std::mem::replace(&mut run, address..address + size));
        }
    });
    f(run);
}

/// Calls `f` with the lanes of `mask` in rising order, until it returns false. Returns that lane and the
/// later ones.
#[inline(always)]
pub(crate) fn take_while(mask: Mask, mut f: impl FnMut(usize) -> bool) -> Mask {
    lanes(mask).find(|&lane| !f(lane)).map_or(0, |lane| mask & Mask::MAX << lane)
}
