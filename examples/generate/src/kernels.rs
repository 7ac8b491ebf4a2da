//! The module of `kernels.cu`, with a body for the CPU device beside each kernel.

use bytemuck::{Pod, Zeroable};
use gpu_futures::{Module, ModuleBuilder, PlainData};

/// The positions in one page of the KV cache.
pub const PAGE: usize = 16;

/// One token of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    /// The index in the step's page tables at which the pages of this row's sequence start.
    pub table: u32,
}

/// Asks for the token that follows a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    pub row: u32,
    /// A temperature of 0 picks the likeliest token.
    pub temperature: f32,
    pub noise: u64,
    /// Only the likeliest tokens are sampled, as few as together have this probability.
    pub top_p: f32,
    /// This takes the place of the padding at the end of the CUDA structure.
    pub unused: u32,
}

impl PlainData for Row {}
impl PlainData for Sample {}

pub fn module() -> ModuleBuilder {
    Module::builder()
        .cuda(include_str!("kernels.cu"))
        .cpu("embed", embed)
        .cpu("layer_norm", layer_norm)
        .cpu("add_bias", add_bias)
        .cpu("store", store)
        .cpu("attend", attend)
        .cpu("gather", gather)
        .cpu("pick", pick)
}

fn nth(matrix: &[f32], row: u32, width: u32) -> &[f32] {
    &matrix[row as usize * width as usize..][..width as usize]
}

fn slot(tables: &[u32], row: &Row, position: usize, width: usize) -> usize {
    (tables[row.table as usize + position / PAGE] as usize * PAGE + position % PAGE) * 2 * width
}

fn embed(x: &mut [f32], rows: &[Row], tokens: &[f32], positions: &[f32], width: u32) {
    for (x, row) in x.chunks_mut(width as usize).zip(rows) {
        let parts = nth(tokens, row.token, width).iter().zip(nth(positions, row.position, width));
        x.iter_mut().zip(parts).for_each(|(x, (token, position))| *x = token + position);
    }
}

fn layer_norm(out: &mut [f32], x: &[f32], weight: &[f32], bias: &[f32], width: u32, epsilon: f32) {
    for (out, x) in out.chunks_mut(width as usize).zip(x.chunks(width as usize)) {
        let mean = x.iter().sum::<f32>() / width as f32;
        let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / width as f32;
        let scale = (variance + epsilon).sqrt().recip();
        (0..out.len()).for_each(|i| out[i] = (x[i] - mean) * scale * weight[i] + bias[i]);
    }
}

fn add_bias(x: &mut [f32], bias: &[f32], width: u32, gelu: bool) {
    for (x, bias) in x.chunks_mut(width as usize).flat_map(|row| row.iter_mut().zip(bias)) {
        let v = *x + bias;
        *x = if gelu { v / (1.0 + (-1.595_769 * (v + 0.044715 * v * v * v)).exp()) } else { v };
    }
}

fn store(cache: &mut [f32], qkv: &[f32], rows: &[Row], tables: &[u32], live: u32, width: u32) {
    let width = width as usize;
    for (qkv, row) in qkv.chunks(3 * width).zip(&rows[..live as usize]) {
        let start = slot(tables, row, row.position as usize, width);
        cache[start..][..2 * width].copy_from_slice(&qkv[width..]);
    }
}

#[allow(clippy::too_many_arguments, reason = "they are the kernel's")]
fn attend(
    out: &mut [f32],
    qkv: &[f32],
    cache: &[f32],
    rows: &[Row],
    tables: &[u32],
    live: u32,
    width: u32,
    size: u32,
) {
    let width = width as usize;
    let size = size as usize;
    out.fill(0.0);
    for (index, out) in out[..live as usize * width].chunks_mut(size).enumerate() {
        let at = index * size / width;
        let head = index * size % width;
        let row = &rows[at];
        let query = &qkv[3 * at * width + head..][..size];
        let slots = (0..=row.position as usize).map(|it| &cache[slot(tables, row, it, width)..]);
        let dot = |slot: &[f32]| query.iter().zip(&slot[head..]).map(|(q, k)| q * k).sum::<f32>();
        let mut scores: Vec<_> = slots.clone().map(|it| dot(it) / (size as f32).sqrt()).collect();
        let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        scores.iter_mut().for_each(|score| *score = (*score - top).exp());
        let total: f32 = scores.iter().sum();
        for (slot, score) in slots.zip(scores) {
            out.iter_mut()
                .zip(&slot[width + head..])
                .for_each(|(out, v)| *out += score / total * v);
        }
    }
}

fn gather(out: &mut [f32], x: &[f32], samples: &[Sample], width: u32) {
    for (out, sample) in out.chunks_mut(width as usize).zip(samples) {
        out.copy_from_slice(nth(x, sample.row, width));
    }
}

fn gumbel(noise: u64, token: u32) -> f32 {
    let z = noise.wrapping_add(u64::from(token).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    -(-(((z >> 41) as f32 + 0.5) / (1 << 23) as f32).ln()).ln()
}

/// Returns the least logit that a token needs to be sampled.
fn least_logit(logits: &[f32], sample: &Sample) -> f32 {
    if sample.temperature == 0.0 || sample.top_p >= 1.0 {
        return f32::NEG_INFINITY;
    }
    let mut sorted = logits.to_vec();
    sorted.sort_unstable_by(|a, b| b.total_cmp(a));
    let weight = |logit: f32| f64::from((logit - sorted[0]) / sample.temperature).exp();
    let mut lacking = f64::from(sample.top_p) * sorted.iter().copied().map(weight).sum::<f64>();
    let is_last = |logit: &f32| {
        lacking -= weight(*logit);
        lacking <= 0.0
    };
    sorted.iter().copied().find(is_last).unwrap_or(f32::NEG_INFINITY)
}

fn pick(tokens: &mut [u32], logits: &[f32], samples: &[Sample], vocabulary: u32) {
    for ((choice, logits), sample) in
        tokens.iter_mut().zip(logits.chunks(vocabulary as usize)).zip(samples)
    {
        let Sample { temperature, noise, .. } = *sample;
        let mut best = f32::NEG_INFINITY;
        let least = least_logit(logits, sample);
        for (token, &logit) in (0..).zip(logits).filter(|(_, logit)| **logit >= least) {
            let score =
                logit + if temperature > 0.0 { temperature * gumbel(noise, token) } else { 0.0 };
            if score > best {
                (best, *choice) = (score, token);
            }
        }
    }
}
