//! Spawning tasks that start with the caller's current device and streams.

use tokio::task::JoinHandle;

use super::choice::Choice;
use super::lookup;
use super::scope::{Scoped, inherit};

/// Like [`tokio::spawn`], but the task starts with a copy of the caller's current device and
/// streams rather than with the defaults.
///
/// # Panics
///
/// Outside a tokio runtime.
#[track_caller]
pub fn spawn<F>(future: F) -> JoinHandle<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    tokio::spawn(Scoped { future: Some(future), context: inherit(Choice::Nothing) })
}

/// Like [`tokio::task::spawn_blocking`], but `f` runs with a copy of the caller's current device
/// and streams.
///
/// # Panics
///
/// Outside a tokio runtime.
#[track_caller]
pub fn spawn_blocking<R: Send + 'static>(f: impl FnOnce() -> R + Send + 'static) -> JoinHandle<R> {
    let context = inherit(Choice::Nothing);
    tokio::task::spawn_blocking(move || lookup::install(&context, f))
}
