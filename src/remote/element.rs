//! The codes of element types on the wire.

use crate::backend::ElementType::{self, *};

const BY_CODE: [ElementType; 13] =
    [Bool, I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64];

/// A structure's code is this plus its size in bytes.
const STRUCTURES: u32 = 1 << 24;

pub(crate) fn code(element: ElementType) -> u32 {
    match element {
        Structure { size } => STRUCTURES + size,
        _ => {
            BY_CODE.iter().position(|&known| known == element).map_or(u32::MAX, |code| code as u32)
        }
    }
}

pub(crate) fn from_code(code: u32) -> Result<ElementType, String> {
    if let Some(size @ 1..=0x1_0000) = code.checked_sub(STRUCTURES) {
        return Ok(Structure { size });
    }
    let unknown = || format!("there is no element type {code}");
    BY_CODE.get(code as usize).copied().ok_or_else(unknown)
}
