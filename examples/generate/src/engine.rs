//! Checking requests, and queueing them for the scheduler.

use std::sync::Arc;

use gpu_futures::{Device, Stream};
use tokenizers::Tokenizer;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;

use crate::checkpoint::{Checkpoint, Config};
use crate::model::{Model, PAGE};
use crate::pages::Pages;
use crate::scheduler::{Scheduler, Waiting};
use crate::sequence::Job;
pub use crate::sequence::{Finish, Options, Piece};

/// The most requests that wait for their turn. More are refused, so that clients back off.
pub const QUEUE: usize = 64;

#[derive(Debug)]
pub enum Refusal {
    Invalid(String),
    Busy,
    Stopped,
}

impl std::error::Error for Refusal {}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Invalid(cause) => f.write_str(cause),
            Self::Busy => write!(f, "{QUEUE} requests are waiting already; try again later"),
            Self::Stopped => f.write_str("the device has failed, and the server is stopping"),
        }
    }
}

/// A request that is under way. Dropping this cancels it, and frees its pages.
pub struct Generation {
    pub prompt_tokens: usize,
    pieces: mpsc::Receiver<Piece>,
    has_finished: bool,
}

impl Generation {
    pub async fn next(&mut self) -> Result<Option<Piece>, Refusal> {
        if self.has_finished {
            return Ok(None);
        }
        let piece = self.pieces.recv().await;
        self.has_finished = piece.as_ref().is_none_or(|piece| piece.finish.is_some());
        piece.ok_or(Refusal::Stopped).map(Some)
    }
}

pub struct Engine {
    pub name: String,
    pub stream: Stream,
    pub total_pages: usize,
    config: Config,
    tokenizer: Arc<Tokenizer>,
    pages: Pages,
    queue: mpsc::UnboundedSender<Waiting>,
    /// Bounds the queue.
    room: Arc<Semaphore>,
}

impl Engine {
    /// Loads the model. Returns the engine and the scheduler's task, which ends when the engine is
    /// dropped or the device faults.
    pub async fn start(
        device: Device,
        checkpoint: Checkpoint,
        total_pages: usize,
    ) -> anyhow::Result<(Self, JoinHandle<anyhow::Result<()>>)> {
        let stream = Stream::builder(&device).name("decode").build()?;
        let model = Model::load(stream.clone(), &checkpoint, total_pages).await?;
        let Checkpoint { name, config, tokenizer, .. } = checkpoint;
        let tokenizer = Arc::new(tokenizer);
        let pages = Pages::new(total_pages);
        let (queue, receiver) = mpsc::unbounded_channel();
        let room = Semaphore::new(QUEUE).into();
        let scheduler = Scheduler {
            model,
            tokenizer: Arc::clone(&tokenizer),
            end_token: config.eos_token_id,
            pages: pages.clone(),
            queue: receiver,
        };
        let engine = Self { name, stream, total_pages, config, tokenizer, pages, queue, room };
        Ok((engine, tokio::spawn(scheduler.run())))
    }

    pub fn free_pages(&self) -> usize {
        self.pages.free()
    }

    pub fn waiting(&self) -> usize {
        QUEUE - self.room.available_permits()
    }

    pub async fn tokenize(&self, text: String) -> Result<Vec<u32>, Refusal> {
        // Tokenizing a long text takes milliseconds, which is too long to block a tokio worker.
        let tokenizer = Arc::clone(&self.tokenizer);
        let encoded = tokio::task::spawn_blocking(move || tokenizer.encode_fast(text, false)).await;
        let encoded = encoded.map_err(Into::into).and_then(|encoded| encoded);
        let invalid = |error| Refusal::Invalid(format!("cannot tokenize the prompt: {error}"));
        Ok(encoded.map_err(invalid)?.get_ids().to_vec())
    }

    pub fn generate(&self, prompt: Vec<u32>, options: Options) -> Result<Generation, Refusal> {
        self.check(&prompt, &options).map_err(Refusal::Invalid)?;
        let permit = Arc::clone(&self.room).try_acquire_owned().map_err(|_| Refusal::Busy)?;
        let prompt_tokens = prompt.len();
        let (reply, pieces) = mpsc::channel(options.max_tokens);
        self.queue.send((Job { prompt, options, reply }, permit)).map_err(|_| Refusal::Stopped)?;
        Ok(Generation { prompt_tokens, pieces, has_finished: false })
    }

    fn check(&self, prompt: &[u32], options: &Options) -> Result<(), String> {
        let len = prompt.len();
        let Options { max_tokens, temperature, top_p, stop, .. } = options;
        let room = self.config.n_positions.min(self.total_pages * PAGE);
        Err(if prompt.is_empty() {
            "the prompt is empty".to_owned()
        } else if let Some(id) = prompt.iter().find(|&&id| id as usize >= self.config.vocab_size) {
            format!("the prompt has the token {id}, which is not in the model's vocabulary")
        } else if *max_tokens == 0 {
            "the number of new tokens must be at least 1".to_owned()
        } else if len.saturating_add(*max_tokens) > room {
            format!("{len} tokens of the prompt and {max_tokens} new ones are more than {room}")
        } else if !(0.0..=2.0).contains(temperature) {
            format!("the temperature is {temperature}, but must be from 0 to 2")
        } else if !(0.0..=1.0).contains(top_p) {
            format!("`top_p` is {top_p}, but must be from 0 to 1")
        } else if stop.len() > 4 || stop.iter().any(String::is_empty) {
            "`stop` takes up to 4 strings, none of them empty".to_owned()
        } else {
            return Ok(());
        })
    }
}
