//! A checkpoint of random weights, which needs no download.

use generate::checkpoint::Checkpoint;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;
use tokenizers::Tokenizer;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

pub struct Shape {
    pub vocabulary: usize,
    pub positions: usize,
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
}

/// Writes and opens a random checkpoint. Its tokens are the 256 bytes, and then words such as
/// `t300`. It has no end-of-text token.
pub async fn checkpoint(shape: Shape) -> (Checkpoint, TempDir) {
    let Shape { vocabulary, positions, width, heads, layers } = shape;
    let folder = TempDir::new().unwrap();
    let config = json!({
        "vocab_size": vocabulary, "n_positions": positions, "n_embd": width, "n_head": heads,
        "n_layer": layers, "layer_norm_epsilon": 1e-5,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();

    let mut words: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    words.sort();
    words.extend((words.len()..vocabulary).map(|id| format!("t{id}")));
    let words: Vocab = words.into_iter().zip(0..).collect();
    let mut tokenizer =
        Tokenizer::new(BPE::builder().vocab_and_merges(words, vec![]).build().unwrap());
    let bytes = ByteLevel::default().add_prefix_space(false);
    tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
    tokenizer.save(folder.path().join("tokenizer.json"), false).unwrap();

    let mut parts = vec![("ln_f".to_owned(), vec![width])];
    for layer in 0..layers {
        let shapes = [
            ("ln_1", vec![width]),
            ("ln_2", vec![width]),
            ("attn.c_attn", vec![width, 3 * width]),
            ("attn.c_proj", vec![width, width]),
            ("mlp.c_fc", vec![width, 4 * width]),
            ("mlp.c_proj", vec![4 * width, width]),
        ];
        parts.extend(shapes.map(|(name, shape)| (format!("h.{layer}.{name}"), shape)));
    }
    let mut tensors = vec![
        ("wte.weight".to_owned(), vec![vocabulary, width]),
        ("wpe.weight".to_owned(), vec![positions, width]),
    ];
    for (name, shape) in parts {
        tensors.push((format!("{name}.bias"), shape[shape.len() - 1..].to_vec()));
        tensors.push((format!("{name}.weight"), shape));
    }
    let mut rng = StdRng::seed_from_u64(0);
    let mut draw = |(name, shape): &(String, Vec<usize>)| -> Vec<f32> {
        let is_scale = name.contains("ln_") && name.ends_with("weight");
        let mean = f32::from(is_scale);
        let spread = 2.0 / (width as f32).sqrt();
        (0..shape.iter().product()).map(|_| mean + rng.random_range(-spread..spread)).collect()
    };
    let values: Vec<_> = tensors.iter().map(&mut draw).collect();
    let views = tensors.into_iter().zip(&values).map(|((name, shape), values)| {
        (name, TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    (Checkpoint::open(folder.path().to_str().unwrap()).await.unwrap(), folder)
}
