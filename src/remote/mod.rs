//! A device in another process or on another machine. Needs the `remote` feature.
//!
//! A [`Server`] serves one of its devices, and a [`Client`] connects and gets an ordinary
//! [`Device`](crate::Device).
//!
//! ```
//! use gpu_futures::remote::{Client, Server};
//! use gpu_futures::{Buffer, Device, Result};
//!
//! # #[tokio::main] async fn main() -> Result<()> {
//! let server = Server::builder(&Device::best()?).start().await?;
//!
//! let device = Client::new(server.address()).connect().await?;
//! let _guard = device.default_stream().enter();
//! assert_eq!(Buffer::full(3, 7u8)?.to_vec().await?, [7, 7, 7]);
//! # Ok(()) }
//! ```

mod client;
mod element;
mod server;
mod wire;

use std::fmt::Display;
use std::time::Duration;

pub use client::Client;
pub use server::{Server, ServerBuilder, Usage};

use crate::error::{Error, Result};

/// The default for how long a peer may be silent.
const TIMEOUT: Duration = Duration::from_secs(10);

fn check_timeout(timeout: Duration) -> Result<()> {
    if (Duration::from_millis(10)..=Duration::from_secs(86_400)).contains(&timeout) {
        return Ok(());
    }
    Err(Error::invalid("timeout", format!("{timeout:?} is not between 10 ms and a day")))
}

fn cleartext_refusal(address: impl Display) -> Error {
    let reason = format!(
        "{address} is not loopback, so the token and all data would cross the network in the \
         clear; call `tls`, or `allow_cleartext` on a network that you trust"
    );
    Error::invalid("address", reason)
}

fn version_mismatch(server: impl Display, client: impl Display) -> String {
    format!(
        "the server speaks version {server} of the protocol and the client version {client}; \
         build both with the same release of gpu-futures"
    )
}

/// The innermost source's message, because tonic's own messages say only "transport error".
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// A value that `Debug` does not show.
#[derive(Clone)]
struct Secret<T>(T);

impl<T> std::fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

/// An access token. Both sides trim it, because a token read from a file ends in a newline.
#[derive(Clone, Debug)]
struct Token(Secret<String>);

impl Token {
    fn new(text: &str) -> Self {
        Self(Secret(text.trim().to_owned()))
    }

    fn checked(&self) -> Result<&str> {
        match self.0.0.len() {
            1..=1024 => Ok(&self.0.0),
            len => {
                Err(Error::invalid("token", format!("its length is {len} bytes, not 1 to 1024")))
            }
        }
    }
}
