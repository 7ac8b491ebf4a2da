//! Offering a device to other processes.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, ServerTlsConfig};

use super::listener::Listener;
use super::offer::{Offer, Offered, Usage};
use super::service::Service;
use super::{Secret, TIMEOUT, Token, check_timeout};
use crate::backend::remote::{root_cause, wire};
use crate::backend::{Arg, LaunchConfig};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::Kernel;

/// A stream's step takes up to three entries of a CUDA queue, which blocks at 1,022.
const MAX_STEPS: usize = 256;

/// A running server, which offers one device to [`Client`](super::Client)s.
///
/// Dropping it stops listening, and disconnects its clients.
#[derive(Debug)]
#[must_use = "the server stops when it is dropped"]
pub struct Server {
    address: SocketAddr,
    usage: Arc<Mutex<Usage>>,
    _running: watch::Sender<()>,
}

impl Server {
    /// Starts on a server for `device`.
    pub fn builder(device: &Device) -> ServerBuilder {
        let offer = Offer {
            device: device.clone(),
            kernels: Vec::new(),
            token: None,
            timeout: TIMEOUT,
            clients: 16,
            memory: 1 << 30,
            streams: 64,
            steps: MAX_STEPS,
        };
        ServerBuilder { address: (Ipv4Addr::LOCALHOST, 0).into(), identity: None, offer }
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What its clients hold now.
    pub fn usage(&self) -> Usage {
        *self.usage.lock()
    }
}

/// The settings of a new server. See [`Server::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    address: SocketAddr,
    identity: Option<Secret<Identity>>,
    offer: Offer,
}

impl ServerBuilder {
    /// Sets the address to listen on. The default is a free port of 127.0.0.1. Any address but
    /// loopback needs a [`token`](Self::token).
    pub fn address(mut self, address: SocketAddr) -> Self {
        self.address = address;
        self
    }

    /// Turns away clients that lack `token`. Spaces around it do not count. Without
    /// [`tls`](Self::tls) it crosses the network in the clear, as all data does.
    pub fn token(mut self, token: impl AsRef<str>) -> Self {
        self.offer.token = Some(Token::new(token.as_ref()));
        self
    }

    /// Uses TLS, with a chain of certificates and a private key that are PEM.
    pub fn tls(mut self, certificates: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        self.identity = Some(Secret(Identity::from_pem(certificates, key)));
        self
    }

    /// Sets how long a client may be silent before it is disconnected. An idle client is not
    /// silent. A connection that has not become a client by then is closed too. The default is 10
    /// seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.offer.timeout = timeout;
        self
    }

    /// Limits the number of clients at once. The default is 16.
    pub fn client_limit(mut self, clients: usize) -> Self {
        self.offer.clients = clients;
        self
    }

    /// Limits each client's device memory. The default is 1 GiB.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.offer.memory = bytes;
        self
    }

    /// Limits each client's streams, its default one included, to at most 4,096. The default is 64.
    pub fn stream_limit(mut self, streams: usize) -> Self {
        self.offer.streams = streams;
        self
    }

    /// Limits the work that one stream has queued on the server. More waits in the client. The
    /// default is 256, which is the most.
    pub fn queue_limit(mut self, submissions: usize) -> Self {
        self.offer.steps = submissions;
        self
    }

    /// Lets clients launch `kernel`, which they load by its name.
    ///
    /// A client chooses the shape and the arguments, so `check` sees each launch first. It runs on
    /// the runtime, and must be brief. Its `Err`, or its panic, faults the client's stream.
    ///
    /// # Safety
    ///
    /// Every launch that `check` accepts meets the contract of [`Kernel::launch`], whatever its
    /// buffers contain. The server ensures only that each region lies within the client's own
    /// memory, that one which is written overlaps no other, and what [`Kernel::launch`] itself
    /// checks. A CPU body asks for no promise.
    pub unsafe fn kernel(
        mut self,
        kernel: &Kernel,
        check: impl Fn(LaunchConfig, &[Arg]) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.offer.kernels.push(Offered { kernel: kernel.clone(), check: Arc::new(check) });
        self
    }

    /// Starts listening, and serves clients in tasks of the current tokio runtime.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a bad setting, for an address that cannot be bound or that needs a
    /// token, and outside a runtime. [`Error::DeviceMismatch`] for a kernel of another device.
    ///
    /// # Panics
    ///
    /// If the runtime has no I/O driver. It needs timers too.
    ///
    /// # Cancel safety
    ///
    /// Starts and finishes at the first poll.
    pub async fn start(&self) -> Result<Server> {
        self.check()?;
        let runtime = Handle::try_current();
        let runtime = runtime.map_err(|_| Error::invalid("runtime", "a server needs tokio's"))?;
        let timeout = self.offer.timeout;
        let mut transport = tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(timeout / 2))
            .http2_keepalive_timeout(Some(timeout / 2))
            .max_concurrent_streams(1)
            .initial_stream_window_size(wire::HTTP_WINDOW)
            .initial_connection_window_size(wire::HTTP_WINDOW)
            .max_frame_size(wire::HTTP_FRAME);
        if let Some(Secret(identity)) = self.identity.clone() {
            let secured =
                transport.tls_config(ServerTlsConfig::new().identity(identity).timeout(timeout));
            transport =
                secured.map_err(|error| Error::invalid("TLS settings", root_cause(&error)))?;
        }

        let unbound = |error| Error::invalid("address", format!("{}: {error}", self.address));
        let incoming = TcpIncoming::bind(self.address).map_err(unbound)?.with_nodelay(Some(true));
        let address = incoming.local_addr().map_err(unbound)?;
        let (usage, (running, mut stopped)) = (Arc::default(), watch::channel(()));
        let service = Service::new(self.offer.clone(), Arc::clone(&usage), stopped.clone());
        let stop = async move { _ = stopped.changed().await };
        let incoming = Listener::new(incoming, timeout).connections();
        runtime.spawn(transport.serve_with_incoming_shutdown(service, incoming, stop));
        tracing::info!(%address, device = %self.offer.device, "serving");
        Ok(Server { address, usage, _running: running })
    }

    fn check(&self) -> Result<()> {
        let offer = &self.offer;
        check_timeout(offer.timeout)?;
        let token = offer.token.as_ref().map(Token::checked).transpose()?;
        if token.is_none() && !self.address.ip().to_canonical().is_loopback() {
            let reason = format!("{} is not loopback, so the server needs a token", self.address);
            return Err(Error::invalid("address", reason));
        }
        for (what, limit, most) in [
            ("client limit", offer.clients, usize::MAX),
            ("memory limit", offer.memory, usize::MAX),
            ("stream limit", offer.streams, 4096),
            ("queue limit", offer.steps, MAX_STEPS),
        ] {
            if !(1..=most).contains(&limit) {
                return Err(Error::invalid(what, format!("{limit} is not from 1 to {most}")));
            }
        }
        let mut names = HashSet::new();
        for Offered { kernel, .. } in &offer.kernels {
            offer.device.check_same(kernel.device(), format_args!("kernel {:?}", kernel.name()))?;
            if !names.insert(kernel.name()) {
                return Err(Error::invalid("kernel", format!("two are named {:?}", kernel.name())));
            }
        }
        Ok(())
    }
}
