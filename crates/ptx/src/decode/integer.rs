//! Integer arithmetic. The instructions that compute array indices have specialized closures, for
//! speed.

use super::formula::{Formula, Modifiers, compute};
use crate::code::Flow;
use crate::types::Type;

pub(super) fn decode(opcode: &str, modifiers: &mut Modifiers<'_>, ty: Type) -> Option<Formula> {
    if let "min" | "max" = opcode {
        let is_max = opcode == "max";
        let floor = if modifiers.has("relu") { 0 } else { i128::MIN };
        let pick = move |[a, b]: [i128; 2]| if is_max { a.max(b) } else { a.min(b) }.max(floor);
        return Some(Formula::new([ty; 2], move |all| {
            ty.map(all, |it| pick(it.map(|it| ty.integer(it))) as u64)
        }));
    }
    if ty.is_pair {
        let add = move |all| ty.map(all, |[a, b]| a + b);
        return (opcode == "add").then(|| Formula::new([ty; 2], add));
    }
    let writes_carry = modifiers.has("cc");
    if writes_carry || matches!(opcode, "addc" | "subc" | "madc") {
        return with_carry(opcode, modifiers, ty, writes_carry);
    }
    let int = move |value| ty.integer(value);
    let is_wide = ty.bits == 64;
    let pointer = |flow| if is_wide { flow } else { Flow::Opaque };
    Some(match opcode {
        "add" | "sub" if modifiers.has("sat") => {
            let sign = if opcode == "add" { 1 } else { -1 };
            Formula::new([ty; 2], move |[a, b]| ty.saturate(int(a) + sign * int(b)))
        }
        "add" => Formula::new([ty; 2], |[a, b]| a.wrapping_add(b)).flow(pointer(Flow::Sum)),
        "sub" => Formula::new([ty; 2], |[a, b]| a.wrapping_sub(b)).flow(pointer(Flow::Difference)),
        "neg" => Formula::new([ty], |[a]| a.wrapping_neg()).flow(pointer(Flow::Negation)),
        "abs" => Formula::new([ty], move |[a]| int(a).unsigned_abs() as u64),
        "mul" | "mad" => product(opcode == "mad", modifiers, ty)?,
        "mul24" | "mad24" => {
            let shift = if modifiers.one_of(&["lo", "hi"])? == "hi" { 16 } else { 0 };
            let narrow = Type { bits: 24, ..ty };
            let product = move |a, b| ((narrow.integer(a) * narrow.integer(b)) >> shift) as u64;
            match opcode {
                "mul24" => Formula::new([ty; 2], move |[a, b]| product(a, b)),
                _ => Formula::new([ty; 3], move |[a, b, c]| product(a, b).wrapping_add(c)),
            }
        }
        // PTX leaves the result of a division by zero unspecified.
        "div" | "rem" => {
            let is_div = opcode == "div";
            Formula::new([ty; 2], move |[a, b]| {
                match (ty.extend(a), ty.extend(b), ty.is_signed()) {
                    (_, 0, _) => u64::MAX,
                    (a, b, true) if is_div => (a as i64).wrapping_div(b as i64) as u64,
                    (a, b, true) => (a as i64).wrapping_rem(b as i64) as u64,
                    (a, b, false) if is_div => a / b,
                    (a, b, false) => a % b,
                }
            })
        }
        "sad" => {
            Formula::new([ty; 3], move |[a, b, c]| c.wrapping_add(int(a).abs_diff(int(b)) as u64))
        }
        "dp4a" | "dp2a" => dot_product(opcode == "dp4a", modifiers, ty)?,
        "vabsdiff4" => differences(modifiers)?,
        _ => return None,
    })
}

/// The upper half of a product.
fn high(ty: Type, a: u64, b: u64) -> u64 {
    (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits) as u64
}

