//! A failure follows the data and no further, and a stream can go on after one.

use gpu_futures::program::{Bindings, Compiler, KernelArg, Program, Scheduler};
use gpu_futures::testing::{Gate, fault};
use gpu_futures::{
    Buffer, Completion, Device, Error, Kernel, LaunchConfig, PinnedBuffer, Result, Stream, ops,
};

use crate::support::{Rig, assert_fault, cpu_stream, fault_behind_a_gate, poll_once};

/// `(&input, &mut out)` copies, and panics if the input is negative.
async fn infer(device: &Device) -> impl Fn(&Buffer<i32>, &mut Buffer<i32>) -> Result<Completion> {
    let body = |input: &[i32], out: &mut [i32]| {
        assert!(input[0] >= 0, "a bad request");
        out.copy_from_slice(input);
    };
    let kernel = Kernel::builder("infer").cpu(body).load(device).await.unwrap();
    // SAFETY: a CPU body.
    move |input, out| unsafe { kernel.launch(LaunchConfig::for_len(1), (input, out)) }
}

/// Runs `test` on work that is known to have failed, and on work that is yet to.
async fn early_and_late(test: impl AsyncFn(&Rig, Stream, &dyn Fn())) {
    let rig = Rig::new().await;
    for is_known in [true, false] {
        let stream = rig.stream();
        let gate = fault_behind_a_gate(&stream);
        if is_known {
            gate.open();
            stream.completed().await.unwrap_err();
        }
        test(&rig, stream, &|| gate.open()).await;
    }
}

#[tokio::test]
async fn a_panic_that_only_read_the_weights_spares_later_requests() {
    let device = Device::open("cpu:6").unwrap();
    let infer = infer(&device).await;
    for through_graphs in [false, true] {
        let run = |work: &mut dyn FnMut() -> Result<Completion>| {
            let stream = cpu_stream(6);
            if through_graphs {
                stream.in_scope(|| stream.capture(|| work().map(drop))?.launch())
            } else {
                stream.in_scope(work)
            }
        };
        let _guard = cpu_stream(6).enter();
        let (mut weights, mut out) = (Buffer::full(4, -1).unwrap(), Buffer::zeros(4).unwrap());
        assert_fault(run(&mut || infer(&weights, &mut out)).unwrap().await, "a bad request");

        // A kernel may read what it writes, and a part leaves the rest: both depend on the weights.
        let good = Buffer::full(4, 7).unwrap();
        run(&mut || weights.view_mut(..1)?.fill(1)).unwrap().await.unwrap();
        run(&mut || infer(&good, &mut weights)).unwrap().await.unwrap();
        for _ in 0..1000 {
            let mut out = Buffer::zeros(4).unwrap();
            run(&mut || infer(&weights, &mut out)).unwrap();
            assert_eq!(out.to_vec().await, Ok(vec![7; 4]));
        }
        assert_fault(cpu_stream(6).scope(out.to_vec()).await, "a bad request");
    }
}

#[tokio::test]
async fn a_write_waits_for_a_failed_read() {
    let rig = Rig::new().await;
    let [reader, writer] = rig.streams();
    let _guard = writer.enter();
    let mut pinned = PinnedBuffer::<u8>::zeros(4).await.unwrap();
    let [mut weights, mut out] = [(); 2].map(|()| Buffer::full(4, 1u8).unwrap());
    let gate = fault_behind_a_gate(&reader);
    reader.in_scope(|| out.copy_from(&weights).and_then(|_| out.copy_from(&pinned))).unwrap();

    let write = weights.fill(2).unwrap();
    let mut on_host = Box::pin(pinned.write());
    assert!(write.query() == Ok(false) && poll_once(&mut on_host).is_pending());
    gate.open();
    assert_eq!(*on_host.await.unwrap(), [0; 4]);
    assert_eq!(weights.to_vec().await, Ok(vec![2; 4]));
}

