//! Snapshots of what streams and devices have done.

use crate::completion::WorkStats;
use crate::device::Device;
use crate::device::stream_state::StreamState;
use crate::stream::Stream;
use crate::util::fork;

impl Stream {
    /// The counters of this stream. This queries the device, but neither waits for work nor queues
    /// any. Other libraries' work is not counted, and shows only by delaying this crate's later
    /// submissions.
    pub fn stats(&self) -> WorkStats {
        // In a forked child, a thread that no longer exists may hold the locks.
        if fork::is_child() { WorkStats::default() } else { stats(self.state()) }
    }
}

impl Device {
    /// The sum of the counters of all streams that this device has ever had. See [`Stream::stats`].
    pub fn stats(&self) -> WorkStats {
        if fork::is_child() {
            return WorkStats::default();
        }
        let state = &self.inner().state;
        StreamState::all(state).iter().for_each(|stream| stream.last().try_refresh());
        // Hold both locks, so that a stream which is being dropped is counted exactly once.
        let timelines = state.timelines.lock();
        let retired = state.retired.lock();
        timelines.iter().map(|(_, timeline)| timeline.stats()).fold(*retired, WorkStats::plus)
    }

    /// The counters of each of this device's streams, with the stream's `Display` text. A dropped
    /// stream is listed until its work has ended.
    pub fn stream_stats(&self) -> Vec<(String, WorkStats)> {
        let streams =
            if fork::is_child() { Vec::new() } else { StreamState::all(&self.inner().state) };
        streams.iter().map(|stream| (stream.title.to_string(), stats(stream))).collect()
    }
}

fn stats(stream: &StreamState) -> WorkStats {
    stream.last().try_refresh();
    stream.timeline.stats()
}
