//! Faults and invalid values do not get past the crate in a cudarc slice.

use gpu_futures::cuda::{self, CompletedExt};
use gpu_futures::testing::{Gate, fault};
use gpu_futures::{Buffer, Device, Error, Result, Stream};

use super::{kinds_of_stream, on_cuda};

/// Returns a stream that faults once the gate is opened.
fn failing(device: &Device) -> Result<(Stream, Gate)> {
    let (stream, source) = (Stream::new(device)?, Stream::new(&Device::open("cpu")?)?);
    let gate = Gate::hold(&source)?;
    fault(&source).and(stream.wait_stream(&source)).map(|()| (stream, gate))
}

#[track_caller]
fn assert_fault<T: std::fmt::Debug>(result: Result<T>) {
    assert!(
        matches!(&result, Err(Error::Fault { message }) if message.contains("injected")),
        "{result:?}"
    );
}

#[test]
fn a_slice_that_failed_work_should_have_written_is_not_read() {
    on_cuda(async |device, context| {
        let streams = kinds_of_stream(&context)?;
        for (theirs, is_lent) in streams.iter().flat_map(|it| [(it, true), (it, false)]) {
            let mut slice = theirs.alloc_zeros::<u8>(2)?;
            let (ours, gate) = failing(&device)?;
            let ones = ours.in_scope(|| Buffer::full(2, 1u8))?;
            if is_lent {
                ours.in_scope(|| cuda::copy_to_slice(&mut slice, &ones))?;
            } else {
                slice = cuda::into_slice(ones, theirs).map_err(Error::from)?;
            }
            gate.open();
            assert_fault(theirs.completed().await);
            // After this wait, no `Stream` for the slice's stream is left.
            device.trim().await?;
            assert_fault(theirs.completed().await);

            let copy = async { cuda::copy_from_slice(&mut Buffer::zeros(2)?, &slice)?.await };
            assert_fault(Stream::new(&device)?.scope(copy).await);
            let back = cuda::from_slice(slice).map_err(|(error, _)| error)?;
            assert_fault(Stream::new(&device)?.scope(back.to_vec()).await);

            cuda::adopt_stream(theirs)?.clear_fault()?;
            theirs.completed().await?;
        }
        Ok(())
    });
}

#[test]
fn a_bad_buffer_is_not_handed_over_and_a_failed_read_spoils_no_slice() {
    on_cuda(async |device, context| {
        let theirs = context.new_stream()?;
        let (slice, mut bad) = (theirs.clone_htod(&[7u8])?, Buffer::zeros(1)?);
        let (ours, gate) = failing(&device)?;
        let copied = ours.in_scope(|| cuda::copy_from_slice(&mut bad, &slice))?;
        gate.open();
        assert_fault(copied.await);
        assert_fault(cuda::into_slice(bad, &theirs).map_err(Error::from));
        Ok(theirs.completed().await?)
    });
}

#[test]
fn cudarc_is_given_no_bool_that_it_would_read_unchecked() {
    on_cuda(async |_, context| {
        let (theirs, flags) = (context.new_stream()?, Buffer::full(1, true)?);
        let mut slice = theirs.clone_htod(&[false])?;
        let copied = cuda::copy_to_slice(&mut slice, &flags).unwrap_err();
        let (moved, flags) = cuda::into_slice(flags, &theirs).unwrap_err();
        for error in [copied, moved] {
            assert!(error.to_string().contains("`cast` them to `u8`"), "{error}");
        }
        let bytes = cuda::into_slice(flags.cast::<u8>().unwrap(), &theirs).unwrap();
        assert_eq!(theirs.clone_dtoh(&bytes)?, [1]);
        Ok(())
    });
}
