//! Runs the model on a GPU, and awaits it.

use anyhow::{Error, Result, bail};
use candle_core::Storage;
use gpu_futures::{OwnedPinnedRef, PinnedBuffer, Stream, cuda};
use tokenizers::Encoding;
use tokio::sync::Mutex;

use crate::model::{DIMENSIONS, Model};

/// A forward pass queues fewer kernels and copies than this.
const LAUNCHES: usize = 1000;

pub struct Embedder {
    pub model: Model,
    /// This is candle's stream.
    pub stream: Stream,
    /// Requests take turns to queue their work, so that none takes the room that another awaited.
    turn: Mutex<()>,
}

impl Embedder {
    pub async fn new(ordinal: usize) -> Result<Self> {
        // candle's default stream is a different stream on each thread, and a task changes threads.
        let device = candle_core::Device::new_cuda_with_stream(ordinal)?;
        let stream = cuda::adopt_stream(&device.as_cuda_device()?.cuda_stream())?;
        let this = Self { model: Model::load(device).await?, stream, turn: Mutex::new(()) };
        // candle loads each kernel at its first use, which blocks, so that must precede the requests.
        let texts = this.model.tokenizer.encode_batch(vec!["warm", "up the model"], true);
        this.embed(&texts.map_err(Error::msg)?).await?;
        Ok(this)
    }

    /// Returns the texts' vectors, one after another. The future can be dropped at any time.
    pub async fn embed(&self, texts: &[Encoding]) -> Result<OwnedPinnedRef<f32>> {
        let mut host = self.stream.scope(PinnedBuffer::zeros(texts.len() * DIMENSIONS)).await?;
        {
            let _turn = self.turn.lock().await;
            self.stream.ready_for(LAUNCHES).await?;
            let vectors = self.model.forward(texts)?;
            // A tensor that an operation has just made fills the whole of its storage.
            let Storage::Cuda(storage) = &*vectors.storage_and_layout().0 else { bail!("no GPU") };
            let slice = storage.as_cuda_slice::<f32>()?;
            self.stream.in_scope(|| cuda::copy_from_slice(&mut host, slice))?;
        }
        Ok(host.read_owned().await?)
    }
}
