//! Copies beside the driver's own, loading a file beside reading it, and what tracking adds to a launch.
//!
//! `cargo bench --bench copies`

mod support;

use std::fs::File;
use std::time::Instant;

use gpu_futures::cuda::cudarc::driver::CudaContext;
use gpu_futures::{Buffer, Device, Kernel, LaunchConfig, PinnedBuffer, Result, Stream, Target};
use support::Goal::{AtLeast, AtMost};
use support::{median_seconds, quantile, report, rounds, size};
use tokio::io::AsyncReadExt;

const BYTES: usize = 256 << 20;
const ROUNDS: usize = 7;
const WAYS: [&str; 4] = ["pinned upload", "pinned download", "from_vec", "to_vec"];

/// The seconds of each of `WAYS`.
async fn ours(stream: &Stream) -> Result<[f64; 4]> {
    let mut pinned = PinnedBuffer::<u8>::zeros(BYTES).await?;
    let mut buffer = Buffer::zeros(BYTES)?;
    let up =
        median_seconds(ROUNDS, async || buffer.copy_from(&pinned).unwrap().await.unwrap()).await;
    let down =
        median_seconds(ROUNDS, async || pinned.copy_from(&buffer).unwrap().await.unwrap()).await;
    let mut from_vec = Vec::new();
    let mut to_vec = Vec::new();
    for _ in 0..rounds(ROUNDS) {
        let values = vec![1u8; BYTES];
        let start = Instant::now();
        let uploaded = Buffer::from_vec(values).await?;
        stream.await?;
        from_vec.push(start.elapsed().as_secs_f64());
        let start = Instant::now();
        let _values = uploaded.to_vec().await?;
        to_vec.push(start.elapsed().as_secs_f64());
    }
    Ok([up, down, quantile(&mut from_vec, 0.5), quantile(&mut to_vec, 0.5)])
}

/// Returns the seconds that it takes to read a file with tokio, and to load it into a buffer. `prepare` is
/// called before each.
async fn file(stream: &Stream, prepare: fn(&File)) -> anyhow::Result<[f64; 2]> {
    // The system's temporary folder may be in memory.
    let file = tempfile::NamedTempFile::new_in(".")?;
    std::fs::write(&file, vec![1u8; BYTES])?;
    file.as_file().sync_all()?;
    let mut chunk = PinnedBuffer::zeros(2 << 20).await?;
    let mut chunk = chunk.write().await?;
    let mut times = [const { Vec::new() }; 2];
    // The ways take turns, so that a change in the machine's speed affects both alike.
    for _ in 0..rounds(3 * ROUNDS) {
        prepare(file.as_file());
        let start = Instant::now();
        let mut reader = tokio::fs::File::open(&file).await?;
        while reader.read(&mut chunk).await? > 0 {}
        times[0].push(start.elapsed().as_secs_f64());

        prepare(file.as_file());
        let start = Instant::now();
        let _weights =
            Buffer::<u8>::from_reader(tokio::fs::File::open(&file).await?, BYTES).await?;
        stream.await?;
        times[1].push(start.elapsed().as_secs_f64());
    }
    Ok(times.map(|mut times| quantile(&mut times, 0.5)))
}

/// Drops a file from the system's cache, so that it is read from its disk.
#[cfg(target_os = "linux")]
fn evict(file: &File) {
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: the file is open.
    assert_eq!(unsafe { libc::posix_fadvise(descriptor, 0, 0, libc::POSIX_FADV_DONTNEED) }, 0);
}

async fn report_file(stream: &Stream, kind: &str, prepare: fn(&File)) {
    let [read, loaded] = file(stream, prepare).await.expect("the file can be written and read");
    println!("from_reader of {kind}: {:.1} GB/s", BYTES as f64 / loaded / 1e9);
    report(&format!("from_reader of {kind}: rate over reading it"), read / loaded, AtLeast(0.9));
}

/// The same as [`ours`], through cudarc. As in `to_vec`, a download makes its vector.
async fn drivers() -> Result<[f64; 4]> {
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let pageable = vec![1u8; BYTES];
    // SAFETY: the host never reads it. The flags are zero, so that it is not write-combined.
    let mut pinned = unsafe { context.alloc_pinned_with_flags::<u8>(BYTES, 0) }?;
    let mut slice = stream.alloc_zeros::<u8>(BYTES)?;
    let mut kept = Vec::new();
    let finish =
        |queued: std::result::Result<(), _>| queued.and_then(|()| stream.synchronize()).unwrap();
    Ok([
        median_seconds(ROUNDS, async || finish(stream.memcpy_htod(&pinned, &mut slice))).await,
        median_seconds(ROUNDS, async || finish(stream.memcpy_dtoh(&slice, &mut pinned))).await,
        median_seconds(ROUNDS, async || finish(stream.memcpy_htod(&pageable, &mut slice))).await,
        median_seconds(ROUNDS, async || finish(stream.clone_dtoh(&slice).map(|v| kept.push(v))))
            .await,
    ])
}

/// The seconds of a launch with three buffers, and of one with three numbers of the same size.
async fn launches(stream: &Stream) -> Result<(f64, f64)> {
    let launches = size(20_000);
    let idle =
        Kernel::builder("idle").cuda(r#"extern "C" __global__ void idle(void*, void*, void*) {}"#);
    let tracked =
        idle.clone().cpu(|_: &[u8], _: &[u8], _: &mut [u8]| ()).load(stream.device()).await?;
    let plain = idle.cpu(|_: u64, _: u64, _: u64| ()).load(stream.device()).await?;
    let a = Buffer::<u8>::zeros(1)?;
    let b = Buffer::<u8>::zeros(1)?;
    let mut c = Buffer::<u8>::zeros(1)?;
    let config = LaunchConfig::for_len(1);
    let time = async |launch: &mut dyn FnMut()| {
        let batch = async || {
            (0..launches).for_each(|_| launch());
            stream.await.unwrap();
        };
        median_seconds(21, batch).await / launches as f64
    };
    // SAFETY: the kernel does nothing.
    let tracked =
        time(&mut || drop(unsafe { tracked.launch(config, (&a, &b, &mut c)) }.unwrap())).await;
    // SAFETY: as above.
    let plain =
        time(&mut || drop(unsafe { plain.launch(config, (0u64, 0u64, 0u64)) }.unwrap())).await;
    Ok((tracked, plain))
}

#[tokio::main]
async fn main() -> Result<()> {
    let stream = Stream::new(&Device::best()?)?;
    let _guard = stream.enter();
    let ours = ours(&stream).await?;
    let (tracked, plain) = launches(&stream).await?;
    for (way, seconds) in WAYS.iter().zip(ours) {
        println!(
            "{way} of 256 MiB on {}: {:.1} GB/s",
            stream.device(),
            BYTES as f64 / seconds / 1e9
        );
    }
    println!("a launch: {:.0} ns with three buffers, {:.0} ns without", tracked * 1e9, plain * 1e9);
    report_file(&stream, "a cached file", |_| ()).await;
    #[cfg(target_os = "linux")]
    report_file(&stream, "a file on disk", evict).await;
    if !matches!(stream.device().target()?, Target::Cuda { .. }) {
        println!("skipped the comparisons with the driver: they need an NVIDIA GPU");
        return Ok(());
    }
    for (index, theirs) in drivers().await?.into_iter().enumerate() {
        let goal = AtLeast(if index < 2 { 0.95 } else { 3.0 });
        report(&format!("{}: rate over the driver's", WAYS[index]), theirs / ours[index], goal);
    }
    report("a launch with three buffers: time over one without", tracked / plain, AtMost(1.05));
    Ok(())
}
