//! The crate's one error type.

use std::any::Any;
use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;
use std::{fmt, io};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong.
///
/// Only [`DeviceLost`](Self::DeviceLost) and [`Fault`](Self::Fault) affect later calls. After any
/// other error the device, its streams and its buffers are as usable as before.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text does not name a device.
    #[error("unknown device {name:?}: write TYPE or TYPE:INDEX, with one of the types {}", known.join(", "))]
    UnknownDevice {
        /// The text as it was given.
        name: String,
        /// The device types that exist.
        known: Vec<String>,
    },

    /// The name is well formed, but that device cannot be used here.
    #[error("{device} is not available: {reason}")]
    DeviceUnavailable {
        /// The device that was asked for.
        device: String,
        /// Why it cannot be used.
        reason: String,
    },

    /// A shared library is not installed, or is too old.
    #[error("cannot use {library}: {reason}")]
    LibraryMissing {
        /// The CUDA driver, NVRTC or cuBLAS.
        library: &'static str,
        /// What is wrong, and what to install.
        reason: String,
    },

    /// One call to a driver failed.
    #[error("{call} failed with code {code}: {message}")]
    Driver {
        /// The function that was called.
        call: &'static str,
        /// The driver's own code.
        code: u32,
        /// The driver's description of the code.
        message: String,
    },

    /// The device has failed permanently, with all of its streams.
    #[error("the device is lost: {message}")]
    DeviceLost {
        /// The driver's own code, if a driver reported the loss.
        code: Option<u32>,
        /// What happened.
        message: String,
    },

    /// Work failed on this stream or on a stream that it waited for, or this stream read a buffer
    /// that failed work should have written. See
    /// [`Stream::clear_fault`](crate::Stream::clear_fault).
    #[error("the stream has faulted, and its later work fails until `clear_fault`: {message}")]
    Fault {
        /// The stream and the kernel where the fault began, and how it propagated from there.
        message: String,
    },

    /// A host function panicked. Later work on its stream still runs.
    #[error("the host function panicked: {message}")]
    HostPanic {
        /// The message of the panic.
        message: String,
    },

    /// Another library's call failed or panicked.
    #[error("the foreign call failed: {message}")]
    Foreign {
        /// Its error, or the message of its panic.
        message: String,
    },

    /// The operating system refused something that the call needs, such as a thread or a file.
    #[error("cannot {what}: {source}")]
    #[non_exhaustive]
    System {
        /// What was attempted.
        what: &'static str,
        /// The system's own error.
        source: SystemError,
    },

    /// An event has not completed yet.
    #[error("the event has not completed yet; await it first")]
    NotReady,

    /// An event was never recorded.
    #[error("the event was never recorded; call `record` first")]
    NotRecorded,

    /// An event was made without timing.
    #[error("the event has timing disabled; create it with `Event::timed`")]
    TimingDisabled,

    /// Two things that must share a device do not.
    #[error("{what} is on {found}, but must be on {expected}")]
    DeviceMismatch {
        /// The object that is on the wrong device.
        what: String,
        /// The device that it should be on.
        expected: String,
        /// The device that it is on.
        found: String,
    },

    /// `set_device` or `set_stream` was called in a spawned task that has neither a scope nor a
    /// guard.
    #[error(
        "a spawned task needs a scope or a guard to set its device or stream; run the task in \
         `Stream::scope`, or hold a guard"
    )]
    NoScope,

    /// Guards in concurrent branches of one task, as in `join!` or `buffer_unordered`, chose
    /// different streams or devices. The crate cannot tell which branch is running.
    #[error(
        "the current stream is ambiguous: the guards from {first} and {second} disagree, and \
         belong to concurrent branches of one task; run each branch in `Stream::scope` instead"
    )]
    #[non_exhaustive]
    AmbiguousStream {
        /// Where the older guard was created.
        first: &'static Location<'static>,
        /// Where the newer guard was created.
        second: &'static Location<'static>,
    },

    /// CUDA C did not compile.
    #[error("kernel {kernel:?} did not compile:\n{log}")]
    Compile {
        /// The kernel's name.
        kernel: String,
        /// The compiler's log.
        log: String,
    },

    /// The code has no kernel of that name. A back end makes this with [`Error::entry_not_found`].
    #[error("no entry point {kernel:?}. {}{advice}", list_entry_points(known))]
    #[non_exhaustive]
    EntryNotFound {
        /// The kernel's name.
        kernel: String,
        /// The kernels that the code has, as far as they can be listed.
        known: Vec<String>,
        /// Whole sentences that say how to name a kernel of this code.
        advice: String,
    },

    /// Several kernels or variables have that name.
    #[error("{name:?} is ambiguous; give one of: {}", candidates.join("; "))]
    #[non_exhaustive]
    Ambiguous {
        /// The name as it was given.
        name: String,
        /// The kernels or variables that match, each kernel with its parameters.
        candidates: Vec<String>,
    },

    /// The module has no variable of that name.
    #[error("no variable {name:?}; those known on this device are {known:?}")]
    #[non_exhaustive]
    VariableNotFound {
        /// The name as it was given.
        name: String,
        /// The variables that exist. The variables of a fat binary cannot be listed.
        known: Vec<String>,
    },

    /// A module's variable is not a whole number of elements.
    #[error(
        "variable {name:?} has {bytes} bytes, which do not divide into elements of {element_size}"
    )]
    #[non_exhaustive]
    VariableSize {
        /// The variable's name.
        name: String,
        /// Its size in bytes.
        bytes: usize,
        /// The size of one element in bytes.
        element_size: usize,
    },

    /// The kernel has no code that this device can run.
    #[error("kernel {kernel:?} has no body for this device; give it {needs}")]
    NoBody {
        /// The kernel's name.
        kernel: String,
        /// What the device could run.
        needs: &'static str,
    },

    /// A launch's arguments do not match the kernel's parameters.
    #[error("wrong arguments for kernel {kernel:?}: {reason}")]
    Arguments {
        /// The kernel's name.
        kernel: String,
        /// Which argument is wrong, and how.
        reason: String,
    },

    /// A launch's grid, block or shared memory is past the device's limits.
    #[error("cannot launch kernel {kernel:?}: {reason}")]
    LaunchShape {
        /// The kernel's name.
        kernel: String,
        /// Which limit was exceeded.
        reason: String,
    },

    /// A run's bindings do not match its program.
    #[error("wrong binding of {name:?}: {reason}")]
    Binding {
        /// The input, output or parameter.
        name: String,
        /// What is wrong with it.
        reason: String,
    },

    /// The compiler has no program of that key.
    #[error("no program has the key {key}; register the program, and do so again after `clear`")]
    UnknownProgram {
        /// The key.
        key: String,
    },

    /// There is not enough memory for an allocation.
    #[error(
        "out of memory: cannot allocate {requested} bytes ({reason}); drop buffers or ask for less"
    )]
    OutOfMemory {
        /// The size of the allocation in bytes.
        requested: usize,
        /// Why the allocation failed.
        reason: String,
    },

    /// A length overflows when it is converted to bytes.
    #[error("{len} elements of {element_size} bytes overflow the address space")]
    SizeOverflow {
        /// The number of elements.
        len: usize,
        /// The size of one element in bytes.
        element_size: usize,
    },

    /// Two lengths that must be equal are not.
    #[error("{what} has {found} elements, but must have {expected}")]
    LengthMismatch {
        /// The operand of the wrong length.
        what: String,
        /// The length that it should have.
        expected: usize,
        /// The length that it has.
        found: usize,
    },

    /// A reader ended before it had given all of a buffer's elements.
    #[error("the reader ended after {found} bytes, but {expected} were expected")]
    ShortRead {
        /// The size of the buffer, in bytes.
        expected: usize,
        /// How many bytes the reader gave.
        found: usize,
    },

    /// A range does not lie within its buffer.
    #[error("the range {start}..{end} does not lie within a buffer of {len} elements")]
    OutOfRange {
        /// The range's first index.
        start: usize,
        /// The index after the range's last.
        end: usize,
        /// The buffer's length.
        len: usize,
    },

    /// An address is not aligned for the element type.
    #[error("the address {address:#x} is not a multiple of {align}, as its elements need")]
    #[non_exhaustive]
    Misaligned {
        /// The address of the first byte.
        address: u64,
        /// The alignment of an element in bytes.
        align: usize,
    },

    /// Memory is not a whole number of the elements that it was cast to.
    #[error("cannot cast {bytes} bytes, which do not divide into elements of {element_size}")]
    #[non_exhaustive]
    CastSize {
        /// Its size in bytes.
        bytes: usize,
        /// The size of one element in bytes.
        element_size: usize,
    },

    /// A value is invalid, or exceeds a stated limit.
    #[error("invalid {what}: {reason}")]
    Invalid {
        /// The kind of value.
        what: &'static str,
        /// What is wrong with it.
        reason: String,
    },

    /// The device cannot do this.
    #[error("this device does not support {what}")]
    Unsupported {
        /// The missing ability.
        what: String,
    },

    /// Graph capture forbids this.
    #[error("cannot {what}; do it before or after the capture")]
    Capture {
        /// What was attempted.
        what: &'static str,
    },
}

