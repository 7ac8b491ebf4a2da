//! Accepting connections, and closing those that do not become clients.
//!
//! HTTP/2's pings watch a client. They do not start before a peer has spoken, and a peer can
//! answer them for ever without showing a token.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep, sleep_until};
use tonic::transport::server::{Connected, TcpIncoming};

/// How many connections may be open without being clients. One more closes the oldest.
const MOST_STRANGERS: usize = 128;
/// The pause after a failed `accept`, which fails again at once while file handles are short.
const BACKOFF: Duration = Duration::from_millis(100);

/// The other end of a connection.
pub(super) struct Peer {
    pub(super) address: Option<SocketAddr>,
    timeout: Duration,
    /// When the connection is closed. A client has none.
    deadline: Mutex<Option<Instant>>,
    /// A proxy may start its next call before the work of its last one has ended.
    admission: Mutex<Weak<Admission>>,
    connection: AtomicWaker,
}

/// Keeps a peer's connection open.
pub(super) struct Admission(Arc<Peer>);

impl Peer {
    pub(super) fn admit(self: Arc<Self>) -> Arc<Admission> {
        let mut current = self.admission.lock();
        let admission = current.upgrade().unwrap_or_else(|| Arc::new(Admission(Arc::clone(&self))));
        *current = Arc::downgrade(&admission);
        self.set_deadline(None);
        admission
    }

    fn set_deadline(&self, deadline: Option<Instant>) {
        *self.deadline.lock() = deadline;
        self.connection.wake();
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let current = self.0.admission.lock();
        if current.strong_count() == 0 {
            self.0.set_deadline(Some(Instant::now() + self.0.timeout));
        }
    }
}

pub(super) struct Listener {
    incoming: TcpIncoming,
    timeout: Duration,
    peers: Vec<Weak<Peer>>,
}

impl Listener {
    pub(super) fn new(incoming: TcpIncoming, timeout: Duration) -> Self {
        Self { incoming, timeout, peers: Vec::new() }
    }

    pub(super) fn connections(self) -> impl futures::Stream<Item = io::Result<Connection>> {
        futures::stream::unfold(self, async |mut this| Some((Ok(this.accept().await?), this)))
    }

    async fn accept(&mut self) -> Option<Connection> {
        let stream = loop {
            match self.incoming.next().await? {
                Ok(stream) => break stream,
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
            sleep(BACKOFF).await;
        };
        self.make_room().await;
        let (address, timeout) = (stream.peer_addr().ok(), self.timeout);
        let end = Instant::now() + timeout;
        let (deadline, (admission, connection)) = (Mutex::new(Some(end)), Default::default());
        let peer = Arc::new(Peer { address, timeout, deadline, admission, connection });
        self.peers.push(Arc::downgrade(&peer));
        Some(Connection { stream, peer, timer: Box::pin(sleep_until(end)) })
    }

    async fn make_room(&mut self) {
        self.peers.retain(|peer| peer.strong_count() > 0);
        let strangers = self.peers.iter().enumerate().filter_map(|(index, peer)| {
            let deadline = *peer.upgrade()?.deadline.lock();
            Some((deadline?, index))
        });
        let (count, oldest) = (strangers.clone().count(), strangers.min());
        if let Some((_, index)) = oldest.filter(|_| count >= MOST_STRANGERS) {
            self.peers.remove(index).upgrade().inspect(|p| p.set_deadline(Some(Instant::now())));
            // Its handle is closed by its own task.
            tokio::task::yield_now().await;
        }
    }
}

/// A socket that fails once its peer's deadline has come.
pub(super) struct Connection {
    stream: TcpStream,
    peer: Arc<Peer>,
    timer: Pin<Box<Sleep>>,
}

impl Connection {
    fn open(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        self.peer.connection.register(cx.waker());
        let deadline = *self.peer.deadline.lock();
        if let Some(deadline) = deadline {
            self.timer.as_mut().reset(deadline);
            if deadline <= Instant::now() || self.timer.as_mut().poll(cx).is_ready() {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl Connected for Connection {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        Arc::clone(&self.peer)
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Polled<()> {
        self.get_mut().open(cx)?.poll_read(cx, to)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, from: &[u8]) -> Polled<usize> {
        self.get_mut().open(cx)?.poll_write(cx, from)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        from: &[io::IoSlice<'_>],
    ) -> Polled<usize> {
        self.get_mut().open(cx)?.poll_write_vectored(cx, from)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.get_mut().stream).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.get_mut().stream).poll_shutdown(cx)
    }
}
