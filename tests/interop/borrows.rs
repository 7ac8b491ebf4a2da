//! cudarc's slices in launches and copies, while cudarc keeps them.

use cudarc::driver::DevicePtr;
use gpu_futures::cuda::{self, CompletedExt};
use gpu_futures::testing::Gate;
use gpu_futures::{ArgumentList, Buffer, Device, Error, Kernel, LaunchConfig, Result, Stream};

use super::{hold, is_pending, kinds_of_stream, on_cuda};

/// Adds 1 to one element for each thread. It is PTX, so that it needs no NVRTC.
pub async fn increment(device: &Device) -> Result<Kernel> {
    let ptx = ".version 7.0\n.target sm_52\n.address_size 64
        .visible .entry increment(.param .u64 from, .param .u64 to) {
            .reg .b32 i, value; .reg .b64 at;
            mov.u32 i, %tid.x;
            ld.param.u64 at, [from]; mad.wide.u32 at, i, 4, at; ld.u32 value, [at];
            add.u32 value, value, 1;
            ld.param.u64 at, [to]; mad.wide.u32 at, i, 4, at; st.u32 [at], value;
            ret;
        }";
    Kernel::builder("increment").ptx(ptx).load(device).await
}

pub fn threads(count: u32) -> LaunchConfig {
    LaunchConfig::new([1, 1, 1], [count, 1, 1])
}

#[test]
fn a_launch_follows_a_slice_s_stream_and_that_stream_the_launch() {
    on_cuda(async |device, context| {
        let (kernel, ours) = (increment(&device).await?, Stream::new(&device)?);
        let _guard = ours.enter();
        for theirs in kinds_of_stream(&context)? {
            let values = theirs.clone_htod(&[1u32, 2, 3, 4])?;
            let (mut from, mut to) = (theirs.alloc_zeros::<u32>(4)?, theirs.alloc_zeros::<u32>(4)?);
            let (before, during) = (hold(&theirs)?, Gate::hold(&ours)?);
            theirs.memcpy_dtod(&values, &mut from)?;
            // SAFETY: both views have two elements.
            let mut launched =
                unsafe { kernel.launch(threads(2), (&from.slice(2..), &mut to.slice_mut(1..3))) }?;
            drop(from);
            during.open();
            assert!(is_pending(&mut launched));
            before.open();
            assert_eq!(theirs.clone_dtoh(&to)?, [0, 4, 5, 0]);

            let during = Gate::hold(&ours)?;
            let mut args = ArgumentList::new();
            args.push(&values).push(&mut to);
            // SAFETY: both slices have four elements.
            unsafe { kernel.launch(threads(4), args) }?;
            assert!(is_pending(&mut theirs.completed()));
            during.open();
            assert_eq!(theirs.clone_dtoh(&to)?, [2, 3, 4, 5]);
        }
        Ok(())
    });
}

#[test]
fn copies_are_ordered_against_cudarc_s_other_streams_too() {
    on_cuda(async |device, context| {
        let (owner, other) = (context.new_stream()?, context.new_stream()?);
        let ours = Stream::new(&device)?;
        let _guard = ours.enter();
        let (values, mut slice) = (owner.clone_htod(&[1u8, 2, 3])?, owner.alloc_zeros::<u8>(3)?);
        let (mut seen, mut buffer) = (other.alloc_zeros::<u8>(3)?, Buffer::zeros(3)?);

        let gate = hold(&other)?;
        other.memcpy_dtod(&values, &mut slice)?;
        assert!(is_pending(&mut cuda::copy_from_slice(&mut buffer, &slice)?));
        gate.open();
        assert_eq!(buffer.to_vec().await?, [1, 2, 3]);

        let gate = Gate::hold(&ours)?;
        cuda::copy_to_slice(&mut slice.slice_mut(..2), &buffer.view(1..)?)?;
        other.memcpy_dtod(&slice, &mut seen)?;
        assert!(is_pending(&mut other.completed()));
        gate.open();
        assert_eq!(other.clone_dtoh(&seen)?, [2, 3, 3]);
        Ok(())
    });
}

#[test]
fn a_slice_is_refused_in_a_capture_or_at_another_length() {
    on_cuda(async |device, context| {
        let (kernel, ours) = (increment(&device).await?, Stream::new(&device)?);
        let slice = context.new_stream()?.clone_htod(&[7u32; 2])?;
        let mut buffer = Buffer::<u32>::zeros(3)?;
        let short = cuda::copy_from_slice(&mut buffer, &slice);
        assert!(matches!(short, Err(Error::LengthMismatch { .. })), "{short:?}");
        // SAFETY: both have two elements or more.
        let launch = || unsafe { kernel.launch(threads(2), (&slice, &mut buffer)) }.map(drop);
        assert!(matches!(ours.capture(launch), Err(Error::Capture { .. })));

        assert_eq!(buffer.to_vec().await?, [0; 3]);
        Ok(())
    });
}

#[test]
fn a_raw_range_follows_its_stream() {
    on_cuda(async |_, context| {
        let theirs = context.new_stream()?;
        let (values, mut tensor) = (theirs.clone_htod(&[1u16, 2, 3])?, theirs.alloc_zeros(3)?);
        let (stream, gate) = (cuda::adopt_stream(&theirs)?, hold(&theirs)?);
        theirs.memcpy_dtod(&values, &mut tensor)?;
        let address = tensor.device_ptr(&theirs).0;
        // SAFETY: the tensor has three elements, and its only use was queued on the stream.
        let buffer = unsafe { Buffer::<u16>::from_raw_parts(&stream, address + 2, 2, tensor) }?;
        let mut copy = Buffer::zeros(2)?;
        assert!(is_pending(&mut copy.copy_from(&buffer)?));
        let Err((error, _)) = cuda::into_slice(buffer, &theirs) else { panic!("it is not ours") };
        assert!(matches!(error, Error::Invalid { .. }), "{error}");
        gate.open();
        assert_eq!(copy.to_vec().await?, [2, 3]);
        Ok(())
    });
}
