//! Capturing one piece of work, on a private stream.

use super::handles::{CAPTURE_INVALIDATED, Graph};
use crate::backend::gpu::blas::Workspace;
use crate::backend::gpu::streams::refuse_capturing;
use crate::backend::gpu::vendor::Vendor;
use crate::backend::gpu::{Gpu, work};
use crate::backend::{Priority, Work};
use crate::error::{Error, Result};

/// How many times a capture is tried when other threads keep invalidating it. After that, the crate
/// does without a driver graph.
const ATTEMPTS: usize = 3;

/// Captures `work` into a graph. Returns [`Error::Unsupported`] if every attempt is invalidated.
/// The context must be entered.
pub(super) fn graph(gpu: &Gpu, workspace: &Workspace, work: &Work<'_>) -> Result<Graph> {
    for _ in 0..ATTEMPTS {
        let stream = gpu.streams.take(Priority::Normal)?;
        // SAFETY: the stream is live, and not shared.
        let ended = unsafe { Graph::begin_capture(stream.0) }.and_then(|()| {
            // SAFETY: the stream is capturing, so the work is only recorded.
            let captured = unsafe { work::submit_unflushed(gpu, stream.0, workspace, work) };
            // SAFETY: the stream is live.
            match unsafe { Graph::end_capture(gpu.context, stream.0) } {
                Err(error) if error.code() == Some(CAPTURE_INVALIDATED) => Ok(None),
                graph => captured.and(graph).map(Some),
            }
        });
        // A stream that is still capturing is not returned to the pool, because it would record its
        // next owner's work instead of running it.
        // SAFETY: pooled streams are never destroyed.
        let is_over = || unsafe { refuse_capturing(Vendor::Nvidia, stream.0) }.is_ok();
        if matches!(ended, Ok(Some(_))) || is_over() {
            gpu.streams.put(stream, Priority::Normal, None);
        }
        if let Some(graph) = ended? {
            return Ok(graph);
        }
    }
    Err(Error::unsupported("a capture while other threads synchronize the context"))
}
