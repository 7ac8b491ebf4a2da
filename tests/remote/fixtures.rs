//! Servers and peers for the tests.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::channel::mpsc;
use gpu_futures::backend::Arg;
use gpu_futures::remote::{Client, Server, ServerBuilder, Usage};
use gpu_futures::{Buffer, Completion, Device, Kernel, LaunchConfig, Result};
use prost::Message;
use tokio::sync::Semaphore;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Endpoint;
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::support::{PATIENCE, eventually};
use crate::wire::{self, Reply};

pub const MIB: usize = 1 << 20;

pub fn cpu() -> Device {
    Device::open("cpu:1").unwrap()
}

pub async fn connect(server: &Server) -> Device {
    Client::new(server.address()).connect().await.unwrap()
}

pub async fn pair(builder: ServerBuilder) -> (Server, Device) {
    let server = builder.start().await.unwrap();
    let device = connect(&server).await;
    (server, device)
}

pub async fn assert_works(device: &Device) {
    let stream = gpu_futures::Stream::new(device).unwrap();
    let values = stream.scope(async { Buffer::from_slice(&[1u8, 2]).await?.to_vec().await });
    assert_eq!(values.await.unwrap(), [1, 2]);
}

pub async fn until_empty(server: &Server) {
    eventually("the server holds nothing", || server.usage() == Usage::default()).await;
}

pub async fn with_timeout<F: IntoFuture>(future: F) -> F::Output {
    tokio::time::timeout(PATIENCE, future).await.expect("a wait never ended")
}

/// Holds streams on the server, where a gate would hold them in the client.
#[derive(Clone)]
pub struct ServerGate {
    pub entered: Arc<Semaphore>,
    released: Arc<Semaphore>,
}

impl ServerGate {
    /// A server with the kernels `wait`, `panics` and `add`. The last takes no negative amount.
    pub async fn server(device: &Device) -> (Self, ServerBuilder) {
        let [entered, released] = [0, 0].map(Semaphore::new).map(Arc::new);
        let this = Self { entered, released };
        let inside = this.clone();
        let wait = Kernel::builder("wait").cpu(move || {
            inside.entered.add_permits(1);
            let _ = futures::executor::block_on(inside.released.acquire());
        });
        let panics = Kernel::builder("panics").cpu(|_: &mut [u8]| panic!("on purpose"));
        let add = Kernel::builder("add").cpu(|from: &[i32], to: &mut [i32], amount: i32| {
            to.iter_mut().zip(from).for_each(|(to, from)| *to = from.wrapping_add(amount));
        });
        let check = |_, args: &[Arg]| match args {
            [_, _, Arg::Scalar(amount)] if amount.get() < Some(0i32) => {
                Err("it is negative".into())
            }
            _ => Ok(()),
        };
        let mut builder = Server::builder(device);
        for kernel in [wait, panics, add] {
            let kernel = kernel.load(device).await.unwrap();
            // SAFETY: a CPU body has no safety requirements.
            builder = unsafe { builder.kernel(&kernel, check) };
        }
        (this, builder)
    }

    /// Holds the current stream of `device`, and returns once the server has got there.
    pub async fn hold(&self, device: &Device) {
        launch(device, "wait", ()).await.unwrap();
        with_timeout(self.entered.acquire()).await.unwrap().forget();
    }

    pub fn open(&self) {
        self.released.close();
    }
}

pub async fn launch<'a>(
    device: &Device,
    name: &str,
    args: impl gpu_futures::Arguments<'a>,
) -> Result<Completion> {
    let kernel = Kernel::builder(name).load(device).await?;
    // SAFETY: the server checks each launch.
    unsafe { kernel.launch(LaunchConfig::for_len(1), args) }
}

/// A client that sends whatever it is told to.
pub struct Raw<M> {
    pub requests: mpsc::UnboundedSender<M>,
    pub replies: Streaming<Reply>,
}

impl<M: Message + 'static> Raw<M> {
    pub async fn connect(address: SocketAddr, version: u32) -> Result<Self, Status> {
        let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
        let mut client = tonic::client::Grpc::new(endpoint.connect().await.unwrap());
        client.ready().await.unwrap();
        let (requests, receiver) = mpsc::unbounded();
        let mut request = Request::new(receiver);
        request.metadata_mut().insert(wire::VERSION_HEADER, version.into());
        let (path, codec) = (PathAndQuery::from_static(wire::PATH), ProstCodec::<M, Reply>::new());
        let mut replies = client.streaming(request, path, codec).await?.into_inner();
        assert!(replies.message().await?.unwrap().welcome.is_some());
        Ok(Self { requests, replies })
    }

    /// Reads on until the server hangs up, and returns the final status.
    pub async fn end(mut self) -> Result<(), Status> {
        while with_timeout(self.replies.message()).await?.is_some() {}
        Ok(())
    }
}
