//! Global memory, which is the host's own.
//!
//! Blocks on different threads may touch the same element, so every access is atomic.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::lanes::{Lanes, Mask, for_lanes, select};

/// Evaluates `$body` with `$cell` bound to a function that maps an address to the atomic integer of
/// `$size` bytes at that address.
macro_rules! with_size {
    ($size:expr, |$cell:ident| $body:expr) => {
        match $size {
            1 => with_size!(@AtomicU8, $cell, $body),
            2 => with_size!(@AtomicU16, $cell, $body),
            4 => with_size!(@AtomicU32, $cell, $body),
            _ => with_size!(@AtomicU64, $cell, $body),
        }
    };
    (@$atomic:ident, $cell:ident, $body:expr) => {{
        // SAFETY: the promise of the function's caller.
        let $cell = |at: u64| unsafe { $atomic::from_ptr(with_exposed_provenance_mut(at as usize)) };
        $body
    }};
}

/// Loads the element that is `offset` bytes after each lane's address.
///
/// # Safety
///
/// Each of these elements is aligned, and lies within a region of a running launch.
#[inline]
pub(super) unsafe fn load(mask: Mask, addresses: &Lanes, offset: u64, size: usize, to: &mut Lanes) {
    with_size!(size, |cell| for_lanes(mask, |lane| {
        to[lane] = cell(addresses[lane] + offset).load(Relaxed) as _;
    }));
}

/// Returns the lanes that stored the value which was already there.
///
/// # Safety
///
/// The conditions of [`load`] hold, and the regions are writable.
#[inline]
pub(super) unsafe fn store(
    mask: Mask,
    addresses: &Lanes,
    offset: u64,
    size: usize,
    from: &Lanes,
) -> Mask {
    with_size!(size, |cell| select(mask, |lane| {
        let cell = cell(addresses[lane] + offset);
        let (old, new) = (cell.load(Relaxed), from[lane] as _);
        cell.store(new, Relaxed);
        old == new
    }))
}

/// Atomically replaces an element with `f(element)`, and returns the old value.
///
/// # Safety
///
/// The conditions of [`store`] hold for this one element.
#[inline]
pub(super) unsafe fn update(address: u64, size: usize, f: impl Fn(u64) -> u64) -> u64 {
    with_size!(size, |cell| {
        let (Ok(old) | Err(old)) =
            cell(address).fetch_update(SeqCst, SeqCst, |it| Some(f(it as _) as _));
        old as _
    })
}
