//! The counters of a memory pool.

/// How much memory of one kind a device has handed out, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The sizes of all live buffers.
    pub in_use: usize,
    /// The most that has been in use at once.
    pub peak: usize,
    /// The sizes of live buffers, rounded up, and of dropped ones that are kept for reuse.
    pub reserved: usize,
    /// The most that may be reserved.
    pub limit: usize,
}
