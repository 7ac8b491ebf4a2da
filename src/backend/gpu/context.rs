//! Making a context current for a few calls, with no side effects on the thread.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUcontext, CUstream, CUstreamCaptureMode};
use parking_lot::Mutex;

use super::vendor::{Vendor, call};
use crate::backend::nvidia::driver::{self, Raw};
use crate::backend::nvidia::exit;
use crate::backend::nvidia::exit::Delay;
use crate::error::{Error, Result};
use crate::util::threads;

thread_local! {
    /// The context that [`Context::scope`] has entered, for as long as it is known to be current.
    static SCOPED: Cell<Option<Context>> = const { Cell::new(None) };
}

/// A live context of a started driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Context(Raw<CUcontext>, Vendor);

impl Context {
    /// # Safety
    ///
    /// [`driver::start`] has succeeded, and `raw` outlives
    /// every copy of the result.
    pub(crate) unsafe fn new(raw: CUcontext) -> Self {
        Self(Raw(raw), Vendor::Nvidia)
    }

    /// # Safety
    ///
    /// `raw` is a context of this vendor's driver, and outlives every copy of the result.
    #[cfg(feature = "hip")]
    pub(super) unsafe fn of(vendor: Vendor, raw: CUcontext) -> Self {
        Self(Raw(raw), vendor)
    }

    /// Returns the context of a stream. A primary context is retained for the rest of the process.
    ///
    /// # Safety
    ///
    /// `stream` is live. Its context is a primary context, or is never destroyed.
    pub(crate) unsafe fn of_stream(stream: CUstream) -> Result<Self> {
        const INVALID_CONTEXT: u32 = 201;
        static KNOWN: Mutex<Vec<Context>> = Mutex::new(Vec::new());

        driver::start()?;
        exit::check()?;
        let mut raw = null_mut();
        // SAFETY: the stream is live, and the pointer is to a local.
        match unsafe { call!(Vendor::Nvidia, cuStreamGetCtx(stream, &mut raw)) } {
            Err(error) if error.code() == Some(INVALID_CONTEXT) => {
                let reason = "a default stream belongs to the thread's current context, and this \
                              thread has none; make one current, or use a created stream";
                return Err(Error::invalid("stream", reason));
            }
            found => found?,
        }
        let context = Self(Raw(raw), Vendor::Nvidia);
        if !KNOWN.lock().contains(&context) {
            context.retain_active_primary()?;
            KNOWN.lock().push(context);
        }
        Ok(context)
    }

    /// Retains the primary context of this context's device, unless retaining would create it.
    fn retain_active_primary(self) -> Result<()> {
        let _entered = self.enter()?;
        let (mut device, mut flags, mut is_active, mut primary) = (0, 0, 0, null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.1, cuCtxGetDevice(&mut device)) }?;
        // SAFETY: the pointers are to locals.
        unsafe { call!(self.1, cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active)) }?;
        if is_active == 0 {
            return Ok(());
        }
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.1, cuDevicePrimaryCtxRetain(&mut primary, device)) }
    }

    pub(crate) fn raw(self) -> CUcontext {
        self.0.0
    }

    #[inline]
    pub(crate) fn vendor(self) -> Vendor {
        self.1
    }

    /// Makes this context current, and relaxes the thread's capture mode so that the crate's calls
    /// cannot invalidate another thread's graph capture. The guard undoes both.
    #[inline]
    pub(crate) fn enter(self) -> Result<Option<Entered>> {
        exit::check()?;
        if SCOPED.get() == Some(self) { Ok(None) } else { self.switch().map(Some) }
    }

    fn switch(self) -> Result<Entered> {
        let _delay = delay_exit()?;
        end_scope();
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.1, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        let mut entered =
            Entered { vendor: self.1, mode, previous: null_mut(), _delay, not_send: PhantomData };
        let current = current(self.1)?;
        if current != self.raw() {
            self.make_current()?;
            entered.previous = current;
        }
        Ok(entered)
    }

    /// Runs `f` in this context, so that `enter` within it makes no driver call. If the context
    /// cannot be entered, `f` gets the error from its own `enter`.
    pub(super) fn scope(self, f: impl FnOnce()) {
        let _entered = self.enter().inspect(|_| SCOPED.set(Some(self)));
        f();
    }

    /// Runs `call` in this context, and makes no driver call after it. The thread's capture mode is
    /// not relaxed, so `call` must be allowed in every capture mode.
    pub(super) fn call_last(self, call: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        exit::check()?;
        let _delay = delay_exit()?;
        let in_context = || self.make_current().and_then(|()| call());
        let current = current(self.1)?;
        if current.is_null() || current == self.raw() {
            return in_context();
        }
        // Restoring this thread's context would be another driver call, so use a new thread.
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, in_context);
            let thread = thread.map_err(threads::refused)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn make_current(self) -> Result<()> {
        // SAFETY: the context is live.
        unsafe { call!(self.1, cuCtxSetCurrent(self.raw())) }
    }

    /// Runs the driver calls of a destructor, and logs a driver error instead of returning it.
    pub(crate) fn clean_up(self, release: impl FnOnce() -> Result<()>) {
        if let Err(error @ Error::Driver { .. }) = self.enter().and_then(|_entered| release()) {
            tracing::warn!(%error, "cannot release a driver resource");
        }
    }
}

/// Makes later calls of `enter` ask the driver which context is current. Call this wherever foreign
/// code may change the current context.
pub(crate) fn end_scope() {
    SCOPED.set(None);
}

/// Delays process exit, but only on the crate's own threads. A program can wait for its own threads
/// before it exits.
#[inline]
fn delay_exit() -> Result<Option<Delay>> {
    threads::may_block().then(exit::delay).transpose()
}

#[inline]
fn current(vendor: Vendor) -> Result<CUcontext> {
    let mut current = null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { call!(vendor, cuCtxGetCurrent(&mut current)) }.map(|()| current)
}

pub(crate) struct Entered {
    vendor: Vendor,
    mode: CUstreamCaptureMode,
    /// The context to restore, or null. A thread that had no context keeps the entered one.
    previous: CUcontext,
    _delay: Option<Delay>,
    not_send: PhantomData<*mut ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        end_scope();
        if !self.previous.is_null() {
            // SAFETY: `previous` was this thread's current context when the guard was created.
            let _ = unsafe { call!(self.vendor, cuCtxSetCurrent(self.previous)) };
        }
        // SAFETY: the pointer is to a field.
        let _ = unsafe { call!(self.vendor, cuThreadExchangeStreamCaptureMode(&mut self.mode)) };
    }
}
