//! cudarc's unified and pinned slices in launches and copies.

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Stream, cuda};

use super::borrows::{increment, threads};
use super::{hold, is_pending, on_cuda};

#[test]
fn unified_and_pinned_slices_are_arguments() {
    on_cuda(async |device, context| {
        let (kernel, ours) = (increment(&device).await?, Stream::new(&device)?);
        let (_guard, theirs) = (ours.enter(), context.new_stream()?);
        // SAFETY: the elements are written before they are read.
        let mut unified = unsafe { context.alloc_unified::<u32>(4, true) }?;
        // SAFETY: as above.
        let mut pinned = unsafe { context.alloc_pinned::<u32>(4) }?;
        let values = theirs.clone_htod(&[1u32, 2, 3, 4])?;

        let gate = hold(&theirs)?;
        theirs.memcpy_dtod(&values, &mut unified)?;
        // SAFETY: both slices have four elements.
        let mut launched = unsafe { kernel.launch(threads(4), (&unified, &mut pinned)) }?;
        // SAFETY: the view has two elements, and the slice has more.
        unsafe { kernel.launch(threads(2), (&pinned, &mut unified.slice_mut(1..3))) }?;
        assert!(is_pending(&mut launched));
        gate.open();
        // cudarc's own accessors must wait for the launches.
        assert_eq!(unified.as_slice()?, [1, 3, 4, 4]);
        assert_eq!(pinned.as_slice()?, [2, 3, 4, 5]);
        Ok(())
    });
}

#[test]
fn unified_and_pinned_slices_are_ends_of_copies() {
    on_cuda(async |device, context| {
        let (first, second) = (Stream::new(&device)?, Stream::new(&device)?);
        // SAFETY: the elements are written before they are read.
        let mut unified = unsafe { context.alloc_unified::<u32>(3, true) }?;
        // SAFETY: as above.
        let mut pinned = unsafe { context.alloc_pinned::<u32>(3) }?;
        let from = first.scope(Buffer::from_slice(&[7u32, 8, 9])).await?;
        let mut to = second.in_scope(|| Buffer::zeros(6))?;

        let gate = Gate::hold(&first)?;
        first.in_scope(|| cuda::copy_to_slice(&mut unified, &from))?;
        first.in_scope(|| cuda::copy_to_slice(&mut pinned, &from))?;
        let _guard = second.enter();
        let mut copied = cuda::copy_from_slice(&mut to.view_mut(..2)?, &unified.slice(1..))?;
        cuda::copy_from_slice(&mut to.view_mut(3..)?, &pinned)?;
        assert!(is_pending(&mut copied) && cuda::copy_from_slice(&mut to, &pinned).is_err());
        gate.open();
        drop((unified, pinned));
        assert_eq!(to.to_vec().await?, [8, 9, 0, 7, 8, 9]);
        Ok(())
    });
}
