//! A held stream is let go while the driver is stalled, and waiting for that very stream.

use std::sync::mpsc;

use gpu_futures::testing::{Gate, fault};
use gpu_futures::{Buffer, Device, Event, Kernel, Result, Stream, WaitMode};

use crate::stand_in;
use crate::support::*;

const HOLD: &str = "cuStreamWaitValue32";

/// Holds `stream` until the stall has caught another thread's call, so that the work before the
/// next hold ends only then.
fn busy_until_stalled(stream: &Stream) {
    let gate = Gate::hold(stream).unwrap();
    Event::timed().record_on(stream).unwrap();
    std::thread::spawn(move || {
        while stand_in::stalled() == 0 {
            std::thread::yield_now();
        }
        gate.open();
    });
}

#[test]
fn a_stall_that_begins_right_behind_a_hold_ends() {
    type Case = fn([Stream; 2], Stream, Stream) -> Result<Stream>;
    let cases: [Case; 5] = [
        |[a, _], _, _| a.launch_host(|| ()).map(|_| a),
        |[a, _], _, far| far.wait_stream(&a).map(|()| far),
        |[a, b], cpu, _| cpu.wait_stream(&a).and_then(|()| b.wait_stream(&cpu)).map(|()| b),
        // The place that is waited for is no longer its stream's last.
        |[a, _], cpu, _| cpu.wait_stream(&a).and_then(|()| a.wait_stream(&cpu)).map(|()| a),
        |[a, _], _, _| a.clear_fault().map(|()| a),
    ];
    stand_in::run(async {
        let (cpu, far) = (Device::open("cpu").unwrap(), Device::open("cuda:1").unwrap());
        for (mode, is_default) in [(MODES[0], false), (MODES[0], true), (MODES[3], false)] {
            for (index, case) in cases.iter().enumerate() {
                println!("case {index}, {mode:?}");
                let first = if is_default { gpu().default_stream() } else { stream_in(mode) };
                let [cpu, far] = [&cpu, &far].map(|device| Stream::new(device).unwrap());
                let streams = [first, stream_in(mode)];
                busy_until_stalled(&streams[0]);
                stand_in::stall_after(HOLD, 1);
                case(streams, cpu, far).unwrap().await.unwrap();
            }
        }
    });
}

#[test]
fn a_gate_is_returned_even_if_a_stall_begins_right_behind_it() {
    stand_in::run(async {
        // On the second GPU, this thread has another context to go back to.
        for device in [gpu(), Device::open("cuda:1").unwrap()] {
            for mode in MODES {
                let stream = Stream::builder(&device).wait_mode(mode).build().unwrap();
                stand_in::stall_after(HOLD, 1);
                let gate = Gate::hold(&stream).unwrap();
                assert_eq!(stream.query(), Ok(false));
                gate.open();
                stream.await.unwrap();
            }
        }
    });
}

#[test]
fn holds_and_loads_on_several_threads_never_deadlock() {
    stand_in::run(async {
        let ([a, b], cpu) = (streams(), Stream::new(&Device::open("cpu").unwrap()).unwrap());
        let mut buffer = a.in_scope(|| Buffer::<u8>::zeros(4)).unwrap();
        let loads = tokio::spawn(async {
            for _ in 0..100 {
                kernel("add").await;
            }
        });
        while !loads.is_finished() {
            a.in_scope(|| buffer.fill(1)).unwrap();
            a.launch_host(|| ()).unwrap();
            drop(Gate::hold(&b).unwrap());
            cpu.wait_stream(&a).and_then(|()| b.wait_stream(&cpu)).unwrap();
            b.in_scope(|| buffer.fill(2)).unwrap().await.unwrap();
        }
        loads.await.unwrap();
    });
}

