//! What replaces `workers.rs` without the feature `parallel`: each job runs on its stream's thread.

#[derive(Default)]
pub(crate) struct Workers(());

impl Workers {
    /// Calls `f` with each piece of `chunk` elements of `out`, and the index of its first one.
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
