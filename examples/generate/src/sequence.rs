//! One request while it runs: its tokens, and the text that they make.

use gpu_futures::Generator;
use rand::Rng;
use tokenizers::{DecodeStream, DecoderWrapper, ModelWrapper, NormalizerWrapper};
use tokenizers::{PostProcessorWrapper, PreTokenizerWrapper, Tokenizer};
use tokio::sync::mpsc;

use crate::model::{PAGE, Row, Sample, Step};
use crate::pages::Lease;

pub struct Options {
    pub max_tokens: usize,
    /// A temperature of 0 picks the likeliest token.
    pub temperature: f32,
    /// Only the likeliest tokens are sampled, as few as together have this probability.
    pub top_p: f32,
    pub seed: u64,
    /// The text ends before the first occurrence of any of these strings.
    pub stop: Vec<String>,
}

/// A new token and its text. Text that may be an incomplete character, or the start of a stop
/// string, is sent with a later token.
#[derive(Debug)]
pub struct Piece {
    pub id: u32,
    pub text: String,
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    Stop,
    Length,
}

pub struct Job {
    pub prompt: Vec<u32>,
    pub options: Options,
    /// The channel has room for every piece, so a slow client does not delay other requests.
    pub reply: mpsc::Sender<Piece>,
}

impl Job {
    pub fn pages(&self) -> usize {
        (self.prompt.len() + self.options.max_tokens).div_ceil(PAGE)
    }
}

type Decoder<'a> = DecodeStream<
    'a,
    ModelWrapper,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

pub struct Sequence<'a> {
    pub job: Job,
    lease: Lease,
    new: Vec<u32>,
    /// How many tokens are in the cache.
    cached: usize,
    /// Each sequence has its own generator, so that its samples do not depend on the rest of the
    /// batch.
    noise: Generator,
    decoder: Decoder<'a>,
    unsent: String,
}

impl<'a> Sequence<'a> {
    pub fn new(job: Job, lease: Lease, tokenizer: &'a Tokenizer) -> Self {
        let noise = Generator::new(job.options.seed);
        let decoder = tokenizer.decode_stream(true);
        Self { job, lease, new: Vec::new(), cached: 0, noise, decoder, unsent: String::new() }
    }

    /// Adds from 1 to `most` rows to `step`. Returns whether a sample was added too.
    pub fn add_to(&mut self, step: &mut Step, most: usize) -> bool {
        let table = step.tables.len() as u32;
        let tokens = self.job.prompt.iter().chain(&self.new);
        step.tables.extend(&self.lease.table);
        for &token in tokens.skip(self.cached).take(most) {
            step.rows.push(Row { token, position: self.cached as u32, table });
            self.cached += 1;
        }
        let is_caught_up = self.cached == self.job.prompt.len() + self.new.len();
        if is_caught_up {
            let row = step.rows.len() as u32 - 1;
            let Options { temperature, top_p, .. } = self.job.options;
            let noise = self.noise.next_u64();
            step.samples.push(Sample { row, temperature, noise, top_p, unused: 0 });
        }
        is_caught_up
    }

    /// Sends the next token. Returns whether the sequence goes on.
    pub fn advance(&mut self, id: u32, is_end: bool) -> bool {
        self.new.push(id);
        self.unsent.extend(self.decoder.step(id).ok().flatten());
        let Options { stop, max_tokens, .. } = &self.job.options;
        let unsent = &mut self.unsent;
        let may_stop = |&at: &usize| stop.iter().any(|stop| stop.starts_with(&unsent[at..]));
        let (end, finish) = match stop.iter().filter_map(|stop| unsent.find(stop)).min() {
            Some(at) => (Some(at), Some(Finish::Stop)),
            None if is_end => (None, Some(Finish::Stop)),
            None if self.new.len() == *max_tokens => (None, Some(Finish::Length)),
            None => (unsent.char_indices().map(|(at, _)| at).find(may_stop), None),
        };
        let text = unsent.drain(..end.unwrap_or(unsent.len())).collect();
        self.job.reply.try_send(Piece { id, text, finish }).is_ok() && finish.is_none()
    }
}
