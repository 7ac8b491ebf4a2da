//! Uses a device through a server.
//!
//! ```text
//! remote                    starts a server of its own, fills a buffer there, and checks it
//! remote serve [ADDRESS]    offers the best device, by default on 127.0.0.1:7420
//! remote connect [ADDRESS]  fills a buffer on that server, and checks it
//! ```
//!
//! `GPU_FUTURES_TOKEN` holds the token. For TLS, `GPU_FUTURES_CERTIFICATE` names the PEM file that
//! the server presents or the client trusts, and `GPU_FUTURES_KEY` the server's private key.

use std::env;
use std::error::Error;
use std::process::ExitCode;

use gpu_futures::remote::{Client, Server};
use gpu_futures::{Buffer, Device, Event, Generator};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ADDRESS: &str = "127.0.0.1:7420";
const USAGE: &str = "usage: remote [serve [ADDRESS] | connect [ADDRESS]]";

#[tokio::main]
async fn main() -> ExitCode {
    let args: Vec<_> =
        env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
    let ended = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => demonstrate().await,
        ["serve"] => serve(ADDRESS).await,
        ["serve", address] => serve(address).await,
        ["connect"] => connect(ADDRESS).await,
        ["connect", address] => connect(address).await,
        _ => Err(USAGE.into()),
    };
    ended
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn demonstrate() -> Result<()> {
    let server = Server::builder(&Device::best()?).start().await?;
    fill_and_check(&Client::new(server.address()).connect().await?).await
}

async fn serve(address: &str) -> Result<()> {
    let address = address.parse().map_err(|_| format!("{address:?} is not IP:PORT"))?;
    let device = Device::best()?;
    let mut builder = Server::builder(&device).address(address);
    if let Ok(token) = env::var("GPU_FUTURES_TOKEN") {
        builder = builder.token(token);
    }
    match (file("GPU_FUTURES_CERTIFICATE")?, file("GPU_FUTURES_KEY")?) {
        (Some(certificate), Some(key)) => builder = builder.tls(certificate, key),
        (None, None) => {}
        _ => return Err("TLS needs both GPU_FUTURES_CERTIFICATE and GPU_FUTURES_KEY".into()),
    }
    let server = builder.start().await?;
    println!("serving {device} on {}", server.address());
    std::future::pending().await
}

async fn connect(address: &str) -> Result<()> {
    let mut client = Client::new(address);
    if let Ok(token) = env::var("GPU_FUTURES_TOKEN") {
        client = client.token(token);
    }
    if let Some(certificate) = file("GPU_FUTURES_CERTIFICATE")? {
        client = client.tls(certificate);
    }
    fill_and_check(&client.connect().await?).await
}

/// The contents of the file that `variable` names, if it is set.
fn file(variable: &str) -> Result<Option<Vec<u8>>> {
    let Some(path) = env::var_os(variable) else { return Ok(None) };
    Ok(Some(std::fs::read(&path).map_err(|error| format!("cannot read {path:?}: {error}"))?))
}

async fn fill_and_check(device: &Device) -> Result<()> {
    const LEN: usize = 512 * 512;
    let _guard = device.default_stream().enter();
    let mut buffer = Buffer::<f32>::zeros(LEN)?;
    let start = Event::timed();
    let end = Event::timed();
    start.record()?;
    Generator::new(7).fill_nonzero(&mut buffer)?;
    end.record()?;

    if buffer.to_vec().await?.iter().any(|&x| x == 0.0 || !(x * x + x).is_finite()) {
        return Err("the fill left a zero or too large a value".into());
    }
    println!("{device} filled {LEN} floats in {:.3} ms, and none is zero", start.elapsed_ms(&end)?);
    Ok(())
}