#[tokio::test]
async fn only_overwriting_all_of_a_buffer_makes_it_good_again() {
    // Several chunks of an upload.
    const LEN: usize = 150_000;
    type Write = fn(&mut Buffer<i32>) -> Result<Completion>;
    let partial: [Write; 3] = [
        |buffer| buffer.view_mut(..LEN - 1)?.fill(2),
        |buffer| buffer.view_mut(1..)?.fill(2),
        |buffer| buffer.view_mut(..9)?.fill(2).and_then(|_| buffer.view_mut(10..)?.fill(2)),
    ];
    let whole: [Write; 4] = [
        |buffer| buffer.fill(2),
        |buffer| buffer.copy_from(&Buffer::full(LEN, 2)?),
        |buffer| ops::scale(buffer, &Buffer::full(LEN, 1)?, 2),
        |buffer| buffer.view_mut(..9)?.fill(2).and_then(|_| buffer.view_mut(9..)?.fill(2)),
    ];
    let rig = Rig::new().await;
    let writes = partial.map(|write| (write, false)).into_iter().chain(whole.map(|w| (w, true)));
    for (index, (write, heals)) in writes.enumerate() {
        for through_a_graph in [false, true] {
            let [failing, healthy] = rig.streams();
            let _guard = healthy.enter();
            let mut buffer = Buffer::zeros(LEN).unwrap();
            let graph = healthy.capture(|| write(&mut buffer).map(drop)).unwrap();
            let gate = fault_behind_a_gate(&failing);
            failing.in_scope(|| buffer.fill(1)).unwrap();
            let written = if through_a_graph { graph.launch() } else { write(&mut buffer) };
            gate.open();
            assert_eq!(written.unwrap().await, Ok(()), "write {index} reads nothing");
            match buffer.to_vec().await {
                read if heals => assert!(read.unwrap() == [2; LEN], "write {index}"),
                read => assert_fault(read.map(drop), "injected"),
            }
        }
    }

    let [failing, healthy] = rig.streams();
    drop(fault_behind_a_gate(&failing));
    let mut buffer = failing.in_scope(|| Buffer::full(LEN, 1)).unwrap();
    let _guard = healthy.enter();
    buffer.copy_from_slice(&vec![3; LEN]).await.unwrap();
    assert!(buffer.to_vec().await.unwrap() == [3; LEN]);
}

#[tokio::test]
async fn a_graph_fails_only_on_what_it_reads_before_overwriting() {
    early_and_late(async |rig, failing, open| {
        let [heals, reads] = rig.streams();
        let _guard = heals.enter();
        let [mut a, mut b, mut out] = [(); 3].map(|()| Buffer::<u8>::zeros(2).unwrap());
        let overwrites = heals.capture(|| a.fill(2).and_then(|_| out.copy_from(&a)).map(drop));
        let updates = reads.capture(|| out.copy_from(&b).and_then(|_| b.fill(2)).map(drop));
        failing.in_scope(|| a.fill(1).and_then(|_| b.fill(1))).unwrap();
        let healed = overwrites.unwrap().launch().unwrap();
        let read = reads.in_scope(|| updates.unwrap().launch()).unwrap();
        open();
        assert_eq!((healed.await, a.to_vec().await), (Ok(()), Ok(vec![2; 2])));
        assert_fault(read.await, "injected");
        assert_fault(out.to_vec().await, "injected");
    })
    .await;
}

#[tokio::test]
async fn a_cleared_stream_goes_on_and_its_past_stays_failed() {
    early_and_late(async |rig, stream, open| {
        let (_guard, follower) = (stream.enter(), rig.stream());
        let (mut lost, failed) = (Buffer::full(2, 1u8).unwrap(), stream.completed());
        stream.clear_fault().unwrap();
        let (good, cleared) = (Buffer::full(2, 2u8).unwrap(), stream.completed());
        let host = stream.launch_host(|| ()).unwrap();
        follower.wait_stream(&stream).unwrap();
        let followed = follower.completed();
        // Neither stream may take its wait for the later work to cover the earlier.
        let copy = || Buffer::zeros(2)?.copy_from(&lost);
        let reads = [follower.in_scope(copy).unwrap(), copy().unwrap()];
        open();

        assert_eq!(tokio::join!(cleared, host, followed), (Ok(()), Ok(()), Ok(())));
        for read in reads {
            assert_fault(read.await, "injected");
        }
        stream.clear_fault().unwrap();
        assert_eq!(good.to_vec().await, Ok(vec![2; 2]));
        lost.fill(3).unwrap();
        assert_eq!((lost.to_vec().await, stream.query()), (Ok(vec![3; 2]), Ok(true)));
        assert_fault(failed.await, "injected");
    })
    .await;
}

#[tokio::test]
async fn a_backlog_of_failed_work_does_not_fail_those_who_wait_for_room() {
    let stream = cpu_stream(6);
    let _guard = stream.enter();
    fault(&stream).unwrap();
    stream.completed().await.unwrap_err();
    let (gate, mut buffer) = (Gate::hold(&stream).unwrap(), Buffer::<u8>::zeros(1).unwrap());
    (0..300).try_for_each(|_| buffer.fill(1).map(drop)).unwrap();
    assert_fault(stream.ready().await, "injected");
    stream.clear_fault().unwrap();
    let mut ready = Box::pin(stream.ready());
    assert!(poll_once(&mut ready).is_pending());
    gate.open();
    assert_eq!(ready.await, Ok(()));
}

