//! Logic, shifts and bit fields.

use super::formula::{Formula, Modifiers};
use crate::code::Flow;
use crate::types::Type;

const U32: Type = Type::U32;

pub(super) fn decode(opcode: &str, modifiers: &mut Modifiers<'_>, ty: Type) -> Option<Formula> {
    let bits = ty.bits;
    Some(match opcode {
        _ if ty.is_pair => return None,
        "and" => Formula::new([ty; 2], |[a, b]| a & b).flow(Flow::And),
        "or" if ty == Type::PREDICATE => Formula::new([ty; 2], |[a, b]| a | b).flow(Flow::Either),
        "or" => Formula::new([ty; 2], |[a, b]| a | b).flow(Flow::Or),
        "xor" => Formula::new([ty; 2], |[a, b]| a ^ b),
        "not" if ty == Type::PREDICATE => Formula::new([ty], |[a]| !a & 1),
        // Compilers write `b - a - 1` as `b + !a`.
        "not" => Formula::new([ty], |[a]| !a).flow(Flow::Negation),
        "cnot" => Formula::new([ty], move |[a]| u64::from(ty.truncate(a) == 0)),
        "lop3" => Formula::new([ty; 4], |[a, b, c, table]| {
            let literal = |value: u64, is_set: u64| if is_set != 0 { value } else { !value };
            let rows = (0..8).filter(|row| table >> row & 1 != 0);
            rows.fold(0, |sum, row| {
                sum | literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1)
            })
        }),
        "shl" => Formula::new([ty, U32], |[a, by]| a.unbounded_shl(by as u32)),
        "shr" if ty.is_signed() => Formula::new([ty, U32], move |[a, by]| {
            (ty.extend(a) as i64).unbounded_shr(by as u32) as u64
        }),
        "shr" => Formula::new([ty, U32], move |[a, by]| ty.truncate(a).unbounded_shr(by as u32)),
        "shf" => {
            let is_left = modifiers.one_of(&["l", "r"])? == "l";
            let amount = amount(modifiers)?;
            Formula::new([ty, ty, U32], move |[low, high, by]| {
                if is_left {
                    join(low, high) << amount(by) >> 32
                } else {
                    join(low, high) >> amount(by)
                }
            })
        }
        "popc" => Formula::new([ty], move |[a]| ty.truncate(a).count_ones().into()),
        "clz" => {
            Formula::new([ty], move |[a]| (ty.truncate(a).leading_zeros() - (64 - bits)).into())
        }
        "brev" => Formula::new([ty], move |[a]| a.reverse_bits() >> (64 - bits)),
        "bfind" => {
            let gives_shift = modifiers.has("shiftamt");
            Formula::new([ty], move |[a]| {
                let magnitude = if ty.integer(a) < 0 { !ty.extend(a) } else { ty.extend(a) };
                let position = |top| if gives_shift { bits - 1 - top } else { top };
                magnitude.checked_ilog2().map_or(u32::MAX, position).into()
            })
        }
        "bfe" => Formula::new([ty, U32, U32], move |[a, start, len]| {
            let moved = (ty.integer(a) >> (start & 0xff).min(127)) as u64;
            let len = (len as u32 & 0xff).min(64);
            if len == 0 { 0 } else { Type { bits: len, ..ty }.extend(moved) }
        }),
        "bfi" => Formula::new([ty, ty, U32, U32], |[field, into, start, len]| {
            let start = start as u32 & 0xff;
            let mask = ones(len as u32 & 0xff).unbounded_shl(start);
            into & !mask | field.unbounded_shl(start) & mask
        }),
        "bmsk" => {
            let amount = amount(modifiers)?;
            Formula::new([ty; 2], move |[start, len]| ones(amount(len)) << amount(start))
        }
        "szext" => {
            let amount = amount(modifiers)?;
            Formula::new([ty, U32], move |[a, len]| match amount(len) {
                0 => 0,
                bits => Type { bits, ..ty }.extend(a),
            })
        }
        "fns" => Formula::new([ty, U32, Type::S32], |[mask, base, offset]| {
            nth_set_bit(mask as u32, base as u32 % 32, offset as i32).unwrap_or(u32::MAX).into()
        }),
        "prmt" => permute(modifiers, ty),
        _ => return None,
    })
}

fn join(low: u64, high: u64) -> u64 {
    high << 32 | U32.truncate(low)
}

fn ones(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

/// Returns a function that wraps or clamps an operand to a bit count of at most 32, as the modifier
/// specifies.
fn amount(modifiers: &mut Modifiers<'_>) -> Option<impl Fn(u64) -> u32 + use<>> {
    let wraps = modifiers.one_of(&["wrap", "clamp"])? == "wrap";
    Some(move |value| if wraps { value as u32 % 32 } else { (value as u32).min(32) })
}

fn nth_set_bit(mask: u32, base: u32, offset: i32) -> Option<u32> {
    let is_set = |bit: &u32| mask >> bit & 1 != 0;
    let skipped = offset.unsigned_abs() as usize;
    match offset {
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(skipped - 1),
        _ => (0..=base).rev().filter(is_set).nth(skipped - 1),
    }
}

fn permute(modifiers: &mut Modifiers<'_>, ty: Type) -> Formula {
    // Each mode has four fixed selectors, and the low two bits of `c` choose one.
    let selectors = modifiers.parse(|mode| match mode {
        "f4e" => Some([0x3210, 0x4321, 0x5432, 0x6543]),
        "b4e" => Some([0x5670, 0x6701, 0x7012, 0x0123]),
        "rc8" => Some([0x0000, 0x1111, 0x2222, 0x3333]),
        "ecl" => Some([0x3210, 0x3211, 0x3222, 0x3333]),
        "ecr" => Some([0x0000, 0x1110, 0x2210, 0x3210]),
        "rc16" => Some([0x1010, 0x3232, 0x1010, 0x3232]),
        _ => None,
    });
    Formula::new([ty; 3], move |[a, b, c]| {
        let bytes = join(a, b).to_le_bytes();
        let selector = selectors.map_or(c, |it| it[c as usize % 4]);
        let byte = |index: usize| {
            let nibble = selector as usize >> (4 * index);
            let byte = bytes[nibble % 8];
            if nibble & 8 != 0 { (byte as i8 >> 7) as u8 } else { byte }
        };
        u32::from_le_bytes(std::array::from_fn(byte)).into()
    })
}
