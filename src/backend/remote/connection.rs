//! The thread that talks to the server.
//!
//! It has a runtime of its own, so that a remote device works under any executor and outlives it.

use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use tokio::sync::oneshot;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::MetadataValue;
use tonic::transport::Endpoint;
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use super::Remote;
use super::link::Link;
use super::wire::{self, Batch, Reply};
use crate::error::{Error, Result};

/// Where and how to connect.
pub(crate) struct Destination {
    /// The device's name, for errors.
    pub(crate) name: String,
    pub(crate) endpoint: Endpoint,
    pub(crate) token: Option<String>,
    pub(crate) timeout: Duration,
}

type Answer = oneshot::Sender<Result<Remote, String>>;

impl Destination {
    pub(crate) async fn connect(self) -> Result<Remote> {
        let (device, (answer, answered)) = (self.name.clone(), oneshot::channel());
        let thread = std::thread::Builder::new().name("gpu-remote".to_owned());
        let connected = match thread.spawn(|| self.run(answer)) {
            Ok(_) => answered.await.unwrap_or_else(|_| Err("its thread panicked".to_owned())),
            Err(error) => Err(format!("cannot start a thread: {error}")),
        };
        connected.map_err(|reason| Error::DeviceUnavailable { device, reason })
    }

    fn run(self, answer: Answer) {
        // Declared first, so that it is dropped last, in a panic too.
        let mut loss = Loss { link: None, message: format!("{}: its thread panicked", self.name) };
        let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime,
            Err(error) => {
                return drop(answer.send(Err(format!("cannot start a runtime: {error}"))));
            }
        };
        runtime.block_on(async {
            let greeted = tokio::time::timeout(self.timeout, self.greet()).await;
            let late = |_| Err(format!("it did not answer within {:?}", self.timeout));
            let (link, replies) = match greeted.unwrap_or_else(late) {
                Ok(greeted) => greeted,
                Err(reason) => return drop(answer.send(Err(reason))),
            };
            loss.link = Some(Arc::clone(&link));
            let (_open, closed) = oneshot::channel();
            let _ = answer.send(Ok(Remote { link: Arc::clone(&link), _open }));
            // A task is woken more cheaply than the future that the runtime blocks on.
            let reason = tokio::select! {
                ended = tokio::spawn(listen(link, replies)) => {
                    ended.unwrap_or_else(|panic| panic.to_string())
                }
                _ = closed => "it was closed".to_owned(),
            };
            loss.message = format!("the connection to {} ended: {reason}", self.name);
        });
    }

    async fn greet(&self) -> Result<(Arc<Link>, Streaming<Reply>), String> {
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

        let (linked, link) = oneshot::channel();
        let mut request = Request::new(link.into_stream().flat_map(|link| batches(link.ok())));
        let headers = request.metadata_mut();
        headers.insert(wire::VERSION_HEADER, wire::VERSION.into());
        if let Some(token) = &self.token {
            let mut token = MetadataValue::from_bytes(token.as_bytes());
            token.set_sensitive(true);
            headers.insert_bin(wire::TOKEN_HEADER, token);
        }
        let (path, codec) = (PathAndQuery::from_static(wire::PATH), ProstCodec::<_, Reply>::new());
        let mut replies = client.streaming(request, path, codec).await.map_err(why)?.into_inner();

        let welcome = replies.message().await.map_err(why)?.and_then(|reply| reply.welcome);
        let welcome = *welcome.ok_or("it sent no welcome")?;
        if welcome.version != wire::VERSION {
            return Err(super::version_mismatch(welcome.version, wire::VERSION));
        }
        if welcome.steps == 0 {
            return Err("it takes no work".to_owned());
        }
        let link = Arc::new(Link::new(welcome));
        let _ = linked.send(Arc::clone(&link));
        Ok((link, replies))
    }
}

fn batches(link: Option<Arc<Link>>) -> impl futures::Stream<Item = Batch> {
    futures::stream::poll_fn(move |cx| {
        let Some(link) = &link else { return Poll::Ready(None) };
        Poll::Ready(Some(ready!(link.poll_batch(cx))))
    })
}

/// Takes in reports until the connection ends, and says why it did.
async fn listen(link: Arc<Link>, mut replies: Streaming<Reply>) -> String {
    loop {
        let received = match replies.message().await {
            Ok(Some(Reply { report: Some(report), .. })) => link.receive(report),
            Ok(Some(_)) => Err("it sent something other than a report"),
            Ok(None) => return "the server hung up".to_owned(),
            Err(status) => return why(status),
        };
        if let Err(wrong) = received {
            return format!("the server broke the protocol: {wrong}");
        }
    }
}

/// Fails the device's waiters when the thread ends.
struct Loss {
    link: Option<Arc<Link>>,
    message: String,
}

impl Drop for Loss {
    fn drop(&mut self) {
        let Some(link) = &self.link else { return };
        let error = Error::DeviceLost { code: None, message: std::mem::take(&mut self.message) };
        // SAFETY: the runtime is gone, with the tasks that sent, received and held batches.
        unsafe { link.lose(error) };
    }
}

fn why(status: Status) -> String {
    match std::error::Error::source(&status) {
        Some(source) => root_cause(source),
        None if status.message().is_empty() => status.code().description().to_owned(),
        None => status.message().to_owned(),
    }
}

/// tonic's own messages say no more than "transport error".
pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
