//! The crate makes the calls that it needs and no more, and gives back what it takes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Kernel, LaunchConfig, Stream};
use tracing::Level;

use crate::log::Log;
use crate::stand_in;
use crate::support::*;
use crate::workload::workload;

/// The stand-in has an allocator of its own, so its allocations are not counted.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: `System` does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn every_handle_is_destroyed_or_pooled() {
    stand_in::run(async {
        gpu();
        let opened = stand_in::live();
        for _ in 0..3 {
            for _ in 0..30 {
                workload().await.unwrap();
            }
            assert_ne!(stand_in::live(), opened);
            settle_at(&opened, "a round").await;
        }
        assert_eq!(stand_in::calls("cuStreamCreateWithPriority"), opened["stream"]);
    });
}

#[test]
fn events_are_reused_with_nobody_waiting() {
    stand_in::run(async {
        let [stream] = streams();
        let _guard = stream.enter();
        let mut buffer = Buffer::<i32>::zeros(1).unwrap();
        for value in 0..10_000 {
            buffer.fill(value).unwrap();
        }
        // No more than a full queue of 1,021 launches, and those that have ended since a look.
        assert!(stand_in::calls("cuEventCreate") < 1500, "{:?}", stand_in::all_calls());
        assert_eq!(buffer.to_vec().await.unwrap(), [9999]);
    });
}

#[test]
fn a_warm_launch_allocates_nothing_and_makes_at_most_one_marker() {
    const BATCH: usize = 300;
    stand_in::run(async {
        let (add, [stream]) = (kernel("add").await, streams());
        let _guard = stream.enter();
        let input = Buffer::full(8, 1).unwrap();
        let mut outs = [(); 2].map(|()| Buffer::<i32>::zeros(8).unwrap());
        let mut batch = async |out_count: usize| {
            let gate = Gate::hold(&stream).unwrap();
            let (calls, allocations) = (stand_in::all_calls(), ALLOCATIONS.get());
            for index in 0..BATCH {
                let out = &mut outs[index % out_count];
                // SAFETY: both buffers have that length.
                unsafe { add.launch(LaunchConfig::for_len(8), (&input, out, 2, 8u32)) }.unwrap();
            }
            let allocations = ALLOCATIONS.get() - allocations;
            let more = |name| stand_in::calls(name) - calls[name];
            let calls = ["cuLaunchKernel", "cuEventRecord", "cuEventCreate"].map(more);
            gate.open();
            stream.completed().await.unwrap();
            (allocations, calls)
        };
        assert!(batch(2).await.0 > 0, "a cold stream has no events to reuse");
        assert_eq!(batch(2).await, (0, [BATCH, BATCH, 0]));
        let (allocations, [launches, records, creations]) = batch(1).await;
        assert_eq!((allocations, launches, creations), (0, BATCH, 0));
        assert!(records <= BATCH / 32 + 2, "{records}");
    });
}

#[test]
fn a_warm_wait_allocates_nothing_under_a_subscriber_for_warnings() {
    stand_in::run(async {
        let (_log, [stream]) = (Log::install(Level::WARN), streams());
        let allocations = [(); 20].map(|()| {
            let (gate, mut completed) = (Gate::hold(&stream).unwrap(), stream.completed());
            let before = ALLOCATIONS.get();
            assert!(poll_once(&mut completed).is_pending());
            let allocations = ALLOCATIONS.get() - before;
            gate.open();
            completed.synchronize().unwrap();
            allocations
        });
        assert!(allocations[0] > 0, "the first wait makes room for waiters");
        assert_eq!(allocations[15..], [0; 5]);
    });
}

#[test]
fn streams_wait_for_each_other_only_where_they_could_race() {
    stand_in::run(async {
        let [a, b, c] = streams();
        let [mut x, mut y, mut z] =
            [&a, &b, &c].map(|stream| stream.in_scope(|| Buffer::<i32>::zeros(4)).unwrap());
        gpu().completed().await.unwrap();
        let gate = Gate::hold(&a).unwrap();
        let waits = |stream: &Stream, work: &mut dyn FnMut() -> gpu_futures::Result<_>| {
            let before = stand_in::calls("cuStreamWaitEvent");
            stream.in_scope(work).unwrap();
            stand_in::calls("cuStreamWaitEvent") - before
        };

        assert_eq!(waits(&a, &mut || x.fill(1)), 0, "the first write");
        assert_eq!(waits(&a, &mut || x.fill(2)), 0, "a write on the same stream");
        assert_eq!(waits(&b, &mut || y.copy_from(&x)), 1, "a read after a write");
        assert_eq!(waits(&b, &mut || y.copy_from(&x)), 0, "that stream's second read");
        assert_eq!(waits(&c, &mut || z.copy_from(&x)), 1, "a second reader waits for the writer");
        assert_eq!(waits(&b, &mut || y.copy_from(&x)), 0, "a read after another stream's read");
        assert_eq!(waits(&a, &mut || x.fill(3)), 2, "a write after two readers");
        gate.open();
        gpu().completed().await.unwrap();
        assert_eq!(waits(&b, &mut || y.copy_from(&x)), 0, "a read after a finished write");

        assert_eq!(stand_in::calls("cuStreamWaitValue32_v2"), 1, "only the gate needs the host");
        assert_eq!(
            (y.to_vec().await.unwrap(), z.to_vec().await.unwrap()),
            (vec![3; 4], vec![2; 4])
        );
    });
}

#[test]
fn a_launch_enters_the_context_once() {
    stand_in::run(async {
        let (add, [stream]) = (kernel("add").await, streams());
        let _guard = stream.enter();
        let (input, mut out) = (Buffer::full(8, 1).unwrap(), Buffer::<i32>::zeros(8).unwrap());
        stream.completed().await.unwrap();
        let total = || stand_in::all_calls().values().sum::<usize>();
        // The least of several, since the reactor may still be making a query.
        let calls = (0..20).map(|_| {
            let before = total();
            // SAFETY: both buffers have that length.
            unsafe { add.launch(LaunchConfig::for_len(8), (&input, &mut out, 2, 8u32)) }.unwrap();
            let calls = total() - before;
            stream.synchronize().unwrap();
            calls
        });
        // The launch, its event, a look at the context, and the capture mode set and restored.
        assert_eq!(calls.min(), Some(5));
    });
}

#[test]
fn kernels_of_one_source_share_a_module_if_it_has_only_constants() {
    stand_in::run(async {
        let kernel = |n| {
            format!(r#"extern "C" __global__ void k{n}(int* out) {{ *out += {n} * one; }}"#) + "\n"
        };
        let source: String = ["__constant__ int one = 1;\n".to_owned()]
            .into_iter()
            .chain((0..64).map(kernel))
            .collect();
        let (device, mut kernels) = (gpu(), Vec::new());
        let loads = stand_in::calls("cuModuleLoadDataEx");
        for n in 0..64 {
            kernels
                .push(Kernel::builder(&format!("k{n}")).cuda(&source).load(&device).await.unwrap());
        }
        assert_eq!(stand_in::calls("cuModuleLoadDataEx") - loads, 1);
        let mut out = Buffer::<i32>::zeros(1).unwrap();
        for kernel in &kernels {
            // SAFETY: it writes one element.
            unsafe { kernel.launch(LaunchConfig::new([1; 3], [1; 3]), (&mut out,)) }.unwrap();
        }
        assert_eq!(out.to_vec().await.unwrap(), [63 * 64 / 2]);
    });
}
