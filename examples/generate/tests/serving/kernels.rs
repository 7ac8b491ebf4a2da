//! Compares the CUDA kernels with their CPU bodies, on a GPU or else on the emulator.

use anyhow::Result;
use generate::checkpoint::Checkpoint;
use generate::model::{Model, Row, Sample, Step};
use gpu_futures::{Device, Error, Stream, Target};

use crate::{TINY, random};

/// Runs two prompts in non-adjacent pages, and then new tokens for both, with padding rows in each
/// step.
async fn run(device: &Device, checkpoint: &Checkpoint) -> Result<(Vec<u32>, Vec<f32>)> {
    let mut model = Model::load(Stream::new(device)?, checkpoint, 6).await?;
    let mut all_tokens = Vec::new();
    let mut logits = Vec::new();
    for [first, second] in [[0..19, 0..3], [19..20, 3..5], [20..21, 5..6]] {
        let row =
            |table| move |position| Row { token: (position * 37 + table) % 301, position, table };
        let rows: Vec<_> = first.clone().map(row(0)).chain(second.map(row(2))).collect();
        let sample = |len: usize, temperature, top_p| Sample {
            row: len as u32 - 1,
            temperature,
            noise: len as u64,
            top_p,
            unused: 0,
        };
        let mut samples = vec![sample(first.len(), 0.0, 1.0), sample(rows.len(), 1.5, 1.0)];
        // A step has no more samples than rows.
        let more = [0.0, 0.1, 0.4, 0.8].into_iter().take(rows.len() - 2);
        samples.extend(more.map(|top_p| sample(rows.len(), 2.0, top_p)));
        all_tokens.extend(model.run(&Step { rows, tables: vec![5, 0, 3], samples }).await?);
        logits.extend([model.logits(0).await?, model.logits(1).await?].concat());
    }
    Ok((all_tokens, logits))
}

#[tokio::test]
async fn the_cuda_kernels_agree_with_the_cpu_bodies() -> Result<()> {
    let best = Device::best()?;
    let (checkpoint, _folder) = random::checkpoint(TINY).await;
    let device = if best.target()? == Target::Host { Device::open("emulator")? } else { best };
    let (tokens, logits) = match run(&device, &checkpoint).await {
        Err(error) if matches!(error.downcast_ref(), Some(Error::LibraryMissing { .. })) => {
            // CI must fail, not skip, if the library is missing.
            anyhow::ensure!(std::env::var_os("GPU_FUTURES_FULL_SIZE").is_none(), error);
            eprintln!("skipped the CUDA kernels: {error}");
            return Ok(());
        }
        outcome => outcome?,
    };
    let (expected_tokens, expected) = run(&Device::open("cpu")?, &checkpoint).await?;
    assert_eq!(tokens, expected_tokens);
    assert!(expected.iter().any(|logit| logit.abs() > 1.0));
    for (found, expected) in logits.iter().zip(expected) {
        assert!((found - expected).abs() < 1e-4, "{found} is not {expected}");
    }
    Ok(())
}

#[tokio::test]
async fn samples_follow_the_softmax_of_the_likeliest_tokens() -> Result<()> {
    let (checkpoint, _folder) = random::checkpoint(TINY).await;
    let mut model = Model::load(Stream::new(&Device::open("cpu")?)?, &checkpoint, 1).await?;
    let draws = 1600;
    for (temperature, top_p) in [(0.4, 1.0), (1.0, 0.3)] {
        let mut counts = [0.0; TINY.vocabulary];
        for _ in 0..draws / 16 {
            let rows = (0..16).map(|position| Row { token: 7, position, table: 0 }).collect();
            let sample =
                |_| Sample { row: 0, temperature, noise: rand::random(), top_p, unused: 0 };
            let samples = (0..16).map(sample).collect();
            let tokens = model.run(&Step { rows, tables: vec![0], samples }).await?;
            tokens.into_iter().for_each(|token| counts[token as usize] += 1.0);
        }
        let all = Vec::from_iter(model.logits(0).await?.iter().map(|it| (it / temperature).exp()));
        let above = |weight: f32| all.iter().filter(|&&other| other > weight).sum::<f32>();
        let is_kept = |weight: f32| top_p == 1.0 || above(weight) < top_p * above(0.0);
        let weights = Vec::from_iter(all.iter().map(|&it| if is_kept(it) { it } else { 0.0 }));
        for (count, weight) in counts.into_iter().zip(&weights) {
            let expected = draws as f32 * weight / weights.iter().sum::<f32>();
            let allowed = if expected > 0.0 { 6.0 * expected.sqrt() + 5.0 } else { 0.0 };
            assert!((count - expected).abs() <= allowed, "{count}, not {expected}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_checkpoint_that_the_kernels_do_not_fit_is_refused() -> Result<()> {
    let (mut checkpoint, folder) = random::checkpoint(TINY).await;
    checkpoint.config.vocab_size += 1;
    let loaded = Model::load(Stream::new(&Device::open("cpu")?)?, &checkpoint, 1).await;
    assert!(loaded.err().unwrap().to_string().contains("wte.weight has the shape [301, 42]"));
    std::fs::write(folder.path().join("config.json"), r#"{"model_type": "llama"}"#)?;
    let error = Checkpoint::open(&checkpoint.name).await.err().unwrap();
    assert!(format!("{error:#}").contains(r#"model_type is "llama""#), "{error:#}");
    Ok(())
}
