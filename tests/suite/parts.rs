//! Parts of a buffer, casts, structures, and memory from elsewhere.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use gpu_futures::testing::{self, Gate};
use gpu_futures::{
    Buffer, Error, Kernel, LaunchConfig, PinnedBuffer, PlainData, Reads, Result, Writes,
};

use crate::support::{Rig, assert_fault, cpu_stream, eventually, isolated, with_cuda};

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Slot {
    page: u32,
    offset: u32,
    weight: f32,
}

impl Default for Slot {
    fn default() -> Self {
        Self { page: u32::MAX, offset: 1, weight: 1.0 }
    }
}

impl PlainData for Slot {}

#[tokio::test]
async fn parts_lie_in_a_row_and_follow_the_whole_but_not_each_other() -> Result<()> {
    let rig = Rig::new().await;
    let [earlier, held, free] = rig.streams();
    let mut whole = Buffer::from_slice(&[0u16, 1, 2, 3, 4, 5, 6]).await?;
    let (before, gate) = (Gate::hold(&earlier)?, Gate::hold(&held)?);
    earlier.in_scope(|| whole.view_mut(6..)?.fill(60))?;
    let start = whole.address();
    let mut parts = whole.into_chunks(3)?;
    let layout = Vec::from_iter(parts.iter().map(|part| (part.address() - start, part.len())));
    assert_eq!(layout, [(0, 3), (6, 3), (12, 1)]);

    let stuck = held.in_scope(|| parts[0].view_mut(1..)?.fill(8))?;
    let filled = free.in_scope(|| parts[1].view_mut(..1)?.fill(9))?;
    assert_eq!(filled.query(), Ok(false));
    before.open();
    assert_eq!(parts[1].to_vec().await?, [9, 4, 5]);
    assert_eq!(parts[2].to_vec().await?, [60]);
    assert_eq!(stuck.query(), Ok(false));
    gate.open();
    let smaller = parts.remove(0).into_chunks(2)?;
    assert_eq!((smaller[0].to_vec().await?, smaller[1].to_vec().await?), (vec![0, 8], vec![8]));
    Ok(())
}

#[tokio::test]
async fn the_block_s_next_owner_waits_for_every_part() -> Result<()> {
    let rig = Rig::new().await;
    if !isolated() {
        return Ok(());
    }
    let streams: [_; 2] = rig.streams();
    rig.device.set_memory_limit(4096);
    let mut parts = Buffer::<u8>::zeros(4096)?.into_chunks(2048)?;
    let gates = [Gate::hold(&streams[0])?, Gate::hold(&streams[1])?];
    for stream in &streams {
        assert_eq!(rig.device.memory_stats().in_use, 4096);
        stream.in_scope(|| parts.remove(0).fill(1))?;
    }
    assert_eq!(rig.device.memory_stats().in_use, 0);
    let next = Buffer::full(4096, 2u8)?;
    for (gate, stream) in gates.into_iter().zip(&streams).rev() {
        assert_eq!(rig.device.default_stream().query(), Ok(false));
        gate.open();
        stream.completed().await?;
    }
    assert!(next.to_vec().await? == [2; 4096]);
    Ok(())
}

#[tokio::test]
async fn a_fault_reaches_every_part_and_each_heals_alone() -> Result<()> {
    let (broken, _guard) = (cpu_stream(0), cpu_stream(0).enter());
    let mut whole = Buffer::<u8>::zeros(4)?;
    testing::fault(&broken)?;
    broken.in_scope(|| whole.fill(1))?;
    let mut parts = whole.into_chunks(2)?;
    parts[0].fill(2)?;
    assert_eq!(parts[0].to_vec().await?, [2, 2]);
    assert_fault(parts[1].to_vec().await, "");
    Ok(())
}

