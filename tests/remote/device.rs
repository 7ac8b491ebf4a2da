//! A remote device is an ordinary one.

use gpu_futures::remote::{Client, Server};
use gpu_futures::testing::conformance;
use gpu_futures::{
    Buffer, Device, DeviceGenerator, Element, Error, Event, Generator, Parameter, PinnedBuffer,
    Stream, bf16, f16,
};

use crate::fixtures::{
    MIB, ServerGate, assert_works, connect, cpu, launch, pair, until_empty, with_timeout,
};
use crate::support::{Rig, assert_fault, is_amd, isolated};

async fn assert_conforms(served: &Device) {
    let (server, device) = pair(Server::builder(served)).await;
    let report = tokio::task::spawn_blocking(move || conformance(&device)).await.unwrap();
    // A server can report an operation that its device lacks only as a fault.
    let is_lacking = |why: &str| is_amd(served) && why.contains("does not support matrix products");
    assert!(report.failed.iter().all(|(_, why)| is_lacking(why)), "{report}");
    assert!(report.skipped.iter().all(|(name, _)| name.contains("kernel")), "{report}");
    until_empty(&server).await;
}

#[tokio::test]
async fn the_best_device_conforms_through_a_server() {
    if isolated() {
        assert_conforms(&Rig::new().await.device).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_remote_device_conforms_through_a_second_server_with_short_queues() {
    let (_server, device) = pair(Server::builder(&cpu()).queue_limit(2)).await;
    assert_conforms(&device).await;
}

#[tokio::test]
async fn nonzero_fills_work_in_every_type_and_give_the_local_numbers() {
    async fn check<T: Element>(remote: &Device, is_fine: impl Fn(T) -> bool) {
        let draw = async || {
            let mut buffer = Buffer::<T>::zeros(512 * 512).unwrap();
            Generator::new(42).fill_nonzero(&mut buffer).unwrap();
            buffer.to_vec().await.unwrap()
        };
        let values = remote.default_stream().scope(draw()).await;
        assert!(values.iter().all(|&x| x != T::default() && is_fine(x)), "{}", T::TYPE);
        assert!(values == cpu().default_stream().scope(draw()).await, "{}", T::TYPE);
    }

    let (_server, device) = pair(Server::builder(&cpu())).await;
    macro_rules! each {
        ($($whole:ty),*; $($float:ty),*) => {
            $(check::<$whole>(&device, |_| true).await;)*
            $(check::<$float>(&device, |x| (x * x + x).is_finite()).await;)*
        };
    }
    each!(bool, i8, u8, i16, u16, i32, u32, i64, u64; f16, bf16, f32, f64);
}

#[tokio::test]
async fn only_registered_kernels_launch_and_only_as_their_check_allows() {
    let (_server, device) = pair(ServerGate::server(&cpu()).await.1).await;
    let _guard = Stream::new(&device).unwrap().enter();
    let (from, mut to) = (Buffer::full(3, 1).unwrap(), Buffer::<i32>::zeros(3).unwrap());
    launch(&device, "add", (&from, &mut to, 10)).await.unwrap();
    assert_eq!(to.to_vec().await.unwrap(), [11; 3]);

    let unknown = launch(&device, "subtract", ()).await.unwrap_err();
    assert!(unknown.to_string().contains(r#"offers ["wait", "panics", "add"]"#), "{unknown}");
    let too_few = launch(&device, "add", (&from, &mut to)).await.unwrap_err();
    assert!(matches!(too_few, Error::Arguments { .. }), "{too_few}");
    let pinned = PinnedBuffer::<i32>::zeros(3).await.unwrap();
    let on_host = launch(&device, "add", (&pinned, &mut to, 1)).await.unwrap_err();
    assert!(matches!(on_host, Error::Unsupported { .. }), "{on_host}");

    let _guard = Stream::new(&device).unwrap().enter();
    let refused = launch(&device, "add", (&from, &mut to, -1)).await.unwrap().await.unwrap_err();
    assert!(matches!(&refused, Error::Fault { message } if message.contains("negative")));
    let _guard = Stream::new(&device).unwrap().enter();
    let mut to = Buffer::<i32>::zeros(3).unwrap();
    let mistyped = launch(&device, "add", (&from, &mut to, 1.0f32)).await.unwrap().await;
    assert!(mistyped.unwrap_err().to_string().contains("argument 3 is f32, but must be i32"));
    assert_works(&device).await;
}

#[tokio::test]
async fn a_fault_stays_on_its_stream_and_spares_the_next_owner_of_its_memory() {
    let (server, device) = pair(ServerGate::server(&cpu()).await.1).await;
    let (other_client, faulted) = (connect(&server).await, Stream::new(&device).unwrap());
    let body = async {
        let mut buffer = Buffer::<u8>::zeros(MIB).unwrap();
        launch(&device, "panics", (&mut buffer,)).await.unwrap();
        Event::timed().record().unwrap();
        buffer.to_vec().await.unwrap_err()
    };
    let error = faulted.scope(body).await;
    assert_fault(Err::<(), _>(error.clone()), &format!("on {faulted}, its server says: on cpu:1/"));
    assert_fault(Err::<(), _>(error), "kernel \"panics\" panicked: on purpose");
    // This waits until the failed work has passed.
    let (value, dropped) = tokio::sync::oneshot::channel::<()>();
    faulted.keep_alive(value).unwrap();
    with_timeout(dropped).await.unwrap_err();

    let (reserved, _guard) = (device.memory_stats().reserved, device.default_stream().enter());
    assert!(Buffer::full(MIB, 3u8).unwrap().to_vec().await.unwrap() == vec![3; MIB]);
    assert_eq!(device.memory_stats().reserved, reserved, "the block should have been reused");
    assert_works(&other_client).await;
}

#[tokio::test]
async fn a_stream_that_is_stuck_on_the_server_holds_up_no_other() {
    let (server_gate, builder) = ServerGate::server(&cpu()).await;
    let (_server, device) = pair(builder).await;
    let stuck = Stream::new(&device).unwrap();
    let _guard = stuck.enter();
    server_gate.hold(&device).await;
    let mut host = PinnedBuffer::<u8>::zeros(16 * MIB).await.unwrap();
    let mut buffer = Buffer::zeros(16 * MIB).unwrap();
    buffer.copy_from(&host).unwrap();
    (0..1000).for_each(|value| _ = buffer.view_mut(..1).unwrap().fill(value as u8).unwrap());
    host.copy_from(&buffer).unwrap();

    with_timeout(assert_works(&device)).await;
    assert_eq!(stuck.query(), Ok(false));
    server_gate.open();
    assert_eq!(host.read().await.unwrap()[..2], [999u32 as u8, 0]);
}

#[test]
fn a_device_needs_no_runtime_and_outlives_the_one_it_was_made_in() {
    let serving = tokio::runtime::Runtime::new().unwrap();
    let server = serving.block_on(Server::builder(&cpu()).start()).unwrap();
    let client = Client::new(server.address());
    let brief = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let first = brief.block_on(client.connect()).unwrap();
    drop(brief);
    let second = futures::executor::block_on(client.connect()).unwrap();
    assert_ne!(first, second);
    assert_eq!(first.to_string(), format!("remote:{}", server.address()));
    for device in [first, second] {
        futures::executor::block_on(assert_works(&device));
    }
    let outside = futures::executor::block_on(Server::builder(&cpu()).start());
    assert!(matches!(outside, Err(Error::Invalid { what: "runtime", .. })));
}

#[tokio::test]
async fn the_connection_lasts_as_long_as_anything_of_the_device() {
    let (server, device) = pair(Server::builder(&cpu())).await;
    let buffer = device.default_stream().in_scope(|| Buffer::full(MIB, 1u8)).unwrap();
    drop(device);
    assert!(buffer.to_vec().await.unwrap() == vec![1; MIB]);
    let usage = server.usage();
    assert_eq!((usage.clients, usage.streams, usage.memory), (1, 1, MIB));
    drop(buffer);
    until_empty(&server).await;
}

#[tokio::test]
async fn a_cleared_stream_runs_what_was_queued_before_its_fault_was_known() {
    let (server_gate, builder) = ServerGate::server(&cpu()).await;
    let (_server, device) = pair(builder.stream_limit(1)).await;
    let stream = device.default_stream();
    let _guard = stream.enter();
    let [mut lost, mut good] = [(); 2].map(|()| Buffer::<u8>::zeros(2).unwrap());
    server_gate.hold(&device).await;
    for round in 1..=3 {
        let failed = launch(&device, "panics", (&mut lost,)).await.unwrap();
        stream.clear_fault().unwrap();
        good.fill(round).unwrap();
        server_gate.open();
        assert_eq!(with_timeout(good.to_vec()).await, Ok(vec![round; 2]));
        assert_fault(failed.await, "on purpose");
        assert_fault(lost.to_vec().await, "on purpose");
        stream.clear_fault().unwrap();
        lost.fill(round).unwrap();
        assert_eq!(with_timeout(lost.to_vec()).await, Ok(vec![round; 2]));
    }
}

#[tokio::test]
async fn a_fault_in_one_part_does_not_reach_another() -> gpu_futures::Result<()> {
    let (gate, builder) = ServerGate::server(&cpu()).await;
    let (_server, device) = pair(builder).await;
    let (broken, _guard) = (Stream::new(&device)?, Stream::new(&device)?.enter());
    let (mut parts, mut copy) = (Buffer::full(4, 1u8)?.into_chunks(2)?, Buffer::zeros(2)?);
    device.completed().await?;
    broken.scope(gate.hold(&device)).await;
    let failed = broken.scope(launch(&device, "panics", (&mut parts[0],))).await?;
    copy.copy_from(&parts[1])?;
    // The server takes commands in order, so it has now queued the copy behind the kernel.
    assert_works(&device).await;
    gate.open();
    assert_fault(failed.await, "on purpose");
    assert_eq!(copy.to_vec().await?, [1, 1]);
    Ok(())
}

#[tokio::test]
async fn a_graph_draws_fresh_numbers_in_a_temporary_and_is_updated() -> gpu_futures::Result<()> {
    let (_server, device) = pair(Server::builder(&cpu())).await;
    let (stream, mut on_host, factor) =
        (Stream::new(&device)?, Generator::new(5), Parameter::new(1));
    let _guard = stream.enter();
    let (mut on_device, mut drawn) = (DeviceGenerator::new(&on_host)?, Buffer::<i32>::zeros(5)?);
    let graph = stream.capture(|| {
        let mut temporary = Buffer::zeros(5)?;
        on_device.integers(&mut temporary, 0..1000)?;
        factor.scale(&mut drawn, &temporary).map(drop)
    })?;
    let mut expected = cpu().default_stream().in_scope(|| Buffer::zeros(5))?;
    for round in 1..4 {
        graph.set(&factor, round).and(graph.launch())?;
        on_host.integers(&mut expected, 0..1000)?;
        let scaled = expected.to_vec().await?.into_iter().map(|n| n * round);
        assert_eq!(drawn.to_vec().await?, Vec::from_iter(scaled));
    }
    Ok(())
}
