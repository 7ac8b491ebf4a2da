//! Cooperative launches, clusters, programmatic dependent launch, and occupancy.

use gpu_futures::program::{Bindings, Compiler, KernelArg, Program};
use gpu_futures::{Buffer, Completion, Error, Kernel, KernelBuilder, LaunchConfig, Result};

use crate::program_results::SCHEDULERS;
use crate::support::{Rig, does_not_apply, is_amd, runs_cuda};

const SOURCE: &str = r#"
    extern "C" __global__ void meet(unsigned* counts) {
        if (threadIdx.x > 0) return;
        atomicAdd(counts, 1);
        const long long start = clock64();
        while (atomicAdd(counts, 0) < gridDim.x) if (clock64() - start > 1000000000) return;
        atomicAdd(counts + 1, 1);
    }
    extern "C" __global__ void cluster_size(float* out) {
    #if __CUDA_ARCH__ >= 900
        *out = __clusterSizeInBlocks();
    #endif
    }
    extern "C" __global__ void step(unsigned* x) {
    #if __CUDA_ARCH__ >= 900
        asm volatile("griddepcontrol.launch_dependents;");
        asm volatile("griddepcontrol.wait;" ::: "memory");
    #endif
        *x = 2 * *x + 1;
    }"#;

fn blocks(count: u32) -> LaunchConfig {
    LaunchConfig::new([count, 1, 1], [256, 1, 1])
}

/// A CPU body cannot see the shape, so this one answers for clusters of four.
fn cluster_size() -> KernelBuilder {
    Kernel::builder("cluster_size").cuda(SOURCE).cpu(|out: &mut [f32]| out[0] = 4.0)
}

fn skips(is_supported: bool) -> bool {
    if !is_supported {
        does_not_apply("the device lacks this kind of launch");
    }
    !is_supported
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, text: &str) {
    let error = result.unwrap_err();
    assert!(
        matches!(&error, Error::LaunchShape { reason, .. } if reason.contains(text)),
        "{error}"
    );
}

#[tokio::test]
async fn the_largest_cooperative_grid_runs_and_one_more_block_is_refused() -> Result<()> {
    let rig = Rig::new().await;
    let body = |counts: &mut [u32]| counts[1] += 1;
    let meet = Kernel::builder("meet").cuda(SOURCE).cpu(body).load(&rig.device).await?;
    if skips(meet.limits().cooperative) {
        return Ok(());
    }
    let (most, mut counts) = (meet.occupancy(blocks(1))?.blocks, Buffer::<u32>::zeros(2)?);
    let launch = |count, counts: &mut Buffer<u32>| -> Result<Completion> {
        // SAFETY: it touches two elements.
        unsafe { meet.launch(blocks(count).cooperative(), (counts,)) }
    };
    assert_refused(launch(most + 1, &mut counts), &format!("only {most} can run at once"));
    let oversized = rig.stream().capture(|| launch(most + 1, &mut counts).map(drop));
    assert_refused(oversized, "cooperative grid");

    let met = if runs_cuda(&rig.device) { most } else { 1 };
    launch(most, &mut counts)?;
    assert_eq!(counts.to_vec().await?[1], met);
    let graph = rig.stream().capture(|| counts.fill(0).and(launch(most, &mut counts)).map(drop))?;
    counts.fill(9)?;
    graph.launch()?;
    assert_eq!(counts.to_vec().await?[1], met);
    Ok(())
}

#[tokio::test]
async fn clusters_reach_the_kernel_in_streams_graphs_and_programs() -> Result<()> {
    let rig = Rig::new().await;
    let kernel = cluster_size().load(&rig.device).await?;
    if skips(kernel.limits().cluster_blocks > 0) {
        return Ok(());
    }
    let (stream, config) =
        (rig.stream(), LaunchConfig::new([4, 2, 1], [32, 1, 1]).cluster([2, 2, 1]));
    let _guard = stream.enter();
    let mut out = Buffer::<f32>::zeros(2)?;
    // SAFETY: it writes one element.
    let mut launch = |at| unsafe { kernel.launch(config, (out.view_mut(at..)?,)) }.map(drop);
    launch(0)?;
    stream.capture(|| launch(1))?.launch()?;
    assert_eq!(out.to_vec().await?, [4.0; 2]);

    let (builder, compiler) = (Program::builder(), Compiler::new());
    // SAFETY: as above.
    let [size] =
        unsafe { builder.kernel::<f32, 1>(&cluster_size(), config, &[KernelArg::write(1)]) };
    builder.output("size", size);
    let key = compiler.register(&builder.build()?);
    for scheduler in SCHEDULERS {
        let mut size = out.view_mut(..1)?;
        size.fill(0.0)?;
        compiler.run(key, scheduler, Bindings::new().output("size", &mut size)).await?;
        assert_eq!(size.to_vec().await?, [4.0]);
    }
    Ok(())
}

