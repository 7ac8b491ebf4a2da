//! Tracks which work may have written each of a module's variables, so that work which reads a
//! variable inherits the faults of its writers.
//!
//! The crate cannot know which variables a kernel uses. So each launch counts as reading all of
//! them, and as writing all that are not constant. The `Uses` record of a buffer cannot be used for
//! this, since it orders all writes and a module's launches must be able to overlap.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::uses::Access;
use crate::completion::{Place, Timeline};

/// The part of a module that a placeholder allocation represents.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Each launch of one of the module's kernels reads this allocation.
    Launches,
    /// Each copy to or from the variable at this address uses this allocation.
    Variable(u64),
}

/// One write of one or more variables.
struct Write {
    place: Place,
    /// The write's position among the module's writes, counted from 1 in submission order.
    serial: u64,
}

#[derive(Default)]
struct Variable {
    kernels_write_it: bool,
    /// Whether the host has a handle for the variable.
    is_looked_up: bool,
    last_copy: Option<Write>,
}

impl Variable {
    /// Whether the variable's value may come from `launch`. That is the case if kernels can write
    /// the variable and no copy has written it since.
    fn depends_on(&self, launch: &Write) -> bool {
        self.kernels_write_it && self.last_copy.as_ref().is_none_or(|it| it.serial < launch.serial)
    }
}

#[derive(Default)]
pub(crate) struct VariableWrites {
    serial: u64,
    /// The launches that have failed or may yet fail, oldest first.
    launches: Vec<Write>,
    /// The variables, keyed by address.
    variables: BTreeMap<u64, Variable>,
}

impl VariableWrites {
    /// `writable` has the address of each variable that kernels are known to be able to write.
    pub(crate) fn new(writable: &[u64]) -> Self {
        let variable =
            |&address| (address, Variable { kernels_write_it: true, ..Variable::default() });
        Self { variables: writable.iter().map(variable).collect(), ..Self::default() }
    }

    /// Records that the host has a handle for the variable at `address`. `kernels_write_it` is used
    /// only if the variable was not listed in the call of [`new`](Self::new).
    pub(crate) fn look_up(&mut self, address: u64, kernels_write_it: bool) {
        let unlisted = Variable { kernels_write_it, ..Variable::default() };
        self.variables.entry(address).or_insert(unlisted).is_looked_up = true;
    }

    /// Lists the work whose fault a use on `stream` inherits. `is_overwritten` tells which
    /// variables the same submission overwrites before this use, as a graph may.
    pub(crate) fn sources(
        &self,
        stream: &Arc<Timeline>,
        role: Role,
        is_overwritten: impl Fn(u64) -> bool,
    ) -> Vec<Place> {
        let is_read = |address: u64| match role {
            Role::Launches => !is_overwritten(address),
            Role::Variable(own) => address == own,
        };
        // Only variables that the host has looked up propagate faults. The host cannot overwrite
        // any other variable to clear its fault, so a single fault would disable every kernel of
        // the module permanently.
        let looked_up = || self.variables.iter().filter(|(_, variable)| variable.is_looked_up);
        let read = || looked_up().filter(|(at, _)| is_read(**at)).map(|(_, it)| it);
        // A launch must not wait for other launches that it is allowed to overlap. If the user has
        // ordered it after such a launch, the user's wait propagates the fault.
        let is_source = |Write { place, .. }: &Write| {
            role != Role::Launches
                || place.has_failed()
                || (place.is_on(stream) && place.is_cleared())
        };
        let launches = self.launches.iter().filter(|launch| is_source(launch));
        let launches = launches.filter(|launch| read().any(|it| it.depends_on(launch)));
        let writes = launches.chain(read().filter_map(|variable| variable.last_copy.as_ref()));
        writes.map(|write| &write.place).filter(|place| !place.succeeded()).cloned().collect()
    }

    /// Records a use that has waited for its sources.
    pub(crate) fn note(&mut self, place: &Place, role: Role, access: Access) {
        self.serial += 1;
        let write = Write { place: place.clone(), serial: self.serial };
        match role {
            Role::Launches => {
                // Launches before the last failed launch can be forgotten, because every variable
                // that depends on them also depends on that launch.
                let last_failed = self.launches.iter().rposition(|it| it.place.has_failed());
                self.launches.drain(..last_failed.unwrap_or(0));
                self.launches.retain(|Write { place: earlier, .. }| {
                    let fails_together = earlier.is_on(&place.timeline) && !earlier.is_cleared();
                    !earlier.succeeded() && !fails_together
                });
                self.launches.push(write);
            }
            Role::Variable(address) if access == Access::Update || access.overwrites(1) => {
                self.variables.entry(address).or_default().last_copy = Some(write);
            }
            Role::Variable(_) => {}
        }
    }
}
