//! The gRPC service, which authenticates clients and spawns a task for each.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, Ready, ready};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::{mpsc, watch};
use tonic::body::Body;
use tonic::codegen::http;
use tonic::metadata::MetadataMap;
use tonic::server::{Grpc, StreamingService};
use tonic::transport::server::TlsConnectInfo;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tracing::Instrument;

use super::config::Config;
use super::connection;
use super::listener::Peer;
use super::usage::{ClientPermit, Usage};
use crate::remote::wire::{Batch, Reply};
use crate::remote::{version_mismatch, wire};

/// How many replies may wait for a client that is slow to read.
const BACKLOG: usize = 64;

#[derive(Clone)]
pub(super) struct Service {
    pub(super) config: Arc<Config>,
    pub(super) usage: Arc<Mutex<Usage>>,
    pub(super) stopped: watch::Receiver<()>,
}

impl Service {
    fn admit(&self, headers: &MetadataMap) -> Result<ClientPermit, Status> {
        let version = headers.get(wire::VERSION_HEADER);
        let version = version.and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
        if version != Some(wire::VERSION) {
            let client = version.map_or("unknown".to_owned(), |version| version.to_string());
            return Err(Status::failed_precondition(version_mismatch(wire::VERSION, client)));
        }
        if let Some(token) = &self.config.token {
            let given = headers.get_bin(wire::TOKEN_HEADER).and_then(|value| value.to_bytes().ok());
            let given = given.ok_or_else(|| Status::unauthenticated("the server needs a token"))?;
            if !bool::from(given.ct_eq(token.0.0.as_bytes())) {
                return Err(Status::unauthenticated("the token is wrong"));
            }
        }
        ClientPermit::try_acquire(&self.usage, self.config.clients).ok_or_else(|| {
            let limit = self.config.clients;
            Status::resource_exhausted(format!("the server is full: its client limit is {limit}"))
        })
    }
}

impl StreamingService<Batch> for Service {
    type Response = Reply;
    type ResponseStream = BoxStream<'static, Result<Reply, Status>>;
    type Future = Ready<Result<Response<Self::ResponseStream>, Status>>;

    fn call(&mut self, request: Request<Streaming<Batch>>) -> Self::Future {
        let secured = || request.extensions().get().map(TlsConnectInfo::get_ref);
        let peer = request.extensions().get::<Arc<Peer>>().or_else(secured).cloned();
        let address = peer.as_ref().and_then(|peer| peer.address);
        let span = tracing::info_span!("client", ?address);
        let log = |status: &Status| tracing::info!(parent: &span, %status, "rejected");
        ready(self.admit(request.metadata()).inspect_err(log).map(|permit| {
            let (replies, mut receiver) = mpsc::channel(BACKLOG);
            let config = Arc::clone(&self.config);
            let stopped = self.stopped.clone();
            let task = connection::run(config, permit, request.into_inner(), replies, stopped);
            let keep_alive = peer.map(Peer::keep_alive);
            tokio::spawn(task.instrument(span).map(|()| drop(keep_alive)));
            Response::new(futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed())
        }))
    }
}

impl tonic::codegen::Service<http::Request<Body>> for Service {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let this = self.clone();
        Box::pin(async move {
            if request.uri().path() != wire::PATH {
                return Ok(Status::unimplemented("this is a gpu-futures server").into_http());
            }
            let mut grpc =
                Grpc::new(ProstCodec::new()).max_decoding_message_size(wire::MAX_MESSAGE);
            Ok(grpc.streaming(this, request).await)
        })
    }
}
