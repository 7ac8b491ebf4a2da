//! The device's side: a matrix, and a search of it for a batch of queries.

use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::{Buffer, Generator, Kernel, LaunchConfig, PinnedBuffer, Result, current_device};

pub const DIMENSIONS: usize = 64;
pub const ROWS: usize = 8192;

pub struct Index {
    /// `DIMENSIONS` by `ROWS`: each vector is a column.
    pub vectors: Buffer<f32>,
    nearest: Kernel,
    /// Whether to wait on a blocking thread, as services do without this crate, for comparison.
    blocking: bool,
}

/// Returns the position of the highest score. A tie goes to the first position.
pub fn best(scores: &[f32]) -> usize {
    (0..scores.len()).fold(0, |top, row| if scores[row] > scores[top] { row } else { top })
}

impl Index {
    pub async fn new(blocking: bool) -> Result<Self> {
        let device = current_device()?;
        ops::prepare_matmul(&device).await?;
        let nearest = Kernel::builder("nearest")
            .cuda(include_str!("nearest.cu"))
            .cpu(|scores: &[f32], rows: u32, found: &mut [u32]| {
                found
                    .iter_mut()
                    .zip(scores.chunks(rows as usize))
                    .for_each(|(found, scores)| *found = best(scores) as u32);
            })
            .load(&device)
            .await?;
        let mut vectors = Buffer::zeros(DIMENSIONS * ROWS)?;
        Generator::new(1).normal(&mut vectors, 0.0, 1.0)?;
        Ok(Self { vectors, nearest, blocking })
    }

    /// Returns, for each query, the row with the largest inner product. The search runs on the
    /// current stream, and its future may be dropped at any point.
    pub async fn search(&self, queries: &[f32]) -> Result<Vec<u32>> {
        let count = queries.len() / DIMENSIONS;
        let queries = Buffer::from_slice(queries).await?;
        let mut found = PinnedBuffer::zeros(count).await?;
        let mut scores = Buffer::zeros(count * ROWS)?;
        ops::matmul(
            &mut scores,
            &queries,
            &self.vectors,
            MatMulShape { rows: count, inner: DIMENSIONS, columns: ROWS },
        )?;
        let config = LaunchConfig::new([count as u32, 1, 1], [256, 1, 1]);
        // SAFETY: each of `count` blocks reads its own `ROWS` scores and writes one answer.
        let done = unsafe { self.nearest.launch(config, (&scores, ROWS as u32, &mut found)) }?;
        if self.blocking {
            super::baseline::wait(done).await?;
        }
        Ok(found.read().await?.to_vec())
    }
}
