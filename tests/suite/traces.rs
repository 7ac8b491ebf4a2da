//! What `tracing` and the timeline show. Both are process-wide, so each test has a process.

use std::sync::Arc;
use std::time::Duration;

use gpu_futures::testing::Gate;
use gpu_futures::trace::{Recorder, set_slow_wait_age};
use gpu_futures::{Buffer, Device, Kernel, LaunchConfig, Stream};
use serde_json::Value;
use tracing::{Instrument, Level};

use crate::log::Log;
use crate::support::{MODES, Rig, eventually, isolated};

impl Log {
    /// How many lines hold all of `words`.
    fn count(&self, words: &[&str]) -> usize {
        self.text().lines().filter(|line| words.iter().all(|word| line.contains(word))).count()
    }
}

#[tokio::test]
async fn submissions_compiles_and_faults_are_logged_with_names() {
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let log = Log::install(Level::TRACE);
    let add = rig.add_kernel().instrument(tracing::info_span!("setup")).await;
    assert_eq!(
        log.count(&["setup:load{", "kernel=\"add\"", &rig.device.to_string(), "loading"]),
        1
    );

    let stream = Stream::builder(&rig.device).name("mine").build().unwrap();
    let _guard = stream.enter();
    let (input, mut out) = (Buffer::<i32>::zeros(1).unwrap(), Buffer::<i32>::zeros(1).unwrap());
    // SAFETY: both buffers have one element.
    let launch = || unsafe { add.launch(LaunchConfig::for_len(1), (&input, &mut out, 1, 1u32)) };
    tracing::info_span!("request").in_scope(launch).unwrap();
    assert_eq!(log.count(&["request:", "submitted", &stream.to_string(), "work=\"add\""]), 1);

    let cpu = Device::open("cpu:1").unwrap();
    let bad = Kernel::builder("bad").cpu(|| panic!("on purpose")).load(&cpu).await.unwrap();
    let gate = Gate::hold(&cpu.default_stream()).unwrap();
    // SAFETY: a CPU body.
    let wait = unsafe { bad.launch(LaunchConfig::for_len(1), ()) }.unwrap();
    let (failed, ()) =
        tokio::join!(wait.instrument(tracing::info_span!("victim")), async { gate.open() });
    assert!(failed.is_err());
    assert_eq!(log.count(&["ERROR", "fault", "cpu:1/default", "work=\"bad\"", "on purpose"]), 1);
    assert_eq!(log.count(&["victim:wait{", "cpu:1/default", "on purpose"]), 1);
}

#[tokio::test]
async fn a_slow_wait_warns_once_and_names_the_work() {
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let log = Log::install(Level::INFO);
    set_slow_wait_age(Some(Duration::from_millis(5)));
    for mode in MODES {
        let stream = rig.stream_in(mode);
        let (gate, name) = (Gate::hold(&stream).unwrap(), format!("\"{stream}\""));
        let waits = [(); 3]
            .map(|()| tokio::spawn(stream.completed().instrument(tracing::info_span!("job"))));
        let warnings = || log.count(&["WARN", "job:", "taking long", &name, "work=\"gate\""]);
        eventually("a warning is logged", || warnings() > 0).await;
        tokio::time::sleep(Duration::from_millis(30)).await;
        gate.open();
        futures::future::try_join_all(waits).await.unwrap();
        assert_eq!(warnings(), 1, "{mode:?}");
    }
}

#[tokio::test]
async fn a_submission_that_blocks_on_a_full_queue_warns_once() {
    let rig = Rig::new().await;
    // On HIP, work behind a gate stays on the host, and so fills no queue.
    if rig.skips_without_nvidia() || !isolated() {
        return;
    }
    let (log, stream) = (Log::install(Level::WARN), rig.stream());
    let gate = Gate::hold(&stream).unwrap();
    let progress = Arc::new(std::sync::atomic::AtomicU32::new(0));
    let (counter, _guard) = (Arc::clone(&progress), stream.enter());
    let producer = gpu_futures::spawn_blocking(move || {
        let mut buffer = Buffer::<u32>::zeros(1).unwrap();
        for round in 0..20_000 {
            buffer.fill(round).unwrap();
            counter.store(round, std::sync::atomic::Ordering::Relaxed);
        }
    });
    let mut before = 0;
    while before == 0 || progress.load(std::sync::atomic::Ordering::Relaxed) != before {
        before = progress.load(std::sync::atomic::Ordering::Relaxed);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    gate.open();
    producer.await.unwrap();
    assert_eq!(log.count(&["full queue", "work=\"fill\"", "Stream::ready"]), 1);
}

fn finish(recorder: Recorder) -> Value {
    let mut json = Vec::new();
    recorder.finish(&mut json).unwrap();
    serde_json::from_slice(&json).unwrap()
}

#[tokio::test]
async fn the_timeline_has_tracks_waits_and_arrows() {
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let awkward = "a \"quoted\"\\ name\n</script>";
    let (writer, reader) =
        (Stream::builder(&rig.device).name(awkward).build().unwrap(), rig.stream());
    let [mut first, mut second] = [(); 2].map(|()| Buffer::<u8>::zeros(1 << 20).unwrap());
    rig.device.completed().await.unwrap();

    let recorder = Recorder::start(100).unwrap();
    assert!(Recorder::start(100).is_err());
    let gate = Gate::hold(&writer).unwrap();
    writer.in_scope(|| first.fill(1)).unwrap();
    let copied = reader.in_scope(|| second.copy_from(&first)).unwrap();
    tokio::join!(copied, async { gate.open() }).0.unwrap();
    let _unfinished = Gate::hold(&reader).unwrap();
    let trace = finish(recorder);

    let events = trace["traceEvents"].as_array().unwrap();
    let one = |phase: &str, name: &str| {
        let found: Vec<_> =
            events.iter().filter(|event| event["ph"] == phase && event["name"] == name).collect();
        assert_eq!(found.len(), 1, "{phase} {name} in {trace}");
        found[0]
    };
    let number = |event: &Value, field: &str| event[field].as_f64().unwrap();
    let (fill, copy) = (one("X", "fill"), one("X", "copy"));
    assert_eq!(one("X", "gate")["tid"], fill["tid"]);
    assert!(
        number(fill, "dur") > 0.0
            && number(fill, "ts") + number(fill, "dur") <= number(copy, "ts") + 1.0
    );
    assert_eq!([&one("s", "wait")["tid"], &one("f", "wait")["tid"]], [&fill["tid"], &copy["tid"]]);
    let waited = format!("wait for {reader}");
    assert!(number(one("b", &waited), "ts") < number(one("e", &waited), "ts"));
    assert!(events.iter().any(|event| event["tid"] == fill["tid"] && event["args"]["name"] == writer.to_string()));
    assert_eq!(trace["otherData"]["truncated"], false);
}

#[tokio::test]
async fn the_recorder_keeps_only_its_capacity() {
    let _rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let mut buffer = Buffer::<u8>::zeros(1).unwrap();
    drop(Recorder::start(1).unwrap());
    let recorder = Recorder::start(10).unwrap();
    (0..100).for_each(|value| drop(buffer.fill(value).unwrap()));
    assert_eq!(buffer.to_vec().await, Ok(vec![99]));
    let trace = finish(recorder);
    assert_eq!(
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").count(),
        10
    );
    assert_eq!(trace["otherData"]["truncated"], true);
}
