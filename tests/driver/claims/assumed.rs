//! What was never measured, and where the stand-in takes the worse case. A driver that fails one
//! of these is kinder than the crate needs.

use super::raw::*;
use super::stalls::{assert_stalls_launches, load};

/// `call` is given an idle stream, and an event that has finished.
fn waits_for_a_stall(call: fn(Gpu, usize, usize)) {
    run(|gpu| {
        let ([held, idle], word) = (streams(), Word::new());
        let finished = record(idle);
        assert!(ends(finished));
        word.hold(held);
        let (ready, is_ready) = std::sync::mpsc::channel();
        let stall = gpu.start(move || {
            is_ready.recv().unwrap();
            load();
        });
        let blocked = gpu.until_blocked(move || {
            call(gpu, idle, finished);
            let _ = ready.send(());
        });
        drop(word);
        assert!(stall.returns() && blocked.is_some_and(|call| call.returns()));
    });
}

#[test]
fn a_stall_blocks_the_query_of_a_finished_event() {
    waits_for_a_stall(|_, _, finished| cu!(cuEventQuery(finished)));
}

#[test]
fn a_stall_blocks_the_query_of_a_stream() {
    waits_for_a_stall(|_, idle, _| cu!(cuStreamQuery(idle)));
}

#[test]
fn a_stall_blocks_recording_an_event() {
    waits_for_a_stall(|_, idle, finished| cu!(cuEventRecord(finished, idle)));
}

#[test]
fn a_stall_blocks_creating_and_destroying_an_event() {
    waits_for_a_stall(|_, _, _| cu!(cuEventDestroy_v2(event())));
}

#[test]
fn a_stall_blocks_even_the_calls_about_a_thread() {
    waits_for_a_stall(|gpu, _, _| {
        cu!(cuCtxSetCurrent(gpu.context));
        cu!(cuThreadExchangeStreamCaptureMode([0u32].as_mut_ptr()));
    });
}

#[test]
fn the_limit_of_pending_launches_is_the_hardware_queue_s() {
    run(|gpu| {
        let (all, word, scratch) = (streams::<16>(), Word::new(), Word::new());
        let address = scratch.0;
        all.iter().for_each(|&stream| word.hold(stream));
        let flood = gpu.start(move || {
            all.iter()
                .for_each(|&stream| (0..600).for_each(|_| launch(gpu.count, stream, address)));
        });
        assert!((0..5).all(|_| flood.is_blocked()));
        drop(word);
        assert!(flood.returns());
    });
}

#[test]
fn starting_cublas_and_its_first_product_stall() {
    run(|gpu| {
        let Some(cublas) = library(&["libcublas.so", "libcublas.so.13", "libcublas.so.12"]) else {
            return crate::stand_in::skipped("it needs cuBLAS");
        };
        let (cublas, (sender, made)) = (&*Box::leak(Box::new(cublas)), std::sync::mpsc::channel());
        assert_stalls_launches(gpu, "cublasCreate", move || {
            let mut handle = 0usize;
            cu!(cublas => cublasCreate_v2(&raw mut handle));
            sender.send(handle).unwrap();
        });
        let (handle, a) = (made.recv().unwrap(), made!(cuMemAlloc_v2(512usize)));
        assert_stalls_launches(gpu, "the first product", move || {
            let one: *const f32 = &1.0;
            cu!(cublas => cublasSgemm_v2(handle, 0, 0, 1, 1, 1, one, a, 1, a, 1, one, a + 256, 1));
        });
    });
}
