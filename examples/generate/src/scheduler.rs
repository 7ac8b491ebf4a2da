//! Continuous batching: requests join and leave between any two steps.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use tokenizers::Tokenizer;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::model::{Model, ROWS, SEQUENCES, Step};
use crate::pages::Pages;
use crate::sequence::{Job, Sequence};

/// A job, with the permit that counts it against the queue's limit.
pub type Waiting = (Job, OwnedSemaphorePermit);

pub struct Scheduler {
    pub model: Model,
    pub tokenizer: Arc<Tokenizer>,
    pub end_token: Option<u32>,
    pub pages: Pages,
    pub queue: mpsc::UnboundedReceiver<Waiting>,
}

impl Scheduler {
    /// Runs until the queue's senders are gone, or the device fails.
    pub async fn run(mut self) -> Result<()> {
        let mut running = Vec::<Sequence<'_>>::new();
        let mut waiting = VecDeque::new();
        loop {
            waiting.extend(std::iter::from_fn(|| self.queue.try_recv().ok()));
            waiting.retain(|(job, _)| !job.reply.is_closed());
            running.retain(|sequence| !sequence.job.reply.is_closed());
            // A job takes all of its pages when it starts, so a running job never waits for a page.
            while running.len() < SEQUENCES
                && let Some(lease) =
                    waiting.front().and_then(|(job, _)| self.pages.take(job.pages()))
                && let Some((job, _)) = waiting.pop_front()
            {
                running.push(Sequence::new(job, lease, &self.tokenizer));
            }
            if running.is_empty() {
                let Some(next) = self.queue.recv().await else { return Ok(()) };
                waiting.push_back(next);
                continue;
            }

            // Each sequence gets one row, and the earliest prompts get the remaining rows.
            let mut step = Step::default();
            let mut samples = Vec::new();
            for (later, sequence) in (0..running.len()).rev().zip(&mut running) {
                let most = ROWS - step.rows.len() - later;
                samples.push(sequence.add_to(&mut step, most));
            }
            let mut tokens = self.model.run(&step).await?.into_iter();
            let mut tokens = samples.into_iter().map(|has_one| has_one.then(|| tokens.next())?);
            running.retain_mut(|sequence| match tokens.next().flatten() {
                Some(id) => sequence.advance(id, Some(id) == self.end_token),
                None => true,
            });
        }
    }
}
