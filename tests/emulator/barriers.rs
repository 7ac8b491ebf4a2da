//! `mbarrier` and bulk copies, with `cuda::barrier` and `cuda::pipeline` on top.

use gpu_futures::{Buffer, Result};

use crate::support::{Kernels, assert_fault, emulator, enter, run, shape, zeros};

static KERNELS: Kernels = Kernels::new(include_str!("barriers.cu"));

#[tokio::test]
async fn barriers_and_pipelines_order_warps_and_copies() -> Result<()> {
    let Some(module) = KERNELS.load().await else { return Ok(()) };
    let _guard = enter(&emulator());
    let input = Buffer::from_vec(Vec::from_iter(0..256)).await?;
    let mut out = zeros(64);
    run!(module, "rounds", shape(1, 64), &input, &mut out)?;
    let expected = (0..64).map(|t| 63 - t + if t < 32 { 3 } else { 1 });
    assert_eq!(out.to_vec().await?, Vec::from_iter(expected));

    let sums = Vec::from_iter((0..64).map(|t| 4 * (63 - t) + 64 + 128 + 192));
    for name in ["small_copies", "bulk_copies", "pipeline"] {
        let mut out = zeros(64);
        run!(module, name, shape(1, 64), &input, &mut out)?;
        assert_eq!(out.to_vec().await?, sums, "{name}");
    }
    Ok(())
}

#[tokio::test]
async fn a_bulk_copy_is_checked_like_any_access() -> Result<()> {
    let Some(module) = KERNELS.load().await else { return Ok(()) };
    let _guard = enter(&emulator());
    let (input, mut out) = (Buffer::from_vec(Vec::from_iter(0..64)).await?, zeros(64));
    run!(module, "bulk_store", shape(1, 64), &input, &mut out, 0, 256)?;
    assert_eq!(out.to_vec().await?, Vec::from_iter((0..64).rev()));
    for (start, bytes, message) in [
        (4, 256, "offset 256 of argument 2"),
        (1, 16, "must be a multiple of 16"),
        (0, 24, "24 bytes, which is not a multiple of 16"),
    ] {
        assert_fault(
            run!(module, "bulk_store", shape(1, 64), &input, &mut zeros(64), start, bytes),
            &[message],
        );
    }
    Ok(())
}

#[tokio::test]
async fn the_misuse_of_a_barrier_is_reported() {
    let Some(module) = KERNELS.load().await else { return };
    let _guard = enter(&emulator());
    let outcome = run!(module, "arrives_without_waiting", shape(1, 64), &mut zeros(64));
    assert_fault(
        outcome,
        &["race on shared memory", &KERNELS.line_of("= values[63 - threadIdx.x]")],
    );
    for (initializer, count, arrivals, message) in [
        (64, 64, 1, "has not been initialized"),
        (0, 64, 1, "race on shared memory"),
        (0, 0, 1, "is for 0 arrivals"),
        (0, 3, 2, "lacks 1 arrivals in this phase, but gets 2"),
    ] {
        assert_fault(
            run!(module, "misused", shape(1, 64), initializer, count, arrivals),
            &[message],
        );
    }
}