/// An [`io::Error`] that can be cloned and compared, as the rest of [`Error`] can.
#[derive(Clone, Debug)]
pub struct SystemError(Arc<io::Error>);

impl Deref for SystemError {
    type Target = io::Error;

    fn deref(&self) -> &io::Error {
        &self.0
    }
}

impl PartialEq for SystemError {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), self.raw_os_error()) == (other.kind(), other.raw_os_error())
    }
}

impl Eq for SystemError {}

impl fmt::Display for SystemError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error {
    /// The driver's own code, for errors that came from a driver.
    pub fn code(&self) -> Option<u32> {
        match self {
            Self::Driver { code, .. } => Some(*code),
            Self::DeviceLost { code, .. } => *code,
            _ => None,
        }
    }

    /// Builds [`Error::Unsupported`].
    pub fn unsupported(what: impl Into<String>) -> Self {
        Self::Unsupported { what: what.into() }
    }

    /// An [`Error::EntryNotFound`] for `kernel`, in code that has the `known` kernels.
    pub fn entry_not_found(kernel: impl Into<String>, known: Vec<String>) -> Self {
        Self::EntryNotFound {
            kernel: kernel.into(),
            known,
            advice: "Check the spelling.".to_owned(),
        }
    }

    /// Sets the kernel's name in a compile error. Kernels with the same source share one compile,
    /// so its error may name another kernel.
    pub(crate) fn for_kernel(self, kernel: &str) -> Self {
        match self {
            Self::Compile { log, .. } => Self::Compile { kernel: kernel.to_owned(), log },
            other => other,
        }
    }

