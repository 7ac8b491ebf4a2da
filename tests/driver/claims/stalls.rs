//! Which calls wait for the device, and what goes on meanwhile.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::raw::*;

type Job = Box<dyn FnOnce() + Send>;

pub fn load() {
    made!(cuModuleLoadData(PTX.as_ptr()));
}

/// Checks that `call` waits for a held stream, and holds up another thread's launches.
pub fn assert_stalls_launches(gpu: Gpu, what: &str, call: impl FnOnce() + Send + 'static) {
    let ([held, other], word, scratch) = (streams(), Word::new(), Word::new());
    let address = scratch.0;
    word.hold(held);
    let pending = record(held);
    let (go, goes) = std::sync::mpsc::channel();
    let query = gpu.start(move || {
        goes.recv().unwrap();
        assert_eq!(status!(cuEventQuery(pending)), NOT_READY);
    });
    assert!(query.is_blocked());
    let stall = gpu.start(call);
    let launches = gpu.until_blocked(move || launch(gpu.count, other, address));
    assert!(launches.is_some() && stall.is_blocked(), "{what}");
    go.send(()).unwrap();
    assert!(query.returns(), "{what} holds up the query of a pending event");
    drop(word);
    assert!(stall.returns() && launches.unwrap().returns(), "{what}");
}

#[test]
fn loading_and_freeing_wait_for_held_work_and_stall_launches() {
    run(|gpu| {
        let (memory, pinned) = (made!(cuMemAlloc_v2(4usize)), made!(cuMemHostAlloc(4usize, 0u32)));
        assert_stalls_launches(gpu, "cuModuleLoadData", load);
        assert_stalls_launches(gpu, "cuMemFree", move || cu!(cuMemFree_v2(memory)));
        assert_stalls_launches(gpu, "cuMemFreeHost", move || cu!(cuMemFreeHost(pinned)));
    });
}

#[test]
fn creating_streams_stalls_now_and_then() {
    run(|gpu| assert_stalls_launches(gpu, "cuStreamCreate", || _ = streams::<192>()));
}

#[test]
fn unloading_and_pageable_copies_wait_but_stall_nobody() {
    const LARGE: usize = 64 << 20;
    run(|gpu| {
        let (module, memory) = (made!(cuModuleLoadData(PTX.as_ptr())), made!(cuMemAlloc_v2(LARGE)));
        let [held, other] = streams();
        let unload = move || cu!(cuModuleUnload(module));
        let download =
            move || cu!(cuMemcpyDtoHAsync_v2([0u8; 4].as_mut_ptr(), memory, 4usize, held));
        let upload =
            move || cu!(cuMemcpyHtoDAsync_v2(memory, vec![0u8; LARGE].as_ptr(), LARGE, held));
        let calls: [(_, Job); 3] = [
            ("an unload", Box::new(unload)),
            ("a download", Box::new(download)),
            ("a large upload", Box::new(upload)),
        ];
        for (what, call) in calls {
            let [word, scratch] = [(); 2].map(|()| Word::new());
            let address = scratch.0;
            word.hold(held);
            let waiting = gpu.start(call);
            assert!(waiting.is_blocked(), "{what}");
            let beside = gpu.start(move || {
                launch(gpu.count, other, address);
                assert!(ends(record(other)));
            });
            assert!(beside.returns(), "{what} holds up other threads' calls");
            drop(word);
            assert!(waiting.returns(), "{what}");
        }
    });
}

#[test]
fn stream_ordered_memory_and_destroying_handles_wait_for_nothing() {
    run(|gpu| {
        const MEMORY_POOLS_SUPPORTED: u32 = 115;
        let ([held], word) = (streams(), Word::new());
        word.hold(held);
        let calls = gpu.start(move || {
            if made!(cuDeviceGetAttribute(MEMORY_POOLS_SUPPORTED, gpu.device)) != 0 {
                let memory = made!(cuMemAllocAsync(4usize, held));
                cu!(cuMemFreeAsync(memory, held));
            }
            cu!(cuEventDestroy_v2(record(held)));
            cu!(cuStreamDestroy_v2(held));
        });
        assert!(calls.returns());
    });
}

/// This is what lets a host function's hold go while a kernel is being loaded.
#[test]
fn a_callback_fires_during_a_stall() {
    static CALLBACK: AtomicU32 = AtomicU32::new(0);
    run(|gpu| {
        let ([stream, watcher], first, second) = (streams(), Word::new(), Word::new());
        launch(gpu.spin, stream, first.0);
        cu!(cuStreamWaitEvent(watcher, record(stream), 0u32));
        add_callback(watcher, &CALLBACK);
        second.hold(stream);
        let stall = gpu.start(load);
        assert!(stall.is_blocked() && CALLBACK.load(SeqCst) == 0);
        drop(first);
        assert!(happens(|| CALLBACK.load(SeqCst) == 1) && stall.is_blocked());
        drop(second);
        assert!(stall.returns());
    });
}
