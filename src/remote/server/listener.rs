//! Accepting connections, and closing those that do not become clients.
//!
//! HTTP/2 keep-alive is not enough for that: pings start only after the peer has sent something,
//! and a peer can answer pings for ever without sending a token.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep, sleep_until};
use tonic::transport::server::{Connected, TcpIncoming};

/// The most connections that may be open without having been accepted as clients. When another
/// arrives, the oldest is closed.
const MAX_UNAUTHENTICATED: usize = 128;
/// The pause after a failed `accept`. Without free file handles, a retry would fail at once.
const BACKOFF: Duration = Duration::from_millis(100);

/// The other end of a connection.
pub(super) struct Peer {
    pub(super) address: Option<SocketAddr>,
    timeout: Duration,
    /// When to close the connection. `None` while the peer is a client.
    deadline: Mutex<Option<Instant>>,
    /// All gRPC calls on the connection share one guard, because a proxy may start a call before
    /// the work of its previous call ends.
    guard: Mutex<Weak<KeepAlive>>,
    waker: AtomicWaker,
}

/// Suspends a peer's deadline, so that the connection stays open.
pub(super) struct KeepAlive(Arc<Peer>);

impl Peer {
    pub(super) fn keep_alive(self: Arc<Self>) -> Arc<KeepAlive> {
        let mut current = self.guard.lock();
        let guard = current.upgrade().unwrap_or_else(|| Arc::new(KeepAlive(Arc::clone(&self))));
        *current = Arc::downgrade(&guard);
        self.set_deadline(None);
        guard
    }

    fn set_deadline(&self, deadline: Option<Instant>) {
        *self.deadline.lock() = deadline;
        self.waker.wake();
    }
}

impl Drop for KeepAlive {
    fn drop(&mut self) {
        let current = self.0.guard.lock();
        if current.strong_count() == 0 {
            self.0.set_deadline(Some(Instant::now() + self.0.timeout));
        }
    }
}

struct Listener {
    incoming: TcpIncoming,
    timeout: Duration,
    peers: Vec<Weak<Peer>>,
}

pub(super) fn sockets(
    incoming: TcpIncoming,
    timeout: Duration,
) -> impl futures_util::Stream<Item = io::Result<Socket>> {
    let listener = Listener { incoming, timeout, peers: Vec::new() };
    futures_util::stream::unfold(listener, async |mut this| Some((Ok(this.accept().await?), this)))
}

impl Listener {
    async fn accept(&mut self) -> Option<Socket> {
        let stream = loop {
            match self.incoming.next().await? {
                Ok(stream) => break stream,
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
            sleep(BACKOFF).await;
        };
        self.evict_if_full().await;
        let address = stream.peer_addr().ok();
        let timeout = self.timeout;
        let end = Instant::now() + timeout;
        let deadline = Mutex::new(Some(end));
        let (guard, waker) = Default::default();
        let peer = Arc::new(Peer { address, timeout, deadline, guard, waker });
        self.peers.push(Arc::downgrade(&peer));
        Some(Socket { stream, peer, timer: Box::pin(sleep_until(end)) })
    }

    async fn evict_if_full(&mut self) {
        self.peers.retain(|peer| peer.strong_count() > 0);
        let deadlines = self.peers.iter().enumerate().filter_map(|(index, peer)| {
            let deadline = *peer.upgrade()?.deadline.lock();
            Some((deadline?, index))
        });
        let count = deadlines.clone().count();
        let oldest = deadlines.min();
        if let Some((_, index)) = oldest.filter(|_| count >= MAX_UNAUTHENTICATED) {
            self.peers.remove(index).upgrade().inspect(|p| p.set_deadline(Some(Instant::now())));
            // Let the evicted socket's task run, since that task closes the file handle.
            tokio::task::yield_now().await;
        }
    }
}

/// A TCP stream whose reads and writes fail after the peer's deadline.
pub(super) struct Socket {
    stream: TcpStream,
    peer: Arc<Peer>,
    timer: Pin<Box<Sleep>>,
}

impl Socket {
    fn checked(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        self.peer.waker.register(cx.waker());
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

impl Connected for Socket {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        Arc::clone(&self.peer)
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Polled<()> {
        self.get_mut().checked(cx)?.poll_read(cx, to)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, from: &[u8]) -> Polled<usize> {
        self.get_mut().checked(cx)?.poll_write(cx, from)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        from: &[io::IoSlice<'_>],
    ) -> Polled<usize> {
        self.get_mut().checked(cx)?.poll_write_vectored(cx, from)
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
