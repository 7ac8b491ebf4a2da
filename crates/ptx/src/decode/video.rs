//! The scalar video instructions, which work on bytes and halves of registers without overflow.

use super::formula::{Modifiers, compute};
use super::scope::Scopes;
use crate::code::{Flow, Op, Operand, Parts};
use crate::refusal::Result;
use crate::syntax::tree;
use crate::types::Type;

/// The part of a register that an operand such as `a.b2` selects.
#[derive(Clone, Copy)]
struct Field {
    ty: Type,
    shift: u32,
    is_negated: bool,
}

impl Field {
    fn get(self, bits: u64) -> i128 {
        self.ty.integer(bits >> self.shift)
    }

    /// Returns `bits` with `value` in this field.
    fn set(self, bits: u64, value: u64) -> u64 {
        bits & !(self.ty.truncate(u64::MAX) << self.shift) | self.ty.truncate(value) << self.shift
    }
}

/// Splits an operand into its field, and the operand for the whole register.
fn field<'a>(operand: &tree::Operand<'a>, ty: Type) -> Option<(Field, tree::Operand<'a>)> {
    let part =
        |bits, index| Field { ty: Type { bits, ..ty }, shift: bits * index, is_negated: false };
    Some(match *operand {
        tree::Operand::Negated(ref inner) => {
            let (field, whole) = field(inner, ty)?;
            (Field { is_negated: true, ..field }, whole)
        }
        tree::Operand::Component(name, selector) => match *selector.as_bytes() {
            [b'b', index @ b'0'..=b'3'] => {
                (part(8, (index - b'0').into()), tree::Operand::Name(name, 0))
            }
            [b'h', index @ b'0'..=b'1'] => {
                (part(16, (index - b'0').into()), tree::Operand::Name(name, 0))
            }
            _ => (part(32, 0), tree::Operand::Component(name, selector)),
        },
        tree::Operand::Name(name, offset) => (part(32, 0), tree::Operand::Name(name, offset)),
        tree::Operand::Number(number) => (part(32, 0), tree::Operand::Number(number)),
        _ => return None,
    })
}

type Binary = fn(i128, i128) -> i128;

/// Returns `None` for an instruction that the interpreter does not support.
pub(super) fn decode<'a>(
    opcode: &str,
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    let Some((op, operands)) = operation(opcode, modifiers, operands) else { return Ok(None) };
    let outputs = scopes.outputs(&operands[0])?;
    let inputs = operands[1..].iter().map(|operand| scopes.input(operand, Type::U32));
    let inputs = inputs.collect::<Result<Vec<Operand>>>()?;
    Ok((outputs.len() == 1).then_some(Parts { op, outputs, inputs }))
}

/// Returns the operation, and its operands without their selectors and signs.
fn operation<'a>(
    opcode: &str,
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
) -> Option<(Op, Vec<tree::Operand<'a>>)> {
    let mut ty = || modifiers.ty().filter(|ty| [Type::U32, Type::S32].contains(ty));
    let result = if opcode == "vset" { Type::U32 } else { ty()? };
    let types = [result, ty()?, ty()?, result];
    let fields = operands.iter().zip(types).map(|(operand, ty)| field(operand, ty));
    let (fields, wholes): (Vec<_>, Vec<_>) =
        fields.collect::<Option<_>>().filter(|_| operands.len() <= 4)?;
    let saturates = modifiers.has("sat");
    let compute = match fields[..] {
        [_, a, b, c] if opcode == "vmad" => compute(multiply_add(modifiers, saturates, [a, b, c])),
        [d, a, b, ref c @ ..] if fields.iter().all(|field| !field.is_negated) => {
            let first = primary(opcode, modifiers)?;
            let second = modifiers.parse(|name| match name {
                "add" => Some((|a, b| a + b) as Binary),
                "min" => Some(i128::min),
                "max" => Some(i128::max),
                _ => None,
            });
            // The last operand is either combined with the result, or supplies the rest of its register.
            if c.is_empty() != (second.is_none() && d.ty.bits == 32) {
                return None;
            }
            compute(move |[x, y, z]| {
                let value = first(a.get(x), b.get(y));
                let value = if saturates { d.ty.integer(d.ty.saturate(value)) } else { value };
                d.set(z, second.map_or(value, |second| second(value, result.integer(z))) as u64)
            })
        }
        _ => return None,
    };
    Some((Op::Compute(compute, Flow::Opaque), wholes))
}

fn primary(opcode: &str, modifiers: &mut Modifiers<'_>) -> Option<Binary> {
    const VARIANTS: [&str; 8] = ["wrap", "clamp", "eq", "ne", "lt", "le", "gt", "ge"];
    Some(match (opcode, modifiers.one_of(&VARIANTS)) {
        ("vadd", None) => |a, b| a + b,
        ("vsub", None) => |a, b| a - b,
        ("vabsdiff", None) => |a, b| (a - b).abs(),
        ("vmin", None) => i128::min,
        ("vmax", None) => i128::max,
        ("vshl", Some("wrap")) => |a, b| a << (b & 31),
        ("vshl", Some("clamp")) => |a, b| a << b.clamp(0, 32),
        ("vshr", Some("wrap")) => |a, b| a >> (b & 31),
        ("vshr", Some("clamp")) => |a, b| a >> b.clamp(0, 32),
        ("vset", Some("eq")) => |a, b| (a == b).into(),
        ("vset", Some("ne")) => |a, b| (a != b).into(),
        ("vset", Some("lt")) => |a, b| (a < b).into(),
        ("vset", Some("le")) => |a, b| (a <= b).into(),
        ("vset", Some("gt")) => |a, b| (a > b).into(),
        ("vset", Some("ge")) => |a, b| (a >= b).into(),
        _ => return None,
    })
}

fn multiply_add(
    modifiers: &mut Modifiers<'_>,
    saturates: bool,
    [a, b, c]: [Field; 3],
) -> impl Fn([u64; 3]) -> u64 + use<> {
    let plus_one = i128::from(modifiers.has("po"));
    let shift = modifiers.count("shr", &[7, 15]).unwrap_or(0);
    let negates_product = a.is_negated != b.is_negated;
    // PTX takes the signedness of the sum from the operands, and not from the result's type.
    let is_signed = a.ty.is_signed() || b.ty.is_signed() || negates_product || c.is_negated;
    let sum = if is_signed { Type::S32 } else { Type::U32 };
    let signed = |is_negated, value: i128| if is_negated { -value } else { value };
    move |[x, y, z]| {
        let product = signed(negates_product, a.get(x) * b.get(y));
        let total = (product + signed(c.is_negated, sum.integer(z)) + plus_one) >> shift;
        if saturates { sum.saturate(total) } else { total as u64 }
    }
}
