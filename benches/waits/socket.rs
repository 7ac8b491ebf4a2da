//! An echo server on the one thread of a runtime whose other task waits for the device.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::runs::Runs;
use super::support::{micros, quantile, rounds};
use super::ways::{Bench, Way};
use super::work::random;

/// Returns the median and the 99th percentile of the round trips, in microseconds. The client
/// sleeps for `pause` before each request.
fn client(server: SocketAddr, pause: Duration) -> [f64; 2] {
    let mut socket = TcpStream::connect(server).unwrap();
    let end = Instant::now() + Duration::from_millis(rounds(400) as u64);
    let mut times = Vec::new();
    while Instant::now() < end {
        std::thread::sleep(pause);
        let start = Instant::now();
        socket.write_all(&[1]).unwrap();
        socket.read_exact(&mut [0]).unwrap();
        times.push(micros(start.elapsed()));
    }
    [0.5, 0.99].map(|share| quantile(&mut times, share))
}

async fn round_trips(pause: Duration) -> [f64; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let client = std::thread::spawn(move || client(address, pause));
    let (mut socket, _) = listener.accept().await.unwrap();
    while let Ok(byte) = socket.read_u8().await {
        socket.write_u8(byte).await.unwrap();
    }
    client.join().unwrap()
}

/// Compares the default mode with `Poll`, which never keeps the thread.
pub async fn beside_random_work(bench: &Bench) {
    let ways = [Way::DEFAULT, Way::POLL];
    for pause in [Duration::ZERO, Duration::from_millis(2)] {
        let runs = Runs::measure(&ways, async |way| {
            let lane = bench.lane(way);
            let mut waiter = JoinSet::new();
            waiter.spawn(async move {
                let mut rng = StdRng::seed_from_u64(1);
                loop {
                    lane.round_trip(&random(&mut rng)).await;
                }
            });
            tokio::spawn(round_trips(pause)).await.unwrap()
        });
        let runs = runs.await;
        for way in ways {
            let [median, p99] = [0, 1].map(|index| runs.median(way, |times| times[index]));
            let name = way.name();
            println!(
                "an echo after pauses of {pause:?}, beside {name}: {median:.0} us, p99 {p99:.0}"
            );
        }
    }
}
