//! Holds a stream by making it wait, with `cuStreamWaitValue32`, until the host increments a word
//! of pinned memory.
//!
//! A blocking host function could hold a stream too, but the driver may run host functions one at a
//! time.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed};

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::context::Context;
use super::memory::alloc_host;
use super::vendor::Vendor;
use crate::backend::nvidia::driver::{Raw, cu};
use crate::backend::nvidia::exit;
use crate::error::Result;
use crate::util::fork;

const PAGE_WORDS: usize = 16 * 1024;

/// The words that no hold is using. All devices share them. Words only increase and are never
/// freed, so a word can be reused as soon as it is incremented, even if the device has not read it
/// yet.
static FREE_WORDS: Mutex<Vec<&'static AtomicU32>> = Mutex::new(Vec::new());

/// The condition that ends a hold: `word` has reached `value`.
#[derive(Clone, Copy)]
pub(super) struct Release {
    word: &'static AtomicU32,
    value: u32,
}

impl Release {
    pub(super) fn is_done(self) -> bool {
        self.word.load(Acquire).wrapping_sub(self.value).cast_signed() >= 0
    }

    /// # Safety
    ///
    /// `stream` is live, and its context is current.
    pub(super) unsafe fn make_wait(self, stream: CUstream) -> Result<()> {
        let address = self.word.as_ptr().addr() as u64;
        // SAFETY: the word is mapped on every device. Flag 0 waits until the word is at least
        // `value`, in a comparison that allows for wrapping.
        unsafe { cu!(cuStreamWaitValue32_v2(stream, address, self.value, 0)) }
    }
}

/// Releases the hold when dropped, by incrementing the word.
pub(super) struct Held(pub(super) Release);

impl Drop for Held {
    fn drop(&mut self) {
        // In a forked child, the words belong to the parent or are not mapped.
        if !fork::is_child() {
            self.0.word.fetch_add(1, Ordering::Release);
            FREE_WORDS.lock().push(self.0.word);
        }
    }
}

/// Allocates a page of words if no word is free. A context must be entered.
pub(super) fn reserve() -> Result<()> {
    if !FREE_WORDS.lock().is_empty() {
        return Ok(());
    }
    let start = alloc_host(Vendor::Nvidia, PAGE_WORDS * size_of::<u32>())?.cast::<AtomicU32>();
    // SAFETY: the page is that large, aligned, initialized and never freed.
    let page = unsafe { std::slice::from_raw_parts(start, PAGE_WORDS) };
    exit::HOLD_WORDS.lock().push(page);
    FREE_WORDS.lock().extend(page);
    Ok(())
}

/// Holds `stream`. No driver call may follow `cuStreamWaitValue32`: such a call could block behind
/// another thread's stalling call, which in turn could be waiting for this hold.
///
/// # Safety
///
/// `stream` is a live stream of `context`, and is not the per-thread stream.
pub(super) unsafe fn hold(context: Context, stream: Raw<CUstream>) -> Result<Held> {
    let word = loop {
        if let Some(word) = FREE_WORDS.lock().pop() {
            break word;
        }
        context.enter().and_then(|_entered| reserve())?;
    };
    let held = Held(Release { word, value: word.load(Relaxed).wrapping_add(1) });
    // SAFETY: the caller's promise.
    let wait = |stream: Raw<CUstream>| unsafe { held.0.make_wait(stream.0) };
    context.call_last(|| wait(stream)).map(|()| held)
}
