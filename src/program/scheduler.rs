//! The ways in which a run can be queued.

/// How a run's launches reach the device. All give the same results, bit for bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheduler {
    /// One by one, on the current stream.
    #[default]
    Sequential,
    /// Independent branches run on up to four streams, which fork from the current one and join it
    /// again.
    Parallel,
    /// As one graph, which is captured at the first run and updated when the bindings change. It keeps
    /// no buffer alive.
    Replay,
}
