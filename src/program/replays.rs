//! The graphs of one executable, by the addresses and parameters that they were made for.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::Result;
use crate::graph::Replay;

const KEPT: usize = 8;

#[derive(Default)]
pub(super) struct Replays(Mutex<State>);

/// Both have the latest first.
#[derive(Default)]
struct State {
    graphs: VecDeque<(Box<[u8]>, Arc<Replay>)>,
    /// Keys that were asked for once while `graphs` was full.
    passed_over: VecDeque<Box<[u8]>>,
}

impl Replays {
    /// The graph for `key`, unless it is not worth making. A graph costs more than its launches,
    /// so one is evicted only for a key that comes again, which a step counter never does.
    pub(super) fn find(
        &self,
        key: &[u8],
        make: impl FnOnce() -> Result<Replay>,
    ) -> Result<Option<Arc<Replay>>> {
        let mut state = self.0.lock();
        if let Some(index) = state.graphs.iter().position(|(known, _)| **known == *key) {
            state.graphs.make_contiguous()[..=index].rotate_right(1);
            return Ok(Some(Arc::clone(&state.graphs[0].1)));
        }
        match state.passed_over.iter().position(|known| **known == *key) {
            Some(index) => drop(state.passed_over.remove(index)),
            None if state.graphs.len() < KEPT => {}
            None => {
                state.passed_over.push_front(key.into());
                state.passed_over.truncate(KEPT);
                return Ok(None);
            }
        }
        drop(state);

        let replay = Arc::new(make()?);
        let mut state = self.0.lock();
        state.graphs.push_front((key.into(), Arc::clone(&replay)));
        state.graphs.truncate(KEPT);
        Ok(Some(replay))
    }
}
