//! A time-limited load on the service. Some requests time out or disconnect early, and every answer
//! is checked.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode, header};
use futures::future::try_join_all;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::index::{DIMENSIONS, ROWS, best};
use super::service::{Answer, Query};

/// A query, and the rows that are nearest to it within rounding.
pub struct Case(Vec<f32>, Vec<u32>);

/// Computes the expected answers with a plain loop before the load starts, so that checking answers
/// does not slow the load.
pub fn cases(vectors: &[f32]) -> Arc<[Case]> {
    let mut rng = StdRng::seed_from_u64(2);
    let case = |_| {
        let query: Vec<f32> = (0..DIMENSIONS).map(|_| rng.random_range(-1.0..1.0)).collect();
        let mut scores = vec![0.0; ROWS];
        for (weight, values) in query.iter().zip(vectors.chunks(ROWS)) {
            scores.iter_mut().zip(values).for_each(|(score, value)| *score += weight * value);
        }
        let enough = scores[best(&scores)] - 1e-3;
        Case(
            query,
            (0..).zip(scores).filter(|&(_, score)| score >= enough).map(|(row, _)| row).collect(),
        )
    };
    (0..256).map(case).collect()
}

#[derive(Default)]
struct Tally {
    answered: usize,
    /// Each client's latest latencies in milliseconds, for the normal lane and the urgent lane.
    latencies: [Vec<f64>; 2],
    refused: usize,
    timed_out: usize,
    hung_up: usize,
}

async fn ask(
    client: &Client<HttpConnector, Body>,
    address: SocketAddr,
    query: &Query,
) -> Result<(StatusCode, Vec<u8>)> {
    let request = Request::post(format!("http://{address}/nearest"))
        .header(header::CONTENT_TYPE, "application/json");
    let response = client.request(request.body(serde_json::to_vec(query)?.into())?).await?;
    Ok((response.status(), to_bytes(Body::new(response.into_body()), 4096).await?.to_vec()))
}

async fn client(address: SocketAddr, cases: Arc<[Case]>, seed: u64, end: Instant) -> Result<Tally> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let mut rng = StdRng::seed_from_u64(seed);
    let mut tally = Tally::default();
    while Instant::now() < end {
        let Case(vector, nearest) = &cases[rng.random_range(0..cases.len())];
        let query = Query {
            vector: vector.clone(),
            urgent: rng.random_bool(0.1),
            deadline_ms: rng.random_bool(0.02).then_some(0),
        };
        let start = Instant::now();
        let patience = if rng.random_bool(0.01) { Duration::ZERO } else { Duration::MAX };
        let Ok(response) = tokio::time::timeout(patience, ask(&client, address, &query)).await
        else {
            tally.hung_up += 1;
            continue;
        };
        match response? {
            (StatusCode::OK, body) => {
                let Answer { row } = serde_json::from_slice(&body)?;
                ensure!(nearest.contains(&row), "wrong answer: row {row} instead of {nearest:?}");
                tally.answered += 1;
                let latencies = &mut tally.latencies[usize::from(query.urgent)];
                if latencies.len() == 512 {
                    latencies.drain(..256);
                }
                latencies.push(start.elapsed().as_secs_f64() * 1e3);
            }
            (StatusCode::GATEWAY_TIMEOUT, _) => tally.timed_out += 1,
            (StatusCode::SERVICE_UNAVAILABLE, _) => {
                tally.refused += 1;
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            (status, body) => bail!("{status}: {}", String::from_utf8_lossy(&body)),
        }
    }
    Ok(tally)
}

pub async fn drive(
    address: SocketAddr,
    cases: Arc<[Case]>,
    clients: u64,
    time: Duration,
) -> Result<()> {
    let start = Instant::now();
    let cpu = cpu_time::ProcessTime::now();
    let clients = (0..clients)
        .map(|seed| tokio::spawn(client(address, Arc::clone(&cases), seed, start + time)));
    let tallies = try_join_all(clients).await?.into_iter().collect::<Result<Vec<_>>>()?;
    let total = |count: fn(&Tally) -> usize| tallies.iter().map(count).sum::<usize>();
    let answered = total(|tally| tally.answered);
    ensure!(answered > 0, "no request was answered");

    let rate = answered as f64 / start.elapsed().as_secs_f64();
    let cpu = cpu.elapsed().div_f64(answered as f64);
    println!(
        "{answered} right answers: {rate:.0} a second, {cpu:.0?} of CPU each with the clients'"
    );
    println!(
        "{} refused, {} timed out, {} hung up",
        total(|t| t.refused),
        total(|t| t.timed_out),
        total(|t| t.hung_up)
    );
    for (lane, name) in ["normal", "urgent"].into_iter().enumerate() {
        let mut all: Vec<_> =
            tallies.iter().flat_map(|tally| &tally.latencies[lane]).copied().collect();
        all.sort_by(f64::total_cmp);
        let [p50, p90, p99] =
            [50, 90, 99].map(|p| all.get(all.len() * p / 100).copied().unwrap_or(f64::NAN));
        println!("{name} lane: p50 {p50:.2} ms, p90 {p90:.2} ms, p99 {p99:.2} ms");
    }
    Ok(())
}
