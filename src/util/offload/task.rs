//! Futures that run to their end on helper threads, whether or not anyone awaits them.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::pool::Pool;
use crate::error::catch_panic;

pub(super) struct Task {
    pool: &'static Pool,
    /// The slot is empty once the future has ended or panicked.
    future: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl Task {
    pub(super) fn spawn(pool: &'static Pool, future: BoxFuture<'static, ()>) {
        Arc::new(Self { pool, future: Mutex::new(Some(future)) }).wake();
    }

    fn poll(self: &Arc<Self>) {
        let waker = Waker::from(Arc::clone(self));
        let mut slot = self.future.lock();
        let Some(future) = &mut *slot else { return };
        let polled = catch_panic(|| future.as_mut().poll(&mut Context::from_waker(&waker)));
        if !polled.is_ok_and(|polled| polled.is_pending()) {
            *slot = None;
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.pool.spawn(move || self.poll());
    }
}
