//! Connecting to a server.

mod backend;
mod connection;
mod encode;
mod heap;
mod queue;
mod shared;
mod stream;

use std::net::IpAddr;
use std::time::Duration;

use connection::ConnectOptions;
use tonic::codegen::http::uri::Authority;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use super::{TIMEOUT, Token, check_timeout, cleartext_refusal, root_cause};
use crate::device::Device;
use crate::error::{Error, Result};

/// The settings of connections to a [`Server`](super::Server).
#[derive(Clone, Debug)]
#[must_use]
pub struct Client {
    address: String,
    token: Option<Token>,
    authority: Option<Certificate>,
    allows_cleartext: bool,
    timeout: Duration,
}

impl Client {
    /// Creates the default settings for connecting to `HOST:PORT`.
    pub fn new(address: impl ToString) -> Self {
        let address = address.to_string().trim().to_owned();
        Self { address, token: None, authority: None, allows_cleartext: false, timeout: TIMEOUT }
    }

    /// Sets the token that the server asks for. Surrounding whitespace is ignored.
    pub fn token(mut self, token: impl AsRef<str>) -> Self {
        self.token = Some(Token::new(token.as_ref()));
        self
    }

    /// Uses TLS, and trusts only the certificates in `authority`, which is PEM. The server's
    /// certificate must name the host of the address.
    pub fn tls(mut self, authority: impl AsRef<[u8]>) -> Self {
        self.authority = Some(Certificate::from_pem(authority));
        self
    }

    /// Allows a connection without [TLS](Self::tls) to an address other than loopback. Anyone on
    /// the network between the two can then read and change the token and all data.
    pub fn allow_cleartext(mut self) -> Self {
        self.allows_cleartext = true;
        self
    }

    /// Sets how long connecting may take, and how long the server may be silent before all waiters
    /// fail with [`Error::DeviceLost`]. A busy server still answers pings. The default is 10
    /// seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Connects, and returns the server's device. The device needs no tokio runtime, and keeps
    /// working after the caller's runtime shuts down.
    ///
    /// Each call makes a device of its own. The connection closes once that device's handles,
    /// streams and buffers are dropped and its work has ended.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a bad setting, or for an address other than loopback without TLS.
    /// [`Error::DeviceUnavailable`] if the server cannot be reached or trusted,
    /// refuses the token, is full, or speaks another version of the protocol.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If the future is dropped, the connection is closed once made.
    pub async fn connect(&self) -> Result<Device> {
        check_timeout(self.timeout)?;
        let name = format!("remote:{}", self.address);
        let options = ConnectOptions {
            name: name.clone(),
            endpoint: self.endpoint()?,
            token: self.token.as_ref().map(Token::checked).transpose()?.map(str::to_owned),
            timeout: self.timeout,
        };
        Device::from_backend(name, options.connect().await?)
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let malformed =
            || Error::invalid("address", format!("{:?} is not HOST:PORT", self.address));
        let address: Authority = self.address.parse().map_err(|_| malformed())?;
        if address.port().is_none() || address.host().is_empty() || self.address.contains('@') {
            return Err(malformed());
        }
        // The brackets of an IPv6 address are not part of the address, or of a certificate's name.
        let host = address.host().trim_matches(['[', ']']);
        if self.authority.is_none() && !self.allows_cleartext && !is_this_machine(host) {
            return Err(cleartext_refusal(&self.address));
        }
        let scheme = if self.authority.is_some() { "https" } else { "http" };
        let endpoint = Endpoint::from_shared(format!("{scheme}://{address}"));
        let endpoint = endpoint.map_err(|_| malformed())?;
        let Some(authority) = self.authority.clone() else { return Ok(endpoint) };
        let tls = ClientTlsConfig::new().domain_name(host);
        let secured = endpoint.tls_config(tls.ca_certificate(authority));
        secured.map_err(|error| Error::invalid("TLS settings", root_cause(&error)))
    }
}

/// Whether `host` is known to be this machine. No name but `localhost` counts, since other names
/// may resolve to anything. The unspecified address counts, because a server on all interfaces
/// reports it as its own, and a connection to it goes to loopback.
fn is_this_machine(host: &str) -> bool {
    match host.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
        Ok(ip) => ip.is_loopback() || ip.is_unspecified(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    }
}
