//! Decides whether one device may copy straight from another's memory.
//!
//! With an IOMMU on, such copies can deliver wrong bytes although the driver allows them and
//! reports success. So each pair of devices first copies a test pattern.

use std::sync::{Arc, Weak};

use crate::backend::Work;
use crate::device::Device;
use crate::device::allocation::{Allocation, Use};
use crate::device::pool::FirstUse;
use crate::error::{Error, Result};
use crate::stream::Stream;

/// The pattern covers many pages, since an IOMMU translates each page separately.
const PATTERN_BYTES: usize = 1 << 20;

/// Whether `target`'s streams can read `source`'s memory. The first call for a pair blocks.
pub(super) fn can_read(target: &Device, source: &Device) -> bool {
    let reader = &target.inner().state;
    let owner = &source.inner().state;
    if !reader.enable_peer(owner) {
        return false;
    }
    let is_owner = |(known, _): &&(Weak<_>, bool)| known.as_ptr() == Arc::as_ptr(owner);
    if let Some(&(_, is_intact)) = reader.peers.lock().iter().find(is_owner) {
        return is_intact;
    }
    let is_intact = match copy_pattern(target, source) {
        Ok(is_intact) => is_intact,
        // A lack of memory says nothing about peer access, so the next copy runs the test again.
        Err(Error::OutOfMemory { .. }) => return false,
        Err(_) => false,
    };
    if !is_intact {
        tracing::warn!(%source, %target, "a test of peer access failed, so copies go through the host");
    }
    reader.peers.lock().push((Arc::downgrade(owner), is_intact));
    is_intact
}

/// Returns whether a pattern in `source`'s memory arrives intact in `target`'s.
fn copy_pattern(target: &Device, source: &Device) -> Result<bool> {
    // Use new streams, so that the test does not wait behind other queued work.
    let reader = Stream::new(target)?;
    let owner = Stream::new(source)?;
    let sent = Allocation::pinned_now(source, PATTERN_BYTES, FirstUse::Host)?;
    let received = Allocation::pinned_now(target, PATTERN_BYTES, FirstUse::Host)?;
    let original = Allocation::on_device(&owner, PATTERN_BYTES)?;
    let duplicate = Allocation::on_device(&reader, PATTERN_BYTES)?;

    // Each word of the pattern is unique, so the test also catches bytes copied to the wrong
    // offset.
    let word = |index: u32| (index + 1).wrapping_mul(0x9E37_79B1);
    let pattern = Vec::from_iter((0..(PATTERN_BYTES / size_of::<u32>()) as u32).map(word));
    // SAFETY: the block is idle, and has no other handle.
    unsafe { sent.whole().slice_mut() }.copy_from_slice(&pattern);
    // SAFETY: the block is idle, and has no other handle.
    unsafe { received.whole().slice_mut::<u8>() }.fill(0);

    // `duplicate` is cleared first, because its memory may hold the pattern of an earlier test.
    for (stream, to, from) in [
        (&owner, &original, &sent),
        (&reader, &duplicate, &received),
        (&reader, &duplicate, &original),
        (&reader, &received, &duplicate),
    ] {
        let work = Work::Copy { to: to.whole(), from: from.whole() };
        // SAFETY: the blocks have the same size and no other user, and the stream can access both.
        unsafe { stream.submit(&work, &[Use::overwrite(to), Use::read(from)]) }?.synchronize()?;
    }
    // SAFETY: the copy into the block has passed, and the block has no other handle.
    Ok(unsafe { received.whole().slice::<u32>() } == pattern)
}
