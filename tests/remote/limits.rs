//! What a client may hold.

use gpu_futures::remote::Server;
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error, PinnedBuffer, Stream};

use crate::fixtures::{MIB, assert_works, connect, cpu, pair, with_timeout};

#[tokio::test]
async fn each_client_has_its_own_memory_limit_and_cannot_raise_it() {
    let (server, device) = pair(Server::builder(&cpu()).memory_limit(4 * MIB)).await;
    assert_eq!(device.memory_stats().limit, 4 * MIB);
    device.set_memory_limit(usize::MAX);
    let _guard = device.default_stream().enter();
    let all = Buffer::<u8>::zeros(4 * MIB).unwrap();
    let error = Buffer::<u8>::zeros(1).unwrap_err();
    assert!(error.to_string().contains("the server allows a client 4194304"), "{error}");
    assert_works(&connect(&server).await).await;
    drop(all);
    assert_works(&device).await;
}

#[tokio::test]
async fn an_allocation_at_the_limit_waits_for_the_memory_that_it_replaces() {
    let (server, device) = pair(Server::builder(&cpu()).memory_limit(4 * MIB)).await;
    let [held, other] = [(); 2].map(|()| Stream::new(&device).unwrap());
    let gate = Gate::hold(&held).unwrap();
    let mut buffers = held.in_scope(|| {
        drop(Buffer::full(4 * MIB, 1u8).unwrap());
        vec![Buffer::full(MIB, 2u8).unwrap()]
    });
    buffers.push(other.in_scope(|| Buffer::full(MIB, 2u8)).unwrap());
    device.default_stream().launch_host(|| ()).unwrap().await.unwrap();
    assert_eq!(other.query(), Ok(false));
    gate.open();
    for buffer in &buffers {
        assert!(with_timeout(buffer.to_vec()).await.unwrap() == vec![2; MIB]);
    }
    assert_eq!(server.usage().memory, 2 * MIB);
}

#[tokio::test]
async fn streams_are_limited_and_come_back() {
    let (_server, device) = pair(Server::builder(&cpu()).stream_limit(2)).await;
    for _ in 0..20 {
        let _only = Stream::new(&device).unwrap();
        assert!(matches!(Stream::new(&device), Err(Error::Invalid { .. })));
    }
    assert_works(&device).await;
}

#[tokio::test]
async fn a_full_device_faults_one_stream_until_there_is_room() {
    let served = Device::open("cpu:2").unwrap();
    served.set_memory_limit(4 * MIB);
    let hog = served.default_stream().in_scope(|| Buffer::<u8>::zeros(4 * MIB)).unwrap();
    let (_server, device) = pair(Server::builder(&served)).await;
    let attempt = async || {
        let stream = Stream::new(&device).unwrap();
        stream.scope(async { Buffer::full(MIB, 1u8)?.to_vec().await }).await
    };
    let error = attempt().await.unwrap_err();
    assert!(matches!(&error, Error::Fault { message } if message.contains("out of memory")));
    drop(hog);
    assert!(attempt().await.unwrap() == vec![1; MIB]);
}

#[tokio::test]
async fn a_large_copy_stages_little_on_the_server() {
    let served = Device::open("cpu:3").unwrap();
    let (_server, device) = pair(Server::builder(&served)).await;
    let _guard = device.default_stream().enter();
    let mut host = PinnedBuffer::<u32>::zeros(16 * MIB).await.unwrap();
    host.write().await.unwrap().iter_mut().zip(0..).for_each(|(value, index)| *value = index);
    let mut buffer = Buffer::zeros(16 * MIB).unwrap();
    buffer.copy_from(&host).unwrap();
    host.fill(0).unwrap();
    host.copy_from(&buffer).unwrap();
    assert!(host.read().await.unwrap().iter().copied().eq(0..16 * MIB as u32));
    assert!(served.pinned_stats().peak <= crate::wire::WINDOW);
}
