//! What every test program shares. The suite's `support` and the stand-in's harness include it.

use std::io::Write;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// Only turns a hang into a failure. No test depends on how long anything takes.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Whether the slowest tests run whole, as they do in CI.
pub fn is_full_size() -> bool {
    std::env::var_os("GPU_FUTURES_FULL_SIZE").is_some()
}

pub fn test_name() -> String {
    std::thread::current().name().unwrap_or_default().to_owned()
}

/// Says that the test was skipped for want of a library or a tool. CI installs all of those, and sets
/// `GPU_FUTURES_NO_SKIPS` to make this a failure.
pub fn skipped(why: &str) {
    assert!(std::env::var_os("GPU_FUTURES_NO_SKIPS").is_none(), "the test would be skipped: {why}");
    does_not_apply(why);
}

/// Says that the test was skipped because it is for another device or machine. This writes past the
/// test harness's capture, so that the skip is seen.
pub fn does_not_apply(why: &str) {
    // One write, so that the lines of two tests do not mix.
    std::io::stderr().write_all(format!("skipped {}: {why}\n", test_name()).as_bytes()).unwrap();
}

pub fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// Waits for something that another thread does with no future to show for it.
pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never true: {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
