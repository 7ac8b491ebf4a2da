//! Continuous batching: requests join and leave between any two steps.

use std::sync::Arc;

use anyhow::Result;
use tokenizers::Tokenizer;
use tokio::sync::mpsc;

use crate::model::{Model, ROWS, SEQUENCES, Step};
use crate::pages::Pages;
use crate::sequence::{Job, Sequence};

pub struct Scheduler {
    pub model: Model,
    pub tokenizer: Arc<Tokenizer>,
    pub end_token: Option<u32>,
    pub pages: Pages,
    pub queue: mpsc::Receiver<Job>,
}

impl Scheduler {
    /// Runs until the queue's senders are gone, or the device fails.
    pub async fn run(mut self) -> Result<()> {
        // The first job in the queue, while it waits for pages.
        let (mut running, mut next) = (Vec::<Sequence<'_>>::new(), None);
        loop {
            running.retain(|sequence| !sequence.job.reply.is_closed());
            while running.len() < SEQUENCES {
                let job = match next.take().or_else(|| self.queue.try_recv().ok()) {
                    None if running.is_empty() => self.queue.recv().await,
                    job => job,
                };
                let Some(job) = job else { break };
                if job.reply.is_closed() {
                    continue;
                }
                // A job takes all of its pages now, so none that has begun ever waits for one.
                let Some(lease) = self.pages.take(job.pages()) else {
                    next = Some(job);
                    break;
                };
                running.push(Sequence::new(job, lease, &self.tokenizer));
            }
            if running.is_empty() {
                return Ok(());
            }

            // Each sequence gets a row, and the earliest prompts get the rest.
            let (mut step, mut samples) = (Step::default(), Vec::new());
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
