//! A missing wait between streams is reported, and a wait of any kind is accepted.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use crate::support::*;

const MISSING: &str = "missing wait between streams";

fn recorded(stream: Handle) -> Handle {
    let event = made!(cuEventCreate(0));
    cu!(cuEventRecord(event, stream));
    event
}

/// Blocks until the fill has reached pinned memory, in a way that the driver cannot know of.
fn peek(address: usize) {
    // SAFETY: the address is that of a live, aligned word.
    while unsafe { AtomicU32::from_ptr(address as *mut u32) }.load(Acquire) != 5 {
        thread::yield_now();
    }
}

extern "C" fn send(sender: &Sender<()>) {
    sender.send(()).unwrap();
}

#[test]
fn a_reader_must_follow_the_writer() {
    /// What the host does between a fill on the first stream and a kernel on the second.
    type Between = fn(Handle, Handle, usize);
    let cases: [(Between, &[_]); 11] = [
        (
            |_, _, _| {},
            &[MISSING, "cuMemsetD32Async writes it on stream 1", "kernel `k` reads it on stream 2"],
        ),
        (|_, _, x| peek(x), &[MISSING, "offset 0 of an allocation of 8 bytes"]),
        (|first, second, _| cu!(cuStreamWaitEvent(first, recorded(second), 0)), &[MISSING]),
        (|first, second, _| cu!(cuStreamWaitEvent(second, recorded(first), 0)), &[]),
        (|first, _, _| cu!(cuStreamSynchronize(first)), &[]),
        (|first, _, _| cu!(cuEventSynchronize(recorded(first))), &[]),
        (|first, _, _| while status!(cuStreamQuery(first)) != 0 {}, &[]),
        (
            |first, second, x| {
                let third = stream();
                peek(x);
                cu!(cuStreamWaitEvent(third, recorded(first), 0));
                cu!(cuStreamWaitEvent(second, recorded(third), 0));
            },
            &[],
        ),
        (
            |first, second, x| {
                cu!(cuStreamWaitValue32_v2(second, x + 4, 1, 1));
                cu!(cuStreamWriteValue32_v2(first, x + 4, 1, 0));
            },
            &[],
        ),
        (
            |first, second, x| {
                cu!(cuStreamWaitValue32_v2(second, x + 4, 1, 1));
                cu!(cuMemsetD32Async(x + 4, 1, 1usize, first));
            },
            &[],
        ),
        (
            |first, _, _| {
                let (sender, receiver) = channel::<()>();
                cu!(cuLaunchHostFunc(first, send as extern "C" fn(_), Box::leak(Box::new(sender))));
                receiver.recv().unwrap();
            },
            &[],
        ),
    ];
    each(&cases, |between| {
        let (copy, [first, second]) = (kernel(COPY_WORD), [stream(), stream()]);
        let (x, y) = (made!(cuMemAllocHost_v2(8usize)), upload(&[0u32]));
        cu!(cuMemsetD32Async(x, 5, 1usize, first));
        between(first, second, x);
        assert_eq!(launch(copy, 1, second, [x, y]), 0);
        cu!(cuCtxSynchronize());
    });
}

#[test]
fn only_a_common_byte_with_a_plain_write_is_a_conflict() {
    const EVERY_OTHER: &str = "mad.wide.u32 at, t, 8, y; st.u32 [at], t;";
    let cases: [(_, &[_]); 4] = [
        ((EVERY_OTHER, 4), &[]),
        ((EVERY_OTHER, 8), &[MISSING, "offset 8 of"]),
        (("ld.u32 v, [y];", 0), &[]),
        (("atom.add.u32 v, [y], 1;", 0), &[]),
    ];
    each(&cases, |(body, offset)| {
        let (function, y) = (kernel(body), upload(&[0u32; 256]));
        for (stream, y) in [(stream(), y), (stream(), y + offset)] {
            assert_eq!(launch(function, 64, stream, [0, y]), 0);
        }
        cu!(cuCtxSynchronize());
    });
}

#[test]
fn the_null_stream_is_ordered_with_blocking_streams_alone() {
    const PER_THREAD: Handle = 2;
    type MakeStream = fn() -> Handle;
    let cases: [(MakeStream, &[_]); 3] = [
        (|| made!(cuStreamCreate(0)), &[]),
        (|| PER_THREAD, &[]),
        (stream, &[MISSING, "the default stream of device 0"]),
    ];
    each(&cases, |make| {
        let (other, x) = (make(), upload(&[0u32]));
        for stream in [NULL, other, NULL] {
            cu!(cuMemsetD32Async(x, 1, 1usize, stream));
        }
        cu!(cuCtxSynchronize());
    });
}

#[test]
fn a_per_thread_function_takes_null_for_the_thread_s_own_stream() {
    reports(&[MISSING, "a thread's default stream"], || {
        let (x, other) = (upload(&[0u32]), made!(cuStreamCreate(0)));
        cu!(cuMemsetD32Async_ptsz(x, 1, 1usize, NULL));
        cu!(cuMemsetD32Async(x, 1, 1usize, other));
        cu!(cuCtxSynchronize());
    });
}

#[test]
fn a_free_must_follow_the_uses_of_other_streams() {
    reports(&[MISSING, "cuMemFreeAsync writes it"], || {
        let [own, other] = [stream(), stream()];
        let (x, seen) = (made!(cuMemAllocAsync(4usize, own)), made!(cuMemAllocHost_v2(4usize)));
        cu!(cuMemsetD32Async(x, 5, 1usize, own));
        cu!(cuStreamSynchronize(own));
        cu!(cuMemcpyDtoHAsync_v2(seen, x, 4usize, other));
        peek(seen);
        cu!(cuMemFreeAsync(x, own));
        cu!(cuCtxSynchronize());
    });
}

#[test]
fn a_copy_between_devices_on_the_null_stream_is_ordered_with_both() {
    reports_nothing(|| {
        let (first, x) = (made!(cuCtxGetCurrent()), upload(&[0u32]));
        cu!(cuMemsetD32_v2(x, 9, 1usize));
        let (second, y) = (made!(cuCtxCreate_v2(0, 1)), upload(&[0u32]));
        cu!(cuMemcpyPeerAsync(y, second, x, first, 4usize, NULL));
        cu!(cuCtxSetCurrent(first));
        cu!(cuMemsetD32_v2(x, 0, 1usize));
        cu!(cuCtxSetCurrent(second));
        assert_eq!(download::<u32>(y, 1), [9]);
    });
}

#[test]
fn an_atomic_must_follow_a_fill_and_a_use_must_follow_the_allocation() {
    let cases: [(_, &[_]); 2] = [
        (true, &[MISSING, "kernel `k` updates it"]),
        (false, &[MISSING, "cuMemAllocAsync writes it"]),
    ];
    each(&cases, |is_filled| {
        let body = if is_filled { "atom.add.u32 v, [y], 1;" } else { "st.u32 [y], 1;" };
        let (count, [first, second]) = (kernel(body), [stream(), stream()]);
        let y = made!(cuMemAllocAsync(4usize, first));
        if is_filled {
            // The first fill keeps the atomic from reading unwritten memory, which is another mistake.
            cu!(cuMemsetD32Async(y, 1, 1usize, first));
            cu!(cuStreamSynchronize(first));
            cu!(cuMemsetD32Async(y, 0, 1usize, first));
        }
        assert_eq!(launch(count, 1, second, [0, y]), 0);
        cu!(cuCtxSynchronize());
    });
}