    pub(crate) fn system(what: &'static str, error: io::Error) -> Self {
        Self::System { what, source: SystemError(Arc::new(error)) }
    }

    /// Whether the call may succeed once memory has been freed.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        match self {
            Self::OutOfMemory { .. } => true,
            Self::Driver { call, code, .. } if call.starts_with("cublas") => *code == 3,
            Self::Driver { call, code, .. } => call.starts_with("cu") && *code == 2,
            _ => false,
        }
    }

    pub(crate) fn invalid(what: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid { what, reason: reason.into() }
    }

    pub(crate) fn check_len(what: &str, expected: usize, found: usize) -> Result<()> {
        if expected == found {
            return Ok(());
        }
        Err(Self::LengthMismatch { what: what.to_owned(), expected, found })
    }
}

fn list_entry_points(known: &[String]) -> String {
    if known.is_empty() {
        String::new()
    } else {
        format!("The entry points are: {}. ", known.join("; "))
    }
}

/// Runs `f`, and turns a panic into its message.
pub(crate) fn catch_panic<T>(f: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(f)).map_err(panic_message)
}

fn panic_message(payload: Box<dyn Any + Send>) -> String {
    let payload = match payload.downcast::<String>() {
        Ok(message) => return *message,
        Err(payload) => payload,
    };
    if let Some(message) = payload.downcast_ref::<&str>() {
        return (*message).to_owned();
    }
    // Dropping an unknown payload may panic again. The payload of that second panic is leaked,
    // because dropping it could panic too.
    let dropped = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(payload)));
    std::mem::forget(dropped);
    "a panic without a message".to_owned()
}
