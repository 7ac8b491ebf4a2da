//! Unwritten memory, overruns of local arrays, and lanes that are missing from an operation.

use gpu_futures::{Buffer, Check, CheckLevel, Copy2d, Device, Module, Result, ops};

use crate::support::{Kernels, assert_fault, emulator, enter, ptx, run, shape, zeros};

static KERNELS: Kernels = Kernels::new(include_str!("undefined.cu"));

fn uninit<T: gpu_futures::Element>(len: usize) -> Buffer<T> {
    // SAFETY: the emulator's memory is always initialized.
    unsafe { Buffer::uninit(len) }.unwrap()
}

#[tokio::test]
async fn a_forgotten_output_fails_its_download() -> Result<()> {
    let Some(module) = KERNELS.load().await else { return Ok(()) };
    let _guard = enter(&emulator());
    // The second round reuses the memory that the first round has written.
    for _ in 0..2 {
        let mut out = uninit::<i32>(64);
        run!(module, "number", shape(1, 63), &mut out)?;
        assert_eq!(out.view(..63)?.to_vec().await?, Vec::from_iter(0..63));
        let message =
            "download: nothing has written the elements 63..64 of its source, which has 64";
        assert_fault(out.to_vec().await.map(drop), &[message, "the check `unwritten`"]);
        out.view_mut(63..)?.fill(63)?;
        assert_eq!(out.to_vec().await?, Vec::from_iter(0..64));
    }
    drop(uninit::<i32>(64));
    assert_eq!(Buffer::from_vec(vec![5; 64]).await?.to_vec().await?, [5; 64]);
    Ok(())
}

#[tokio::test]
async fn a_kernel_may_load_unwritten_elements_but_must_discard_them() -> Result<()> {
    let Some(module) = KERNELS.load().await else { return Ok(()) };
    let _guard = enter(&emulator());
    let (mut input, mut out) = (uninit::<i32>(8), uninit::<i32>(8));
    run!(module, "number", shape(1, 5), &mut input)?;
    run!(module, "increment", shape(1, 2), &input, &mut out, 5)?;
    assert_eq!(out.to_vec().await?, [1, 2, 3, 4, 5, -1, -1, -1]);
    let read = "read of 4 bytes at offset 20 of argument 1, which nothing has written";
    let lines = ["int4 four =", "values[i] + 1"].map(|it| KERNELS.line_of(it));
    assert_fault(
        run!(module, "increment", shape(1, 2), &input, &mut out, 6),
        &[read, &lines[0], &lines[1]],
    );
    assert_fault(ops::sum(&input)?.await.map(drop), &["which nothing has written"]);

    let outcome = run!(module, "accumulate", shape(1, 1), &mut uninit::<i32>(1));
    assert_fault(outcome, &["nothing has written; the value goes into an atomic operation"]);
    let mut slot = uninit::<i32>(1);
    run!(module, "replace", shape(1, 1), &mut slot)?;
    assert_eq!(slot.to_vec().await?, [1]);
    Ok(())
}

#[tokio::test]
async fn padding_and_bit_fields_are_no_use_of_unwritten_memory() -> Result<()> {
    let Some(module) = KERNELS.load().await else { return Ok(()) };
    let _guard = enter(&emulator());
    let mut out = zeros(16);
    run!(module, "structures", shape(1, 2), &mut out, 1)?;
    let out = out.to_vec().await?;
    assert_eq!((&out[..3], out[8]), (&[1; 3][..], 201));
    let outcome = run!(module, "structures", shape(1, 1), &mut zeros(16), 1);
    assert_fault(outcome, &["`points`, which no thread has written"]);
    assert_fault(
        run!(module, "set_a_bit", shape(1, 1), &mut uninit::<i32>(1)),
        &["nothing has written"],
    );
    Ok(())
}

#[tokio::test]
async fn copies_pass_unwritten_elements_on_and_products_use_them() -> Result<()> {
    let _guard = enter(&emulator());
    let (mut half, mut copy) = (uninit::<f32>(8), Buffer::full(12, 2.0f32)?);
    let shape = Copy2d { rows: 2, columns: 2, to_pitch: 4, from_pitch: 2 };
    half.copy_2d(&copy, shape)?;
    copy.view_mut(3..11)?.copy_from(&half)?;
    assert_eq!(copy.view(..5)?.to_vec().await?, [2.0; 5]);
    assert_fault(copy.to_vec().await.map(drop), &["the elements 5..7 of its source"]);

    let (ones, mut product) = (Buffer::full(8, 1.0f32)?, uninit::<f32>(4));
    let shape = ops::MatMulShape { rows: 2, inner: 4, columns: 2 };
    ops::matmul(&mut product, &ones, &ones, shape)?;
    assert_eq!(product.to_vec().await?, [4.0; 4]);
    let outcome = ops::matmul(&mut product, &ones, &half, shape)?.await;
    assert_fault(outcome, &["matmul: nothing has written the elements 2..4 of the right matrix"]);
    Ok(())
}

