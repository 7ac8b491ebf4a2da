//! The ways in which a run can be queued.

/// How a run's launches reach the device. All schedulers give the same results, bit for bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheduler {
    /// The launches are queued one by one on the current stream.
    #[default]
    Sequential,
    /// Independent branches run on up to four streams, which fork from the current stream and join
    /// it again.
    Parallel,
    /// The launches are queued as one graph, which is captured at the first run and updated when
    /// the bindings change. The graph keeps no buffer alive.
    Replay,
}
