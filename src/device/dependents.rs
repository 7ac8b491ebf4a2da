//! Tracks the device-side waits of other streams for a stream's work.
//!
//! A device-side wait ends without an error even if the awaited work has failed. So when the host
//! fails pending work, the host must propagate the fault to the waiting streams.

use std::collections::VecDeque;

use smol_str::SmolStr;

use crate::completion::Place;

/// Why a stream inherits the fault of another, for the fault's message.
#[derive(Clone)]
pub(crate) enum Cause {
    /// The user asked for the wait.
    Wait,
    /// The named work reads a buffer that the failed work should have written.
    Buffer(SmolStr),
    Variable,
}

impl Cause {
    pub(crate) fn describe(&self, waiter: &str) -> String {
        match self {
            Self::Wait => format!("{waiter} through a wait"),
            Self::Buffer(work) => format!("{waiter} through a buffer that {work:?} read"),
            Self::Variable => format!(
                "{waiter} through a module's variable, which stays bad until it is overwritten"
            ),
        }
    }
}

pub(crate) struct Dependent {
    pub(crate) source: Place,
    pub(crate) waiter: Place,
    pub(crate) cause: Cause,
}

#[derive(Default)]
pub(crate) struct Dependents(VecDeque<Dependent>);

impl Dependents {
    pub(crate) fn add(&mut self, dependent: Dependent) {
        let is_over = |it: &Dependent| it.source.succeeded() || it.waiter.has_passed();
        while self.0.front().is_some_and(is_over) {
            self.0.pop_front();
        }
        self.0.push_back(dependent);
    }

    /// Removes and returns the waits for work that has failed.
    pub(crate) fn take_failed(&mut self) -> VecDeque<Dependent> {
        let (failed, rest) = self.0.drain(..).partition(|it| it.source.has_failed());
        self.0 = rest;
        failed
    }
}