#[tokio::test]
async fn bad_clusters_are_refused_and_change_nothing() -> Result<()> {
    let rig = Rig::new().await;
    let kernel = cluster_size().load(&rig.device).await?;
    if skips(kernel.limits().cluster_blocks > 0) {
        return Ok(());
    }
    let (mut out, pair) = (Buffer::<f32>::zeros(1)?, [2, 1, 1]);
    let most = kernel.occupancy(blocks(1).cluster(pair))?.blocks;
    for (config, text) in [
        (blocks(3).cluster(pair), "must divide the grid"),
        (blocks(2).cluster([1, 2, 1]), "must divide the grid"),
        (blocks(2).cluster([2, 0, 1]), "must have from 1 to"),
        (blocks(32).cluster([32, 1, 1]), "must have from 1 to"),
        (blocks(2).cluster([u32::MAX; 3]), "must have from 1 to"),
        (blocks(most + 2).cluster(pair).cooperative(), "can run at once"),
    ] {
        // SAFETY: the launch is refused.
        assert_refused(unsafe { kernel.launch(config, (&mut out,)) }, text);
    }
    assert_eq!(out.to_vec().await?, [0.0]);
    Ok(())
}

#[tokio::test]
async fn programmatic_launches_keep_their_order() -> Result<()> {
    let rig = Rig::new().await;
    let body = |x: &mut [u32]| x[0] = 2 * x[0] + 1;
    let step = Kernel::builder("step").cuda(SOURCE).cpu(body).load(&rig.device).await?;
    if skips(step.limits().programmatic) {
        return Ok(());
    }
    let (stream, config) = (rig.stream(), LaunchConfig::new([1; 3], [1; 3]).programmatic());
    let _guard = stream.enter();
    let (start, mut x) = (Buffer::full(1, 2u32)?, Buffer::<u32>::zeros(1)?);
    let chain = |x: &mut Buffer<u32>| {
        x.copy_from(&start)?;
        // SAFETY: it waits before it touches its one element.
        (0..4).try_for_each(|_| unsafe { step.launch(config, (&mut *x,)) }.map(drop))
    };
    chain(&mut x)?;
    assert_eq!(x.to_vec().await?, [47]);
    let graph = stream.capture(|| chain(&mut x))?;
    x.fill(0)?;
    graph.launch()?;
    assert_eq!(x.to_vec().await?, [47]);
    Ok(())
}

#[tokio::test]
async fn occupancy_falls_as_blocks_grow() -> Result<()> {
    let rig = Rig::new().await;
    let kernel = cluster_size().load(&rig.device).await?;
    let (limits, attributes) = (kernel.limits(), kernel.attributes()?);
    assert_eq!((attributes.registers > 0, attributes.shared_bytes), (runs_cuda(&rig.device), 0));

    let of = |threads, shared| {
        kernel.occupancy(LaunchConfig::new([0; 3], [threads, 1, 1]).shared_bytes(shared))
    };
    let [small, large, greedy] = [of(64, 0)?, of(1024, 0)?, of(64, limits.shared_bytes)?];
    assert!(small.blocks_per_multiprocessor > large.blocks_per_multiprocessor);
    // On some of AMD's GPUs, one block can have only a part of a multiprocessor's shared memory.
    let most = if is_amd(&rig.device) { small.blocks_per_multiprocessor - 1 } else { 1 };
    assert!((1..=most).contains(&greedy.blocks_per_multiprocessor) && greedy.clusters.is_none());
    let multiprocessors = greedy.blocks / greedy.blocks_per_multiprocessor;
    assert_eq!(small.blocks, small.blocks_per_multiprocessor * multiprocessors);
    assert_refused(of(2048, 0), "block");
    assert_refused(of(64, u32::MAX), "shared memory");
    if limits.cluster_blocks > 0 {
        let pairs = kernel.occupancy(blocks(1).cluster([2, 1, 1]))?;
        assert!(pairs.clusters.is_some_and(|count| count > 0 && pairs.blocks <= 2 * count));
    }

    let active = |threads| Ok::<_, Error>(of(threads, 0)?.blocks * threads);
    let best = kernel.suggested_block_size(|_| 0)?;
    for threads in (32..=1024).step_by(32) {
        assert!((active(threads)?, threads) <= (active(best)?, best), "{threads} beats {best}");
    }
    let only_small = |threads| if threads <= 96 { limits.shared_bytes } else { u32::MAX };
    assert_eq!(kernel.suggested_block_size(only_small)?, 96);
    assert_refused(kernel.suggested_block_size(|_| u32::MAX), "no block size fits");
    Ok(())
}