#[test]
fn while_our_own_load_stalls_the_driver_no_poll_blocks() {
    stand_in::run(async {
        let ([held, other], called) = (streams(), stream_in(WaitMode::Callback));
        let [gate, called_gate] = [&held, &called].map(|stream| Gate::hold(stream).unwrap());
        // Both stay alive, since an allocation queries the work of dropped buffers.
        let mut buffers = [&other, &called]
            .map(|stream| (stream, stream.in_scope(|| Buffer::<u8>::zeros(1)).unwrap()));
        let [mut finished, behind_a_gate] =
            buffers.each_mut().map(|(stream, buffer)| stream.in_scope(|| buffer.fill(1)).unwrap());
        let load = tokio::spawn(async { Kernel::builder("add").cuda(KERNELS).load(&gpu()).await });
        let is_stalled = || stand_in::stalls().contains_key("cuModuleLoadDataEx on gpu-loader");
        eventually("the load stalls", is_stalled).await;

        assert!(poll_once(&mut finished).is_pending());
        eventually("the reactor is caught instead", || stand_in::stalled() == 1).await;
        called_gate.open();
        behind_a_gate.await.unwrap();
        assert!(!load.is_finished());
        // A query tells the truth, even if it has to wait for that.
        let asked = finished.clone();
        let query = std::thread::spawn(move || asked.query());
        eventually("the query is caught", || stand_in::stalled() == 2).await;
        gate.open();
        assert_eq!(query.join().unwrap(), Ok(true));
        finished.await.unwrap();
        load.await.unwrap().unwrap();
    });
}

#[test]
fn a_host_function_that_is_skipped_lets_its_stream_go_in_a_stall() {
    stand_in::run(async {
        let ([stream], cpu) = (streams(), Stream::new(&Device::open("cpu").unwrap()).unwrap());
        busy_until_stalled(&cpu);
        fault(&cpu).and_then(|()| stream.wait_stream(&cpu)).unwrap();
        stand_in::stall_after(HOLD, 1);
        let (ran, answer) = mpsc::channel();
        stream.launch_host(move || ran.send(()).unwrap()).unwrap().await.unwrap_err();
        answer.recv().unwrap_err();
    });
}

#[test]
fn the_reactor_only_queries() {
    use gpu_futures::cuda::{self, CompletedExt};
    stand_in::run(async {
        let context = cudarc::driver::CudaContext::new(0).unwrap();
        for theirs in [context.new_stream().unwrap(), context.per_thread_stream()] {
            // The reactor is left with the last handle of the stream, and of the awaited event.
            let stream = cuda::adopt_stream(&theirs).unwrap();
            let (gate, mut waiting) = (Gate::hold(&stream).unwrap(), theirs.completed());
            assert!(poll_once(&mut waiting).is_pending());
            let (kept, released) = tokio::sync::oneshot::channel::<()>();
            stream.keep_alive(kept).unwrap();
            drop((waiting, stream));
            gate.open();
            released.await.unwrap_err();
        }
        crate::workload::workload().await.unwrap();
        eventually("the events are destroyed", || stand_in::calls("cuEventDestroy_v2") >= 5).await;
        let calls = stand_in::calls_on("gpu-reactor");
        let others =
            calls.iter().filter(|call| !call.ends_with("Current") && !call.ends_with("Mode"));
        assert_eq!(Vec::from_iter(others), ["cuEventQuery"]);
        assert!(stand_in::calls_on("gpu-callback").is_empty());
    });
}

#[test]
fn destructors_that_wait_for_a_host_function_leave_it_a_thread() {
    struct Waits(std::sync::Arc<std::sync::OnceLock<()>>);

    impl Drop for Waits {
        fn drop(&mut self) {
            self.0.wait();
        }
    }

    stand_in::run(async {
        let ([stream], has_run) = (streams(), std::sync::Arc::<std::sync::OnceLock<()>>::default());
        (0..300).try_for_each(|_| stream.keep_alive(Waits(has_run.clone()))).unwrap();
        stream.launch_host(move || _ = has_run.set(())).unwrap().await.unwrap();
    });
}

#[test]
fn a_cpu_stream_that_waits_for_the_gpu_takes_no_hardware_queue() {
    stand_in::run(async {
        let ([held, other], cpu) = (streams(), Device::open("cpu").unwrap());
        let _gate = Gate::hold(&held).unwrap();
        let events = [(); 8].map(|()| Event::timed());
        events.iter().try_for_each(|event| event.record_on(&held)).unwrap();
        events.iter().rev().try_for_each(|event| Stream::new(&cpu)?.wait_event(event)).unwrap();
        other.launch_host(|| ()).unwrap().await.unwrap();
        assert_eq!(stand_in::calls("cuStreamWaitEvent"), 0);
    });
}
