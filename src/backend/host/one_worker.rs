//! The replacement for `workers.rs` when the `parallel` feature is off. Each job runs on its
//! stream's thread.

#[derive(Default)]
pub(crate) struct Workers(());

impl Workers {
    /// Splits `out` into pieces of `chunk` elements, and calls `f` with the start index of each
    /// piece and the piece itself.
    pub(crate) fn for_chunks<T>(&self, out: &mut [T], chunk: usize, f: impl Fn(usize, &mut [T])) {
        for (index, piece) in out.chunks_mut(chunk).enumerate() {
            f(index * chunk, piece);
        }
    }

    pub(crate) fn for_chunks_costing<T>(
        &self,
        _bytes: usize,
        out: &mut [T],
        chunk: usize,
        f: impl Fn(usize, &mut [T]),
    ) {
        self.for_chunks(out, chunk, f);
    }
}
