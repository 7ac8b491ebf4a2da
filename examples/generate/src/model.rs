//! GPT-2's forward pass, captured as one graph for each size of step.
//!
//! A step is a list of rows, and each row is one token of some sequence. A row attends to the KV
//! cache, which already holds the step's own rows, so prompts and single new tokens go through the
//! same graph.

use anyhow::{Result, ensure};
use gpu_futures::ops::{self, MatMulOptions, MatMulShape};
use gpu_futures::{Arguments, Buffer, Graph, GraphPool, LaunchConfig, Module, Parameter};
use gpu_futures::{PinnedBuffer, Stream};

use crate::checkpoint::{Checkpoint, Config};
pub use crate::kernels::{PAGE, Row, Sample};
use crate::weights::{Affine, Weights};

/// The most rows in a step, and the most sequences.
pub const ROWS: usize = 64;
pub const SEQUENCES: usize = 16;

#[derive(Default)]
pub struct Step {
    pub rows: Vec<Row>,
    /// The pages of each sequence, one after another.
    pub tables: Vec<u32>,
    pub samples: Vec<Sample>,
}

pub struct Model {
    config: Config,
    pages: usize,
    stream: Stream,
    /// One graph each for 1, 2, 4 and so on up to `ROWS` rows. The graphs own the weights and the
    /// cache.
    graphs: Vec<Graph>,
    io: Io,
}

/// What changes from one launch of a graph to the next.
struct Io {
    live: Parameter<u32>,
    rows: PinnedBuffer<Row>,
    tables: PinnedBuffer<u32>,
    samples: PinnedBuffer<Sample>,
    tokens: PinnedBuffer<u32>,
    logits: Buffer<f32>,
}

impl Model {
    /// Loads the model on `stream`, with a KV cache of `pages` pages.
    pub async fn load(stream: Stream, checkpoint: &Checkpoint, pages: usize) -> Result<Self> {
        let _guard = stream.enter();
        let config = checkpoint.config.clone();
        ops::prepare_matmul(stream.device()).await?;
        let module = crate::kernels::module().load(stream.device()).await?;
        let net = Network { weights: Weights::load(checkpoint).await?, module, config: &config };
        let cache = |_| Buffer::zeros(pages.saturating_mul(PAGE * 2 * config.n_embd));
        let mut caches = (0..config.n_layer).map(cache).collect::<Result<Vec<_>, _>>()?;
        let mut io = Io {
            live: Parameter::new(0),
            rows: PinnedBuffer::zeros(ROWS).await?,
            tables: PinnedBuffer::zeros(SEQUENCES * config.n_positions.div_ceil(PAGE)).await?,
            samples: PinnedBuffer::zeros(SEQUENCES).await?,
            tokens: PinnedBuffer::zeros(SEQUENCES).await?,
            logits: Buffer::zeros(SEQUENCES * config.vocab_size)?,
        };
        let pool = GraphPool::new(stream.device());
        let capture =
            |log: u32| pool.capture(&stream, || net.forward(1 << log, &mut io, &mut caches));
        let graphs = (0..=ROWS.ilog2()).map(capture).collect::<Result<_, _>>()?;
        Ok(Self { config, pages, stream, graphs, io })
    }

    /// Returns a token for each of the step's samples.
    pub async fn run(&mut self, step: &Step) -> Result<Vec<u32>> {
        self.check(step)?;
        let _guard = self.stream.enter();
        let io = &mut self.io;
        pad(&mut io.rows.write().await?, &step.rows);
        pad(&mut io.tables.write().await?, &step.tables);
        pad(&mut io.samples.write().await?, &step.samples);
        let graph = &self.graphs[step.rows.len().next_power_of_two().ilog2() as usize];
        graph.set(&io.live, step.rows.len() as u32)?;
        graph.launch()?;
        Ok(io.tokens.read().await?[..step.samples.len()].to_vec())
    }

    /// The logits of the last step's sample at `index`.
    pub async fn logits(&self, index: usize) -> Result<Vec<f32>> {
        let _guard = self.stream.enter();
        let len = self.config.vocab_size;
        Ok(self.io.logits.view(index * len..(index + 1) * len)?.to_vec().await?)
    }

    /// Validates a step's indices, because the kernels use them without bounds checks.
    fn check(&self, Step { rows, tables, samples }: &Step) -> Result<()> {
        let is_sound = |&Row { token, position, table }: &Row| {
            (token as usize) < self.config.vocab_size
                && (position as usize) < self.config.n_positions
                && table as usize + position as usize / PAGE < tables.len()
        };
        ensure!(rows.len() <= ROWS && rows.iter().all(is_sound), "a step has a row out of range");
        let are_pages = tables.iter().all(|&page| (page as usize) < self.pages);
        ensure!(
            tables.len() <= self.io.tables.len() && are_pages,
            "a step has a page out of range"
        );
        let are_rows = samples.iter().all(|sample| (sample.row as usize) < rows.len());
        ensure!(
            samples.len() <= SEQUENCES.min(rows.len()) && are_rows,
            "a step has a sample out of range"
        );
        Ok(())
    }
}

