//! Copies between two GPUs.

use super::raw::*;
use crate::stand_in::does_not_apply;

/// A GPU that fails this has an IOMMU in the way, and the crate copies through the host on it.
#[test]
fn a_peer_copies_from_a_pool_that_it_was_given_access_to() {
    const BYTES: usize = 1 << 20;
    run(|gpu| {
        let (mut count, mut can_access) = (0, 0);
        cu!(cuDeviceGetCount(&raw mut count));
        let peer = (gpu.device + 1) % count;
        if count > 1 {
            cu!(cuDeviceCanAccessPeer(&raw mut can_access, peer, gpu.device));
        }
        if can_access == 0 {
            return does_not_apply("it needs two GPUs that are peers");
        }
        let [stream] = streams();
        let source = made!(cuMemAllocAsync(BYTES, stream));
        cu!(cuMemsetD8Async(source, 7u8, BYTES, stream));
        cu!(cuStreamSynchronize(stream));

        let pool = made!(cuDeviceGetMemPool(gpu.device));
        let context = made!(cuDevicePrimaryCtxRetain(peer));
        cu!(cuCtxSetCurrent(context));
        cu!(cuCtxEnablePeerAccess(gpu.context, 0u32));
        // The description means this device, for reading and writing.
        cu!(cuMemPoolSetAccess(pool, [1, peer, 3].as_ptr(), 1usize));
        let ([stream], mut seen) = (streams(), vec![0u8; BYTES]);
        let target = made!(cuMemAllocAsync(BYTES, stream));
        cu!(cuMemcpyDtoDAsync_v2(target, source, BYTES, stream));
        cu!(cuMemcpyDtoHAsync_v2(seen.as_mut_ptr(), target, BYTES, stream));
        cu!(cuStreamSynchronize(stream));
        assert!(seen == [7; BYTES]);
    });
}
