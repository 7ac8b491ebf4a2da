//! Copies within a buffer, of many ranges, and of rows.

use gpu_futures::testing::{self, Gate};
use gpu_futures::{Buffer, Copy2d, Element, Error, PinnedBuffer, Result, View};

use crate::support::{Rig, assert_fault, cpu_stream};

fn counting(len: usize) -> Vec<u32> {
    (0..len as u32).collect()
}

#[tokio::test]
async fn a_copy_within_a_buffer_is_right_at_any_overlap() -> Result<()> {
    let _rig = Rig::new().await;
    // The last length goes through the temporary block in several pieces.
    for len in [0, 1, 100, 600_000] {
        let distances = [0, 1, len / 32, len / 32 + 1, len / 2, len];
        for (from, to) in distances.into_iter().flat_map(|by| [(1, 1 + by), (1 + by, 1)]) {
            let mut expected = counting(from.max(to) + len + 1);
            let mut buffer = Buffer::from_slice(&expected).await?;
            buffer.copy_within(from..from + len, to)?;
            expected.copy_within(from..from + len, to);
            assert!(buffer.to_vec().await? == expected, "{len} from {from} to {to}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn ranges_of_any_alignment_reach_device_and_pinned_memory() -> Result<()> {
    async fn check<T: Element>(values: Vec<T>) -> Result<()> {
        let ranges = (0..300).rev().map(|n| (n * 7 % 50..n * 7 % 50 + n % 41, n * 43 + n % 3));
        let mut expected = vec![T::default(); 300 * 43];
        for (range, start) in ranges.clone() {
            expected[start..start + range.len()].copy_from_slice(&values[range]);
        }
        let (from, mut to) = (Buffer::from_vec(values).await?, Buffer::zeros(expected.len())?);
        let mut pinned = PinnedBuffer::zeros(expected.len()).await?;
        to.copy_ranges(&from, ranges.clone())?;
        to.copy_ranges(&from, [])?;
        pinned.copy_ranges(&from, ranges)?;
        assert!(to.to_vec().await? == expected && *pinned.read().await? == expected);
        Ok(())
    }
    let _rig = Rig::new().await;
    check((1..100u8).collect()).await?;
    check((1..100u64).map(|n| n << 40 | n).collect()).await
}

#[tokio::test]
async fn rows_are_copied_between_any_pitches() -> Result<()> {
    let _rig = Rig::new().await;
    let values = Vec::from_iter(1..=4000u16);
    let from = Buffer::from_slice(&values).await?;
    for (start, [rows, columns, to_pitch, from_pitch]) in [
        (0, [9, 64, 128, 80]),
        (1, [70, 3, 5, 11]),
        (3, [4, 17, 17, 0]),
        (2, [5, 6, 6, 6]),
        (0, [1, 5, 0, usize::MAX]),
        (0, [0, usize::MAX, 0, 0]),
    ] {
        let (mut to, mut expected) = (Buffer::zeros(1200)?, vec![0; 1200]);
        let shape = Copy2d { rows, columns, to_pitch, from_pitch };
        to.view_mut(start..)?.copy_2d(&from.view(2 * start..)?, shape)?;
        for row in 0..rows {
            let source = &values[2 * start + row * from_pitch..][..columns];
            expected[start + row * to_pitch..][..columns].copy_from_slice(source);
        }
        assert!(to.to_vec().await? == expected, "{shape:?}");
    }
    Ok(())
}

#[tokio::test]
async fn they_replay_in_a_graph() -> Result<()> {
    let rig = Rig::new().await;
    let (mut from, mut to) = (Buffer::zeros(100)?, Buffer::zeros(100)?);
    let graph = rig.stream().capture(|| {
        from.copy_within(1.., 0)?;
        to.copy_ranges(&from, [(0..2, 98), (5..6, 0)])?;
        let shape = Copy2d { rows: 2, columns: 1, to_pitch: 2, from_pitch: 10 };
        to.view_mut(1..)?.copy_2d(&from, shape).map(drop)
    })?;
    from.copy_from_slice(&counting(100)).await?;
    graph.launch()?;
    graph.launch()?;
    let to = to.to_vec().await?;
    assert_eq!((&to[..4], &to[98..]), (&[7, 2, 0, 12][..], &[2, 3][..]));
    Ok(())
}

#[tokio::test]
async fn a_refused_copy_names_its_cause_and_changes_nothing() -> Result<()> {
    let _rig = Rig::new().await;
    let (from, mut to) = (Buffer::full(10, 1u32)?, Buffer::zeros(10)?);
    let rows = |rows, to_pitch, from_pitch| Copy2d { rows, columns: 2, to_pitch, from_pitch };
    for outcome in [
        to.copy_within(5..11, 0),
        to.copy_within(..5, 6),
        to.copy_within(..5, usize::MAX),
        to.copy_ranges(&from, [(0..1, 0), (9..11, 2)]),
        to.copy_ranges(&from, [(0..1, 0), (0..2, usize::MAX)]),
        to.copy_2d(&from, rows(3, 2, 5)),
        to.copy_2d(&from, rows(usize::MAX, usize::MAX, 0)),
    ] {
        assert!(matches!(outcome, Err(Error::OutOfRange { .. })), "{outcome:?}");
    }
    for (outcome, text) in [
        (to.copy_ranges(&from, [(0..2, 3), (0..4, 0)]), "index 3"),
        (to.copy_ranges(&from, std::iter::repeat((0..0, 0))), "65536"),
        (to.copy_2d(&from, rows(2, 1, 2)), "to_pitch"),
    ] {
        let error = outcome.unwrap_err();
        assert!(
            matches!(error, Error::Invalid { .. }) && error.to_string().contains(text),
            "{error}"
        );
    }
    assert_eq!(to.to_vec().await?, [0; 10]);
    Ok(())
}

#[tokio::test]
async fn a_copy_of_some_ranges_does_not_heal_the_rest() -> Result<()> {
    let (broken, _guard) = (cpu_stream(0), cpu_stream(0).enter());
    let (from, mut to) = (Buffer::full(4, 1u8)?, Buffer::zeros(4)?);
    testing::fault(&broken)?;
    broken.in_scope(|| to.fill(2))?;
    to.copy_ranges(&from, [(0..1, 0), (3..4, 3)])?.await?;
    assert_fault(to.to_vec().await, "");
    Ok(())
}

#[test]
fn a_plain_thread_blocks_for_a_pinned_buffer() -> Result<()> {
    let rig = Rig::blocking();
    let stream = rig.stream();
    let _guard = stream.enter();
    let mut pinned = futures::executor::block_on(PinnedBuffer::<u8>::zeros(2))?;
    let mut buffer = Buffer::zeros(2)?;
    let hold_briefly = || {
        let gate = Gate::hold(&stream)?;
        // It only gives an access that fails to wait the time to show it.
        let pause = std::time::Duration::from_millis(20);
        Result::<_>::Ok(std::thread::spawn(move || (std::thread::sleep(pause), gate.open())))
    };
    pinned.blocking_write()?.fill(1);
    hold_briefly()?;
    buffer.copy_from(&pinned)?;
    pinned.blocking_write()?.fill(2);
    hold_briefly()?;
    pinned.copy_from(&buffer)?;
    assert_eq!(*pinned.blocking_read()?, [1, 1]);
    Ok(())
}

#[tokio::test]
async fn a_view_of_a_view_outlives_it() -> Result<()> {
    fn middle(buffer: &Buffer<u32>) -> Result<View<'_, u32>> {
        buffer.view(1..)?.view(..2)
    }
    let _rig = Rig::new().await;
    assert_eq!(middle(&Buffer::from_vec(counting(4)).await?)?.to_vec().await?, [1, 2]);
    Ok(())
}

#[tokio::test]
async fn an_empty_copy_between_devices_is_ordered_like_any_other() -> Result<()> {
    let other_device = crate::backends::polled_device().default_stream();
    let from = other_device.in_scope(|| Buffer::<u8>::zeros(0))?;
    let stream = crate::support::cpu_stream(2);
    let _guard = stream.enter();
    let mut to = Buffer::<u8>::zeros(0)?;
    let gate = gpu_futures::testing::Gate::hold(&stream)?;
    let copied = to.copy_from(&from)?;
    assert!(!copied.query()?);
    gate.open();
    copied.await
}