fn pad<T: Copy + Default>(to: &mut [T], from: &[T]) {
    let (start, rest) = to.split_at_mut(from.len());
    start.copy_from_slice(from);
    rest.fill(T::default());
}

struct Network<'a> {
    config: &'a Config,
    module: Module,
    weights: Weights,
}

type Queued<T = ()> = gpu_futures::Result<T>;

impl Network<'_> {
    /// Queues a step of `n` rows. Its buffers are temporaries, so the graphs share their memory.
    fn forward(&self, n: usize, io: &mut Io, caches: &mut [Buffer<f32>]) -> Queued {
        let Config { n_embd, n_head, n_positions, vocab_size, .. } = *self.config;
        let width = n_embd as u32;
        let size = (n_embd / n_head) as u32;
        let weights = &self.weights;
        let rows = upload(&io.rows)?;
        let tables = upload(&io.tables)?;
        let samples = upload(&io.samples)?;
        let mut x = scratch(n * n_embd)?;
        self.launch(
            "embed",
            blocks(n),
            (&mut x, &rows, &weights.tokens, &weights.positions, width),
        )?;

        let heads = LaunchConfig::new([n as u32, n_head as u32, 1], [128, 1, 1]);
        let heads = heads.shared_bytes(4 * n_positions as u32);
        for (layer, cache) in weights.layers.iter().zip(caches) {
            let qkv = self.linear(&self.norm(&x, &layer.attention_norm)?, &layer.qkv, false)?;
            self.launch("store", blocks(n), (&mut *cache, &qkv, &rows, &tables, &io.live, width))?;
            let mut mixed = scratch::<f32>(x.len())?;
            let args = (&mut mixed, &qkv, &*cache, &rows, &tables, &io.live, width, size);
            self.launch("attend", heads, args)?;
            self.linear_into(&mut x, 1.0, &mixed, &layer.attention_out, false)?;
            let hidden = self.linear(&self.norm(&x, &layer.mlp_norm)?, &layer.mlp_in, true)?;
            self.linear_into(&mut x, 1.0, &hidden, &layer.mlp_out, false)?;
        }

        let n = n.min(SEQUENCES);
        let head = weights.head.as_ref().unwrap_or(&weights.tokens);
        let mut last = scratch(n * n_embd)?;
        let mut tokens = Buffer::<u32>::zeros(SEQUENCES)?;
        self.launch("gather", blocks(n), (&mut last, &x, &samples, width))?;
        let last = self.norm(&last, &weights.last_norm)?;
        let shape = MatMulShape { rows: n, inner: n_embd, columns: vocab_size };
        ops::matmul_with(
            &mut io.logits,
            &last,
            head,
            shape,
            MatMulOptions::new().transpose_right(),
        )?;
        self.launch("pick", blocks(n), (&mut tokens, &io.logits, &samples, vocab_size as u32))?;
        io.tokens.copy_from(&tokens).map(drop)
    }

    fn norm(&self, x: &Buffer<f32>, Affine { weight, bias }: &Affine) -> Queued<Buffer<f32>> {
        let mut out = scratch(x.len())?;
        let epsilon = self.config.layer_norm_epsilon;
        let args = (&mut out, x, weight, bias, bias.len() as u32, epsilon);
        self.launch("layer_norm", blocks(x.len() / bias.len()), args).map(|()| out)
    }

    fn linear(&self, x: &Buffer<f32>, layer: &Affine, gelu: bool) -> Queued<Buffer<f32>> {
        let mut out = scratch(x.len() / self.config.n_embd * layer.bias.len())?;
        self.linear_into(&mut out, 0.0, x, layer, gelu).map(|()| out)
    }

    /// `out = beta × out + x × weight + bias`.
    fn linear_into(
        &self,
        out: &mut Buffer<f32>,
        beta: f64,
        x: &Buffer<f32>,
        Affine { weight, bias }: &Affine,
        gelu: bool,
    ) -> Queued {
        let rows = out.len() / bias.len();
        let columns = bias.len();
        let shape = MatMulShape { rows, inner: x.len() / rows, columns };
        ops::matmul_with(out, x, weight, shape, MatMulOptions::new().beta(beta))?;
        self.launch("add_bias", blocks(rows), (out, bias, columns as u32, gelu))
    }

    fn launch<'a>(&self, name: &str, config: LaunchConfig, args: impl Arguments<'a>) -> Queued {
        // SAFETY: this file passes each kernel buffers that are sized for its rows, the weights
        // have the shapes in the configuration, and `Model::check` validates every index that a
        // launch reads.
        unsafe { self.module.kernel(name)?.launch(config, args) }.map(drop)
    }
}

fn blocks(rows: usize) -> LaunchConfig {
    LaunchConfig::new([rows as u32, 1, 1], [256, 1, 1])
}

fn scratch<T: gpu_futures::Element>(len: usize) -> Queued<Buffer<T>> {
    // SAFETY: in this file, the first use of each such buffer writes all of it.
    unsafe { Buffer::uninit(len) }
}

fn upload<T: gpu_futures::Element>(from: &PinnedBuffer<T>) -> Queued<Buffer<T>> {
    let mut to = scratch(from.len())?;
    to.copy_from(from).map(|_| to)
}
