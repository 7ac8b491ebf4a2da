//! The gRPC service, which decides who gets a visit.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::{BoxFuture, Ready, ready};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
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

use super::listener::Peer;
use super::offer::{Offer, Seat, Usage};
use super::visit;
use crate::backend::remote::version_mismatch;
use crate::backend::remote::wire::{self, Batch, Reply};

/// How many replies may wait for a client that is slow to read.
const BACKLOG: usize = 64;

#[derive(Clone)]
pub(super) struct Service {
    offer: Arc<Offer>,
    usage: Arc<Mutex<Usage>>,
    stopped: watch::Receiver<()>,
}

impl Service {
    pub(super) fn new(
        offer: Offer,
        usage: Arc<Mutex<Usage>>,
        stopped: watch::Receiver<()>,
    ) -> Self {
        Self { offer: Arc::new(offer), usage, stopped }
    }

    fn admit(&self, headers: &MetadataMap) -> Result<Seat, Status> {
        let version = headers.get(wire::VERSION_HEADER);
        let version = version.and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
        if version != Some(wire::VERSION) {
            let theirs = version.map_or("unknown".to_owned(), |version| version.to_string());
            return Err(Status::failed_precondition(version_mismatch(wire::VERSION, theirs)));
        }
        if let Some(token) = &self.offer.token {
            let given = headers.get_bin(wire::TOKEN_HEADER).and_then(|value| value.to_bytes().ok());
            let given = given.ok_or_else(|| Status::unauthenticated("the server needs a token"))?;
            if !bool::from(given.ct_eq(token.0.0.as_bytes())) {
                return Err(Status::unauthenticated("the token is wrong"));
            }
        }
        Seat::take(&self.usage, self.offer.clients).ok_or_else(|| {
            let limit = self.offer.clients;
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
        let seat = self.admit(request.metadata());
        let seat = seat.inspect_err(|status| tracing::info!(parent: &span, %status, "turned away"));
        ready(seat.map(|seat| {
            let (replies, mut receiver) = mpsc::channel(BACKLOG);
            let (offer, stopped) = (Arc::clone(&self.offer), self.stopped.clone());
            let visit = visit::run(offer, seat, request.into_inner(), replies, stopped);
            let admission = peer.map(Peer::admit);
            tokio::spawn(visit.instrument(span).map(|()| drop(admission)));
            Response::new(futures::stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed())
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
