//! Waiting for room in a stream's queue.

use std::sync::atomic::Ordering::Acquire;

use super::Stream;
use crate::completion::WaitMode;
use crate::device::repeats::MARK_EVERY;
use crate::error::{Error, Result};
use crate::submit;

/// No device is asked for more entries than this, so that a program which is tested on one device
/// runs on the others.
const MOST_ENTRIES: usize = 1000;

impl Stream {
    /// Waits until the queue has room for a few hundred more submissions.
    ///
    /// A plain submission to a full CUDA queue blocks its thread, and a CPU queue grows without
    /// bound. A producer that may outrun the device awaits this between batches, or
    /// [`ready_for`](Self::ready_for) if it knows their size.
    ///
    /// # Cancel safety
    ///
    /// This reserves nothing, so dropping the future has no effect.
    pub async fn ready(&self) -> Result<()> {
        let state = self.state();
        let limit = state.backlog_limit();
        loop {
            state.device.check()?;
            let last = state.submitted.load(Acquire);
            if last.saturating_sub(state.timeline.passed()) < limit {
                return Ok(());
            }
            // Wait for extra room, so that one wake-up lets a whole batch be queued. If possible,
            // pick a place that is sure to have a mark of its own.
            let place = (last - limit * 3 / 4) / MARK_EVERY * MARK_EVERY;
            state.wait_for_room(place.max(last - limit + 1)).await?;
        }
    }

    /// Waits until `launches` more kernels, fills or copies can be queued without blocking.
    ///
    /// A CUDA queue holds about a thousand entries. So a longer forward pass awaits this before each
    /// layer, or is captured as a [`Graph`](crate::Graph), which is one launch.
    ///
    /// Some calls take several entries, and must be counted that often. A launch takes one more if its
    /// kernel calls `printf`, and one more for each other stream that it must wait for. A fill with a
    /// structure takes one for each doubling up to its length.
    ///
    /// The launches may be another library's, on a stream that it shares with this crate. The crate cannot
    /// see such launches, so the next call counts all `launches` as queued.
    ///
    /// ```
    /// # use gpu_futures::{Buffer, Result, current_stream};
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// let (stream, mut x) = (current_stream()?, Buffer::zeros(8)?);
    /// for layer in 0..30 {
    ///     stream.ready_for(50).await?;
    ///     (0..50).try_for_each(|_| x.fill(layer).map(drop))?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for more than 1,000 launches, or more than 500 in [`WaitMode::Callback`], since
    /// no queue has that much room. Also the stream's fault, if the call has to wait.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect. The room is not reserved, so tasks that share a stream must
    /// take turns from this call until their last launch.
    pub async fn ready_for(&self, launches: usize) -> Result<()> {
        let state = self.state();
        let per_launch = 1 + usize::from(self.wait_mode() == WaitMode::Callback);
        let most = state.depth().min(MOST_ENTRIES) / per_launch;
        if launches > most {
            let reason = format!(
                "{launches} do not fit the queue of {self}, which has room for {most}; \
                 wait for each part of them separately"
            );
            return Err(Error::invalid("number of launches", reason));
        }
        loop {
            state.device.check()?;
            if !state.ends_at_last_mark() && state.entries.has_promise() {
                state.entries.settle_promise(submit::end(state)?.number, state.timeline.passed());
            }
            let passed = state.timeline.passed();
            let (extra, oldest) = state.entries.pending(passed);
            let place = match (state.depth() - launches * per_launch).checked_sub(extra) {
                // A pending submission may have one entry more than a launch, for a wait or a flush.
                Some(spare) => {
                    state.submitted.load(Acquire).saturating_sub((spare / (per_launch + 1)) as u64)
                }
                None => oldest,
            };
            if place <= passed {
                break;
            }
            state.wait_for_room(place).await?;
        }
        if !state.ends_at_last_mark() {
            state.entries.promise(launches);
        }
        Ok(())
    }
}
