//! The current device and the current stream.

mod call;
mod choice;
mod conflict;
mod guard;
mod lookup;
mod scope;
mod spawn;
mod stack;

pub(crate) use call::in_callers_context;
use choice::Choice;
pub use guard::{DeviceGuard, MultiStreamGuard, OptionalStreamGuard, StreamGuard};
pub use scope::Scoped;
pub use spawn::{spawn, spawn_blocking};
use stack::Choices;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::stream::Stream;

#[inline]
fn read<R>(f: impl Fn(Choices<'_>) -> R) -> R {
    lookup::with(false, |context| f(context.stack.lock().all()))
        .unwrap_or_else(|| f(Choices::default()))
}

/// The device on which new buffers are made.
///
/// # Errors
///
/// [`Error::AmbiguousStream`], or the error of [`Device::best`] if no device has been chosen.
pub fn current_device() -> Result<Device> {
    current_stream().map(|stream| stream.device().clone())
}

/// The current stream of the current device.
///
/// # Errors
///
/// As [`current_device`].
#[inline]
pub fn current_stream() -> Result<Stream> {
    #[inline(never)]
    fn search() -> Result<Stream> {
        read(|choices| choices.current()).resolve()
    }

    lookup::with(false, |context| context.stack.lock().top()).flatten().map_or_else(search, Ok)
}

/// Makes `device` current until the innermost guard or scope ends, and returns the previous
/// device. On a plain thread with no guard or scope, the setting is permanent.
///
/// # Errors
///
/// [`Error::NoScope`] in a spawned task that has neither a scope nor a guard, and the errors of
/// [`current_device`].
pub fn set_device(device: &Device) -> Result<Device> {
    set(Choice::Device(device.clone())).map(|stream| stream.device().clone())
}

/// Makes `stream` and its device current, and returns the previous [`current_stream`].
///
/// # Errors
///
/// As [`set_device`].
pub fn set_stream(stream: &Stream) -> Result<Stream> {
    set(Choice::Both(stream.clone()))
}

fn set(choice: Choice) -> Result<Stream> {
    let context = lookup::with(false, Clone::clone).ok_or(Error::NoScope)?;
    if context.task.is_some() && !context.stack.lock().has_guard() {
        return Err(Error::NoScope);
    }
    let before = current_stream()?;
    // The new choice holds no lease. It may last as long as its thread, and would keep a leased
    // stream out of its pool for that long.
    context.stack.lock().set_keeping_leases(choice);
    Ok(before)
}

impl Device {
    /// This device's current stream, whether or not the device is current. Work on an existing
    /// buffer or kernel goes to the current stream of its own device.
    ///
    /// If guards in concurrent branches disagree, every use of the result fails with
    /// [`Error::AmbiguousStream`].
    pub fn current_stream(&self) -> Stream {
        let top = lookup::with(false, |context| context.stack.lock().top()).flatten();
        top.filter(|stream| stream.device() == self).unwrap_or_else(|| {
            read(|choices| choices.stream_on(self))
                .unwrap_or_else(|error| Stream::refusing(self, error))
        })
    }
}
