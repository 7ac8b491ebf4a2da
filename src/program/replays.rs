//! The graphs of one executable, by the addresses and parameters that they were made for.

use std::num::NonZero;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use crate::error::Result;
use crate::graph::Replay;

const KEPT: NonZero<usize> = NonZero::new(8).unwrap();

pub(super) struct Replays {
    graphs: Mutex<LruCache<Box<[u8]>, Arc<Replay>>>,
    /// Keys that were asked for once while `graphs` was full.
    seen_once: Mutex<LruCache<Box<[u8]>, ()>>,
}

impl Replays {
    pub(super) fn new() -> Self {
        Self { graphs: LruCache::new(KEPT).into(), seen_once: LruCache::new(KEPT).into() }
    }

    /// The graph for `key`, unless it is not worth making. A graph costs more than its launches,
    /// so one is evicted only for a key that comes again, which a step counter never does.
    pub(super) fn find(
        &self,
        key: &[u8],
        make: impl FnOnce() -> Result<Replay>,
    ) -> Result<Option<Arc<Replay>>> {
        let mut graphs = self.graphs.lock();
        if let Some(replay) = graphs.get(key) {
            return Ok(Some(Arc::clone(replay)));
        }
        if graphs.len() == KEPT.get() && self.seen_once.lock().pop(key).is_none() {
            self.seen_once.lock().put(key.into(), ());
            return Ok(None);
        }
        drop(graphs);
        let replay = Arc::new(make()?);
        // Dropped after the lock, since destroying a graph calls the driver.
        let _evicted = self.graphs.lock().push(key.into(), Arc::clone(&replay));
        Ok(Some(replay))
    }
}
