//! The thread that talks to the server.
//!
//! The thread has its own runtime, so a remote device works under, and outlives, any executor.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use tokio::sync::oneshot;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::MetadataValue;
use tonic::transport::Endpoint;
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use super::backend::Remote;
use super::shared::Shared;
use crate::error::{Error, Result};
use crate::remote::wire::{Batch, Reply};
use crate::remote::{root_cause, version_mismatch, wire};
use crate::util::threads;
use crate::util::threads::Stack;

/// Where and how to connect.
pub(crate) struct ConnectOptions {
    /// The device's name, for errors.
    pub(crate) name: String,
    pub(crate) endpoint: Endpoint,
    pub(crate) token: Option<String>,
    pub(crate) timeout: Duration,
}

impl ConnectOptions {
    pub(crate) async fn connect(self) -> Result<Remote> {
        let lost = self.unavailable("the I/O thread panicked");
        let (tx, rx) = oneshot::channel();
        threads::start("gpu-remote", Stack::Ordinary, || self.run(tx)).map_err(threads::refused)?;
        rx.await.unwrap_or(Err(lost))
    }

    fn unavailable(&self, reason: impl Into<String>) -> Error {
        Error::DeviceUnavailable { device: self.name.clone(), reason: reason.into() }
    }

    fn run(self, tx: oneshot::Sender<Result<Remote>>) {
        // Declared first, so that the guard is dropped after the runtime, even in a panic.
        let message = format!("{}: the I/O thread panicked", self.name);
        let mut guard = DeviceLostGuard { shared: None, message };
        let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime,
            Err(error) => return drop(tx.send(Err(Error::system("start a runtime", error)))),
        };
        runtime.block_on(async {
            let result = tokio::time::timeout(self.timeout, self.handshake()).await;
            let timed_out = |_| Err(format!("the server did not answer within {:?}", self.timeout));
            let (shared, replies) = match result.unwrap_or_else(timed_out) {
                Ok(connected) => connected,
                Err(reason) => return drop(tx.send(Err(self.unavailable(reason)))),
            };
            guard.shared = Some(Arc::clone(&shared));
            let (_open, closed) = oneshot::channel();
            let _ = tx.send(Ok(Remote { shared: Arc::clone(&shared), _open }));
            // Reports are received in a spawned task, because waking a task is cheaper than waking
            // the future that `block_on` runs.
            let reason = tokio::select! {
                ended = tokio::spawn(receive_reports(shared, replies)) => {
                    ended.unwrap_or_else(|panic| panic.to_string())
                }
                _ = closed => "the device was dropped".to_owned(),
            };
            guard.message = format!("the connection to {} ended: {reason}", self.name);
        });
    }

    async fn handshake(&self) -> Result<(Arc<Shared>, Streaming<Reply>), String> {
        let endpoint = (self.endpoint.clone())
            .http2_keep_alive_interval(self.timeout / 2)
            .keep_alive_timeout(self.timeout / 2)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(wire::HTTP_WINDOW)
            .initial_connection_window_size(wire::HTTP_WINDOW)
            .max_frame_size(wire::HTTP_FRAME);
        let channel = endpoint.connect().await.map_err(|error| root_cause(&error))?;
        let mut client = Grpc::new(channel).max_decoding_message_size(wire::MAX_MESSAGE);
        client.ready().await.map_err(|error| root_cause(&error))?;

        let (shared_tx, rx) = oneshot::channel();
        let mut request = Request::new(rx.into_stream().flat_map(|shared| batches(shared.ok())));
        let headers = request.metadata_mut();
        headers.insert(wire::VERSION_HEADER, wire::VERSION.into());
        if let Some(token) = &self.token {
            let mut token = MetadataValue::from_bytes(token.as_bytes());
            token.set_sensitive(true);
            headers.insert_bin(wire::TOKEN_HEADER, token);
        }
        let path = PathAndQuery::from_static(wire::PATH);
        let codec = ProstCodec::<_, Reply>::new();
        let mut replies =
            client.streaming(request, path, codec).await.map_err(describe)?.into_inner();

        let welcome = replies.message().await.map_err(describe)?.and_then(|reply| reply.welcome);
        let welcome = *welcome.ok_or("the server sent no welcome")?;
        if welcome.version != wire::VERSION {
            return Err(version_mismatch(welcome.version, wire::VERSION));
        }
        if welcome.steps == 0 {
            return Err("the server's queue limit is 0".to_owned());
        }
        let shared = Arc::new(Shared::new(welcome));
        let _ = shared_tx.send(Arc::clone(&shared));
        Ok((shared, replies))
    }
}

fn batches(shared: Option<Arc<Shared>>) -> impl futures_util::Stream<Item = Batch> {
    futures_util::stream::poll_fn(move |cx| {
        shared.as_ref().map_or(Poll::Ready(None), |shared| shared.poll_batch(cx).map(Some))
    })
}

/// Applies reports until the connection ends, and returns the reason for the end.
async fn receive_reports(shared: Arc<Shared>, mut replies: Streaming<Reply>) -> String {
    loop {
        let received = match replies.message().await {
            Ok(Some(Reply { report: Some(report), .. })) => shared.receive(report),
            Ok(Some(_)) => Err("a reply is not a report"),
            Ok(None) => return "the server ended the call".to_owned(),
            Err(status) => return describe(status),
        };
        if let Err(violation) = received {
            return format!("the server broke the protocol: {violation}");
        }
    }
}

/// Fails the device's waiters when the thread ends.
struct DeviceLostGuard {
    shared: Option<Arc<Shared>>,
    message: String,
}

impl Drop for DeviceLostGuard {
    fn drop(&mut self) {
        let Some(shared) = &self.shared else { return };
        let error = Error::DeviceLost { code: None, message: std::mem::take(&mut self.message) };
        // SAFETY: the runtime has been dropped, and with it every task that used or owned a batch.
        unsafe { shared.lose(error) };
    }
}

fn describe(status: Status) -> String {
    match std::error::Error::source(&status) {
        Some(source) => root_cause(source),
        None if status.message().is_empty() => status.code().description().to_owned(),
        None => status.message().to_owned(),
    }
}
