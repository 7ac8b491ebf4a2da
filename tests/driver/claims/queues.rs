//! How streams are ordered, and what they share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::raw::*;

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
    const PER_THREAD: usize = 2;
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
