//! Counts the entries of a queue that its number of pending submissions does not show.

use std::collections::VecDeque;

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Entries(Mutex<State>);

#[derive(Default)]
struct State {
    /// The places that may not have passed and have extra entries, each with that number.
    extra: VecDeque<(u64, usize)>,
    /// How many launches other code may have queued since the stream's end was last marked for this.
    promised: usize,
}

impl State {
    fn forget(&mut self, passed: u64) {
        let count = self.extra.iter().take_while(|&&(place, _)| place <= passed).count();
        self.extra.drain(..count);
    }
}

impl Entries {
    /// Notes that the submission at `place` has `count` extra entries.
    #[cold]
    pub(crate) fn add(&self, place: u64, count: usize, passed: u64) {
        let mut state = self.0.lock();
        state.forget(passed);
        state.extra.push_back((place, count));
    }

    /// Notes that other code may now queue this many launches.
    pub(crate) fn promise(&self, launches: usize) {
        self.0.lock().promised += launches;
    }

    pub(crate) fn has_promise(&self) -> bool {
        self.0.lock().promised > 0
    }

    /// Counts the promised launches as entries of the place `end`, which comes after them.
    pub(crate) fn settle_promise(&self, end: u64, passed: u64) {
        let promised = std::mem::take(&mut self.0.lock().promised);
        self.add(end, promised, passed);
    }

    /// Returns the number of extra entries that may be pending, and the earliest place that has any.
    pub(crate) fn pending(&self, passed: u64) -> (usize, u64) {
        let mut state = self.0.lock();
        state.forget(passed);
        let earliest = state.extra.front().map_or(0, |&(place, _)| place);
        (state.extra.iter().map(|&(_, count)| count).sum(), earliest)
    }
}
