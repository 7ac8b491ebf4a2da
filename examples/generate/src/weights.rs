//! Uploading a checkpoint's tensors.

use anyhow::{Context, Result, bail, ensure};
use bytemuck::pod_collect_to_vec;
use gpu_futures::{Buffer, bf16, f16};
use safetensors::{Dtype, SafeTensors};

use crate::checkpoint::{Checkpoint, Config};

/// The parameters of a linear layer, whose weight is `inputs × outputs`, or of a layer norm.
pub struct Affine {
    pub weight: Buffer<f32>,
    pub bias: Buffer<f32>,
}

pub struct Layer {
    pub attention_norm: Affine,
    pub qkv: Affine,
    pub attention_out: Affine,
    pub mlp_norm: Affine,
    pub mlp_in: Affine,
    pub mlp_out: Affine,
}

pub struct Weights {
    pub tokens: Buffer<f32>,
    pub positions: Buffer<f32>,
    pub layers: Vec<Layer>,
    pub last_norm: Affine,
    /// The output projection, or `None` if the logits are computed with the `tokens` embedding.
    pub head: Option<Buffer<f32>>,
}

impl Weights {
    /// Uploads on the current stream.
    pub async fn load(Checkpoint { config, weights: path, .. }: &Checkpoint) -> Result<Self> {
        let cannot_read = || format!("cannot read {}", path.display());
        let bytes = tokio::fs::read(path).await.with_context(cannot_read)?;
        let file = SafeTensors::deserialize(&bytes).with_context(cannot_read)?;
        let &Config { vocab_size, n_positions, n_embd: width, .. } = config;
        let inner = config.n_inner.unwrap_or(4 * width);
        let mut layers = Vec::new();
        for layer in 0..config.n_layer {
            let name = |part| format!("h.{layer}.{part}");
            layers.push(Layer {
                attention_norm: affine(&file, &name("ln_1"), &[width]).await?,
                qkv: affine(&file, &name("attn.c_attn"), &[width, 3 * width]).await?,
                attention_out: affine(&file, &name("attn.c_proj"), &[width, width]).await?,
                mlp_norm: affine(&file, &name("ln_2"), &[width]).await?,
                mlp_in: affine(&file, &name("mlp.c_fc"), &[width, inner]).await?,
                mlp_out: affine(&file, &name("mlp.c_proj"), &[inner, width]).await?,
            });
        }
        let head = match file.tensor("lm_head.weight") {
            Ok(_) => Some(upload(&file, "lm_head.weight", &[vocab_size, width]).await?),
            Err(_) => None,
        };
        let tokens = upload(&file, "wte.weight", &[vocab_size, width]).await?;
        let positions = upload(&file, "wpe.weight", &[n_positions, width]).await?;
        let last_norm = affine(&file, "ln_f", &[width]).await?;
        Ok(Self { tokens, positions, layers, last_norm, head })
    }
}

async fn affine(file: &SafeTensors<'_>, name: &str, shape: &[usize]) -> Result<Affine> {
    let weight = upload(file, &format!("{name}.weight"), shape).await?;
    let bias = upload(file, &format!("{name}.bias"), &shape[shape.len() - 1..]).await?;
    Ok(Affine { weight, bias })
}

/// Uploads a tensor as `f32`. The shape is checked first, because the kernels rely on the sizes in
/// `config.json`.
async fn upload(file: &SafeTensors<'_>, name: &str, shape: &[usize]) -> Result<Buffer<f32>> {
    let tensor = file.tensor(&format!("transformer.{name}")).or_else(|_| file.tensor(name))?;
    let found = tensor.shape();
    let data = tensor.data();
    ensure!(found == shape, "{name} has the shape {found:?}, but config.json implies {shape:?}");
    let values = match tensor.dtype() {
        Dtype::F32 => pod_collect_to_vec(data),
        Dtype::F16 => pod_collect_to_vec(data).into_iter().map(f16::to_f32).collect(),
        Dtype::BF16 => pod_collect_to_vec(data).into_iter().map(bf16::to_f32).collect(),
        other => bail!("{name} has the type {other}, and only F32, F16 and BF16 are supported"),
    };
    Ok(Buffer::from_vec(values).await?)
}
