//! Each kind of memory, and the copies and fills between them.

use crate::support::*;

#[test]
fn fills_and_copies_of_rows_leave_the_gaps_alone() {
    reports_nothing(|| {
        let x = upload(&[0u16; 12]);
        cu!(cuMemsetD16_v2(x, 1u16, 12usize));
        cu!(cuMemsetD2D16_v2(x + 2, 8usize, 2u16, 2usize, 3usize));
        cu!(cuMemsetD32_v2(x + 16, 0x0004_0003, 1usize));
        assert_eq!(download::<u16>(x, 12), [1, 2, 2, 1, 1, 2, 2, 1, 3, 4, 2, 1]);
        assert_eq!(status!(cuMemsetD32_v2(x + 2, 0, 1usize)), 1);

        // Each end of `CUDA_MEMCPY2D` has x, y, the kind, a host, a device, an array and the pitch.
        let mut seen = [9u16; 6];
        let ends = [[2, 1, 2, 0, x, 0, 8], [0, 0, 1, seen.as_mut_ptr() as usize, 0, 0, 6]];
        cu!(cuMemcpy2D_v2([ends.as_flattened(), &[4, 2]].concat().as_ptr()));
        assert_eq!(seen, [2, 2, 9, 4, 2, 9]);
    });
}

#[test]
fn a_copy_past_the_end_is_refused_and_changes_nothing() {
    reports(&["cuMemcpyHtoD_v2: 3 bytes at offset 2 of an allocation of 4 bytes"], || {
        let x = upload(&[1u8; 4]);
        assert_eq!(status!(cuMemcpyHtoD_v2(x + 2, [2u8; 3].as_ptr(), 3usize)), 1);
        assert_eq!(download::<u8>(x, 4), [1; 4]);
    });
}

#[test]
fn a_kernel_reaches_managed_memory_and_the_host_s_while_that_is_registered() {
    const MEMORY_TYPE: u32 = 2;
    const IS_MANAGED: u32 = 8;
    reports(&["in no argument or variable"], || {
        let (copy, mut own) = (kernel(COPY_WORD), Box::new(0u32));
        let (managed, host) = (made!(cuMemAllocManaged(4usize, 1)), &raw mut *own as usize);
        // SAFETY: the host may write managed memory that no work is using.
        unsafe { *(managed as *mut u32) = 11 };
        cu!(cuMemHostRegister_v2(host, 4usize, 0));
        assert_eq!(status!(cuMemHostRegister_v2(host + 1, 1usize, 0)), 712);
        let of = |attribute| [managed, host].map(|it| made!(cuPointerGetAttribute(attribute, it)));
        assert_eq!((of(MEMORY_TYPE), of(IS_MANAGED)), ([2, 1], [1, 0]));

        assert_eq!(
            launch(copy, 1, NULL, [managed, made!(cuMemHostGetDevicePointer_v2(host, 0))]),
            0
        );
        cu!(cuMemHostUnregister(host));
        assert_eq!((*own, status!(cuMemHostUnregister(host))), (11, 713));
        assert_eq!(launch(copy, 1, NULL, [managed, host]), 0);
        assert_eq!(status!(cuCtxSynchronize()), 700);
    });
}

#[test]
fn a_pool_counts_and_limits_what_comes_from_it() {
    reports_nothing(|| {
        // `CUmemPoolProps` asks for pinned memory on device 0, and for at most 1,000 bytes.
        let pool = made!(cuMemPoolCreate([1usize, 1, 0, 1000, 0, 0, 0, 0, 0, 0, 0].as_ptr()));
        let attribute = |attribute: u32| {
            let mut bytes = 0u64;
            cu!(cuMemPoolGetAttribute(pool, attribute, &raw mut bytes));
            bytes
        };
        let first = made!(cuMemAllocFromPoolAsync(600usize, pool, NULL));
        cu!(cuDeviceSetMemPool(0, pool));
        let second = made!(cuMemAllocAsync(300usize, NULL));
        assert_eq!(status!(cuMemAllocAsync(&mut 0usize, 101usize, NULL)), 2);
        cu!(cuMemFreeAsync(first, NULL));
        let [used, most_used] = [7, 8].map(attribute);
        assert_eq!((used, most_used), (300, 900));

        cu!(cuMemPoolDestroy(pool));
        assert_eq!(made!(cuDeviceGetMemPool(0)), made!(cuDeviceGetDefaultMemPool(0)));
        cu!(cuMemsetD8_v2(second, 3u8, 300usize));
        assert_eq!(download::<u8>(second, 300), [3; 300]);
    });
}

#[test]
fn a_captured_copy_uses_pageable_memory_at_each_launch() {
    reports_nothing(|| {
        let (stream, x, mut words) = (stream(), upload(&[0u32]), [1u32, 0]);
        let [from, to] = [&raw mut words[0], &raw mut words[1]];
        cu!(cuStreamBeginCapture_v2(stream, 0));
        cu!(cuMemcpyHtoDAsync_v2(x, from, 4usize, stream));
        cu!(cuMemcpyDtoHAsync_v2(to, x, 4usize, stream));
        let mut graph = NULL;
        cu!(cuStreamEndCapture(stream, &raw mut graph));
        // SAFETY: the word is live, and no work is using it.
        unsafe { *from = 2 };
        cu!(cuGraphLaunch(made!(cuGraphInstantiateWithFlags(graph, 0u64)), stream));
        cu!(cuStreamSynchronize(stream));
        assert_eq!(words, [2, 2]);
    });
}

#[test]
fn a_large_block_is_known_to_be_freed_after_the_next_allocation() {
    reports(&["is no live allocation"], || {
        let first = made!(cuMemAlloc_v2(100usize << 20));
        cu!(cuMemFree_v2(first));
        made!(cuMemAlloc_v2(100usize << 20));
        assert_eq!(status!(cuMemFree_v2(first)), 1);
    });
}
