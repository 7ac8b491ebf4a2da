//! The streams that parallel runs fork onto.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::device::stream_state::StreamState;
use crate::error::Result;
use crate::stream::Stream;

pub(super) type Streams = SmallVec<[Stream; 3]>;

/// Each calling stream has its own forks, so that its backlog and faults affect no other caller.
#[derive(Default)]
pub(super) struct Forks(Mutex<FxHashMap<u64, (Weak<StreamState>, Streams)>>);

impl Forks {
    /// `count` forks of `root`.
    pub(super) fn of(&self, root: &Stream, count: usize) -> Result<Streams> {
        let state = root.state();
        let known = |(_, forks): &(_, Streams)| forks.iter().take(count).cloned().collect();
        let mut forks: Streams = self.0.lock().get(&state.id).map(known).unwrap_or_default();
        if forks.len() == count {
            return Ok(forks);
        }
        // Streams are dropped and created outside the lock, since both may call the driver.
        let orphans: Vec<_> =
            self.0.lock().extract_if(|_, (of, _)| of.strong_count() == 0).collect();
        drop(orphans);
        let builder = Stream::builder(root.device());
        let builder = builder.priority(root.priority()).wait_mode(root.wait_mode());
        while forks.len() < count {
            let fork = builder.build()?;
            let mut known = state.forks.lock();
            known.retain(|fork| fork.strong_count() > 0);
            known.push(Arc::downgrade(fork.state()));
            forks.push(fork);
        }
        let replaced = self.0.lock().insert(state.id, (Arc::downgrade(state), forks.clone()));
        drop(replaced);
        Ok(forks)
    }

    pub(super) fn clear(&self) {
        let all = std::mem::take(&mut *self.0.lock());
        drop(all);
    }
}
