//! The codes of element types on the wire.

use crate::backend::ElementType::{self, *};

const BY_CODE: [ElementType; 13] =
    [Bool, I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64];

/// A structure's code is its alignment shifted left by this many bits, plus its size in bytes.
const ALIGN_SHIFT: u32 = 24;

pub(crate) fn code(element: ElementType) -> u32 {
    match element {
        Structure { size, align } => (u32::from(align) << ALIGN_SHIFT) + size,
        _ => {
            BY_CODE.iter().position(|&known| known == element).map_or(u32::MAX, |code| code as u32)
        }
    }
}

pub(crate) fn from_code(code: u32) -> Result<ElementType, String> {
    let align = (code >> ALIGN_SHIFT) as u8;
    let size = code % (1 << ALIGN_SHIFT);
    if matches!((align, size), (1 | 2 | 4 | 8 | 16, 1..=0x1_0000))
        && size.is_multiple_of(align.into())
    {
        return Ok(Structure { size, align });
    }
    let unknown = || format!("there is no element type {code}");
    BY_CODE.get(code as usize).copied().ok_or_else(unknown)
}
