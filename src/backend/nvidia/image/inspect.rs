//! Reads facts from an image for which the driver has no query.
//!
//! NVIDIA does not document a cubin's records. This module reads them as NVRTC 12.0 and 13.0 write
//! them, and gives the conservative answer for an image that it cannot read.

use std::collections::HashSet;

use elf::ElfBytes;
use elf::endian::AnyEndian;

use super::ptx::Outline;
use crate::backend::Target;
use crate::backend::nvidia::driver::architecture;
use crate::error::Error;

type Cubin<'a> = ElfBytes<'a, AnyEndian>;

/// The driver's function that `printf` compiles to.
const VPRINTF: &str = "vprintf";
/// The hidden arguments through which a kernel of AMD's prints. The first also serves `assert`.
const AMD_BUFFERS: [&str; 2] = ["hidden_hostcall_buffer", "hidden_printf_buffer"];
/// The record of `.nv.info.KERNEL` that lists the symbols which the kernel needs from the driver.
const EXTERNS: u8 = 0x0f;
/// The record of `.nv.compat` that is 1 for architecture-specific code.
const SPECIFIC: u8 = 0x09;

/// Which of an image's kernels may call `printf`.
pub(crate) enum Printing {
    None,
    AllBut(HashSet<String>),
}

impl Printing {
    pub(crate) fn of(image: &[u8]) -> Self {
        let mentions = |text: &str| image.windows(text.len()).any(|it| it == text.as_bytes());
        if cfg!(feature = "hip") && AMD_BUFFERS.into_iter().any(mentions) {
            return Self::AllBut(HashSet::new());
        }
        if !mentions(VPRINTF) {
            return Self::None;
        }
        let silent = match Cubin::minimal_parse(image) {
            Ok(cubin) => silent_in_cubin(&cubin),
            Err(_) => str::from_utf8(image).ok().map(silent_in_ptx),
        };
        Self::AllBut(silent.unwrap_or_default())
    }

    pub(crate) fn includes(&self, kernel: &str) -> bool {
        matches!(self, Self::AllBut(silent) if !silent.contains(kernel))
    }
}

/// Returns the kernels that do not call `printf`, or `None` if the cubin does not show which.
fn silent_in_cubin(cubin: &Cubin<'_>) -> Option<HashSet<String>> {
    let (symbols, symbol_names) = cubin.symbol_table().ok()??;
    let is_vprintf = |index: &[u8]| {
        let symbol = symbols.get(bytemuck::pod_read_unaligned::<u32>(index) as usize);
        symbol.and_then(|symbol| symbol_names.get(symbol.st_name as usize)).ok() == Some(VPRINTF)
    };
    let (sections, names) = cubin.section_headers_with_strtab().ok()?;
    let mut silent = HashSet::new();
    let mut has_caller = false;
    for section in sections? {
        let name = names?.get(section.sh_name as usize).ok()?;
        let Some(kernel) = name.strip_prefix(".nv.info.") else { continue };
        let (data, _) = cubin.section_data(&section).ok()?;
        let externs = records(data).filter(|&(id, _)| id == EXTERNS);
        if externs.flat_map(|(_, indices)| indices.chunks_exact(4)).any(is_vprintf) {
            has_caller = true;
        } else {
            _ = silent.insert(kernel.to_owned());
        }
    }
    // The image mentions `vprintf`, so if no kernel seems to call it, the format of the records may
    // have changed.
    has_caller.then_some(silent)
}

/// The id and the value of each record of a section.
fn records(mut data: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    /// In a record of this form, the last two bytes of the header are the length of the value. In
    /// the other forms, those two bytes are the value itself.
    const SIZED: u8 = 4;
    std::iter::from_fn(move || {
        let ([form, id, inline @ ..], rest) = data.split_first_chunk::<4>()?;
        let len = if *form == SIZED { u16::from_le_bytes(*inline) } else { 0 };
        let (value, rest) = rest.split_at_checked(len.into())?;
        data = rest;
        Some((*id, if *form == SIZED { value } else { inline }))
    })
}

/// Returns the kernels that call no function at all, and so cannot call `printf`.
fn silent_in_ptx(ptx: &str) -> HashSet<String> {
    let kernels = Outline::scan(ptx).kernels.into_iter();
    kernels.filter(|(_, kernel)| !kernel.calls_functions).map(|(name, _)| name.to_owned()).collect()
}

/// Returns an error that explains why `gpu` cannot run `image`, if the image is specific to another
/// architecture or family, as code for `sm_90a` is.
pub(crate) fn foreign_architecture(image: &[u8], gpu: Target) -> Option<Error> {
    let (number, suffix) = match Cubin::minimal_parse(image) {
        Ok(cubin) => (specific_cubin(&cubin)?, 'a'),
        Err(_) => specific_ptx(str::from_utf8(image).ok()?)?,
    };
    let major = number / 10;
    let minor = number % 10;
    let here = architecture(gpu);
    let (fits, others) = match suffix {
        'f' => (here / 10 == major && here >= number, " and the later ones of its family"),
        _ => (here == number, ""),
    };
    (!fits).then(|| {
        Error::unsupported(format!(
            "code for sm_{number}{suffix}, which runs only on compute capability \
             {major}.{minor}{others}; this GPU is {gpu}"
        ))
    })
}

/// Returns the cubin's architecture number, if the cubin is architecture-specific.
fn specific_cubin(cubin: &Cubin<'_>) -> Option<u32> {
    let flags = cubin.ehdr.e_flags;
    if cubin.ehdr.abiversion < 8 {
        return (flags & 0x800 != 0).then_some(flags & 0xff);
    }
    let (data, _) = cubin.section_data(&cubin.section_header_by_name(".nv.compat").ok()??).ok()?;
    records(data).any(|record| matches!(record, (SPECIFIC, [1, ..]))).then_some(flags >> 8 & 0xff)
}

/// Returns the number and the suffix of the PTX target, if the suffix is `a` or `f`.
fn specific_ptx(ptx: &str) -> Option<(u32, char)> {
    let target = Outline::scan(ptx).target?.strip_prefix("sm_")?;
    let number = target.strip_suffix(['a', 'f'])?.parse().ok()?;
    Some((number, target.chars().next_back()?))
}
