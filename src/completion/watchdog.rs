//! The `tracing` spans and events of a wait, including the slow-wait warning.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tracing::level_filters::{LevelFilter, STATIC_MAX_LEVEL};
use tracing::{Level, Span};

use super::place::Place;
use super::source::Subject;
use crate::error::{Error, Result, catch_panic};
use crate::util::nvtx;

static AGE_MICROS: AtomicU64 = AtomicU64::new(10_000_000);

/// Sets how long a wait may last before it logs a warning that names the stream and its earliest
/// pending work. The default is ten seconds, and `None` turns the warning off.
///
/// Each wait warns at most once. Of several waits on one stream, only the earliest warns.
pub fn set_slow_wait_age(age: Option<Duration>) {
    AGE_MICROS
        .store(age.and_then(|age| age.as_micros().try_into().ok()).unwrap_or(u64::MAX), Relaxed);
}

/// Whether any subscriber may want events of `level`. Unlike `enabled!`, this calls no subscriber.
#[inline]
pub(crate) fn may_log(level: Level) -> bool {
    level <= STATIC_MAX_LEVEL && level <= LevelFilter::current()
}

/// The tracing state of a pending wait. If the wait has no span of its own, its events go to the
/// span that is current during the poll.
#[derive(Default)]
pub(super) struct Watchdog {
    span: Option<Box<Span>>,
    _range: nvtx::Range,
    /// When to warn. `None` after the warning, or if the warning is off.
    pub(super) overdue: Option<Instant>,
}

impl Watchdog {
    #[inline]
    pub(super) fn start(place: &Place, now: Instant) -> Self {
        let span = tracing::enabled!(Level::DEBUG).then(|| {
            let Subject { device, stream, work } = place.timeline.subject();
            Box::new(tracing::debug_span!("wait", device, stream, work, place = place.number))
        });
        let age = Some(AGE_MICROS.load(Relaxed)).filter(|&age| age != u64::MAX);
        let age = age.filter(|_| may_log(Level::WARN)).map(Duration::from_micros);
        let _range = nvtx::Range::start(|| format!("wait for {}", place.timeline.subject().stream));
        Self { span, _range, overdue: age.and_then(|age| now.checked_add(age)) }
    }

    /// Logs the warning if it is due. Returns the deadline if the warning is still to come.
    pub(super) fn check(&mut self, place: &Place, since: Instant, now: Instant) -> Option<Instant> {
        if self.overdue.take_if(|overdue| *overdue <= now).is_some() {
            let Subject { device, stream, work } = place.timeline.subject();
            let age = now - since;
            let _entered = self.span.as_deref().map(Span::enter);
            tracing::warn!(device, stream, work, ?age, "a wait is taking long");
        }
        self.overdue
    }

    pub(super) fn finish(self, outcome: &Result<()>) {
        if let (Some(span), Err(error)) = (self.span, outcome) {
            span.in_scope(|| tracing::debug!(%error, "the awaited work failed"));
        }
    }
}

/// Logs the fault with which a back end fails a stream.
pub(super) fn fault(Subject { device, stream, work }: &Subject, error: &Error) {
    // A subscriber's panic must not keep the fault from reaching the waiters.
    let _ = catch_panic(|| tracing::error!(device, stream, work, %error, "fault"));
}
