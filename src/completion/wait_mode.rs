//! The ways in which a task can wait.

/// How a task waits for a stream or an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitMode {
    /// Sleeps until just before the work is expected to end, then spins briefly. The crate learns
    /// how long each kernel, copy and graph takes, or you can give it an
    /// [estimate](crate::Completion::with_estimate).
    ///
    /// If the end is uncertain and the thread has nothing else to do, the task queries the device
    /// between sleeps of 20 to 80 µs, and yields after one or a few. Otherwise, and on systems other
    /// than Linux, this mode then behaves like [`Poll`](Self::Poll).
    #[default]
    Adaptive,
    /// Spins for the whole wait, yielding to other tasks in between. Costs a core.
    Spin,
    /// Sleeps while the reactor thread queries the device, less often as the wait gets longer. A
    /// poll never keeps its thread.
    Poll,
    /// Sleeps until the driver calls back. Uses the least CPU and has the highest latency. On CUDA,
    /// each callback idles the stream for about 50 µs.
    Callback,
}
