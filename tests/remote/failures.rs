//! Peers that are killed, stop, or fall silent.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use gpu_futures::remote::{Client, Server};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error, Kernel, PinnedBuffer, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::fixtures::{
    MIB, ServerGate, assert_works, connect, cpu, launch, pair, until_empty, with_timeout,
};
use crate::support::{cpu_stream, eventually};

const ROLE: &str = "GPU_FUTURES_PEER";
const TIMEOUT: Duration = Duration::from_secs(2);

/// The calling test again, in a process that lives until it is killed or its input closes.
fn spawn_peer(role: &str) -> Child {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([&test, "--exact", "--nocapture"]).env(ROLE, role);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

async fn linger() {
    tokio::task::spawn_blocking(|| std::io::stdin().read(&mut [0])).await.unwrap().unwrap();
}

#[track_caller]
fn assert_lost<T: std::fmt::Debug>(result: Result<T, Error>) {
    assert!(matches!(result, Err(Error::DeviceLost { .. })), "{result:?}");
}

/// Passes on one connection until `budget` bytes have crossed it, and then nothing more.
struct Relay {
    address: SocketAddr,
    spent: Arc<AtomicBool>,
}

impl Relay {
    async fn new(server: SocketAddr, budget: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self { address: listener.local_addr().unwrap(), spent: Arc::default() };
        let spent = Arc::clone(&relay.spent);
        tokio::spawn(async move {
            let mut near = listener.accept().await.unwrap().0;
            let mut far = TcpStream::connect(server).await.unwrap();
            let ((a, b), (c, d), crossed) = (near.split(), far.split(), AtomicUsize::new(0));
            let pass = async |mut from: tokio::net::tcp::ReadHalf<'_>,
                              mut to: tokio::net::tcp::WriteHalf<'_>| {
                let mut buffer = vec![0; 64 << 10];
                while let Ok(len @ 1..) = from.read(&mut buffer).await {
                    if crossed.fetch_add(len, Relaxed) >= budget {
                        spent.store(true, Relaxed);
                    } else if to.write_all(&buffer[..len]).await.is_err() {
                        break;
                    }
                }
            };
            // Either side's end is passed on only until the budget is spent.
            tokio::select! { () = pass(a, d) => {}, () = pass(c, b) => {} }
            if spent.load(Relaxed) {
                std::future::pending::<()>().await;
            }
        });
        relay
    }
}

