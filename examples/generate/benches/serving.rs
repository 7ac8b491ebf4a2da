//! Throughput, latency and leaks of the server, in one run. The clients share its runtime.
//!
//! `--short` uses random weights of the same shape, which need no download, and makes fewer
//! requests.

#[path = "../tests/serving/random.rs"]
mod random;
#[path = "../tests/serving/server.rs"]
mod server;

use std::time::{Duration, Instant};

use futures::future::join_all;
use generate::checkpoint::Checkpoint;
use gpu_futures::Device;
use serde_json::json;
use server::Server;

const DISTILGPT2: random::Shape =
    random::Shape { vocabulary: 50257, positions: 1024, width: 768, heads: 12, layers: 6 };
/// A tiny model for the stand-in driver, which interprets each kernel. Such a run only shows that
/// the benchmark works.
const FOR_THE_STAND_IN: random::Shape =
    random::Shape { vocabulary: 300, width: 16, heads: 2, layers: 1, ..DISTILGPT2 };

struct Answer {
    text: String,
    tokens: usize,
    first_token: Duration,
}

async fn ask(server: &Server, client: usize, tokens: usize) -> Answer {
    let prompt = format!("Chapter {client}. The capital of France is");
    let start = Instant::now();
    let mut chunks =
        server.stream(json!({ "prompt": prompt, "max_tokens": tokens, "temperature": 0 })).await;
    let mut pieces = Vec::new();
    let mut first_token = None;
    while let Some(chunk) = chunks.next().await {
        first_token.get_or_insert_with(|| start.elapsed());
        pieces.push(chunk["choices"][0]["text"].as_str().unwrap().to_owned());
    }
    Answer { text: pieces.concat(), tokens: pieces.len(), first_token: first_token.unwrap() }
}

fn quantile(mut times: Vec<Duration>, q: f64) -> Duration {
    times.sort();
    times[((times.len() - 1) as f64 * q) as usize]
}

/// Runs `work` beside a task that sleeps 1 ms at a time, and prints how late that task wakes.
async fn beside_a_heartbeat<T>(name: &str, work: impl Future<Output = T>) -> T {
    let (stop, mut stopped) = tokio::sync::oneshot::channel::<()>();
    let heartbeat = tokio::spawn(async move {
        let mut lateness = Vec::new();
        while stopped.try_recv().is_err() || lateness.is_empty() {
            let due = Instant::now() + Duration::from_millis(1);
            tokio::time::sleep_until(due.into()).await;
            lateness.push(due.elapsed());
        }
        lateness
    });
    let output = work.await;
    stop.send(()).unwrap();
    let lateness = heartbeat.await.unwrap();
    let [median, p99] = [0.5, 0.99].map(|q| quantile(lateness.clone(), q));
    println!(
        "{name}: the heartbeat is late by {median:.2?}, and by {p99:.2?} at the 99th percentile"
    );
    output
}

/// Returns the answers, and the throughput in tokens per second.
async fn measure(name: &str, answers: impl Future<Output = Vec<Answer>>) -> (Vec<Answer>, f64) {
    let start = Instant::now();
    let answers = beside_a_heartbeat(name, answers).await;
    let rate =
        answers.iter().map(|it| it.tokens).sum::<usize>() as f64 / start.elapsed().as_secs_f64();
    let first = quantile(answers.iter().map(|it| it.first_token).collect(), 0.5);
    println!("{name}: {rate:.1} tokens a second, and the first after {first:.2?}");
    (answers, rate)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let is_short = std::env::args().any(|it| it == "--short");
    let device = Device::best()?;
    let (checkpoint, _folder) = if is_short {
        let is_on_stand_in = std::env::var_os("GPU_EMULATE").is_some();
        let shape = if is_on_stand_in { FOR_THE_STAND_IN } else { DISTILGPT2 };
        let (checkpoint, folder) = random::checkpoint(shape).await;
        (checkpoint, Some(folder))
    } else {
        (Checkpoint::open("distilbert/distilgpt2").await?, None)
    };
    let (tokens, requests) = if is_short { (16, 100) } else { (32, 1000) };
    println!("on {device}");
    let server = Server::start(device, checkpoint, 512).await;
    join_all((0..16).map(|client| ask(&server, client, 2))).await;

    beside_a_heartbeat("idle", tokio::time::sleep(Duration::from_secs(1))).await;
    let in_turn = async {
        let mut answers = Vec::new();
        for client in 0..16 {
            answers.push(ask(&server, client, tokens).await);
        }
        answers
    };
    let (alone, single) = measure("1 client", in_turn).await;
    let (together, batched) =
        measure("16 clients", join_all((0..16).map(|it| ask(&server, it, tokens)))).await;
    let ratio = batched / single;
    let what = "16 clients, times the tokens a second of 1";
    println!("{what}  {ratio:.2}  target >= 3  {}", if ratio >= 3.0 { "met" } else { "MISSED" });
    let same = alone.iter().zip(&together).filter(|(a, b)| a.text == b.text).count();
    println!("{same} of 16 greedy answers are the same alone and in the batch");

    server.churn(requests).await;
    println!("after {requests} requests, a third of them cancelled, no page or memory is missing");
    anyhow::ensure!(same == 16, "batching has changed an answer");
    Ok(())
}
