//! On Windows, NVRTC reads the paths in options and in `#include` lines in the system's code page.

use std::ffi::CString;

use crate::error::{Error, Result};

/// Encodes an option that names an include folder.
pub(super) fn encode(option: &str) -> Result<CString> {
    let bytes = if option.is_ascii() { Some(option.into()) } else { in_code_page(option) };
    bytes.and_then(|bytes| CString::new(bytes).ok()).ok_or_else(|| {
        let reason = format!("NVRTC cannot open the path of {option:?}, which has a character that the system's code page lacks");
        Error::invalid("include folder", reason)
    })
}

/// Encodes the `#include` lines of `text`. A line that the code page cannot express stays as it is, since the
/// preprocessor may skip it.
pub(super) fn encode_includes(text: &str) -> Vec<u8> {
    let encode_line = |line: &str| {
        let directive = line.trim_start().strip_prefix('#').unwrap_or_default().trim_start();
        let needs_encoding = directive.starts_with("include") && !line.is_ascii();
        needs_encoding.then(|| in_code_page(line)).flatten().unwrap_or_else(|| line.into())
    };
    text.split_inclusive('\n').flat_map(encode_line).collect()
}

#[cfg(not(windows))]
fn in_code_page(text: &str) -> Option<Vec<u8>> {
    Some(text.into())
}

#[cfg(windows)]
fn in_code_page(text: &str) -> Option<Vec<u8>> {
    #[link(name = "kernel32")]
    unsafe extern "system" {
        safe fn GetACP() -> u32;
        fn WideCharToMultiByte(
            page: u32,
            flags: u32,
            from: *const u16,
            count: i32,
            to: *mut u8,
            room: i32,
            substitute: *const u8,
            has_substituted: *mut i32,
        ) -> i32;
    }
    const UTF_8: u32 = 65_001;
    const NO_BEST_FIT_CHARS: u32 = 0x400;

    let page = GetACP();
    if page == UTF_8 {
        return Some(text.into());
    }
    let wide = Vec::from_iter(text.encode_utf16());
    // No code page needs more than two bytes for a character.
    let (mut bytes, mut has_substituted) = (vec![0; 2 * wide.len()], 0);
    let (count, room) = (wide.len().try_into().ok()?, bytes.len().try_into().ok()?);
    // SAFETY: the lengths are those of the vectors, and the last pointer is to a local.
    let len = unsafe {
        WideCharToMultiByte(
            page,
            NO_BEST_FIT_CHARS,
            wide.as_ptr(),
            count,
            bytes.as_mut_ptr(),
            room,
            std::ptr::null(),
            &mut has_substituted,
        )
    };
    bytes.truncate(len as usize);
    (len > 0 && has_substituted == 0).then_some(bytes)
}
