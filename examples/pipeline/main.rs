//! Counts the bytes of a file on several streams at once, from one thread that stays responsive.
//!
//! Each stream reads a chunk into pinned memory, uploads it, counts it with a kernel and downloads
//! the counts. One stream's copies overlap another's kernel.

use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use futures::future::try_join_all;
use gpu_futures::trace::Recorder;
use gpu_futures::{Buffer, Device, Kernel, LaunchConfig, PinnedBuffer, Stream};

const CHUNK: usize = 1 << 20;
const STREAMS: usize = 4;

type Counts = [u64; 256];

/// Counts the bytes of a file on the best device.
#[derive(Parser)]
struct Options {
    /// The file to read [default: this program]
    file: Option<PathBuf>,
    /// Write a timeline that Perfetto opens
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
}

fn count(bytes: &[u8], counts: &mut [u64]) {
    bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
}

/// The file, which may be a pipe, and the host's own byte counts for what has been read from it.
struct Source {
    file: File,
    expected: Counts,
}

/// Reads the next chunk into `pinned` on a blocking thread, and returns its length.
async fn read(
    source: Arc<Mutex<Source>>,
    mut pinned: PinnedBuffer<u8>,
) -> Result<(PinnedBuffer<u8>, usize)> {
    let job = move || {
        let mut chunk = futures::executor::block_on(pinned.write())?;
        let source = &mut *source.lock().unwrap();
        let len =
            std::io::copy(&mut (&source.file).take(CHUNK as u64), &mut &mut chunk[..])? as usize;
        count(&chunk[..len], &mut source.expected);
        drop(chunk);
        Ok((pinned, len))
    };
    tokio::task::spawn_blocking(job).await?
}

/// Counts chunks on the current stream until the file ends.
async fn lane(
    kernel: &Kernel,
    source: &Arc<Mutex<Source>>,
    done: &Cell<u64>,
) -> Result<(Counts, Duration)> {
    let start = Instant::now();
    let mut totals = [0; 256];
    let mut host_bytes = PinnedBuffer::zeros(CHUNK).await?;
    let mut bytes = Buffer::zeros(CHUNK)?;
    let mut host_counts = PinnedBuffer::zeros(256).await?;
    let mut counts = Buffer::zeros(256)?;
    loop {
        let len;
        (host_bytes, len) = read(Arc::clone(source), host_bytes).await?;
        if len == 0 {
            return Ok((totals, start.elapsed()));
        }
        bytes.view_mut(..len)?.copy_from(&host_bytes.view(..len)?)?;
        counts.fill(0u64)?;
        let config = LaunchConfig::for_len(len.div_ceil(64));
        // SAFETY: the kernel reads `len` bytes, and adds to 256 counts from blocks of 256 threads.
        unsafe { kernel.launch(config, (bytes.view(..len)?, len, &mut counts)) }?;
        host_counts.copy_from(&counts)?;

        totals
            .iter_mut()
            .zip(&*host_counts.read().await?)
            .for_each(|(total, count)| *total += count);
        done.set(done.get() + len as u64);
    }
}

/// Ticks every millisecond forever, records the worst lateness of a tick, and shows the progress of
/// long runs.
async fn heartbeat(worst: &Cell<Duration>, done: &Cell<u64>) -> ! {
    let mut shown = Instant::now();
    loop {
        let due = Instant::now() + Duration::from_millis(1);
        tokio::time::sleep_until(due.into()).await;
        worst.set(worst.get().max(due.elapsed()));
        if shown.elapsed() > Duration::from_secs(1) {
            eprintln!("{} MiB counted", done.get() >> 20);
            shown = Instant::now();
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let path = options.file.map_or_else(std::env::current_exe, Ok)?;
    let cannot_count = || format!("cannot count {}", path.display());
    let file = File::open(&path).with_context(cannot_count)?;
    if let Some(timeline) = &options.timeline {
        // A file that does not exist yet is not the input.
        let is_input = same_file::is_same_file(&path, timeline).unwrap_or(false);
        ensure!(!is_input, "the timeline would overwrite {}; name another file", path.display());
    }
    let source = Arc::new(Mutex::new(Source { file, expected: [0; 256] }));

    let device = Device::best()?;
    println!("device: {device}");
    let kernel = Kernel::builder("histogram")
        .cuda(include_str!("histogram.cu"))
        .cpu(|bytes: &[u8], _: usize, counts: &mut [u64]| count(bytes, counts))
        .load(&device)
        .await?;
    let streams =
        (0..STREAMS).map(|index| Stream::builder(&device).name(format!("lane{index}")).build());
    let streams = streams.collect::<Result<Vec<_>, _>>()?;

    let timeline = options.timeline.map(|path| {
        let file =
            File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        anyhow::Ok((Recorder::start(100_000)?, file))
    });
    let timeline = timeline.transpose()?;

    let start = Instant::now();
    let worst = Cell::default();
    let done = Cell::new(0);
    let lanes =
        try_join_all(streams.iter().map(|stream| stream.scope(lane(&kernel, &source, &done))));
    let lanes = tokio::select! {
        lanes = lanes => lanes.with_context(cannot_count)?,
        never = heartbeat(&worst, &done) => never,
    };
    try_join_all(streams.iter().map(Stream::completed)).await?;
    let seconds = start.elapsed().as_secs_f64();
    timeline.map(|(recorder, file)| recorder.finish(file)).transpose()?;

    for (stream, (counts, time)) in streams.iter().zip(&lanes) {
        println!("{stream}: {} bytes in {time:.1?}", counts.iter().sum::<u64>());
    }
    let totals: Counts =
        std::array::from_fn(|byte| lanes.iter().map(|(counts, _)| counts[byte]).sum());
    ensure!(totals == source.lock().unwrap().expected, "the histogram differs from a plain loop's");
    println!("the histogram of {} bytes matches a plain loop's", done.get());
    println!("throughput: {:.0} MB/s", done.get() as f64 / seconds / 1e6);
    println!(
        "worst lateness of a 1 ms heartbeat: {:.2?} (tokio's timer ticks every 1 ms)",
        worst.get()
    );
    Ok(())
}
