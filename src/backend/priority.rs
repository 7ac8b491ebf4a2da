//! The priorities of streams.

/// How a device ranks a stream's work against that of its other streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// The lowest priority, which the default stream has too.
    #[default]
    Normal,
    /// The highest priority. It is only a hint, and the CPU device ignores it.
    High,
}
