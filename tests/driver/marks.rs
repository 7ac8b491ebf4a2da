//! Ignored launches that repeat get no event, yet every wait ends exactly where it should.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Release;

use futures::FutureExt;
use futures::future::BoxFuture;
use gpu_futures::cuda::{CompletedExt, cudarc_stream};
use gpu_futures::testing::Gate;
use gpu_futures::{
    Buffer, Completion, Device, Error, Kernel, LaunchConfig, PinnedBuffer, Result, Stream,
};

use crate::stand_in::{self, PATIENCE};
use crate::support::*;

/// Adds one to `x`. If `flag` is not null, the kernel then runs until the host sets the flag.
const STEP: &str = r#"
    extern "C" __global__ void step(int* x, unsigned long long flag) {
        *x += 1;
        for (int i = 0; flag && i < 1000000000 && !*(volatile int*)flag; i++) {}
    }"#;
const ONE_THREAD: LaunchConfig = LaunchConfig::new([1; 3], [1; 3]);
/// Enough launches for the last ones to be deferred.
const SERIES: i32 = 6;

/// A stream that is held by a gate, behind which a series of ignored launches is queued.
struct Series {
    kernel: Kernel,
    stream: Stream,
    other: Stream,
    x: Buffer<i32>,
    spare: Buffer<i32>,
    gate: Option<Gate>,
    /// The completion of the last launch, whose event is deferred.
    last: Option<Completion>,
}

impl Series {
    async fn new() -> Self {
        let kernel = Kernel::builder("step").cuda(STEP).load(&gpu()).await.unwrap();
        let [stream, other] = streams();
        let [x, spare] = [(); 2].map(|()| stream.in_scope(|| Buffer::zeros(1)).unwrap());
        stream.completed().await.unwrap();
        let gate = Some(Gate::hold(&stream).unwrap());
        let mut series = Self { kernel, stream, other, x, spare, gate, last: None };
        (2..SERIES).for_each(|_| drop(series.launch(0)));
        let records = stand_in::calls("cuEventRecord");
        drop(series.launch(0));
        series.last = Some(series.launch(0));
        assert_eq!(stand_in::calls("cuEventRecord"), records);
        series
    }

    fn launch(&mut self, flag: u64) -> Completion {
        // SAFETY: the kernel writes one element, and reads only a flag that outlives it.
        let launch = || unsafe { self.kernel.launch(ONE_THREAD, (&mut self.x, flag)) };
        self.stream.in_scope(launch).unwrap()
    }

