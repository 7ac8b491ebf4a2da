//! A remote device on loopback, against tonic doing nothing else.
//!
//! Both servers share one runtime, and both clients are called from another. The bare calls have
//! the remote device's HTTP/2 settings and chunk size.

mod support;
#[allow(dead_code, reason = "only its settings are used")]
#[path = "../src/remote/wire.rs"]
mod wire;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use futures::future::{BoxFuture, ready};
use futures::{Stream, StreamExt, stream};
use gpu_futures::remote::{Client, Server};
use gpu_futures::{Buffer, Device, Kernel, LaunchConfig, PinnedBuffer, Result};
use support::{Goal, median_seconds, micros, quantile, report, rounds, size, wanted};
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::codegen::{Service, http};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;

const COPY: usize = 256 << 20;

fn main() -> Result<()> {
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let serving = runtime();
    let calling = runtime();
    let served = Device::best()?;
    let empty =
        Kernel::builder("empty").cuda(r#"extern "C" __global__ void empty() {}"#).cpu(|| ());
    let kernel = serving.block_on(empty.load(&served))?;
    // SAFETY: the kernel touches no memory.
    let builder = unsafe { Server::builder(&served).kernel(&kernel, |_, _| Ok(())) };
    let server = serving.block_on(builder.start())?;
    let address = serving.block_on(serve_bare());
    println!("{served} through {}", server.address());

    calling.block_on(async {
        let device = Client::new(server.address()).connect().await?;
        let _guard = device.default_stream().enter();
        let mut bare = Bare::connect(address).await;
        if wanted("launch") {
            launches(&device, &mut bare).await?;
        }
        if wanted("copy") {
            copies(&mut bare).await?;
            let staged = served.pinned_stats().reserved as f64 / f64::from(1 << 20);
            println!("the server staged the copies in {staged} MiB");
        }
        Ok(())
    })
}

async fn launches(device: &Device, bare: &mut Bare) -> Result<()> {
    let launches = size(100_000);
    let kernel = Kernel::builder("empty").load(device).await?;
    let stream = device.current_stream();
    // SAFETY: the server answers for its kernels.
    let launch = || unsafe { kernel.launch(LaunchConfig::for_len(1), ()) }.unwrap();

    // In turns, so that both see the same machine.
    let mut unary = Vec::new();
    let mut awaited = Vec::new();
    for _ in 0..rounds(20) {
        for _ in 0..500 {
            let start = Instant::now();
            bare.unary().await;
            unary.push(micros(start.elapsed()));
        }
        for _ in 0..500 {
            let start = Instant::now();
            launch().await?;
            awaited.push(micros(start.elapsed()));
        }
    }
    let unary = quantile(&mut unary, 0.5);
    let awaited = quantile(&mut awaited, 0.5);
    let pipelined = median_seconds(5, async || {
        for _ in 0..launches {
            stream.ready().await.unwrap();
            launch();
        }
        stream.completed().await.unwrap();
    });
    let pipelined = pipelined.await * 1e6 / launches as f64;
    println!("µs each: unary {unary:.1}, launch and await {awaited:.1}, pipelined {pipelined:.2}");
    report("launch and await, over a bare unary call", awaited / unary, Goal::AtMost(1.5));
    let fastest = unary.min(awaited);
    report(
        "pipelined rate, over the higher of those two",
        fastest / pipelined,
        Goal::AtLeast(10.0),
    );
    Ok(())
}

async fn copies(bare: &mut Bare) -> Result<()> {
    let mut host = PinnedBuffer::<u8>::zeros(COPY).await?;
    let mut buffer = Buffer::zeros(COPY)?;
    let data = Bytes::from(vec![1; COPY]);
    let mut seconds = [const { Vec::new() }; 4];
    for _ in 0..rounds(9) {
        let mut start = Instant::now();
        let mut lap = |row: usize| {
            seconds[row]
                .push(std::mem::replace(&mut start, Instant::now()).elapsed().as_secs_f64());
        };
        bare.upload(data.clone()).await;
        lap(0);
        buffer.copy_from(&host)?.await?;
        lap(1);
        bare.download().await;
        lap(2);
        host.copy_from(&buffer)?.await?;
        lap(3);
    }
    let [bare_up, up, bare_down, down] =
        seconds.map(|mut seconds| COPY as f64 / 1e9 / quantile(&mut seconds, 0.5));
    println!("GB/s: upload {up:.2} (bare {bare_up:.2}), download {down:.2} (bare {bare_down:.2})");
    report("256 MiB upload, over a bare stream", up / bare_up, Goal::AtLeast(0.7));
    report("256 MiB download, over a bare stream", down / bare_down, Goal::AtLeast(0.7));
    Ok(())
}

fn chunks(data: Bytes) -> impl Stream<Item = Bytes> {
    stream::iter((0..COPY).step_by(wire::CHUNK)).map(move |at| data.slice(at..at + wire::CHUNK))
}

/// The receiver of a bare stream only counts, and stores nothing.
async fn count(chunks: Streaming<Bytes>) {
    assert_eq!(chunks.fold(0, |sum, chunk| ready(sum + chunk.unwrap().len())).await, COPY);
}

struct Bare(Grpc<Channel>);

impl Bare {
    async fn connect(address: SocketAddr) -> Self {
        let endpoint = Endpoint::from_shared(format!("http://{address}"))
            .unwrap()
            .initial_stream_window_size(wire::HTTP_WINDOW)
            .initial_connection_window_size(wire::HTTP_WINDOW)
            .max_frame_size(wire::HTTP_FRAME);
        Self(Grpc::new(endpoint.connect().await.unwrap()))
    }

    async fn path(&mut self, path: &'static str) -> PathAndQuery {
        self.0.ready().await.unwrap();
        PathAndQuery::from_static(path)
    }

    async fn unary(&mut self) {
        let path = self.path("/Bare/Unary").await;
        self.0.unary(Request::new(()), path, ProstCodec::<(), ()>::new()).await.unwrap();
    }

    async fn upload(&mut self, data: Bytes) {
        let path = self.path("/Bare/Upload").await;
        let codec = ProstCodec::<Bytes, ()>::new();
        self.0.client_streaming(Request::new(chunks(data)), path, codec).await.unwrap();
    }

    async fn download(&mut self) {
        let path = self.path("/Bare/Download").await;
        let codec = ProstCodec::<(), Bytes>::new();
        let response = self.0.server_streaming(Request::new(()), path, codec).await.unwrap();
        count(response.into_inner()).await;
    }
}

async fn serve_bare() -> SocketAddr {
    let data = Bytes::from(vec![1; COPY]);
    let service = ServiceFn(move |request: http::Request<Body>| {
        let data = data.clone();
        async move {
            Ok::<_, Infallible>(match request.uri().path() {
                "/Bare/Unary" => {
                    let answer = ServiceFn(|_: Request<()>| ready(Ok(Response::new(()))));
                    tonic::server::Grpc::new(ProstCodec::new()).unary(answer, request).await
                }
                "/Bare/Upload" => {
                    let answer = ServiceFn(async |request: Request<Streaming<Bytes>>| {
                        count(request.into_inner()).await;
                        Ok(Response::new(()))
                    });
                    tonic::server::Grpc::new(ProstCodec::new())
                        .client_streaming(answer, request)
                        .await
                }
                _ => {
                    let answer = ServiceFn(move |_: Request<()>| {
                        ready(Ok(Response::new(chunks(data.clone()).map(Ok::<_, Status>))))
                    });
                    tonic::server::Grpc::new(ProstCodec::new())
                        .server_streaming(answer, request)
                        .await
                }
            })
        }
    });
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
    let address = incoming.local_addr().unwrap();
    let server = tonic::transport::Server::builder()
        .initial_stream_window_size(wire::HTTP_WINDOW)
        .initial_connection_window_size(wire::HTTP_WINDOW)
        .max_frame_size(wire::HTTP_FRAME);
    tokio::spawn(server.serve_with_incoming(service, incoming));
    address
}

#[derive(Clone)]
struct ServiceFn<F>(F);

impl<F, In, Out, Error, Answer> Service<In> for ServiceFn<F>
where
    F: FnMut(In) -> Answer,
    Answer: Future<Output = Result<Out, Error>> + Send + 'static,
{
    type Response = Out;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Out, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: In) -> Self::Future {
        Box::pin((self.0)(request))
    }
}
