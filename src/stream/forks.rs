//! The extra streams on which parts of one stream's work run concurrently.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Created, Handle, Stream};
use crate::error::Result;
use crate::{capture, submit};

/// Streams that have forked from a root stream. Dropping this value makes the root wait for the
/// forks, so that a wait for the root covers their work even if the caller failed or was cancelled.
pub(crate) struct Forks<'a> {
    root: &'a Stream,
    streams: SmallVec<[Stream; 3]>,
}

impl Stream {
    /// Returns `count` streams whose work waits for the work queued on this stream so far.
    ///
    /// Each stream keeps its own forks for reuse, so that its pending work and its faults affect no
    /// other stream.
    pub(crate) fn fork(&self, count: usize) -> Result<Forks<'_>> {
        let mut forks = Forks { root: self, streams: SmallVec::new() };
        if count > 0 {
            // A capture cannot wait for real work, so the forks start from the recorded end.
            capture::add_stream(self.state())?;
            let start = submit::end(self.state())?;
            for index in 0..count {
                let fork = self.fork_at(index)?;
                fork.wait_place(&start)?;
                forks.streams.push(fork);
            }
        }
        Ok(forks)
    }

    /// Returns this stream's fork at `index`, and creates it if needed.
    fn fork_at(&self, index: usize) -> Result<Stream> {
        loop {
            let known = self.state().forks.lock().get(index).cloned();
            if let Some(state) = known {
                let device = self.device().clone();
                let created = Created { device, state, lease: None, is_fork: true };
                return Ok(Self(Handle::Created(Arc::new(created))));
            }
            // Creating a stream may call the driver, so the lock is not held meanwhile.
            let builder = Self::builder(self.device());
            let fork = builder.priority(self.priority()).wait_mode(self.wait_mode()).build()?;
            self.state().forks.lock().push(Arc::clone(fork.state()));
        }
    }
}

impl Forks<'_> {
    /// The root, and then each fork.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Stream> {
        std::iter::once(self.root).chain(&self.streams)
    }

    /// The stream of a branch. Branch 0 is the root, and so is any branch that has no fork.
    pub(crate) fn branch(&self, branch: usize) -> &Stream {
        self.all().nth(branch).unwrap_or(self.root)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.streams.is_empty()
    }

    /// Makes the root wait for the forks, and removes the forks from this value.
    pub(crate) fn join(&mut self) -> Result<()> {
        // One failed wait must not leave the other forks unjoined.
        let mut joined = Ok(());
        for fork in self.streams.drain(..) {
            joined = joined.and(self.root.wait_stream(&fork));
        }
        joined
    }
}

impl Drop for Forks<'_> {
    fn drop(&mut self) {
        // A wait fails only if the device is lost or a driver call fails, and a destructor cannot
        // report that.
        let _ = self.join();
    }
}
