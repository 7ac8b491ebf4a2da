//! Fills, copies, and the order between streams that share memory.

use half::{bf16, f16};

use super::{assert_contents, assert_held, assert_same, checks, cpu_stream, two_streams};
use crate::testing::Gate;
use crate::{
    Buffer, Copy2d, Device, Element, Error, PinnedBuffer, PlainData, Result, current_stream,
};

checks! {
    required: [
        fills_touch_only_their_range,
        fills_and_copies_may_be_empty_or_pinned,
        copies_keep_every_byte,
        structures_are_filled_and_copied,
        rows_and_ranges_leave_their_gaps,
        pinned_memory_is_used_in_stream_order,
        copies_cross_devices,
        streams_do_not_race_on_a_buffer,
        dropped_memory_is_reused_in_order,
        too_large_an_allocation_is_refused,
        graphs_replay,
    ],
}

/// Returns test bytes with a period of 251. No power of two is a multiple of that period, so a
/// misplaced chunk is detected.
fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

async fn fills_touch_only_their_range(_: &Device) -> Result<()> {
    async fn fill<T: Element>(value: T) -> Result<()> {
        for (len, range) in [(0, 0..0), (3, 3..3), (3, 1..2), (100_003, 1..100_002)] {
            let mut buffer = Buffer::zeros(len)?;
            let mut expected = vec![T::default(); len];
            buffer.view_mut(range.clone())?.fill(value)?;
            expected[range].fill(value);
            assert_same(&buffer.to_vec().await?, &expected);
        }
        Ok(())
    }

    macro_rules! each {
        ($($value:expr),*) => { $(fill($value).await?;)* };
    }
    each!(true, -2i8, 2u8, -0x102i16, 0x102u16, -0x102_0304i32, 0x102_0304u32);
    each!(i64::MIN + 1, u64::MAX - 1, f16::PI, bf16::PI, -0.1f32, -0.1f64);
    Ok(())
}

async fn fills_and_copies_may_be_empty_or_pinned(_: &Device) -> Result<()> {
    let mut buffer = Buffer::full(3, 1i16)?;
    let mut pinned = PinnedBuffer::<i16>::zeros(3).await?;
    pinned.view_mut(1..)?.fill(-2)?;
    pinned.view_mut(..0)?.fill(9)?;
    buffer.view_mut(3..)?.fill(9)?;
    buffer.view_mut(..0)?.copy_from(&pinned.view(..0)?)?;
    assert_same(&pinned.read().await?, &[0, -2, -2]);
    assert_contents(&buffer, &[1; 3]).await
}

async fn structures_are_filled_and_copied(_: &Device) -> Result<()> {
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    #[repr(C)]
    struct Pixel([u8; 3]);
    // SAFETY: the structure is an array of bytes.
    unsafe impl bytemuck::Zeroable for Pixel {}
    // SAFETY: as above.
    unsafe impl bytemuck::Pod for Pixel {}
    impl PlainData for Pixel {}

    let orange = Pixel([255, 165, 0]);
    let mut pixels = Buffer::<Pixel>::zeros(4)?;
    pixels.view_mut(1..3)?.copy_from(&Buffer::full(2, orange)?)?;
    assert_contents(&pixels, &[Pixel::default(), orange, orange, Pixel::default()]).await
}

async fn copies_keep_every_byte(_: &Device) -> Result<()> {
    for len in [2, 1001, (9 << 20) + 5] {
        let mut values = pattern(len);
        let from = Buffer::from_vec(values.clone()).await?;
        let mut to = Buffer::<u8>::zeros(len)?;
        assert_same(&from.to_vec().await?, &values);
        to.view_mut(..len - 1)?.copy_from(&from.view(1..)?)?;
        to.view_mut(len..)?.copy_from(&from.view(..0)?)?;
        values.rotate_left(1);
        assert_same(&to.view(1..)?.to_vec().await?, &values[1..]);
    }
    Ok(())
}

async fn rows_and_ranges_leave_their_gaps(_: &Device) -> Result<()> {
    let from = Buffer::from_slice(&[1u16, 2, 3, 4, 5]).await?;
    let mut to = Buffer::zeros(11)?;
    to.copy_2d(&from, Copy2d { rows: 2, columns: 2, to_pitch: 4, from_pitch: 3 })?;
    to.copy_ranges(&from, [(0..1, 10), (3..5, 7)])?;
    assert_contents(&to, &[1, 2, 0, 0, 4, 5, 0, 4, 5, 0, 1]).await
}

