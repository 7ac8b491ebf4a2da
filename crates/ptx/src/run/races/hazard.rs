//! Which pairs of accesses to the same bytes are mistakes, if nothing orders them.

use super::order::Order;
use super::stamp::{Action, Group, Layout, Stamp};
use crate::checks::{Check, CheckLevel, Checks};
use crate::code::{Scope, Strength};

/// An earlier access that is not ordered before the current one, and should be.
#[derive(Clone, Copy)]
pub(in crate::run) struct Hazard {
    pub(super) earlier: Stamp,
    pub(in crate::run) check: Check,
    pub(in crate::run) harm: Harm,
}

/// When a hazard is a mistake. Only a read can be harmless.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::run) enum Harm {
    /// The read may get an old value. That is fine for a thread that tests the value, as a polling loop
    /// does, and a mistake only if the value goes into a result untested.
    IfUntested,
    /// The read may get any value, which is a mistake only if the thread uses it.
    IfUsed,
    Always,
}

/// What it takes to judge the accesses of one block.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) order: &'a Order,
    pub(super) layout: Layout,
    pub(super) checks: &'a Checks,
}

impl Context<'_> {
    #[inline]
    pub(super) fn is_before(self, earlier: Stamp, later: Stamp) -> bool {
        let Self { order, layout, .. } = self;
        earlier.strength() != Strength::InFlight
            && order.is_before(layout.thread(earlier), layout.time(earlier), layout.thread(later))
    }

    /// Returns the hazard that matters more, or `None` if the checks allow both.
    pub(super) fn worse(self, one: Option<Hazard>, other: Option<Hazard>) -> Option<Hazard> {
        let level = |hazard: &Hazard| self.checks.level(hazard.check);
        let both = other.into_iter().chain(one).filter(|it| level(it) != CheckLevel::Allow);
        both.max_by_key(|it| (level(it) == CheckLevel::Deny, it.harm))
    }
}

/// Judges two accesses to the same bytes that nothing orders, and that are not both reads.
pub(super) fn judge(earlier: Stamp, later: Stamp, context: Context<'_>) -> Option<Hazard> {
    let Context { order, layout, .. } = context;
    let threads @ [first, second] = [earlier, later].map(|stamp| layout.thread(stamp));
    let group = first.group_with(second);
    let hazard = |check, harm| Some(Hazard { earlier, check, harm });
    let is_volatile = |stamp: Stamp| stamp.strength() == Strength::Volatile;
    let is_strong = |stamp: Stamp| match stamp.strength() {
        Strength::Plain | Strength::InFlight => false,
        Strength::Atomic(Scope::Block) => group != Group::Grid,
        Strength::Atomic(Scope::Device) | Strength::Volatile => true,
    };
    let race = if group == Group::Warp { Check::WarpRaces } else { Check::Races };

    match (earlier.action(), later.action()) {
        // A pipeline may load its next operands before their wait, and discard them after the last tile.
        (_, Action::Read) if earlier.strength() == Strength::InFlight => {
            hazard(Check::AsyncCopies, Harm::IfUsed)
        }
        _ if earlier.strength() == Strength::InFlight => hazard(Check::AsyncCopies, Harm::Always),

        // PTX lets `volatile` accesses race, but `volatile` is no substitute for a barrier.
        (Action::Write, Action::Read) if is_volatile(earlier) && is_volatile(later) => {
            let check = if group == Group::Warp { Check::WarpSynchronous } else { race };
            hazard(check, Harm::IfUntested)
        }
        _ if is_strong(earlier) && is_strong(later) => None,

        // An old value only costs time in `if (x > *p) atomicMax(p, x)`, or before a loop of `atomicCAS`.
        (Action::Read, Action::IdempotentUpdate) if is_strong(later) => None,
        (Action::IdempotentUpdate, Action::Read) if is_strong(earlier) => {
            hazard(race, Harm::IfUntested)
        }

        // A GPU has issued a lane's read by the time that the lane takes part in a shuffle or a vote.
        (action, _) if group == Group::Warp && order.have_met(threads, layout.time(earlier)) => {
            hazard(Check::WarpSynchronous, Harm::Always).filter(|_| action != Action::Read)
        }
        _ if group == Group::Warp && (is_volatile(earlier) || is_volatile(later)) => {
            hazard(Check::WarpSynchronous, Harm::Always)
        }
        _ => hazard(race, Harm::Always),
    }
}