fn product(adds: bool, modifiers: &mut Modifiers<'_>, ty: Type) -> Option<Formula> {
    let low = |a: u64, b: u64| u64::from(a as u32) * u64::from(b as u32);
    let wide = move |a, b| ty.extend(a).wrapping_mul(ty.extend(b));
    let two = [ty; 2];
    let three = [ty; 3];
    Some(match (modifiers.one_of(&["lo", "hi", "wide"])?, adds) {
        ("wide", _) if ty.bits == 64 => return None,
        ("lo", false) if ty.bits <= 32 => Formula::new(two, move |[a, b]| low(a, b)),
        ("lo", true) if ty.bits <= 32 => {
            Formula::new(three, move |[a, b, c]| low(a, b).wrapping_add(c))
        }
        ("wide", false) if ty == Type::U32 => Formula::new(two, move |[a, b]| low(a, b)),
        ("hi", false) => Formula::new(two, move |[a, b]| high(ty, a, b)),
        ("hi", true) if modifiers.has("sat") => Formula::new(three, move |[a, b, c]| {
            ty.saturate(ty.integer(high(ty, a, b)) + ty.integer(c))
        }),
        ("hi", true) => Formula::new(three, move |[a, b, c]| high(ty, a, b).wrapping_add(c)),
        (_, false) => Formula::new(two, move |[a, b]| wide(a, b)),
        (_, true) => {
            Formula::new(three, move |[a, b, c]| wide(a, b).wrapping_add(c)).flow(Flow::From(2))
        }
    })
}

fn with_carry(
    opcode: &str,
    modifiers: &mut Modifiers<'_>,
    ty: Type,
    writes_carry: bool,
) -> Option<Formula> {
    let (operation, reads_carry) =
        opcode.strip_suffix('c').map_or((opcode, false), |it| (it, true));
    let (count, subtracts, is_high) = match operation {
        "add" => (2, false, false),
        "sub" => (2, true, false),
        "mad" => (3, false, modifiers.one_of(&["lo", "hi"])? == "hi"),
        _ => return None,
    };
    // A GPU subtracts by adding the complement, so its flag means "no borrow". The manual has a borrow
    // flag instead, which differs only if one chain mixes additions and subtractions.
    let total = move |all: [u64; 4]| {
        let [a, b] = match all {
            [a, b, ..] if count == 2 => [a, if subtracts { !b } else { b }],
            [a, b, c, _] => [if is_high { high(ty, a, b) } else { a.wrapping_mul(b) }, c],
        };
        let carry = if reads_carry { all[count] & 1 } else { subtracts.into() };
        i128::from(ty.truncate(a)) + i128::from(ty.truncate(b)) + i128::from(carry)
    };
    let mut formula = Formula::of(&[ty; 3][..count], compute(move |all| total(all) as u64));
    if writes_carry {
        formula.results.push(compute(move |all| u64::from(total(all) >> ty.bits != 0)));
    }
    Some(Formula { reads_carry, writes_carry, ..formula })
}

/// Extracts field `index` from a register of packed `bits`-bit integers. The field is signed if
/// `ty` is signed.
fn field(ty: Type, bits: u32, value: u64, index: u32) -> i128 {
    Type { bits, ..ty }.integer(value >> (bits * index))
}

fn dot_product(has_four: bool, modifiers: &mut Modifiers<'_>, left: Type) -> Option<Formula> {
    let right = modifiers.ty().filter(|right| right.is_integer())?;
    let (count, bits, first) = if has_four {
        (4, 8, 0)
    } else {
        (2, 16, if modifiers.one_of(&["lo", "hi"])? == "hi" { 2 } else { 0 })
    };
    Some(Formula::new([left, right, left], move |[a, b, c]| {
        let products = (0..count).map(|i| field(left, bits, a, i) * field(right, 8, b, first + i));
        c.wrapping_add(products.sum::<i128>() as u64)
    }))
}

fn differences(modifiers: &mut Modifiers<'_>) -> Option<Formula> {
    let left = modifiers.ty()?;
    let right = modifiers.ty()?;
    let adds = modifiers.has("add");
    Some(Formula::new([Type::U32; 3], move |[a, b, c]| {
        let each = (0..4).map(|i| field(left, 8, a, i).abs_diff(field(right, 8, b, i)) as u64);
        if adds {
            c.wrapping_add(each.sum())
        } else {
            each.rfold(0, |packed, byte| packed << 8 | byte & 0xff)
        }
    }))
}