    /// Starts to wait for the series in the given way.
    fn wait(&mut self, way: Way) -> BoxFuture<'static, Result<()>> {
        let last = self.last.take().unwrap();
        let stream = &self.stream;
        let behind = |other: &Stream| {
            other.wait_stream(stream).unwrap();
            other.completed().boxed()
        };
        match way {
            Way::Completion => last.boxed(),
            Way::Clone => last.clone().boxed(),
            Way::Stream => stream.completed().boxed(),
            Way::Device => gpu().completed().boxed(),
            Way::Event => stream.record_event().unwrap().completed().boxed(),
            Way::OtherStream => behind(&self.other),
            Way::CpuStream => behind(&Stream::new(&Device::open("cpu").unwrap()).unwrap()),
            Way::OtherGpu => behind(&Stream::new(&Device::open("cuda:1").unwrap()).unwrap()),
            // SAFETY: no work is queued through cudarc.
            Way::Cudarc => unsafe { cudarc_stream(stream) }.unwrap().completed().boxed(),
            Way::Copy => self.other.in_scope(|| self.spare.copy_from(&self.x)).unwrap().boxed(),
            Way::KeepAlive => {
                let (sender, receiver) = tokio::sync::oneshot::channel::<()>();
                stream.keep_alive(sender).unwrap();
                receiver.map(|_| Ok(())).boxed()
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Way {
    Completion,
    Clone,
    Stream,
    Device,
    Event,
    OtherStream,
    CpuStream,
    OtherGpu,
    Cudarc,
    Copy,
    KeepAlive,
}

const WAYS: [Way; 11] = [
    Way::Completion,
    Way::Clone,
    Way::Stream,
    Way::Device,
    Way::Event,
    Way::OtherStream,
    Way::CpuStream,
    Way::OtherGpu,
    Way::Cudarc,
    Way::Copy,
    Way::KeepAlive,
];

/// A word of pinned memory that a kernel can watch.
struct Flag {
    _memory: PinnedBuffer<u32>,
    address: *mut u32,
}

impl Flag {
    async fn new() -> Self {
        let mut memory = PinnedBuffer::zeros(1).await.unwrap();
        let address = memory.write().await.unwrap().as_mut_ptr();
        Self { _memory: memory, address }
    }

    fn address(&self) -> u64 {
        self.address.expose_provenance() as u64
    }

    fn set(&self) {
        // SAFETY: the word is allocated and aligned, and only the kernel reads it.
        unsafe { AtomicU32::from_ptr(self.address) }.store(1, Release);
    }
}

#[test]
fn a_wait_for_a_deferred_launch_ends_with_that_launch() {
    stand_in::run(async {
        Device::open("cuda:1").unwrap();
        for way in WAYS {
            let mut series = Series::new().await;
            let mut wait = series.wait(way);
            assert!(poll_once(&mut wait).is_pending(), "{way:?}");
            series.gate = None;
            assert_eq!(tokio::time::timeout(PATIENCE, wait).await, Ok(Ok(())), "{way:?}");
            assert_eq!(series.x.to_vec().await.unwrap(), [SERIES], "{way:?}");
        }
    });
}

#[test]
fn a_wait_for_a_deferred_launch_does_not_cover_the_next_repeat() {
    stand_in::run(async {
        Device::open("cuda:1").unwrap();
        for way in WAYS {
            let flag = Flag::new().await;
            let mut series = Series::new().await;
            let wait = series.wait(way);
            let later = series.launch(flag.address());
            series.gate = None;
            assert_eq!(tokio::time::timeout(PATIENCE, wait).await, Ok(Ok(())), "{way:?}");
            assert_eq!(later.query(), Ok(false), "{way:?}");
            flag.set();
            later.await.unwrap();
        }
    });
}

#[test]
fn a_copy_of_an_ignored_launch_s_result_overlaps_the_next_kernel() {
    stand_in::run(async {
        let flag = Flag::new().await;
        let mut series = Series::new().await;
        series.last = None;
        let result = std::mem::replace(&mut series.x, series.spare);
        series.spare = series.other.in_scope(|| Buffer::zeros(1)).unwrap();
        let later = series.launch(flag.address());
        series.gate = None;
        let download = tokio::time::timeout(PATIENCE, series.other.scope(result.to_vec()));
        assert_eq!(download.await, Ok(Ok(vec![SERIES])));
        assert_eq!(later.query(), Ok(false));
        flag.set();
        later.await.unwrap();
    });
}

#[test]
fn a_finished_launch_without_an_event_is_found_finished_by_one_query() {
    stand_in::run(async {
        let mut series = Series::new().await;
        series.gate = None;
        // Loading a module waits for the device without asking the crate.
        kernel("add").await;
        assert_eq!(series.last.unwrap().query(), Ok(true));
    });
}

#[test]
fn the_reactor_records_no_event_for_a_launch_that_only_it_watches() {
    stand_in::run(async {
        let flag = Flag::new().await;
        let mut series = Series::new().await;
        series.last = None;
        series.last = Some(series.launch(flag.address()));
        let wait = series.wait(Way::KeepAlive);
        series.gate = None;
        let asks_stream = || stand_in::calls_on("gpu-reactor").contains(&"cuStreamQuery".into());
        eventually("the reactor queries the stream", asks_stream).await;
        flag.set();
        wait.await.unwrap();
        assert!(!stand_in::calls_on("gpu-reactor").contains(&"cuEventRecord".into()));
    });
}

#[test]
fn a_wait_ends_if_the_deferred_event_cannot_be_recorded() {
    stand_in::run(async {
        for way in [Way::Completion, Way::OtherStream] {
            let mut series = Series::new().await;
            stand_in::fail("cuEventRecord", 1, 999);
            let mut wait = series.wait(way);
            assert!(poll_once(&mut wait).is_pending());
            assert_eq!(stand_in::failed().as_deref(), Some("cuEventRecord"));
            series.gate = None;
            assert_eq!(tokio::time::timeout(PATIENCE, wait).await, Ok(Ok(())), "{way:?}");
        }
    });
}

#[test]
fn a_trap_reaches_the_wait_for_a_deferred_launch() {
    stand_in::run(async {
        let (trap, [stream]) = (kernel("trap").await, streams());
        let _guard = stream.enter();
        let gate = Gate::hold(&stream).unwrap();
        // SAFETY: the kernel takes no arguments.
        let launch = || unsafe { trap.launch(ONE_THREAD, ()) }.unwrap();
        (0..SERIES).for_each(|_| drop(launch()));
        let last = launch();
        gate.open();
        assert!(matches!(last.await, Err(Error::DeviceLost { .. })));
    });
}

#[test]
fn awaiting_room_between_repeats_records_no_event() {
    stand_in::run(async {
        let mut series = Series::new().await;
        series.last = None;
        let records = stand_in::calls("cuEventRecord");
        for _ in 0..SERIES {
            series.stream.ready().await.unwrap();
            series.launch(0);
        }
        assert_eq!(stand_in::calls("cuEventRecord"), records);
    });
}

#[test]
fn no_event_separates_ignored_programmatic_launches_that_repeat() {
    stand_in::run(async {
        let source = r#"extern "C" __global__ void chained(int* x) {
            asm volatile("griddepcontrol.wait;");
            *x += 1;
        }"#;
        let kernel = Kernel::builder("chained").cuda(source).load(&gpu()).await.unwrap();
        let [stream] = streams();
        let _guard = stream.enter();
        let mut x = Buffer::<i32>::zeros(1).unwrap();
        // SAFETY: the kernel waits before it writes its one element.
        let mut launch = || drop(unsafe { kernel.launch(ONE_THREAD.programmatic(), (&mut x,)) });
        (0..2).for_each(|_| launch());
        let records = stand_in::calls("cuEventRecord");
        (0..20).for_each(|_| launch());
        assert_eq!(stand_in::calls("cuEventRecord"), records);
        assert_eq!(x.to_vec().await.unwrap(), [22]);
    });
}
