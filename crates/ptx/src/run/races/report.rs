//! The words for a hazard.

use super::hazard::Hazard;
use super::stamp::{Action, Group};
use crate::checks::Check;
use crate::code::{Scope, Strength};
use crate::lanes::WARP;
use crate::run::fault::bytes;
use crate::run::launch::coordinates;
use crate::run::place::Place;
use crate::run::turn::Turn;

impl Action {
    pub(in crate::run) fn describe(self, size: u64) -> String {
        let noun = match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Update | Self::IdempotentUpdate => "atomic update",
        };
        format!("{noun} of {}", bytes(size))
    }
}

impl Turn<'_> {
    /// Describes both accesses of a hazard. The later one is `action`, by the block's thread with the
    /// index `thread`.
    pub(in crate::run) fn describe_hazard(
        &self,
        hazard: Hazard,
        (thread, action): (usize, Action),
        place: Place,
    ) -> String {
        let (Hazard { earlier, check, .. }, launch) = (hazard, self.launch);
        let other = launch.layout.thread(earlier);
        let line = launch.describe(launch.layout.instruction(earlier));
        let later = format!("{} at {}", action.describe(place.bytes), self.describe_place(place));
        let own = self.order.thread(thread / WARP, thread % WARP);
        let group = own.group_with(other);
        let (warp, lane) = (other.index() / WARP, other.index() % WARP);
        let who = match group {
            Group::Thread => "the same thread".to_owned(),
            Group::Warp => format!("lane {lane} of the same warp"),
            Group::Block => format!("lane {lane} of warp {warp}"),
            Group::Grid => format!(
                "block {:?}, thread {:?}",
                coordinates(other.block(), launch.shape.grid),
                coordinates(other.index() as u64, launch.shape.block),
            ),
        };
        if check == Check::AsyncCopies {
            let verb = if earlier.action() == Action::Read { "reading" } else { "writing" };
            return format!(
                "missing wait: {later}, which a copy may still be {verb}; {who} started it at {line}"
            );
        }
        let verb = match earlier.action() {
            Action::Read => "read",
            Action::Write => "wrote",
            Action::Update | Action::IdempotentUpdate => "atomically changed",
        };
        let lacking = match (group, earlier.strength()) {
            _ if self.order.has_observed(other, launch.layout.time(earlier), own) => {
                "and this thread has seen the flag but has no `__threadfence` after that"
            }
            (Group::Thread | Group::Warp, _) => "with no `__syncwarp` in between",
            (Group::Block, _) => "with no barrier in between",
            (Group::Grid, Strength::Atomic(Scope::Block)) => {
                "where it is atomic only within its block"
            }
            (Group::Grid, _) => "and no `__threadfence` and flag order the two blocks",
        };
        let memory = place.memory.name();
        format!("race on {memory} memory: {later}, which {who} {verb} at {line}, {lacking}")
    }
}
