//! Serving a device to other processes.

mod config;
mod connection;
mod decode;
mod error;
mod listener;
mod memory;
mod reporter;
mod service;
mod usage;

use std::collections::HashSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use config::{Config, RegisteredKernel};
use parking_lot::Mutex;
use service::Service;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, ServerTlsConfig};
pub use usage::Usage;

use super::{Secret, TIMEOUT, Token, check_timeout, cleartext_refusal, root_cause, wire};
use crate::backend::{Arg, LaunchConfig};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::Kernel;

/// The highest queue limit. A device with shallow queues gets a lower limit.
const MAX_STEPS: usize = 256;

/// A running server, which serves one device to [`Client`](super::Client)s.
///
/// Dropping the server closes its listener and disconnects its clients.
#[derive(Debug)]
#[must_use = "the server stops when it is dropped"]
pub struct Server {
    address: SocketAddr,
    usage: Arc<Mutex<Usage>>,
    _running: watch::Sender<()>,
}

impl Server {
    /// Returns a builder for a server of `device`.
    pub fn builder(device: &Device) -> ServerBuilder {
        let config = Config {
            device: device.clone(),
            kernels: Vec::new(),
            token: None,
            timeout: TIMEOUT,
            clients: 16,
            memory: 1 << 30,
            streams: 64,
            steps: MAX_STEPS,
        };
        let address = (Ipv4Addr::LOCALHOST, 0).into();
        ServerBuilder { address, identity: None, allows_cleartext: false, config }
    }

    /// The address that the server listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The resources that the server's clients use now.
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
    allows_cleartext: bool,
    config: Config,
}

impl ServerBuilder {
    /// Sets the address to listen on. The default is a free port of 127.0.0.1. Any address but
    /// loopback needs a [`token`](Self::token) and [`tls`](Self::tls).
    pub fn address(mut self, address: SocketAddr) -> Self {
        self.address = address;
        self
    }

    /// Rejects clients that lack `token`. Surrounding whitespace is ignored.
    pub fn token(mut self, token: impl AsRef<str>) -> Self {
        self.config.token = Some(Token::new(token.as_ref()));
        self
    }

    /// Uses TLS, with a chain of certificates and a private key that are PEM.
    pub fn tls(mut self, certificates: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        self.identity = Some(Secret(Identity::from_pem(certificates, key)));
        self
    }

    /// Allows listening without [TLS](Self::tls) on an address other than loopback. Anyone on the
    /// network can then read and change the token and all data.
    pub fn allow_cleartext(mut self) -> Self {
        self.allows_cleartext = true;
        self
    }

    /// Sets how long a client may be silent before it is disconnected (an idle client still answers
    /// pings), and how long a new connection may take to be accepted as a client. The default is 10
    /// seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.config.timeout = timeout;
        self
    }

    /// Limits the number of clients at once. The default is 16.
    pub fn client_limit(mut self, clients: usize) -> Self {
        self.config.clients = clients;
        self
    }

    /// Limits each client's device memory. The default is 1 GiB.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.config.memory = bytes;
        self
    }

    /// Limits each client's streams, including its default stream. The default is 64, and the
    /// maximum is 4,096.
    pub fn stream_limit(mut self, streams: usize) -> Self {
        self.config.streams = streams;
        self
    }

    /// Limits the work that one stream has queued on the server. Further work waits in the client.
    /// The default and maximum is 256.
    pub fn queue_limit(mut self, submissions: usize) -> Self {
        self.config.steps = submissions;
        self
    }

    /// Lets clients launch `kernel`, which they load by its name.
    ///
    /// A client chooses the shape and the arguments, so `check` sees each launch first. The shape
    /// may be cooperative or have clusters, and an argument may be [`Arg::Null`]. The check runs on
    /// a worker of the tokio runtime, so keep it brief. An `Err` or a panic faults the client's
    /// stream.
    ///
    /// # Safety
    ///
    /// Every launch that `check` accepts meets the contract of [`Kernel::launch`], whatever its
    /// buffers contain. The server ensures only that each region lies within the client's own
    /// memory and is aligned for its element type, that a written region overlaps no other, and
    /// what [`Kernel::launch`] itself checks.
    /// A CPU body has no safety requirements.
    pub unsafe fn kernel(
        mut self,
        kernel: &Kernel,
        check: impl Fn(LaunchConfig, &[Arg]) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.config
            .kernels
            .push(RegisteredKernel { kernel: kernel.clone(), check: Arc::new(check) });
        self
    }

    /// Starts listening, and serves clients in tasks of the current tokio runtime.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a bad setting, for an address that needs a token or TLS, and outside
    /// a runtime. [`Error::System`] if the address cannot be bound. [`Error::DeviceMismatch`] for a
    /// kernel of another device.
    ///
    /// # Panics
    ///
    /// If the runtime has no I/O driver. The server needs the runtime's timers too.
    ///
    /// # Cancel safety
    ///
    /// Starts and finishes at the first poll.
    pub async fn start(&self) -> Result<Server> {
        self.check()?;
        let runtime = Handle::try_current();
        let runtime = runtime.map_err(|_| Error::invalid("runtime", "a server needs tokio"))?;
        let timeout = self.config.timeout;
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

        let bind_error = |error: io::Error| {
            Error::system(
                "listen",
                io::Error::new(error.kind(), format!("{}: {error}", self.address)),
            )
        };
        let incoming =
            TcpIncoming::bind(self.address).map_err(bind_error)?.with_nodelay(Some(true));
        let address = incoming.local_addr().map_err(bind_error)?;
        let usage = Arc::default();
        let (running, mut stopped) = watch::channel(());
        // A step takes up to three entries of a queue, and a full queue would block the runtime.
        let room = self.config.device.default_stream().state().backlog_limit() as usize;
        let config = Arc::new(Config { steps: self.config.steps.min(room), ..self.config.clone() });
        let service = Service { config, usage: Arc::clone(&usage), stopped: stopped.clone() };
        let stop = async move { _ = stopped.changed().await };
        let incoming = listener::sockets(incoming, timeout);
        runtime.spawn(transport.serve_with_incoming_shutdown(service, incoming, stop));
        tracing::info!(%address, device = %self.config.device, "serving");
        Ok(Server { address, usage, _running: running })
    }

    fn check(&self) -> Result<()> {
        let config = &self.config;
        check_timeout(config.timeout)?;
        let token = config.token.as_ref().map(Token::checked).transpose()?;
        let is_loopback = self.address.ip().to_canonical().is_loopback();
        if token.is_none() && !is_loopback {
            let reason = format!("{} is not loopback, so the server needs a token", self.address);
            return Err(Error::invalid("address", reason));
        }
        if self.identity.is_none() && !self.allows_cleartext && !is_loopback {
            return Err(cleartext_refusal(self.address));
        }
        for (what, limit, most) in [
            ("client limit", config.clients, usize::MAX),
            ("memory limit", config.memory, usize::MAX),
            ("stream limit", config.streams, 4096),
            ("queue limit", config.steps, MAX_STEPS),
        ] {
            if !(1..=most).contains(&limit) {
                return Err(Error::invalid(what, format!("{limit} is not from 1 to {most}")));
            }
        }
        let mut names = HashSet::new();
        for RegisteredKernel { kernel, .. } in &config.kernels {
            config
                .device
                .check_same(kernel.device(), format_args!("kernel {:?}", kernel.name()))?;
            if !names.insert(kernel.name()) {
                return Err(Error::invalid("kernel", format!("two are named {:?}", kernel.name())));
            }
        }
        Ok(())
    }
}
