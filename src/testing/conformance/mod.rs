//! What every device must do, as a suite that a back end's author can call.

mod builtins;
mod kernels;
mod memory;
mod streams;

use std::fmt;
use std::sync::mpsc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;

use crate::error::catch_panic;
use crate::{Buffer, Completion, Device, Element, Error, Result, Stream, WaitMode};

/// The time limit of one check. Its only purpose is to turn a hang into a failure.
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct Check {
    name: &'static str,
    /// Whether the check is skipped, instead of failed, if the device returns
    /// [`Error::Unsupported`] or [`Error::LibraryMissing`].
    is_optional: bool,
    run: fn(&Device) -> LocalBoxFuture<'_, Result<()>>,
}

macro_rules! checks {
    ($(required: [$($required:ident),* $(,)?],)? $(optional: [$($optional:ident),* $(,)?],)?) => {
        pub(super) const CHECKS: &[super::Check] =
            &[$($(checks!($required, false),)*)? $($(checks!($optional, true),)*)?];
    };
    ($name:ident, $is_optional:literal) => {
        super::Check {
            name: stringify!($name),
            is_optional: $is_optional,
            run: |device| Box::pin($name(device)),
        }
    };
}
use checks;

/// The results of [`conformance`]. The `Display` output has a line for each check.
#[derive(Clone, Debug, Default)]
#[must_use = "look at `failed`"]
#[non_exhaustive]
pub struct Conformance {
    /// The names of the checks that passed.
    pub passed: Vec<&'static str>,
    /// The checks of optional abilities that the device lacks, each with the device's error
    /// message.
    pub skipped: Vec<(&'static str, String)>,
    /// The checks that failed, each with its error or panic message.
    pub failed: Vec<(&'static str, String)>,
}

impl fmt::Display for Conformance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.passed.iter().try_for_each(|name| writeln!(f, "passed  {name}"))?;
        self.skipped.iter().try_for_each(|(name, why)| writeln!(f, "skipped {name}: {why}"))?;
        self.failed.iter().try_for_each(|(name, how)| writeln!(f, "FAILED  {name}: {how}"))
    }
}

/// Checks that `device` behaves as every device must. This blocks the calling thread, and needs no
/// runtime.
///
/// Streams, holds, fills and copies are required. The checks of timing, random fills, operations
/// and kernels are skipped if the device answers [`Error::Unsupported`] or
/// [`Error::LibraryMissing`]. A check that hangs fails after a minute, and ends the run.
///
/// The suite waits for the whole device, so none of the device's other streams may be held. The
/// suite needs 8 streams and 64 MiB, and uses `cpu:0` as a reference. Later releases may add
/// checks.
///
/// ```
/// let report = gpu_futures::testing::conformance(&gpu_futures::Device::best()?);
/// assert!(report.failed.is_empty(), "{report}");
/// # Ok::<(), gpu_futures::Error>(())
/// ```
pub fn conformance(device: &Device) -> Conformance {
    conformance_in(device, WaitMode::default())
}

/// Like [`conformance`], on streams that have this wait mode.
pub fn conformance_in(device: &Device, mode: WaitMode) -> Conformance {
    let mut report = Conformance::default();
    for check in [streams::CHECKS, memory::CHECKS, builtins::CHECKS, kernels::CHECKS].concat() {
        let (sender, receiver) = mpsc::channel();
        let device = device.clone();
        let thread = std::thread::Builder::new();
        if let Err(error) =
            thread.spawn(move || sender.send(catch_panic(|| run(check, &device, mode))))
        {
            report.failed.push((check.name, format!("its thread could not start: {error}")));
            break;
        }
        match receiver.recv_timeout(CHECK_TIMEOUT) {
            Ok(Ok(Ok(()))) => report.passed.push(check.name),
            Ok(Ok(Err(error @ (Error::Unsupported { .. } | Error::LibraryMissing { .. }))))
                if check.is_optional =>
            {
                report.skipped.push((check.name, error.to_string()));
            }
            Ok(Ok(Err(error))) => report.failed.push((check.name, error.to_string())),
            Ok(Err(panic)) => report.failed.push((check.name, panic)),
            Err(_) => {
                report
                    .failed
                    .push((check.name, format!("it did not end within {CHECK_TIMEOUT:?}")));
                break;
            }
        }
    }
    report
}

fn run(check: Check, device: &Device, mode: WaitMode) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    let runtime = runtime.expect("a runtime without drivers needs nothing from the system");
    runtime.block_on(Stream::builder(device).wait_mode(mode).build()?.scope((check.run)(device)))
}

/// Returns a stream that has the wait mode of the running check.
fn new_stream(device: &Device) -> Result<Stream> {
    Stream::builder(device).wait_mode(device.current_stream().wait_mode()).build()
}

fn two_streams(device: &Device) -> Result<(Stream, Stream)> {
    Ok((new_stream(device)?, new_stream(device)?))
}

fn cpu_stream() -> Result<Stream> {
    Stream::new(&Device::open("cpu:0")?)
}

async fn assert_contents<T: Element>(buffer: &Buffer<T>, expected: &[T]) -> Result<()> {
    buffer.to_vec().await.map(|found| assert_same(&found, expected))
}

/// Asserts that the work is still pending. The sleep gives a faulty device time to run work that
/// should be held. A correct device passes however fast or slow it is.
#[track_caller]
fn assert_held(completion: &Completion) {
    std::thread::sleep(Duration::from_millis(10));
    assert_eq!(completion.query(), Ok(false), "work ended although it was held");
}

/// Asserts that the slices are equal. A failure reports the first difference, instead of printing
/// both slices.
#[track_caller]
fn assert_same<T: PartialEq + fmt::Debug>(found: &[T], expected: &[T]) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_eq!(found, expected, "at element {index}");
    }
}
