//! How streams are ordered, and what they share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::raw::*;

const PER_THREAD: usize = 2;

/// Launches a kernel on each stream, and records an event behind it.
fn probe(gpu: Gpu, streams: &[usize], scratch: &Word) -> Vec<usize> {
    let one = |&stream: &usize| {
        launch(gpu.count, stream, scratch.0);
        record(stream)
    };
    streams.iter().map(one).collect()
}

#[test]
fn the_null_stream_waits_only_for_blocking_streams() {
    run(|gpu| {
        let ([apart], blocking) = (streams(), made!(cuStreamCreate(0u32)));
        let [word, scratch] = [(); 2].map(|()| Word::new());
        word.hold(apart);
        assert!(ends(probe(gpu, &[0], &scratch)[0]));
        word.hold(PER_THREAD);
        assert!(gpu.start(|| assert!(ends(record(PER_THREAD)))).returns(), "each has its own");
        word.hold(blocking);
        assert!(stay_pending(&probe(gpu, &[0], &scratch)));
    });
}

#[test]
fn an_event_on_the_null_stream_waits_for_another_thread_s_per_thread_stream() {
    run(|gpu| {
        let [word, scratch] = [(); 2].map(|()| Word::new());
        let (may_end, is_over) = std::sync::mpsc::channel::<()>();
        let (address, (has_queued, is_queued)) = (word.0, std::sync::mpsc::channel());
        let _thread = gpu.start(move || {
            launch(gpu.spin, PER_THREAD, address);
            has_queued.send(()).unwrap();
            let _ = is_over.recv();
        });
        is_queued.recv().unwrap();
        let on_null = record(0);
        // The per-thread stream of this thread waits for the null stream in turn.
        let behind = probe(gpu, &[PER_THREAD], &scratch);
        assert!(stay_pending(&[on_null, behind[0]]));
        drop(word);
        assert!(ends(on_null) && ends(behind[0]));
        drop(may_end);
    });
}

#[test]
fn four_held_streams_hold_up_no_other_and_eight_hold_up_all() {
    run(|gpu| {
        let (held, others) = (streams::<8>(), streams::<32>());
        let [word, scratch] = [(); 2].map(|()| Word::new());
        held[..4].iter().for_each(|&stream| word.hold(stream));
        assert!(others.iter().all(|&stream| ends(probe(gpu, &[stream], &scratch)[0])));
        held[4..].iter().for_each(|&stream| word.hold(stream));
        let events = probe(gpu, &others, &scratch);
        assert!(stay_pending(&events));
        drop(word);
        assert!(events.into_iter().all(ends));
    });
}

#[test]
fn a_kernel_holds_its_queue_only_with_more_than_an_event_behind_it() {
    run(|gpu| {
        let (busy, [other]) = (streams::<8>(), streams());
        let [word, scratch] = [(); 2].map(|()| Word::new());
        for stream in busy {
            launch(gpu.spin, stream, word.0);
            record(stream);
        }
        assert!(ends(probe(gpu, &[other], &scratch)[0]));
        probe(gpu, &busy, &scratch);
        assert!(stay_pending(&probe(gpu, &[other], &scratch)));
    });
}

#[test]
fn a_stream_takes_about_a_thousand_launches_and_events_do_not_count() {
    run(|gpu| {
        let ([full, other], word, scratch) = (streams(), Word::new(), Word::new());
        let (queued, address, finished) = (Arc::new(AtomicUsize::new(0)), scratch.0, record(other));
        let counter = Arc::clone(&queued);
        word.hold(full);
        let flood = gpu.start(move || {
            for _ in 0..1100 {
                launch(gpu.count, full, address);
                record(full);
                counter.fetch_add(1, SeqCst);
            }
        });
        assert!(happens(|| queued.load(SeqCst) >= 1000) && flood.is_blocked());
        let beside = gpu.start(move || {
            launch(gpu.count, other, address);
            assert!(ends(finished) && ends(record(other)));
        });
        assert!(beside.returns(), "a blocked launch holds up other threads' calls");
        drop(word);
        assert!(flood.returns());
    });
}
