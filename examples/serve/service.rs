//! The HTTP side: two lanes of requests, each gathered into batches.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use gpu_futures::{Priority, Stream, StreamPool};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::index::{DIMENSIONS, Index};

const BATCH: usize = 32;
/// Requests beyond this many waiting in a lane get a 503.
const BACKLOG: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct Query {
    pub vector: Vec<f32>,
    #[serde(default)]
    pub urgent: bool,
    /// How long the answer is worth waiting for. The default is a second.
    pub deadline_ms: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub row: u32,
}

struct Job {
    vector: Vec<f32>,
    reply: oneshot::Sender<gpu_futures::Result<u32>>,
}

/// The normal lane and the urgent one.
type Lanes = [mpsc::Sender<Job>; 2];

async fn nearest(
    State(lanes): State<Lanes>,
    Json(query): Json<Query>,
) -> Result<Json<Answer>, (StatusCode, String)> {
    if query.vector.len() != DIMENSIONS || !query.vector.iter().all(|value| value.is_finite()) {
        return Err((
            StatusCode::BAD_REQUEST,
            format!("`vector` must have {DIMENSIONS} finite numbers"),
        ));
    }
    let (reply, answer) = oneshot::channel();
    let queued = lanes[usize::from(query.urgent)].try_send(Job { vector: query.vector, reply });
    queued.map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, "too busy; try again".to_owned()))?;

    let deadline = Duration::from_millis(query.deadline_ms.unwrap_or(1000));
    let failed = |error: String| (StatusCode::INTERNAL_SERVER_ERROR, error);
    match tokio::time::timeout(deadline, answer).await {
        Ok(Ok(Ok(row))) => Ok(Json(Answer { row })),
        Ok(Ok(Err(error))) => Err(failed(error.to_string())),
        Ok(Err(error)) => Err(failed(error.to_string())),
        Err(_) => Err((StatusCode::GATEWAY_TIMEOUT, "the deadline has passed".to_owned())),
    }
}

/// Gathers requests into batches, and searches for each batch. A stream is leased before requests
/// are received, so that batches grow when the device is busy.
async fn batch(
    index: Arc<Index>,
    pool: StreamPool,
    mut queue: mpsc::Receiver<Job>,
) -> gpu_futures::Result<()> {
    let mut searches = JoinSet::new();
    loop {
        let lease = pool.lease().await?;
        let mut jobs = Vec::new();
        if queue.recv_many(&mut jobs, BATCH).await == 0 {
            searches.join_all().await;
            return Ok(());
        }
        // Drop the jobs whose clients have timed out or disconnected.
        jobs.retain(|job| !job.reply.is_closed());
        if !jobs.is_empty() {
            let index = Arc::clone(&index);
            searches.spawn(async move { lease.scope(answer(&index, jobs)).await });
        }
        while searches.try_join_next().is_some() {}
    }
}

async fn answer(index: &Index, mut jobs: Vec<Job>) {
    let queries: Vec<_> = jobs.iter().flat_map(|job| &job.vector).copied().collect();
    let all_gone = futures::future::join_all(jobs.iter_mut().map(|job| job.reply.closed()));
    let rows = tokio::select! {
        rows = index.search(&queries) => rows,
        // The queued work keeps running. Its memory and its stream are released when it ends.
        _ = all_gone => return,
    };
    for (position, job) in jobs.into_iter().enumerate() {
        let _ = job.reply.send(rows.as_ref().map(|rows| rows[position]).map_err(Clone::clone));
    }
}

/// Serves until `stop`, and then until the requests and the work in flight have ended.
pub async fn run(
    index: Index,
    listener: TcpListener,
    stop: impl Future<Output = ()> + Send + 'static,
) -> anyhow::Result<()> {
    let device = index.vectors.device().clone();
    let index = Arc::new(index);
    let lane = |name, priority, streams| {
        let pool =
            StreamPool::new(Stream::builder(&device).name(name).priority(priority), streams)?;
        let (sender, receiver) = mpsc::channel(BACKLOG);
        anyhow::Ok((sender, tokio::spawn(batch(Arc::clone(&index), pool, receiver))))
    };
    let normal = lane("normal", Priority::Normal, 2)?;
    let urgent = lane("urgent", Priority::High, 1)?;

    let router = Router::new().route("/nearest", post(nearest)).with_state([normal.0, urgent.0]);
    axum::serve(listener, router).with_graceful_shutdown(stop).await?;
    normal.1.await??;
    urgent.1.await??;
    Ok(device.completed().await?)
}
