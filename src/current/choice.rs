//! One choice of a device or a stream, and who made it.

use std::panic::Location;

use crate::device::Device;
use crate::stream::{LeaseHandle, Stream};
use crate::util::suspension::Site;

/// A device or stream that a guard, scope or setter has made current.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Choice {
    Device(Device),
    /// A stream, made current on its own device. The current device does not change.
    Stream(Stream),
    /// A stream and its device.
    Both(Stream),
    /// Chooses nothing. The entry only holds a guard's position in the stack, or keeps a lease.
    Nothing,
    /// Replaces the choice of a guard that was dropped out of order, so that the later entries need
    /// not move.
    Dropped,
}

impl Choice {
    pub(super) fn device(&self) -> Option<&Device> {
        match self {
            Self::Device(device) => Some(device),
            Self::Both(stream) => Some(stream.device()),
            Self::Stream(_) | Self::Nothing | Self::Dropped => None,
        }
    }

    pub(super) fn stream(&self) -> Option<&Stream> {
        match self {
            Self::Stream(stream) | Self::Both(stream) => Some(stream),
            Self::Device(_) | Self::Nothing | Self::Dropped => None,
        }
    }

    /// Returns a handle that keeps the chosen stream out of its pool, if the stream is leased.
    #[inline]
    pub(super) fn lease(&self) -> Option<LeaseHandle> {
        self.stream()?.lease()
    }
}

/// The source lines of two guards that belong to concurrent branches, the older guard first.
pub(super) type ConflictSites = [&'static Location<'static>; 2];

#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// The choice covers a whole scope or closure, so it applies to all code that can see it.
    Enclosing,
    /// A guard made the choice, and that guard may belong to another branch of the task.
    Guard {
        site: Site,
        /// The guards after this one, up to this number, were created by other branches.
        last_concurrent_guard: u64,
    },
    /// The choice was copied from a context whose guards were in conflict.
    Ambiguous(ConflictSites),
}

pub(super) struct Entry {
    /// The number of the guard that undoes the choice.
    pub(super) owner: u64,
    pub(super) choice: Choice,
    pub(super) origin: Origin,
    pub(super) lease: Option<LeaseHandle>,
}

impl Entry {
    pub(super) fn is_dropped(&self) -> bool {
        matches!(self.choice, Choice::Dropped)
    }

    pub(super) fn site(&self) -> Option<Site> {
        match self.origin {
            Origin::Guard { site, .. } if !self.is_dropped() => Some(site),
            _ => None,
        }
    }
}
