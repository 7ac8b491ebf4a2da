//! Which pairs of accesses to the same bytes are mistakes, if nothing orders them.

use super::order::Order;
use super::stamp::{Action, Group, Layout, Stamp};
use crate::checks::{Check, CheckLevel, Checks};
use crate::code::{Instruction, Op, Scope, Strength};

/// An earlier access that is not ordered before the current one, and should be.
#[derive(Clone, Copy)]
pub(in crate::run) struct Hazard {
    pub(super) earlier: Stamp,
    pub(in crate::run) check: Check,
    pub(in crate::run) harm: Harm,
}

/// When a hazard is a mistake. That can depend on what happens next only if the later access is a read.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::run) enum Harm {
    /// The read may get an old value, which is a mistake only if that value goes into a result.
    IfStored,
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
    pub(super) code: &'a [Instruction],
    /// Whether the current access is strong, and its thread uses the value that it finds.
    pub(super) observes: bool,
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

/// Whether each access is strong in a scope that has the other's thread. PTX calls them morally strong.
pub(super) fn are_strong(one: Stamp, other: Stamp, layout: Layout) -> bool {
    [one, other].into_iter().all(|stamp| match stamp.strength().scope() {
        Some(Scope::Block) => layout.group(one, other) != Group::Grid,
        scope => scope.is_some(),
    })
}

/// Judges two accesses to the same bytes that nothing orders, and that are not both reads.
pub(super) fn judge(earlier: Stamp, later: Stamp, context: Context<'_>) -> Option<Hazard> {
    let Context { order, layout, code, .. } = context;
    let threads @ [first, second] = [earlier, later].map(|stamp| layout.thread(stamp));
    let (group, time) = (first.group_with(second), layout.time(earlier));
    let race = if group == Group::Warp { Check::WarpRaces } else { Check::Races };
    let hazard = |check, harm| Some(Hazard { earlier, check, harm });

    let is_volatile = |stamp: Stamp| stamp.strength() == Strength::Volatile;
    let is_atomic = |stamp: Stamp| matches!(stamp.strength(), Strength::Atomic(_));
    let is_tested =
        |read| matches!(code[layout.instruction(read)].op, Op::Load(it) if it.is_tested);
    // A stale value is harmless if the thread tests it, as a polling loop does, since the thread then
    // reads again or takes a slower path.
    let may_be_old = |check| hazard(check, Harm::IfStored).filter(|_| !is_tested(later));
    let is_wider = |one: Stamp, other: Stamp| one.bytes().count_ones() > other.bytes().count_ones();

    match (earlier.action(), later.action()) {
        // A pipeline may load its next operands before their wait, and discard them after the last tile.
        (_, Action::Read) if earlier.strength() == Strength::InFlight => {
            hazard(Check::AsyncCopies, Harm::IfUsed)
        }
        _ if earlier.strength() == Strength::InFlight => hazard(Check::AsyncCopies, Harm::Always),

        // A strong read passes no cache, so it needs no fence between the flag and itself.
        (_, Action::Read)
            if later.strength().scope().is_some() && order.has_observed(first, time, second) =>
        {
            None
        }

        // PTX lets `volatile` accesses race, but `volatile` is no substitute for a barrier.
        (Action::Write, Action::Read) if is_volatile(earlier) && is_volatile(later) => {
            may_be_old(if group == Group::Warp { Check::WarpSynchronous } else { race })
        }
        (Action::Update, Action::Read) if is_volatile(later) => may_be_old(race),
        (Action::Read, Action::Write)
            if group == Group::Block && is_volatile(earlier) && is_volatile(later) =>
        {
            hazard(race, Harm::Always).filter(|_| !is_tested(earlier))
        }
        _ if are_strong(earlier, later, layout) => None,

        // An old value only costs time in `if (x > *p) atomicMax(p, x)`, or before a loop of `atomicCAS`.
        (Action::Read, Action::IdempotentUpdate) if earlier.strength() == Strength::Plain => None,
        (Action::IdempotentUpdate, Action::Read) if later.strength() == Strength::Plain => {
            may_be_old(race)
        }

        // Libraries make a small atomic operation from one on the whole word, which keeps the other bytes.
        _ if is_atomic(earlier) && is_wider(earlier, later) => None,
        _ if is_atomic(later) && is_wider(later, earlier) => None,

        // A GPU has issued a lane's read by the time that the lane takes part in a shuffle or a vote.
        (action, _) if group == Group::Warp && order.have_met(threads, time) => {
            hazard(Check::WarpSynchronous, Harm::Always).filter(|_| action != Action::Read)
        }
        _ if group == Group::Warp && (is_volatile(earlier) || is_volatile(later)) => {
            hazard(Check::WarpSynchronous, Harm::Always)
        }
        _ => hazard(race, Harm::Always),
    }
}
