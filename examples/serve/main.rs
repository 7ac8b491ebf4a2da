//! A nearest-neighbour service over a matrix that stays on the device.
//!
//! `POST /nearest` with `{"vector": [64 numbers], "urgent": false, "deadline_ms": 1000}` answers
//! `{"row": N}`, or 503 when it is too busy and 504 when the deadline has passed.

mod baseline;
mod demo;
mod index;
mod service;

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use futures::FutureExt;
use gpu_futures::current_device;
use gpu_futures::trace::Recorder;
use index::Index;
use tokio::net::TcpListener;

/// Answers nearest-neighbour queries on loopback until Ctrl-C.
#[derive(Parser)]
struct Options {
    /// The port to listen on [default: any free one]
    #[arg(long)]
    port: Option<u16>,
    /// Drive a load, check every answer, and exit
    #[arg(long)]
    demo: bool,
    /// How long the load lasts
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u64).range(1..=86_400))]
    seconds: u64,
    /// How many clients make the load
    #[arg(long, default_value_t = 160, value_parser = value_parser!(u64).range(1..=400))]
    clients: u64,
    /// Wait through spawn_blocking instead, for comparison
    #[arg(long)]
    blocking: bool,
    /// Write a timeline that Perfetto opens
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let create = |path: PathBuf| {
        File::create(&path).with_context(|| format!("cannot write {}", path.display()))
    };
    let timeline = options.timeline.map(create).transpose()?;
    let device = current_device()?;
    let index = Index::new(options.blocking).await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port.unwrap_or(0))).await?;
    let address = listener.local_addr()?;
    println!("serving on http://{address}/nearest from {device}");

    let recorder = timeline.as_ref().map(|_| Recorder::start(100_000)).transpose()?;
    if options.demo {
        let cases = demo::cases(&index.vectors.to_vec().await?);
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let load =
            demo::drive(address, cases, options.clients, Duration::from_secs(options.seconds));
        tokio::try_join!(
            service::run(index, listener, stopped.map(drop)),
            load.inspect(|_| drop(stop))
        )?;
    } else {
        service::run(index, listener, tokio::signal::ctrl_c().map(drop)).await?;
    }
    recorder.zip(timeline).map(|(recorder, file)| recorder.finish(file)).transpose()?;

    device.trim().await?;
    let left = device.memory_stats().in_use + device.pinned_stats().in_use;
    ensure!(left == 0, "{left} bytes are still in use");
    println!("stopped, with no memory in use");
    Ok(())
}
