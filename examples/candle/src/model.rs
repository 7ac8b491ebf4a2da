//! The model, in plain candle.

use anyhow::{Error, Result};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::BertModel;
use tokenizers::{Encoding, PaddingParams, Tokenizer};
use tokio::fs::read;

pub const NAME: &str = "sentence-transformers/all-MiniLM-L6-v2";
pub const DIMENSIONS: usize = 384;

pub struct Model {
    pub device: Device,
    pub tokenizer: Tokenizer,
    bert: BertModel,
}

impl Model {
    /// Downloads the model unless it is cached, and blocks while candle uploads the weights.
    pub async fn load(device: Device) -> Result<Self> {
        let (owner, name) = hf_hub::split_id(NAME);
        let hub = hf_hub::HFClient::new()?.model(owner, name);
        let fetch =
            async |file| anyhow::Ok(read(hub.download_file().filename(file).send().await?).await?);
        let config = serde_json::from_slice(&fetch("config.json").await?)?;
        let weights = fetch("model.safetensors").await?;
        let weights = VarBuilder::from_buffered_safetensors(weights, DType::F32, &device)?;
        let mut tokenizer =
            Tokenizer::from_bytes(fetch("tokenizer.json").await?).map_err(Error::msg)?;
        // The model's file would cut long texts short without a word, and pad all texts to one length.
        tokenizer.with_truncation(None).map_err(Error::msg)?;
        tokenizer.with_padding(Some(PaddingParams::default()));
        Ok(Self { bert: BertModel::load(weights, &config)?, device, tokenizer })
    }

    /// Queues the work for one unit vector for each text. The texts must be padded to one length.
    pub fn forward(&self, texts: &[Encoding]) -> Result<Tensor> {
        let upload = |part: fn(&Encoding) -> &[u32]| {
            Tensor::new(texts.iter().map(part).collect::<Vec<_>>(), &self.device)
        };
        let (ids, mask) = (upload(Encoding::get_ids)?, upload(Encoding::get_attention_mask)?);
        let states = self.bert.forward(&ids, &ids.zeros_like()?, Some(&mask))?;
        let sums = states.broadcast_mul(&mask.to_dtype(DType::F32)?.unsqueeze(2)?)?.sum(1)?;
        Ok(sums.broadcast_div(&sums.sqr()?.sum_keepdim(1)?.sqrt()?)?)
    }
}
