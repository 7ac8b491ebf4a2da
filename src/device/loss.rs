//! Waiting for the loss of a device.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Device;
use super::state::DeviceState;
use super::stream_state::StreamState;
use crate::error::Error;
use crate::util::suspension::watched;
use crate::util::threads::{self, Stack};

/// How often a device is checked while a task awaits its loss.
const INTERVAL: Duration = Duration::from_millis(100);

impl Device {
    /// Waits until the device is lost, and returns the [`Error::DeviceLost`] that all its work now gives.
    ///
    /// A lost GPU stays lost until the process ends. So a server awaits this to fail its health check,
    /// or to shut down. A fault that fails only one stream does not end the wait.
    ///
    /// While the future is pending, a helper thread checks the device every 100 ms. So a loss is noticed
    /// even if nobody awaits the work that caused it, or if that was another library's.
    ///
    /// ```no_run
    /// # async fn f(device: gpu_futures::Device, serve: impl Future<Output = ()>) {
    /// tokio::select! {
    ///     () = serve => {}
    ///     error = device.lost() => eprintln!("stopping: {error}"),
    /// }
    /// # }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future ends the wait and the checks.
    pub fn lost(&self) -> impl Future<Output = Error> + use<> {
        let device = self.clone();
        async move {
            let state = &device.inner().state;
            loop {
                // This future gets every notification from now on, even before its first poll.
                let loss = state.on_loss.notified();
                if let Err(error) = state.check() {
                    return error;
                }
                let _watcher = watch(state);
                watched(loss).await;
            }
        }
    }
}

/// Returns a handle that keeps a thread checking the device.
fn watch(state: &Arc<DeviceState>) -> Option<Arc<()>> {
    let mut watchers = state.watchers.lock();
    if let Some(watcher) = watchers.upgrade() {
        return Some(watcher);
    }
    let watcher = Arc::new(());
    let (device, wanted) = (Arc::downgrade(state), Arc::downgrade(&watcher));
    if let Err(error) =
        threads::start("gpu-watcher", Stack::Ordinary, move || check_while(&wanted, &device))
    {
        drop(watchers);
        tracing::warn!(%error, "cannot start a thread, so only awaited work will notice a lost device");
        return None;
    }
    *watchers = Arc::downgrade(&watcher);
    Some(watcher)
}

/// Checks the device at least once, so that a health check which only polls is told of a loss too.
fn check_while(wanted: &Weak<()>, device: &Weak<DeviceState>) {
    while let Some(device) = device.upgrade().filter(|device| device.check().is_ok()) {
        // The errors are ignored, since each call notes a loss by itself.
        let _ = device.note(device.backend.check());
        StreamState::all(&device).iter().for_each(|stream| _ = stream.last().query());
        drop(device);
        std::thread::sleep(INTERVAL);
        if wanted.strong_count() == 0 {
            return;
        }
    }
}
