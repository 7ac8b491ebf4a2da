//! The record of one thread's access to a word of memory. It is packed into 64 bits, since there is one
//! for each word that a launch touches.

use crate::code::{Scope, Strength};
use crate::lanes::WARP;

/// A counter within a block. It rises when threads of the block synchronize.
pub(in crate::run) type Time = u64;

/// The bits of a thread's index within its block.
const THREAD_BITS: u32 = 10;

/// The number of a thread within its launch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::run) struct Thread(pub(super) u64);

/// The smallest group that has two given threads.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Group {
    Thread,
    Warp,
    Block,
    Grid,
}

impl Thread {
    #[inline]
    pub(super) fn new(block: u64, index: usize) -> Self {
        Self(block << THREAD_BITS | index as u64)
    }

    pub(super) fn block(self) -> u64 {
        self.0 >> THREAD_BITS
    }

    /// The thread's index within its block.
    #[inline]
    pub(super) fn index(self) -> usize {
        (self.0 % (1 << THREAD_BITS)) as usize
    }

    #[inline]
    pub(super) fn group_with(self, other: Self) -> Group {
        match self.0 ^ other.0 {
            0 => Group::Thread,
            apart if apart < WARP as u64 => Group::Warp,
            apart if apart < 1 << THREAD_BITS => Group::Block,
            _ => Group::Grid,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::run) enum Action {
    Read,
    Write,
    /// An atomic operation that has an effect each time, such as `add`.
    Update,
    /// An atomic operation that changes nothing if it is repeated, such as `max` or `cas`.
    IdempotentUpdate,
}

/// From its lowest bit up, a stamp has the fields below, and then an instruction's index, a time and a
/// thread. A [`Layout`] has the widths of those three. The default stamp covers no bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::run) struct Stamp(u64);

const BYTES: u64 = 0b1111;
const ACTION_SHIFT: u32 = 4;
const STRENGTH_SHIFT: u32 = 6;
const WRITERS_SHIFT: u32 = 9;
const INSTRUCTION_SHIFT: u32 = 11;

impl Stamp {
    /// A bit for each byte of the word that the access covers.
    #[inline]
    pub(super) fn bytes(self) -> u64 {
        self.0 & BYTES
    }

    #[inline]
    pub(super) fn action(self) -> Action {
        match self.0 >> ACTION_SHIFT & 0b11 {
            0 => Action::Read,
            1 => Action::Write,
            2 => Action::Update,
            _ => Action::IdempotentUpdate,
        }
    }

    #[inline]
    pub(super) fn strength(self) -> Strength {
        match self.0 >> STRENGTH_SHIFT & 0b111 {
            0 => Strength::Plain,
            1 => Strength::Volatile,
            2 => Strength::Atomic(Scope::Block),
            3 => Strength::Atomic(Scope::Device),
            _ => Strength::InFlight,
        }
    }

    /// Whether both accesses have the same action and the same strength.
    #[inline]
    fn is_of_kind(self, other: Self) -> bool {
        (self.0 ^ other.0) & ((1 << WRITERS_SHIFT) - (1 << ACTION_SHIFT)) == 0
    }

    /// Whether both accesses are of one kind, and cover the same bytes.
    #[inline]
    pub(super) fn is_like(self, other: Self) -> bool {
        (self.0 ^ other.0).is_multiple_of(1 << WRITERS_SHIFT)
    }

    /// Whether this access, which is ordered after `earlier`, races with all that `earlier` would race with.
    #[inline]
    pub(super) fn supersedes(self, earlier: Self) -> bool {
        self.is_of_kind(earlier)
            || (self.action() == Action::Write && self.strength().scope().is_none())
    }

    /// For a write, the group that has all the threads which wrote the same value without any order.
    #[inline]
    pub(super) fn writers(self) -> Group {
        match self.0 >> WRITERS_SHIFT & 0b11 {
            0 => Group::Thread,
            1 => Group::Warp,
            2 => Group::Block,
            _ => Group::Grid,
        }
    }

    pub(super) fn with_writers(self, group: Group) -> Self {
        Self(self.0 & !(0b11 << WRITERS_SHIFT) | (group as u64) << WRITERS_SHIFT)
    }

    #[inline]
    pub(super) fn with_bytes(self, bytes: u64) -> Self {
        Self(self.0 & !BYTES | bytes)
    }

    /// Moves the access `offset` bytes further into its word.
    #[inline]
    pub(super) fn shifted(self, offset: u64) -> Self {
        self.with_bytes(self.bytes() << offset)
    }
}

/// How the stamps of one launch divide their bits. The time gets what the others leave.
#[derive(Clone, Copy)]
pub(in crate::run) struct Layout {
    time_shift: u32,
    thread_shift: u32,
}

impl Layout {
    pub(in crate::run) fn new(instructions: usize, blocks: u64) -> Self {
        let bits = |count: u64| u64::BITS - count.saturating_sub(1).leading_zeros();
        let time_shift = INSTRUCTION_SHIFT + bits(instructions as u64);
        let thread_shift = u64::BITS.saturating_sub(THREAD_BITS + bits(blocks)).max(time_shift);
        Self { time_shift, thread_shift }
    }

    /// Whether a stamp can name the threads of this block.
    pub(super) fn has_room_for(self, block: u64) -> bool {
        block.leading_zeros() >= self.thread_shift + THREAD_BITS
    }

    fn last_time(self) -> Time {
        (1 << (self.thread_shift - self.time_shift)) - 1
    }

    /// Returns a stamp that covers no bytes yet. A time that does not fit is lowered, which can hide a
    /// race but cannot invent one.
    #[inline]
    pub(super) fn stamp(
        self,
        thread: Thread,
        time: Time,
        at: usize,
        (action, strength): (Action, Strength),
    ) -> Stamp {
        let strength: u64 = match strength {
            Strength::Plain => 0,
            Strength::Volatile => 1,
            Strength::Atomic(Scope::Block) => 2,
            Strength::Atomic(Scope::Device) => 3,
            Strength::InFlight => 4,
        };
        let place = thread.0 << self.thread_shift | time.min(self.last_time()) << self.time_shift;
        let kind = strength << STRENGTH_SHIFT | (action as u64) << ACTION_SHIFT;
        Stamp(place | (at as u64) << INSTRUCTION_SHIFT | kind)
    }

    /// Turns the stamp of a warp's first lane into that of another lane.
    #[inline]
    pub(super) fn for_lane(self, stamp: Stamp, lane: usize) -> Stamp {
        Stamp(stamp.0 | (lane as u64) << self.thread_shift)
    }

    #[inline]
    pub(super) fn thread(self, stamp: Stamp) -> Thread {
        Thread(stamp.0 >> self.thread_shift)
    }

    #[inline]
    pub(super) fn time(self, stamp: Stamp) -> Time {
        stamp.0 >> self.time_shift & self.last_time()
    }

    #[inline]
    pub(super) fn group(self, one: Stamp, other: Stamp) -> Group {
        self.thread(one).group_with(self.thread(other))
    }

    /// Whether both accesses are one thread's to the same bytes, and only the later one is worth keeping.
    #[inline]
    pub(super) fn replaces(self, later: Stamp, earlier: Stamp) -> bool {
        earlier.bytes() == later.bytes()
            && self.thread(earlier) == self.thread(later)
            && earlier.strength() != Strength::InFlight
            && later.supersedes(earlier)
    }

    pub(super) fn instruction(self, stamp: Stamp) -> usize {
        ((stamp.0 % (1 << self.time_shift)) >> INSTRUCTION_SHIFT) as usize
    }
}
