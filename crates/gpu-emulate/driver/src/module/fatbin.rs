//! Fat binaries, which hold PTX and cubins for several architectures.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::io::Read;

use super::image::{self, Failure, HOW_TO_GET_PTX, Image, fail, number};
use crate::code::{INVALID_IMAGE, NO_BINARY_FOR_GPU};
use crate::machine::Machine;

pub const MAGIC: &[u8] = &0xBA55_ED50u32.to_le_bytes();
/// This starts the structure by which `nvcc` points to a fat binary that it has embedded.
pub const WRAPPER_MAGIC: &[u8] = &0x4662_43B1u32.to_le_bytes();
pub const HEADER: usize = 16;

const PTX: usize = 1;
const CUBIN: usize = 2;
const LZ4: usize = 0x2000;
const ZSTD: usize = 0x8000;
/// No entry is unpacked to more than this, since its header may be damaged.
const MOST_UNPACKED: usize = 1 << 30;

struct Entry<'a> {
    kind: usize,
    architecture: usize,
    header: &'a [u8],
    payload: &'a [u8],
}

impl Entry<'_> {
    fn unpack(&self) -> Option<Cow<'_, [u8]>> {
        let flags = number(self.header, 40, 8)?;
        if flags & (LZ4 | ZSTD) == 0 {
            return Some(self.payload.into());
        }
        let packed = self.payload.get(..number(self.header, 16, 4)?)?;
        let mut bytes = vec![0; number(self.header, 56, 8).filter(|&len| len <= MOST_UNPACKED)?];
        if flags & LZ4 != 0 {
            lz4_flex::block::decompress_into(packed, &mut bytes).ok()?;
        } else {
            ruzstd::decoding::StreamingDecoder::new(packed).ok()?.read_exact(&mut bytes).ok()?;
        }
        Some(bytes.into())
    }
}

pub fn len(header: &[u8]) -> Option<usize> {
    number(header, 6, 2)?.checked_add(number(header, 8, 8)?)
}

fn entries(bytes: &[u8]) -> Option<Vec<Entry<'_>>> {
    let mut rest = bytes.get(number(bytes, 6, 2)?..len(bytes)?)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let (header, payload);
        (header, rest) = rest.split_at_checked(number(rest, 4, 4)?)?;
        (payload, rest) = rest.split_at_checked(number(header, 8, 8)?)?;
        let (kind, architecture) = (number(header, 0, 2)?, number(header, 28, 4)?);
        entries.push(Entry { kind, architecture, header, payload });
    }
    Some(entries)
}

/// Reads the newest PTX that fits the device. A cubin is the last resort, since it cannot run.
pub fn read(bytes: &[u8], machine: Machine) -> Result<Image, Failure> {
    let damaged = || fail(INVALID_IMAGE, "the fat binary is damaged");
    let Some(mut entries) = entries(bytes) else { return damaged() };
    entries.retain(|entry| matches!(entry.kind, PTX | CUBIN));
    entries.sort_by_key(|entry| (entry.kind, Reverse(entry.architecture)));
    let mut first_failure = None;
    for entry in entries {
        let Some(bytes) = entry.unpack().filter(|it| !it.starts_with(MAGIC)) else {
            return damaged();
        };
        match image::read(&bytes, machine) {
            Ok(image) => return Ok(image),
            Err(failure) => first_failure = first_failure.or(Some(failure.why)),
        }
    }
    let why = first_failure.unwrap_or_else(|| format!("it has no PTX. {HOW_TO_GET_PTX}"));
    fail(NO_BINARY_FOR_GPU, format!("nothing in the fat binary fits: {why}"))
}
