//! Sums a buffer over two GPUs with NCCL, and then gives up on a peer that never answers.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use cudarc::nccl::{self, Comm, ReduceOp};
use gpu_futures::cuda::{self, ForeignCall};
use gpu_futures::{Buffer, Completion, Device, Stream};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

const LEN: usize = 1024;
const PATIENCE: Duration = Duration::from_secs(2);

struct Rank {
    communicator: Comm,
    stream: Stream,
    values: Buffer<f32>,
}

// SAFETY: NCCL lets any thread use a communicator, as long as only one thread does at a time.
unsafe impl Send for Rank {}

/// Creates a rank on each device. This blocks the calling thread for seconds.
fn connect(devices: &[Device]) -> Result<Vec<Rank>> {
    let streams = devices.iter().map(Stream::new).collect::<Result<Vec<_>, _>>()?;
    // SAFETY: no `CudaSlice` is used on these streams.
    let shared = streams.iter().map(|stream| unsafe { cuda::cudarc_stream(stream) });
    let communicators = Comm::from_devices(shared.collect::<Result<_, _>>()?)
        .map_err(|error| anyhow!("{error:?}"))?;
    let mut ranks = Vec::new();
    for (communicator, stream) in communicators.into_iter().zip(streams) {
        let values = stream.in_scope(|| Buffer::zeros(LEN))?;
        ranks.push(Rank { communicator, stream, values });
    }
    Ok(ranks)
}

/// Queues an all-reduce that replaces each rank's values with their sum over all ranks, and returns
/// the ranks.
///
/// NCCL may block to set up connections whenever it sees a new message size, so the call runs on a
/// blocking thread.
async fn all_reduce(mut ranks: Vec<Rank>) -> Result<(Vec<Rank>, Completion)> {
    Ok(spawn_blocking(move || queue_all_reduce(&mut ranks).map(|summed| (ranks, summed))).await??)
}

fn queue_all_reduce(ranks: &mut [Rank]) -> gpu_futures::Result<Completion> {
    let mut calls = Vec::new();
    let mut members = Vec::new();
    for Rank { communicator, stream, values } in ranks {
        let mut call = ForeignCall::new(stream)?;
        // SAFETY: the slice is used only by the group below.
        members.push((communicator, unsafe { call.writes(values) }?));
        calls.push(call);
    }
    let group = |_: &[&_]| {
        nccl::group_start()?;
        let queued = members.iter_mut().try_for_each(|(communicator, values)| {
            communicator.all_reduce_in_place(values, &ReduceOp::Sum).map(drop)
        });
        // End the group even after an error. Otherwise this thread's next NCCL call would join it.
        nccl::group_end().and(queued)
    };
    // SAFETY: each communicator queues on its rank's stream, and touches only what was declared.
    unsafe { ForeignCall::queue_group(calls, group) }
}

#[tokio::main]
async fn main() -> Result<()> {
    let devices: Result<Vec<_>, _> = ["cuda:0", "cuda:1"].into_iter().map(Device::open).collect();
    // SAFETY: the call only loads the library, without which cudarc would panic.
    let Some(devices) = devices.ok().filter(|_| unsafe { nccl::sys::is_culib_present() }) else {
        println!("skipped: this example needs two GPUs and libnccl.so");
        return Ok(());
    };
    let mut ranks = spawn_blocking(move || connect(&devices)).await??;

    // The fills run on the default streams. The collective waits for them automatically.
    ranks[0].values.fill(1.0)?;
    ranks[1].values.fill(2.0)?;
    let (mut ranks, summed) = all_reduce(ranks).await?;
    timeout(PATIENCE, summed).await??;
    for rank in &ranks {
        ensure!(rank.values.to_vec().await? == [3.0; LEN], "the sum is wrong");
        println!("{} has the sum", rank.values.device());
    }

    // The second rank does not take part, as if it had died. No error occurs: the first rank just
    // waits.
    let absent = ranks.split_off(1);
    let (mut ranks, mut stuck) = all_reduce(ranks).await?;
    ensure!(timeout(PATIENCE, &mut stuck).await.is_err(), "it ended without its peer");
    // An aborted collective ends without an error, so mark it as failed before the abort.
    ranks[0].stream.fail_pending("a peer did not answer");
    let values = std::mem::replace(&mut ranks[0].values, Buffer::zeros(0)?);
    // cudarc aborts a communicator when it is dropped, and the abort blocks the thread.
    spawn_blocking(move || drop((ranks, absent))).await?;
    ensure!(stuck.await.is_err(), "the aborted collective succeeded");
    ensure!(values.to_vec().await.is_err(), "the aborted collective's sums are readable");
    println!("gave up on the dead peer after {PATIENCE:?}");
    Ok(())
}