#[tokio::test]
async fn one_kernel_takes_the_pool_and_a_page_table() -> Result<()> {
    let rig = Rig::new().await;
    let source = r#"extern "C" __global__ void append(int* pool, const unsigned* table) {
        pool[table[1] * 4 + threadIdx.x] = pool[table[0] * 4 + threadIdx.x] + 1;
    }"#;
    let body = |_: u64, _: &[u32], from: Reads<Vec<&[i32]>>, mut to: Writes<Vec<&mut [i32]>>| {
        to.0[0].iter_mut().zip(from.0[0]).for_each(|(to, from)| *to = from + 1);
    };
    let append = with_cuda(Kernel::builder("append"), source).cpu(body).load(&rig.device).await?;
    let [held, free] = rig.streams();
    let mut pages = Buffer::from_vec((0..16).collect::<Vec<i32>>()).await?.into_chunks(4)?;
    let tables = [Buffer::from_slice(&[0u32, 3]).await?, Buffer::from_slice(&[0u32, 1]).await?];
    let (pool, gate) = (pages[0].address(), Gate::hold(&held)?);
    let mut launch = |table: &Buffer<u32>, written: usize| {
        let [from, to] = pages.get_disjoint_mut([0, written]).unwrap();
        let args = (pool, table, Reads([&*from]), Writes([to]));
        // SAFETY: the table names the two declared pages, which have an element for each thread.
        unsafe { append.launch(LaunchConfig::new([1, 1, 1], [4, 1, 1]), args) }
    };
    let stuck = held.in_scope(|| launch(&tables[0], 3))?;
    free.in_scope(|| launch(&tables[1], 1))?;
    assert_eq!(pages[1].to_vec().await?, [1, 2, 3, 4]);
    assert_eq!(stuck.query(), Ok(false));
    gate.open();
    assert_eq!(pages[3].to_vec().await?, [1, 2, 3, 4]);
    assert_eq!(pages[2].to_vec().await?, [8, 9, 10, 11]);
    Ok(())
}

#[tokio::test]
async fn a_split_is_refused_for_no_length_too_many_parts_or_a_graph() -> Result<()> {
    let rig = Rig::new().await;
    let refused = |buffer: Buffer<u8>, len, text: &str| {
        let address = buffer.address();
        let (error, buffer) = buffer.into_chunks(len).unwrap_err();
        assert_eq!(buffer.address(), address, "the buffer is handed back");
        assert!(
            matches!(error, Error::Invalid { .. }) && error.to_string().contains(text),
            "{error}"
        );
    };
    refused(Buffer::zeros(4)?, 0, "at least 1");
    refused(Buffer::zeros((1 << 22) + 1)?, 1, "4194305 parts");
    let mut captured = Buffer::zeros(4)?;
    let graph = rig.stream().capture(|| captured.fill(1).map(drop))?;
    refused(captured, 2, "graph");
    graph.launch()?.await?;

    assert!(Buffer::<u8>::zeros(0)?.into_chunks(1)?.is_empty());
    assert_eq!(Buffer::<u64>::zeros(3)?.into_chunks(usize::MAX)?[0].len(), 3);
    Ok(())
}

#[tokio::test]
async fn structures_fill_copy_and_reach_kernels() -> Result<()> {
    let rig = Rig::new().await;
    let source = r#"struct Slot { unsigned page, offset; float weight; };
        extern "C" __global__ void weigh(Slot* slots, Slot by) { slots[threadIdx.x].weight *= by.weight; }"#;
    let body =
        |slots: &mut [Slot], by: Slot| slots.iter_mut().for_each(|it| it.weight *= by.weight);
    let weigh = with_cuda(Kernel::builder("weigh"), source).cpu(body).load(&rig.device).await?;
    let slot = Slot { page: 7, offset: 8, weight: 0.5 };

    let mut slots = Buffer::<Slot>::zeros(13)?;
    slots.view_mut(1..12)?.fill(slot)?;
    // SAFETY: the view has an element for each thread.
    unsafe {
        weigh.launch(LaunchConfig::new([1, 1, 1], [2, 1, 1]), (slots.view_mut(3..5)?, slot))
    }?;
    let mut expected = [Slot::zeroed(); 13];
    expected[1..12].fill(slot);
    expected[3..5].fill(Slot { weight: 0.25, ..slot });
    let mut pinned = PinnedBuffer::zeros(13).await?;
    pinned.copy_from(&slots)?;
    assert_eq!(*pinned.read().await?, expected);

    // Chunks of a transfer are powers of two in bytes, which 12 does not divide.
    let many = Vec::from_iter((0..400_000).map(|page| Slot { page, ..slot }));
    assert!(Buffer::from_slice(&many).await?.to_vec().await? == many);
    assert!(Buffer::from_vec(many.clone()).await?.to_vec().await? == many);

    let mut bytes = Buffer::<u8>::zeros(24)?;
    // SAFETY: it is refused.
    let wrong = unsafe { weigh.launch(LaunchConfig::for_len(1), (&mut bytes, slot)) };
    assert!(matches!(wrong, Err(Error::Arguments { .. })), "{wrong:?}");
    assert!(matches!(Buffer::<Slot>::zeros(usize::MAX / 8), Err(Error::SizeOverflow { .. })));
    Ok(())
}

