//! The command line.

use std::io::{Write, stdout};
use std::net::Ipv4Addr;
use std::num::NonZero;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use generate::checkpoint::Checkpoint;
use generate::engine::{Engine, Options};
use gpu_futures::Device;
use tokio::net::TcpListener;

/// Continues a prompt with a GPT-2 model, or serves completions.
///
/// It runs on the first GPU, or else on the CPU. GPU_FUTURES_DEVICE names another device.
#[derive(Parser)]
struct Arguments {
    /// The text to continue.
    #[arg(required_unless_present = "serve")]
    prompt: Option<String>,
    /// A model on the Hugging Face hub, or a folder with config.json, tokenizer.json and
    /// model.safetensors.
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// The maximum number of new tokens.
    #[arg(long, default_value_t = 64)]
    tokens: usize,
    /// Take the likeliest token each time, instead of sampling.
    #[arg(long, conflicts_with_all = ["temperature", "top_p"])]
    greedy: bool,
    /// The sampling temperature, from 0 to 2.
    #[arg(long, default_value_t = 0.8)]
    temperature: f32,
    /// Sample only the likeliest tokens, as few as together have this probability.
    #[arg(long, default_value_t = 1.0)]
    top_p: f32,
    /// The seed for sampling, which makes the output repeatable. The default is random.
    #[arg(long)]
    seed: Option<u64>,
    /// Print the ids of the new tokens as the last line.
    #[arg(long)]
    ids: bool,
    /// Serve POST /v1/completions, GET /v1/models and GET /metrics on loopback.
    #[arg(long, conflicts_with_all = ["prompt", "tokens", "greedy", "temperature", "top_p", "seed", "ids"])]
    serve: bool,
    /// The port to serve on. 0 picks any free port.
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The size of the KV cache, in pages of 16 tokens.
    #[arg(long, default_value = "512")]
    pages: NonZero<usize>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let device = Device::best()?;
    let checkpoint = Checkpoint::open(&arguments.model).await?;
    let (engine, scheduler) = Engine::start(device, checkpoint, arguments.pages.get()).await?;
    let work = async {
        match &arguments.prompt {
            Some(prompt) => print(engine, prompt, &arguments).await,
            None => serve(engine, arguments.port).await,
        }
    };
    // Check the scheduler first: if the device fails, only the scheduler's error names the cause.
    tokio::select! {
        biased;
        Ok(Err(error)) = scheduler => Err(error),
        result = work => result,
    }
}

async fn print(engine: Engine, prompt: &str, arguments: &Arguments) -> Result<()> {
    let options = Options {
        max_tokens: arguments.tokens,
        temperature: if arguments.greedy { 0.0 } else { arguments.temperature },
        top_p: arguments.top_p,
        seed: arguments.seed.unwrap_or_else(rand::random),
        stop: Vec::new(),
    };
    let mut generation = engine.generate(engine.tokenize(prompt.to_owned()).await?, options)?;
    let mut ids = Vec::new();
    while let Some(piece) = generation.next().await? {
        write!(stdout(), "{}", piece.text).and_then(|()| stdout().flush())?;
        ids.push(piece.id.to_string());
    }
    writeln!(stdout())?;
    if arguments.ids {
        writeln!(stdout(), "{}", ids.join(" "))?;
    }
    Ok(())
}

async fn serve(engine: Engine, port: u16) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {port}; try --port"))?;
    println!(
        "serving {} on {} at http://{}/v1",
        engine.name,
        engine.stream.device(),
        listener.local_addr()?
    );
    Ok(generate::api::serve(listener, Arc::new(engine)).await?)
}
