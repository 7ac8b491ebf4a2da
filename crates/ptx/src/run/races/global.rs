//! The history of global memory, which the blocks of a launch share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::history::Page;
use crate::run::pages::PageMap;

/// The history grows by this many pages at a time.
const CHUNK: u64 = 16;

type Chunk = Arc<[Mutex<Page>; CHUNK as usize]>;

#[derive(Default)]
pub(in crate::run) struct GlobalHistory(Mutex<PageMap<Chunk>>);

/// The chunks that one thread of the host has used. That thread finds them again without the lock that all
/// threads share.
#[derive(Default)]
pub(in crate::run) struct KnownPages(PageMap<Chunk>);

impl KnownPages {
    #[inline]
    pub(super) fn lock(&mut self, history: &GlobalHistory, page: u64) -> MutexGuard<'_, Page> {
        let chunk = self.0.entry(page / CHUNK).or_insert_with(|| {
            let mut all = history.0.lock().unwrap_or_else(PoisonError::into_inner);
            Arc::clone(all.entry(page / CHUNK).or_default())
        });
        chunk[(page % CHUNK) as usize].lock().unwrap_or_else(PoisonError::into_inner)
    }
}
