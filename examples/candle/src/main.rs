//! Serves on the first GPU until a signal comes, or the GPU is lost.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use embed::{api, embedder::Embedder};
use tokio::signal::unix::{SignalKind, signal};
use tokio::{net::TcpListener, sync::oneshot};

const DEADLINE: Duration = Duration::from_secs(30);

#[tokio::main]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:8000".to_owned());
    let listener = TcpListener::bind(&address).await;
    let listener = listener.context(format!("cannot listen at {address}; pass a HOST:PORT"))?;
    let embedder = Arc::new(Embedder::new(0).await?);
    let mut terminate = signal(SignalKind::terminate())?;
    println!("serving at http://{}/v1", listener.local_addr()?);

    let (stop, stopped) = oneshot::channel::<()>();
    let server = axum::serve(listener, api::routes(Arc::clone(&embedder), DEADLINE));
    let server =
        tokio::spawn(server.with_graceful_shutdown(async { _ = stopped.await }).into_future());
    let outcome = tokio::select! {
        _ = terminate.recv() => Ok(()),
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
        error = embedder.stream.device().lost() => Err(error.into()),
    };
    drop(stop);
    // Each request ends by its deadline, so only a client that has stalled outlasts this wait.
    _ = tokio::time::timeout(DEADLINE + Duration::from_secs(1), server).await;
    outcome
}