#[tokio::test]
async fn each_call_starts_with_unwritten_local_memory() -> Result<()> {
    let Some(module) = KERNELS.load().await else { return Ok(()) };
    let _guard = enter(&emulator());
    let mut out = zeros(1);
    run!(module, "stale_frame", shape(1, 1), &mut out, 9, 8)?;
    assert_eq!(out.to_vec().await?, [808]);
    let parts = ["local memory, which nothing has written", &KERNELS.line_of("return own[at]")];
    assert_fault(run!(module, "stale_frame", shape(1, 1), &mut out, 8, 8), &parts);
    Ok(())
}

#[tokio::test]
async fn a_pointer_stays_within_its_local_array() -> Result<()> {
    let Some(module) = KERNELS.load().await else { return Ok(()) };
    let _guard = enter(&emulator());
    let mut out = zeros(1);
    run!(module, "two_arrays", shape(1, 1), &mut out, 7, 0)?;
    assert_eq!(out.to_vec().await?, [10]);
    let outcome = run!(module, "two_arrays", shape(1, 1), &mut zeros(1), 8, 0);
    let overrun = "write of 4 bytes at offset 32 of a local array, which has 32 bytes";
    assert_fault(outcome, &[overrun, &KERNELS.line_of("to[at] =")]);
    let outcome = run!(module, "two_arrays", shape(1, 1), &mut zeros(1), 0, -1);
    assert_fault(outcome, &["offset -4 of a local array", "the check `local-arrays`"]);

    let text = ptx(".entry named() { .local .u32 a[2]; .local .u32 b[2]; st.local.u32 [a+8], 1; }");
    let module = Module::builder().ptx(text).load(&emulator()).await?;
    assert_fault(run!(module, "named", shape(1, 1),), &["offset 8 of a local array, which has 8"]);
    Ok(())
}

#[tokio::test]
async fn a_mask_must_have_its_own_lane_and_the_lanes_whose_values_are_used() -> Result<()> {
    let Some(module) = KERNELS.load().await else { return Ok(()) };
    let _guard = enter(&emulator());
    let mut out = zeros(32);
    run!(module, "warp_sum", shape(1, 32), &mut out, 20, 20)?;
    assert_eq!(out.to_vec().await?[0], 20);
    let lines = ["int other =", "*out = sum"].map(|it| KERNELS.line_of(it));
    let parts = ["shuffle from lane 20, which is not running", &lines[0], &lines[1]];
    for threads in [32, 20] {
        assert_fault(run!(module, "warp_sum", shape(1, threads), &mut zeros(1), 20, 21), &parts);
    }
    for operation in 0..3 {
        run!(module, "with_mask", shape(1, 32), &mut zeros(32), 0xffffu32, 16, operation)?;
        let outcome =
            run!(module, "with_mask", shape(1, 32), &mut zeros(32), 0xffffu32, 17, operation);
        assert_fault(outcome, &["lane 16 is not in its own mask, 0x0000ffff", "`warp-masks`"]);
    }
    let outcome = run!(module, "with_mask", shape(1, 32), &mut zeros(32), 0b111u32, 3, 0);
    assert_fault(outcome, &["shuffle from lane 3"]);
    Ok(())
}

#[tokio::test]
async fn each_check_can_be_turned_on_and_off() -> Result<()> {
    let Some(_) = KERNELS.load().await else { return Ok(()) };
    let device = Device::open("emulator:3")?;
    let _guard = enter(&device);
    let module = Module::builder().cuda(include_str!("undefined.cu")).load(&device).await?;
    run!(module, "rounds", shape(1, 64), &mut zeros(64), 80)?;
    device.set_check(Check::SkippedBarriers, CheckLevel::Deny)?;
    run!(module, "rounds", shape(1, 64), &mut zeros(64), 128)?;
    let outcome = run!(module, "rounds", shape(1, 64), &mut zeros(64), 80);
    assert_fault(
        outcome,
        &["only 16 of 64 threads reach a barrier", &KERNELS.line_of("    __syncthreads")],
    );

    for check in [Check::Unwritten, Check::LocalArrays, Check::WarpMasks] {
        device.set_check(check, CheckLevel::Allow)?;
    }
    let mut out = uninit::<i32>(4);
    run!(module, "increment", shape(1, 1), &uninit::<i32>(4), &mut out, 4)?;
    assert_eq!(uninit::<i32>(3).to_vec().await?.len(), 3);
    run!(module, "two_arrays", shape(1, 1), &mut zeros(1), 8, 0)?;
    run!(module, "warp_sum", shape(1, 32), &mut out, 20, 21)?;
    run!(module, "with_mask", shape(1, 32), &mut zeros(32), 0xffffu32, 17, 1)
}