#[tokio::test]
async fn a_server_killed_mid_copy_fails_every_waiter() {
    if std::env::var_os(ROLE).is_some() {
        let server = ServerGate::server(&cpu()).await.1.start().await.unwrap();
        eprintln!("{}", server.address());
        return linger().await;
    }
    let mut peer = spawn_peer("server");
    let address = BufReader::new(peer.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    // No timeout can be what ends these waits.
    let client = Client::new(address).timeout(Duration::from_secs(3600));
    let device = client.connect().await.unwrap();
    let ([up, down, held], local) =
        ([(); 3].map(|()| Stream::new(&device).unwrap()), cpu_stream(0));
    let _guard = up.enter();
    let from = PinnedBuffer::<u8>::zeros(32 * MIB).await.unwrap();
    let [mut to, source] = [(); 2].map(|()| Buffer::<u8>::zeros(32 * MIB).unwrap());
    let mut downloaded = PinnedBuffer::<u8>::zeros(32 * MIB).await.unwrap();
    let finished = up.completed();
    finished.clone().await.unwrap();

    // Behind a kernel that never ends, each copy stops once its first chunks have been sent.
    launch(&device, "wait", ()).await.unwrap();
    down.scope(launch(&device, "wait", ())).await.unwrap();
    let upload = to.copy_from(&from).unwrap();
    let download = down.in_scope(|| downloaded.copy_from(&source)).unwrap();
    let _gate = Gate::hold(&held).unwrap();
    local.wait_stream(&up).unwrap();
    assert_works(&device).await;
    peer.kill().unwrap();
    peer.wait().unwrap();

    for waiter in [upload, download, held.completed(), device.completed()] {
        assert_lost(with_timeout(waiter).await);
    }
    assert!(matches!(with_timeout(local).await, Err(Error::Fault { .. })));
    assert_eq!(finished.await, Ok(()));
    assert_lost(downloaded.read().await.map(drop));
    assert_lost(to.fill(1));
    assert_lost(Stream::new(&device));
    assert_lost(Kernel::builder("wait").load(&device).await);
    drop((from, downloaded));
    assert_eq!(device.pinned_stats().in_use, 0);
}

#[tokio::test]
async fn a_client_killed_with_work_queued_leaves_nothing_behind() {
    if let Ok(address) = std::env::var(ROLE) {
        let device = Client::new(address).connect().await.unwrap();
        let _guard = Stream::new(&device).unwrap().enter();
        let mut buffer = Buffer::<u8>::zeros(32 * MIB).unwrap();
        let host = PinnedBuffer::zeros(32 * MIB).await.unwrap();
        launch(&device, "wait", ()).await.unwrap();
        launch(&device, "wait", ()).await.unwrap();
        buffer.copy_from(&host).unwrap();
        return linger().await;
    }
    let served = Device::open("cpu:4").unwrap();
    let (server_gate, builder) = ServerGate::server(&served).await;
    let server = builder.timeout(Duration::from_secs(3600)).start().await.unwrap();
    let mut peer = spawn_peer(&server.address().to_string());
    with_timeout(server_gate.entered.acquire()).await.unwrap().forget();
    eventually("the upload is queued", || served.pinned_stats().reserved > 0).await;
    peer.kill().unwrap();
    peer.wait().unwrap();

    eventually("its stream is failed", || served.query().is_err()).await;
    assert_works(&connect(&server).await).await;
    assert!(server.usage().memory >= 32 * MIB, "it counts while its kernel runs");
    server_gate.open();
    until_empty(&server).await;
    assert_eq!((served.memory_stats().in_use, served.pinned_stats().in_use), (0, 0));
    assert_eq!(server_gate.entered.available_permits(), 0, "its queued work should be skipped");
}

#[tokio::test]
async fn silence_in_mid_message_ends_both_sides() {
    let attempt = async |uploads: bool| {
        let server = Server::builder(&cpu()).timeout(TIMEOUT).start().await.unwrap();
        let relay = Relay::new(server.address(), 5 * MIB).await;
        let device = Client::new(relay.address).timeout(TIMEOUT).connect().await.unwrap();
        let copy = async {
            let mut host = PinnedBuffer::<u8>::zeros(32 * MIB).await?;
            let mut buffer = Buffer::zeros(32 * MIB)?;
            if uploads { buffer.copy_from(&host)?.await } else { host.copy_from(&buffer)?.await }
        };
        assert_lost(with_timeout(device.default_stream().scope(copy)).await);
        assert!(relay.spent.load(Relaxed));
        until_empty(&server).await;
    };
    tokio::join!(attempt(true), attempt(false));
}

#[tokio::test]
async fn long_work_is_not_silence() {
    let (server_gate, builder) = ServerGate::server(&cpu()).await;
    let server = builder.timeout(TIMEOUT).start().await.unwrap();
    let device = Client::new(server.address()).timeout(TIMEOUT).connect().await.unwrap();
    server_gate.hold(&device).await;
    tokio::time::sleep(TIMEOUT * 3 / 2).await;
    server_gate.open();
    device.completed().await.unwrap();
}

#[tokio::test]
async fn a_dropped_server_says_that_it_has_stopped() {
    let (server, device) = pair(Server::builder(&cpu())).await;
    let _gate = Gate::hold(&device.default_stream()).unwrap();
    drop(server);
    let error = with_timeout(device.completed()).await.unwrap_err();
    assert!(error.to_string().ends_with("the server has stopped"), "{error}");
}

#[tokio::test]
async fn the_loss_of_the_served_device_reaches_its_clients() {
    let (inner, served) = pair(Server::builder(&cpu())).await;
    let (server, device) = pair(Server::builder(&served)).await;
    let _gate = Gate::hold(&served.default_stream()).unwrap();
    assert_works(&device).await;
    drop(inner);
    assert_lost(with_timeout(served.completed()).await);
    let buffer = device.default_stream().in_scope(|| Buffer::<u8>::zeros(1)).unwrap();
    assert_lost(with_timeout(buffer.to_vec()).await);
    until_empty(&server).await;
    let late = Client::new(server.address()).connect().await.unwrap_err();
    assert!(late.to_string().contains("the device is lost"), "{late}");
}

#[tokio::test]
async fn a_loss_reaches_every_link_of_a_long_chain() {
    let (server, device) = pair(Server::builder(&cpu())).await;
    let streams = [(); 2].map(|()| Stream::new(&device).unwrap());
    let _gate = Gate::hold(&streams[0]).unwrap();
    let mut buffer = streams[0].in_scope(|| Buffer::<u8>::zeros(1)).unwrap();
    let fill = |stream: &Stream| stream.in_scope(|| buffer.fill(1)).unwrap();
    let fills: Vec<_> = streams.iter().cycle().take(100_000).map(fill).collect();
    let (kept, released) = tokio::sync::oneshot::channel::<()>();
    streams[1].keep_alive(kept).unwrap();
    drop(server);
    with_timeout(released).await.unwrap_err();
    fills.iter().for_each(|fill| assert_lost(fill.query()));
}

#[tokio::test]
async fn a_lost_device_gives_one_answer_on_busy_and_idle_streams() {
    let (server, device) = pair(Server::builder(&cpu())).await;
    let [first, idle, follower] = [(); 3].map(|()| Stream::new(&device).unwrap());
    let _gate = Gate::hold(&first).unwrap();
    follower.wait_stream(&first).unwrap();
    let waiters = [first.completed(), follower.completed()];
    drop(server);
    for waiter in waiters {
        assert_lost(with_timeout(waiter).await);
    }
    assert_lost(idle.query());
    assert_lost(idle.ready().await);
    assert_lost(idle.clear_fault());
    assert_lost(device.default_stream().await);

    let (server, device) = pair(Server::builder(&cpu())).await;
    drop(server);
    eventually("a device with no work is lost", || device.query().is_err()).await;
    assert_lost(device.query());
}