#[tokio::test]
async fn a_cast_shares_the_bytes_and_their_order() -> Result<()> {
    let rig = Rig::new().await;
    let held = rig.stream();
    let mut floats = Buffer::full(3, 1.0f32)?;
    let gate = Gate::hold(&held)?;
    held.in_scope(|| floats.view_mut(..2)?.cast::<u64>()?.fill(7))?;
    let slots = floats.cast::<Slot>()?;
    let mut bytes = Buffer::<u8>::zeros(4)?;
    assert_eq!(bytes.copy_from(&slots.view(..)?.cast::<u8>()?.view(8..)?)?.query(), Ok(false));
    gate.open();
    assert_eq!(slots.to_vec().await?, [Slot { page: 7, offset: 0, weight: 1.0 }]);
    assert_eq!(bytes.to_vec().await?, 1.0f32.to_le_bytes());
    Ok(())
}

#[tokio::test]
async fn a_wrong_cast_is_a_typed_error_and_loses_nothing() -> Result<()> {
    let _rig = Rig::new().await;
    let bytes = Buffer::full(10, 2u8)?;
    let misaligned = bytes.view(2..6)?.cast::<u32>();
    assert!(matches!(misaligned, Err(Error::Misaligned { align: 4, .. })), "{misaligned:?}");
    let (error, bytes) = bytes.cast::<u32>().unwrap_err();
    assert!(matches!(error, Error::CastSize { bytes: 10, element_size: 4, .. }), "{error}");

    let (error, part) = bytes.into_chunks(2)?.remove(1).cast::<Slot>().unwrap_err();
    assert!(matches!(error, Error::Misaligned { align: 4, .. }), "{error}");
    assert_eq!(part.cast::<u16>()?.to_vec().await?, [0x0202]);
    Ok(())
}

#[tokio::test]
async fn an_allocation_without_a_fill_queues_no_write() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let _guard = cpu_stream(0).enter();
    drop(Buffer::full(1000, 5u8)?);
    // SAFETY: the block is that of the buffer just dropped, which wrote all of it.
    assert!(unsafe { Buffer::<u8>::uninit(1000) }?.to_vec().await? == [5; 1000]);
    Ok(())
}

#[tokio::test]
async fn a_raw_range_keeps_its_owner_until_its_work_has_ended() -> Result<()> {
    let rig = Rig::new().await;
    let [theirs, held] = rig.streams();
    let tensor = Arc::new(theirs.in_scope(|| Buffer::full(4, 3u32))?);
    let borrow = |address, len| {
        // SAFETY: the tensor's fill is on that stream, and a range that is not in it is refused.
        unsafe { Buffer::<u32>::from_raw_parts(&theirs, address, len, Arc::clone(&tensor)) }
    };
    assert!(matches!(borrow(tensor.address() + 1, 1), Err(Error::Misaligned { .. })));
    assert!(matches!(borrow(0, 1), Err(Error::Invalid { .. })));
    assert!(matches!(borrow(u64::MAX - 3, 2), Err(Error::SizeOverflow { .. })));
    assert!(borrow(0, 0)?.is_empty());
    eventually("those owners are dropped", || Arc::strong_count(&tensor) == 1).await;

    let (mut borrowed, gate) = (borrow(tensor.address() + 4, 2)?, Gate::hold(&held)?);
    assert_eq!(borrowed.to_vec().await?, [3, 3]);
    held.in_scope(|| borrowed.fill(9))?;
    drop(borrowed);
    // It only gives an early release the time to show.
    tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    assert_eq!(Arc::strong_count(&tensor), 2);
    gate.open();
    eventually("the owner is dropped", || Arc::strong_count(&tensor) == 1).await;
    assert_eq!(tensor.to_vec().await?, [3, 9, 9, 3]);
    Ok(())
}

#[tokio::test]
async fn every_buffer_is_aligned_as_on_cuda() -> Result<()> {
    let _rig = Rig::new().await;
    for len in [1, 3, 64, 100, 1000, 5000, 1 << 20].repeat(3) {
        let (buffer, pinned) =
            (Buffer::<u8>::zeros(len)?, gpu_futures::PinnedBuffer::<u8>::zeros(len).await?);
        assert_eq!([buffer.address() % 256, pinned.address() % 256], [0, 0], "{len} bytes");
    }
    Ok(())
}
