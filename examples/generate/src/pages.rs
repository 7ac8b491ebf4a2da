//! Allocating the pages of the KV cache.

use std::sync::{Arc, Mutex, MutexGuard};

#[derive(Clone)]
pub struct Pages(Arc<Mutex<Vec<u32>>>);

/// Pages that are given back on drop, however their sequence ends.
pub struct Lease {
    pub table: Vec<u32>,
    pages: Pages,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(Mutex::new((0..count as u32).collect())))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<u32>> {
        self.0.lock().expect("nothing panics with the lock")
    }

    pub fn free(&self) -> usize {
        self.lock().len()
    }

    pub fn take(&self, count: usize) -> Option<Lease> {
        let mut free = self.lock();
        let rest = free.len().checked_sub(count)?;
        Some(Lease { table: free.split_off(rest), pages: self.clone() })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pages.lock().append(&mut self.table);
    }
}
