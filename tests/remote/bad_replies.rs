//! What a client does with replies that its own server would never send.

use std::convert::Infallible;
use std::task::{Context, Poll};

use futures::StreamExt;
use futures::future::{BoxFuture, Ready, ready};
use futures::stream::BoxStream;
use gpu_futures::remote::Client;
use gpu_futures::{Buffer, Device, Error, Event, PinnedBuffer, Result};
use tonic::body::Body;
use tonic::codegen::{Service, http};
use tonic::server::{Grpc, StreamingService};
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::fixtures::with_timeout;
use crate::wire::{self, Action, Batch, Outcome, Reply, Report, Welcome};

/// A server that answers the first download or timestamp with `report`.
#[derive(Clone)]
struct FakeServer {
    version: u32,
    report: Report,
}

impl FakeServer {
    async fn connect(self) -> Result<Device> {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let address = incoming.local_addr().unwrap();
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(self, incoming));
        Client::new(address).connect().await
    }
}

impl StreamingService<Batch> for FakeServer {
    type Response = Reply;
    type ResponseStream = BoxStream<'static, Result<Reply, Status>>;
    type Future = Ready<Result<Response<Self::ResponseStream>, Status>>;

    fn call(&mut self, request: Request<Streaming<Batch>>) -> Self::Future {
        let Self { version, report } = self.clone();
        let welcome = Welcome {
            version,
            memory: 1 << 20,
            streams: 4,
            steps: 8,
            supports_timing: true,
            kernels: Vec::new(),
        };
        let asks = |command: &wire::Command| {
            matches!(command.action, Some(Action::Download(_) | Action::Timestamp(())))
        };
        let reports = request.into_inner().filter_map(move |batch| {
            let is_due = batch.is_ok_and(|batch| batch.commands.iter().any(asks));
            ready(is_due.then(|| Reply { welcome: None, report: Some(report.clone()) }))
        });
        let first = futures::stream::iter([Reply { welcome: Some(welcome.into()), report: None }]);
        ready(Ok(Response::new(first.chain(reports).map(Ok).boxed())))
    }
}

impl Service<http::Request<Body>> for FakeServer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let this = self.clone();
        Box::pin(async move { Ok(Grpc::new(ProstCodec::new()).streaming(this, request).await) })
    }
}

fn fake(stream: u32, passed: u64, outcome: Option<Outcome>) -> FakeServer {
    FakeServer { version: wire::VERSION, report: Report { stream, passed, outcome } }
}

fn data(byte: u8, len: usize) -> Option<Outcome> {
    Some(Outcome::Data(vec![byte; len].into()))
}

/// Step 1 is a fill, and step 2 a download of four bytes.
async fn download(fake: FakeServer) -> Result<Vec<bool>> {
    let stream = fake.connect().await.unwrap().default_stream();
    let copy = async {
        let (buffer, mut host) = (Buffer::zeros(4)?, PinnedBuffer::zeros(4).await?);
        host.copy_from(&buffer)?;
        Ok(host.read().await?.to_vec())
    };
    with_timeout(stream.scope(copy)).await
}

#[tokio::test]
async fn a_reply_that_was_not_asked_for_loses_the_device() {
    assert_eq!(download(fake(0, 2, data(1, 4))).await.unwrap(), [true; 4]);
    for fake in [
        fake(0, 2, data(1, 3)),
        fake(0, 2, data(1, 5)),
        fake(0, 2, data(1, wire::MAX_MESSAGE)),
        fake(0, 2, None),
        fake(0, 2, Some(Outcome::Time(1.0))),
        fake(0, 1, data(1, 4)),
        fake(0, 0, None),
        fake(0, 3, data(1, 4)),
        fake(0, u64::MAX, None),
        fake(1, 2, data(1, 4)),
    ] {
        let result = download(fake).await;
        assert!(matches!(result, Err(Error::DeviceLost { .. })), "{result:?}");
    }
}

#[tokio::test]
async fn values_that_their_type_cannot_hold_are_errors() {
    assert!(matches!(download(fake(0, 2, data(2, 4))).await, Err(Error::Invalid { .. })));
    for (time, is_fine) in [(1.0, true), (f64::NAN, false)] {
        let device = fake(0, 1, Some(Outcome::Time(time))).connect().await.unwrap();
        let event = Event::timed();
        event.record_on(&device.default_stream()).unwrap();
        assert_eq!(with_timeout(event).await.is_ok(), is_fine);
    }
}

#[tokio::test]
async fn a_server_of_another_version_is_a_clear_error() {
    let error = FakeServer { version: 1, ..fake(0, 0, None) }.connect().await.unwrap_err();
    assert!(error.to_string().contains("version 1 of the protocol and the client version 2"));
}
