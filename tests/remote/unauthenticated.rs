//! Connections that never become clients.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gpu_futures::remote::{Client, Server};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::fixtures::{assert_works, connect, cpu, with_timeout};
use crate::support::isolated;

const TIMEOUT: Duration = Duration::from_millis(500);

async fn until_closed(mut socket: TcpStream) {
    let _ = with_timeout(socket.read_to_end(&mut Vec::new())).await;
}

#[tokio::test]
async fn only_a_client_outlives_the_timeout() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
    let builder = Server::builder(&cpu()).timeout(TIMEOUT);
    let plain = builder.start().await.unwrap();
    let secure = builder.tls(&certificate, key).start().await.unwrap();
    let secured = Client::new(secure.address()).tls(certificate).connect().await.unwrap();
    let clients = [connect(&plain).await, secured];

    let silent = async |server: &Server| {
        until_closed(TcpStream::connect(server.address()).await.unwrap()).await;
    };
    // This one speaks HTTP/2 and answers pings, but asks for nothing.
    let idle = async {
        let socket = TcpStream::connect(plain.address()).await.unwrap();
        let (_requests, connection) = h2::client::handshake(socket).await.unwrap();
        let _ = with_timeout(connection).await;
    };
    tokio::join!(silent(&plain), silent(&secure), idle);
    for client in &clients {
        assert_works(client).await;
    }
}

#[tokio::test]
async fn a_crowd_of_silent_connections_gives_way_to_a_client() {
    let server = Server::builder(&cpu()).timeout(Duration::from_secs(3600)).start().await.unwrap();
    let (early, mut crowd) = (connect(&server).await, Vec::new());
    for _ in 0..200 {
        crowd.push(TcpStream::connect(server.address()).await.unwrap());
    }
    assert_works(&connect(&server).await).await;
    for oldest in crowd.drain(..200 - 128) {
        until_closed(oldest).await;
    }
    assert_works(&early).await;
}

/// A paused clock moves only while the runtime has nothing to do.
#[cfg(unix)]
#[tokio::test]
async fn out_of_file_handles_the_server_rests_and_then_goes_on() {
    if !isolated() {
        return;
    }
    let warnings = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&warnings);
    let count = move || {
        counter.fetch_add(1, SeqCst);
        std::io::sink()
    };
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(count).init();
    let server = Server::builder(&cpu()).start().await.unwrap();
    let _waiting = std::net::TcpStream::connect(server.address()).unwrap();
    let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();

    // SAFETY: it takes a number.
    unsafe { libc::alarm(crate::support::PATIENCE.as_secs() as u32) };
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(10)).await;
    tokio::time::resume();
    assert!((1..=101).contains(&warnings.load(SeqCst)), "{warnings:?}");
    drop(hoard);
    assert_works(&connect(&server).await).await;
}
