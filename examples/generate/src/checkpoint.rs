//! Finding a model's files, in a folder or on the Hugging Face hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use tokenizers::Tokenizer;

/// The fields of `config.json` that the model needs.
#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_head: usize,
    pub n_layer: usize,
    pub n_inner: Option<usize>,
    pub layer_norm_epsilon: f32,
    pub eos_token_id: Option<u32>,
}

pub struct Checkpoint {
    pub name: String,
    pub config: Config,
    pub tokenizer: Tokenizer,
    /// The `.safetensors` file.
    pub weights: PathBuf,
}

impl Checkpoint {
    /// `name` is a folder, or else a model on the hub, which is downloaded unless it is cached.
    pub async fn open(name: &str) -> Result<Self> {
        let config = tokio::fs::read(find(name, "config.json").await?).await?;
        let config = parse(&config).with_context(|| format!("cannot use {name:?}"))?;
        let mut tokenizer = Tokenizer::from_file(find(name, "tokenizer.json").await?)
            .map_err(|error| anyhow!("cannot read the tokenizer.json of {name:?}: {error}"))?;
        // A tokenizer file that was saved for training would otherwise truncate or pad every
        // prompt.
        tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        let weights = find(name, "model.safetensors").await?;
        Ok(Self { name: name.to_owned(), config, tokenizer, weights })
    }
}

async fn find(name: &str, file: &str) -> Result<PathBuf> {
    #[cfg(feature = "hub")]
    if !Path::new(name).is_dir() {
        let found = crate::hub::download(name.trim(), file).await;
        return found.with_context(|| format!("{name:?} is no folder, and the hub gave no {file}"));
    }
    let path = Path::new(name).join(file);
    ensure!(path.is_file(), "there is no {}", path.display());
    Ok(path)
}

fn parse(json: &[u8]) -> Result<Config> {
    let all: serde_json::Value = serde_json::from_slice(json).context("config.json is not JSON")?;
    // Any other value of these keys would need arithmetic that the kernels do not implement.
    for (key, only) in [
        ("model_type", "gpt2".into()),
        ("activation_function", "gelu_new".into()),
        ("scale_attn_weights", true.into()),
        ("scale_attn_by_inverse_layer_idx", serde_json::Value::from(false)),
    ] {
        let found = all.get(key).unwrap_or(&only);
        ensure!(*found == only, "its {key} is {found}, and only {only} is supported");
    }
    let config = Config::deserialize(all).context("config.json is incomplete")?;
    let Config { vocab_size, n_positions, n_embd, n_head, .. } = config;
    ensure!(![vocab_size, n_positions, n_embd, n_head].contains(&0), "one of its sizes is 0");
    ensure!(n_embd.is_multiple_of(n_head), "n_head must divide n_embd");
    Ok(config)
}