async fn pinned_memory_is_used_in_stream_order(_: &Device) -> Result<()> {
    const LEN: usize = 300_001;
    let values = Vec::from_iter(0..LEN as u32);
    let from = Buffer::from_slice(&values).await?;
    let mut to = Buffer::<u32>::zeros(LEN)?;
    let mut first = PinnedBuffer::zeros(LEN).await?;
    let mut second = PinnedBuffer::zeros(LEN).await?;

    // All of these results are wrong on a device that accesses host memory when the work is
    // submitted, instead of in stream order.
    let gate = Gate::hold(&current_stream()?)?;
    first.copy_from(&from)?;
    to.copy_from(&first)?;
    second.copy_from(&first)?;
    assert_held(&first.fill(0x0102_0304)?);
    gate.open();
    assert_same(&first.read().await?, &vec![0x0102_0304; LEN]);
    assert_same(&second.read().await?, &values);
    assert_contents(&to, &values).await
}

async fn copies_cross_devices(_: &Device) -> Result<()> {
    let cpu = cpu_stream()?;
    let values = pattern((8 << 20) + 3);
    let from = cpu.scope(Buffer::from_vec(values.clone())).await?;
    let mut back = cpu.in_scope(|| Buffer::zeros(values.len()))?;
    let mut here = Buffer::zeros(values.len())?;
    let _guard = cpu.enter();
    here.copy_from(&from)?;
    back.copy_from(&here)?;
    assert_contents(&back, &values).await
}

async fn streams_do_not_race_on_a_buffer(device: &Device) -> Result<()> {
    let (reader, rewriter) = two_streams(device)?;
    let mut shared = Buffer::<u16>::zeros(1000)?;
    let mut copy = Buffer::<u16>::zeros(1000)?;
    // The second round holds the reader, because only then is the read the only pending work that
    // the rewrite must wait for.
    for held in [&current_stream()?, &reader] {
        let gate = Gate::hold(held)?;
        shared.fill(1)?;
        assert_held(&reader.in_scope(|| copy.copy_from(&shared))?);
        assert_held(&rewriter.in_scope(|| shared.fill(2))?);
        gate.open();
        assert_same(&copy.to_vec().await?, &[1; 1000]);
        assert_same(&shared.to_vec().await?, &[2; 1000]);
    }
    Ok(())
}

async fn dropped_memory_is_reused_in_order(device: &Device) -> Result<()> {
    const LEN: usize = 5000;
    let (held, free) = two_streams(device)?;
    let mut kept = Buffer::zeros(8 * LEN)?;
    // These buffers are filled before the hold. Fills that ran after it would hide the damage from
    // a premature reuse of their memory.
    let temporaries: Result<Vec<_>> = (0..8u8).map(|value| Buffer::full(LEN, value)).collect();
    current_stream()?.await?;
    let gate = Gate::hold(&held)?;
    for (start, brief) in (0..).step_by(LEN).zip(temporaries?) {
        held.in_scope(|| kept.view_mut(start..start + LEN)?.copy_from(&brief))?;
        drop(brief);
        drop(free.in_scope(|| Buffer::full(LEN, u8::MAX))?);
    }
    assert_held(&held.completed());
    gate.open();
    assert_same(&kept.to_vec().await?, &Vec::from_iter((0..8).flat_map(|value| [value; LEN])));
    drop(kept);
    device.trim().await?;
    assert_contents(&Buffer::full(1, 9u8)?, &[9]).await
}

async fn too_large_an_allocation_is_refused(_: &Device) -> Result<()> {
    assert!(matches!(Buffer::<u8>::zeros(isize::MAX as usize), Err(Error::OutOfMemory { .. })));
    assert_contents(&Buffer::full(1, 9u8)?, &[9]).await
}

async fn graphs_replay(_: &Device) -> Result<()> {
    let mut from = Buffer::full(100, 1u32)?;
    let mut to = Buffer::<u32>::zeros(100)?;
    let graph = current_stream()?.capture(|| {
        to.copy_from(&from)?;
        from.fill(2).map(drop)
    })?;
    for expected in 0..3 {
        assert_same(&to.to_vec().await?, &[expected; 100]);
        graph.launch()?;
    }
    Ok(())
}
