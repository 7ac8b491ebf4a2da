//! A map whose values are loaded once, however many threads and tasks ask for them at a time.

use std::future::poll_fn;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::thread;

use futures_util::FutureExt;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use super::suspension::watched;
use super::threads::ending;
use super::{fork, offload};
use crate::error::{Error, Result};

/// Callers that ask for a key while it is loading share the result of that load. A failure is not
/// cached, so a later caller tries again.
pub(crate) struct LoadOnce<K, V>(Arc<Mutex<FxHashMap<K, Arc<Slot<V>>>>>);

struct Slot<V> {
    result: OnceLock<Result<V>>,
    is_set: Arc<Notify>,
}

impl<K, V> Default for LoadOnce<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash, V: Clone> LoadOnce<K, V> {
    /// Returns the value if it has been loaded. This never waits for a load.
    pub(crate) fn get(&self, key: &K) -> Option<V> {
        self.0.lock().get(key)?.result.get()?.clone().ok()
    }

    /// Returns the value, and whether this call loaded it. This blocks the calling thread while it
    /// or another thread loads the value.
    pub(crate) fn get_or_load(
        &self,
        key: K,
        load: impl FnOnce() -> Result<V>,
    ) -> Result<(V, bool)> {
        let (slot, is_new) = self.slot(&key);
        if is_new {
            let loaded = catch_unwind(AssertUnwindSafe(load));
            Self(Arc::clone(&self.0)).publish(key, Arc::clone(&slot), loaded);
        }
        Ok((slot.result.wait().clone()?, is_new))
    }

    /// Like [`get_or_load`](Self::get_or_load), but callers wait without blocking a thread. The
    /// load continues if the returned future is dropped.
    pub(crate) async fn get_or_spawn(
        &self,
        key: K,
        load: impl Future<Output = Result<V>> + Send + 'static,
    ) -> Result<(V, bool)>
    where
        K: Send + 'static,
        V: Send + Sync + 'static,
    {
        offload::start()?;
        let (slot, is_new) = self.slot(&key);
        let mut is_set = pin!(slot.is_set.notified());
        if is_new {
            let map = Self(Arc::clone(&self.0));
            let slot = Arc::clone(&slot);
            let load = AssertUnwindSafe(load).catch_unwind();
            offload::spawn_task(load.map(|loaded| map.publish(key, slot, loaded)));
        }
        if slot.result.get().is_none() {
            // The loading thread does not exist in a forked child.
            let poll = |cx: &mut Context<'_>| {
                ending::watch_this_thread();
                if fork::is_child() { Poll::Ready(()) } else { is_set.as_mut().poll(cx) }
            };
            watched(poll_fn(poll)).await;
            fork::check()?;
        }
        Ok((slot.result.wait().clone()?, is_new))
    }

    /// Removes the loaded values for which `keep` is false. Loads that are under way stay.
    pub(crate) fn retain(&self, keep: impl Fn(&K, &V) -> bool) {
        self.0
            .lock()
            .retain(|key, slot| !matches!(slot.result.get(), Some(Ok(value)) if !keep(key, value)));
    }

    /// Returns the slot of `key`, and whether this call created the slot and so must load the
    /// value.
    fn slot(&self, key: &K) -> (Arc<Slot<V>>, bool) {
        let new = Arc::new(Slot { result: OnceLock::new(), is_set: Arc::default() });
        let slot = Arc::clone(self.0.lock().entry(key.clone()).or_insert_with(|| Arc::clone(&new)));
        let is_new = Arc::ptr_eq(&slot, &new);
        (slot, is_new)
    }

    /// Gives the waiting callers the result of a load, and resumes the load's panic if it had one.
    fn publish(self, key: K, slot: Arc<Slot<V>>, loaded: thread::Result<Result<V>>) {
        let (result, panic) = match loaded {
            Ok(result) => (result, None),
            Err(panic) => {
                (Err(Error::HostPanic { message: "during a load".to_owned() }), Some(panic))
            }
        };
        if result.is_err() {
            self.0.lock().remove(&key);
        }
        slot.result.get_or_init(|| result);
        // Drop these references before waking the waiters, so that a woken task that drops the
        // value really frees it.
        let is_set = Arc::clone(&slot.is_set);
        drop((self, key, slot));
        is_set.notify_waiters();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}
