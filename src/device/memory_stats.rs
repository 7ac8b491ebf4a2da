//! The counters of a memory pool.

/// How much memory of one kind a device has handed out, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The total size of all live buffers. For pinned memory, this includes copies in flight, and dropped
    /// buffers that work still uses.
    pub in_use: usize,
    /// The highest value that `in_use` has had.
    pub peak: usize,
    /// The total size of live buffers after rounding up, and of dropped buffers whose memory is
    /// kept for reuse.
    pub reserved: usize,
    /// The limit on `reserved`.
    pub limit: usize,
}