#[tokio::test]
async fn the_default_stream_and_its_forks_survive_any_number_of_faults() {
    if !crate::support::isolated_with(&[("GPU_FUTURES_DEVICE", "cpu")]) {
        return;
    }
    let (device, builder, compiler) =
        (Device::best().unwrap(), Program::builder(), Compiler::new());
    builder.output("long", builder.input::<i32>("x", 3) + 1);
    builder.output("short", builder.input::<i32>("y", 2) + 1);
    let program = compiler.load(compiler.register(&builder.build().unwrap()), &device).await;
    let (program, stream) = (program.unwrap(), device.default_stream());
    let [x, y, mut long, mut short] = [3, 2, 3, 2].map(|len| Buffer::full(len, 1).unwrap());
    let mut run = || {
        let mut bindings = Bindings::new();
        bindings.input("x", &x).input("y", &y).output("long", &mut long);
        program.run(Scheduler::Parallel, bindings.output("short", &mut short)).unwrap()
    };
    let mut failures = Vec::new();
    for _ in 0..1100 {
        fault(&stream).unwrap();
        failures.push(run());
        stream.clear_fault().unwrap();
        assert_eq!(device.completed().await, Ok(()));
    }
    assert_eq!(run().await, Ok(()));
    assert_eq!((long.to_vec().await, short.to_vec().await), (Ok(vec![2; 3]), Ok(vec![2; 2])));
    failures.iter().for_each(|failure| assert_fault(failure.query(), "injected"));
}

#[tokio::test]
async fn a_fault_tells_where_it_began_and_how_it_got_here() {
    let device = Device::open("cpu:6").unwrap();
    let named = |name: String| Stream::builder(&device).name(name).build().unwrap();
    let [a, b, c] = ["a", "b", "c"].map(|name| named(name.to_owned()));
    let (infer, _guard) = (infer(&device).await, a.enter());
    let [input, mut out, mut copy] = [(); 3].map(|()| Buffer::full(1, -1).unwrap());
    a.capture(|| copy.fill(0).and_then(|_| infer(&input, &mut out)).map(drop))
        .and_then(|graph| graph.launch())
        .unwrap();
    b.in_scope(|| copy.copy_from(&out)).unwrap();
    c.wait_stream(&b).unwrap();
    let message = "on cpu:6/a, kernel \"infer\" panicked: a bad request; \
        it reached cpu:6/b through a buffer that \"copy\" read, then cpu:6/c through a wait";
    assert_eq!(c.completed().await, Err(Error::Fault { message: message.to_owned() }));

    let last = (1..=100).map(|n| named(format!("s{n}"))).fold(c, |earlier, later| {
        later.wait_stream(&earlier).unwrap();
        later
    });
    assert_fault(last.await, "s5 through a wait, then 94 more streams, then cpu:6/s100 through");
}

/// The graph is shaped so that the zeroing of `counts` lands on the stream of the kernel that fails.
#[tokio::test]
async fn a_program_s_kernel_fails_with_the_zeroing_of_its_output() {
    let (device, builder, compiler) =
        (cpu_stream(6).device().clone(), Program::builder(), Compiler::new());
    let bad = Kernel::builder("bad").cpu(|_: &mut [i32]| panic!("on purpose"));
    let count = Kernel::builder("count").cpu(|_: &[i32], counts: &mut [i32]| counts[0] += 1);
    let (x, config) = (builder.input::<i32>("x", 2), LaunchConfig::for_len(1));
    let first = x.sum();
    // SAFETY: a CPU body.
    let [failed] = unsafe { builder.kernel::<i32, 1>(&bad, config, &[KernelArg::write(1)]) };
    let others = (x + 1).sum() + (x + 2).sum();
    let args = [KernelArg::read(first + 1), KernelArg::write(1)];
    // SAFETY: a CPU body.
    let [counts] = unsafe { builder.kernel::<i32, 1>(&count, config, &args) };
    builder.output("counts", counts);
    builder.output("rest", failed + others);
    let program = compiler.load(compiler.register(&builder.build().unwrap()), &device).await;

    let _guard = cpu_stream(6).enter();
    let [x, mut counts, mut rest] = [2, 1, 1].map(|len| Buffer::full(len, 7).unwrap());
    let mut bindings = Bindings::new();
    bindings.input("x", &x).output("counts", &mut counts).output("rest", &mut rest);
    let run = program.unwrap().run(Scheduler::Parallel, &mut bindings).unwrap();
    assert_fault(run.await, "on purpose");
    let read = cpu_stream(6).scope(counts.to_vec()).await;
    assert!(read.is_err() || read == Ok(vec![1]), "{read:?}");
}

#[tokio::test]
async fn a_buffer_stays_good_or_bad_through_any_number_of_later_faults() -> Result<()> {
    let stream = cpu_stream(0);
    let _guard = stream.enter();
    let (mut good, mut bad) = (Buffer::<u8>::zeros(1)?, Buffer::<u8>::zeros(1)?);
    for round in 0..2000 {
        if round == 3 {
            good.fill(1)?;
        }
        fault(&stream)?;
        if round == 5 {
            bad.fill(1)?;
        }
        stream.clear_fault()?;
        stream.completed().await?;
    }
    assert_eq!(good.to_vec().await?, [1]);
    assert!(matches!(bad.to_vec().await, Err(Error::Fault { .. })));
    Ok(())
}
