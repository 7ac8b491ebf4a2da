//! Holding a stream: it waits for a word of pinned memory to rise, and the host raises it.
//!
//! A host function that blocked would do too, but the driver may run those one at a time.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::driver::cu;
use super::memory::alloc_host;
use crate::backend::Hold;
use crate::error::Result;

const PAGE_WORDS: usize = 16 * 1024;

/// The words of all devices. They only rise and are never freed, so a word can be lent again as
/// soon as it is raised, even if the device has not looked yet.
struct Words {
    pages: Vec<&'static [AtomicU32]>,
    free: Vec<&'static AtomicU32>,
}

static WORDS: Mutex<Words> = Mutex::new(Words { pages: Vec::new(), free: Vec::new() });

struct Held(&'static AtomicU32);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.fetch_add(1, Release);
        WORDS.lock().free.push(self.0);
    }
}

/// Makes sure that a word is free. Needs a context entered.
pub(super) fn reserve() -> Result<()> {
    if !WORDS.lock().free.is_empty() {
        return Ok(());
    }
    let start = alloc_host(PAGE_WORDS * size_of::<u32>())?.cast::<AtomicU32>();
    // SAFETY: the page is that large, aligned, initialized and never freed.
    let page = unsafe { std::slice::from_raw_parts(start, PAGE_WORDS) };
    let mut words = WORDS.lock();
    words.pages.push(page);
    words.free.extend(page);
    Ok(())
}

/// # Safety
///
/// `stream` is live, and its context is entered.
pub(super) unsafe fn hold(stream: CUstream) -> Result<Hold> {
    let held = loop {
        if let Some(word) = WORDS.lock().free.pop() {
            break Held(word);
        }
        reserve()?;
    };
    let (address, value) = (held.0.as_ptr().addr() as u64, held.0.load(Relaxed).wrapping_add(1));
    // SAFETY: the word is mapped on every device. Flag 0 is "at least", compared cyclically.
    unsafe { cu!(cuStreamWaitValue32_v2(stream, address, value, 0)) }?;
    Ok(Box::new(held))
}

/// Lets every stream go, since the driver waits for them at exit.
pub(super) fn release_all() {
    for word in WORDS.lock().pages.iter().copied().flatten() {
        word.fetch_add(1, Release);
    }
}
