//! The stack of contexts, their limits and their lifetimes.

use crate::support::*;

#[test]
fn contexts_form_a_stack_and_each_has_its_own_limits() {
    const STACK_SIZE: u32 = 0;
    reports_nothing(|| {
        let (first, second) = (made!(cuCtxGetCurrent()), made!(cuCtxCreate_v2(0, 1)));
        cu!(cuCtxSetLimit(STACK_SIZE, 4096usize));
        cu!(cuCtxPushCurrent_v2(first));
        assert_eq!((made!(cuCtxGetDevice()), made!(cuCtxGetLimit(STACK_SIZE))), (0, 1024));
        assert_eq!(made!(cuCtxPopCurrent_v2()), first);
        assert_eq!((made!(cuCtxGetDevice()), made!(cuCtxGetLimit(STACK_SIZE))), (1, 4096));
        assert_eq!(status!(cuCtxSetLimit(99, 1usize)), 215);
        cu!(cuCtxDestroy_v2(second));
        assert_eq!(made!(cuCtxPopCurrent_v2()), first);
        assert_eq!(status!(cuCtxPopCurrent_v2(NULL)), 201);
    });
}

#[test]
fn the_last_release_frees_the_memory_and_clears_the_fault() {
    reports(&["trap"], || {
        let context = made!(cuDevicePrimaryCtxRetain(0));
        let x = upload(&[0u8; 1000]);
        assert_eq!(launch(kernel("trap;"), 1, stream(), [x, x]), 0);
        for code in [719, 709] {
            cu!(cuDevicePrimaryCtxRelease_v2(0));
            assert_eq!(status!(cuCtxSynchronize()), code);
        }
        assert_eq!(made!(cuDevicePrimaryCtxRetain(0)), context);
        assert_eq!(made!(cuMemGetInfo_v2(&mut 0usize)), 4 << 30);
        assert_copies(kernel(COPY_WORD));
    });
}

#[test]
fn a_capture_and_peer_access_end_with_their_context() {
    reports_nothing(|| {
        let first = made!(cuCtxGetCurrent());
        for _ in 0..2 {
            let second = made!(cuCtxCreate_v2(0, 1));
            cu!(cuCtxEnablePeerAccess(first, 0));
            cu!(cuStreamBeginCapture_v2(stream(), 0));
            cu!(cuCtxDestroy_v2(second));
        }
        assert_copies(kernel(COPY_WORD));
    });
}
