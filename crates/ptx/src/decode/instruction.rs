//! Decoding one instruction.

use super::formula::{Formula, Modifiers, compute};
use super::scope::Scopes;
use super::{arithmetic, bits, compare, control, convert, integer, memory};
use crate::code::{Flow, Instruction, Op, Operand, Parts};
use crate::refusal::{Refusal, Result, quote};
use crate::syntax::tree;
use crate::types::{Type, TypeClass};

pub(super) fn decode<'a>(
    text: &tree::Instruction<'a>,
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Instruction> {
    scopes.line = text.line;
    let opcode = text.opcode;
    let operands = &text.operands[..];
    let modifiers = &mut Modifiers(text.modifiers.clone());
    let parts = match opcode {
        "mov" => mov(modifiers, operands, scopes),
        "ld" | "ldu" | "st" | "atom" | "red" | "cp" | "fence" | "membar" | "prefetch"
        | "prefetchu" => memory::decode(opcode, modifiers, operands, scopes),
        _ => match formula(opcode, &mut Modifiers(modifiers.0.clone())) {
            Some(formula) => {
                modifiers.0.clear();
                bind(formula, operands, scopes).map(Some)
            }
            None => control::decode(opcode, modifiers, operands, scopes),
        },
    };
    match parts {
        Ok(Some(parts)) if modifiers.0.is_empty() => {
            let guard =
                text.guard.as_ref().map(|it| scopes.input(it, Type::PREDICATE)).transpose()?;
            Ok(Instruction { guard, ..parts.into() })
        }
        // An error in the operands is reported only if no modifier is left over. Otherwise the
        // operands may be valid for an instruction that the interpreter does not support.
        Err(refusal) if modifiers.0.is_empty() => Err(refusal),
        _ => {
            let name = [&[opcode], &text.modifiers[..]].concat().join(".");
            Err(Refusal::unsupported(text.line, format!("the instruction {}", quote(&name))))
        }
    }
}

fn formula(opcode: &str, modifiers: &mut Modifiers<'_>) -> Option<Formula> {
    let formula = match opcode {
        "cvt" => convert::cvt(modifiers),
        "cvta" => convert::cvta(modifiers),
        "isspacep" => convert::isspacep(modifiers),
        _ => match modifiers.ty()? {
            ty if matches!(opcode, "setp" | "set" | "selp" | "slct") => {
                compare::decode(opcode, modifiers, ty)
            }
            ty if ty.format().is_some() => arithmetic::decode(opcode, modifiers, ty),
            ty => bits::decode(opcode, modifiers, ty)
                .or_else(|| integer::decode(opcode, modifiers, ty)),
        },
    };
    formula.filter(|_| modifiers.0.is_empty())
}

/// Binds a formula to an instruction's output registers and input operands.
fn bind<'a>(
    formula: Formula,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Parts> {
    let Formula { operands: types, mut results, flow, reads_carry, writes_carry } = formula;
    let Some((to, from)) = operands.split_first().filter(|(_, from)| from.len() == types.len())
    else {
        return Err(scopes.malformed(format!("the instruction takes {} operands", types.len() + 1)));
    };
    let inputs = from.iter().zip(types).map(|(operand, ty)| scopes.input(operand, ty));
    let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
    let mut outputs = scopes.outputs(to)?;
    inputs.extend(reads_carry.then_some(Operand::Register(scopes.carry)));
    outputs.extend(writes_carry.then_some(scopes.carry));
    if !(1..=results.len()).contains(&outputs.len()) {
        return Err(scopes.malformed("the instruction has the wrong number of results"));
    }
    results.truncate(outputs.len());
    let op = match results.len() {
        1 => Op::Compute(results.remove(0), flow),
        _ => Op::ComputeEach(results.into(), Flow::Opaque),
    };
    Ok(Parts { op, outputs, inputs })
}

/// Copies a value, or packs or unpacks a vector.
fn mov<'a>(
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    let Some(ty) = modifiers.ty() else { return Ok(None) };
    let part = |count: usize| Type::new(TypeClass::Bits, ty.bits / count as u32);
    let fits = |count: usize| matches!(count, 1 | 2 | 4) && ty.bits as usize >= 8 * count;
    // A pointer goes through a warp shuffle as two 32-bit halves. The low half carries the
    // pointer's origin.
    let flow = |bits| if (ty.bits, bits) == (64, 32) { Flow::From(0) } else { Flow::Opaque };
    let parts = match operands {
        [to, from @ tree::Operand::Vector(parts)] if fits(parts.len()) => {
            let count = parts.len();
            let part = part(parts.len());
            let pack = compute(move |all: [u64; 4]| {
                (0..count).map(|at| part.truncate(all[at]) << (at as u32 * part.bits)).sum()
            });
            let outputs = scopes.outputs(to)?;
            let inputs = scopes.inputs(from, part)?;
            Parts { op: Op::Compute(pack, flow(part.bits)), outputs, inputs }
        }
        [to @ tree::Operand::Vector(parts), from] if fits(parts.len()) => {
            let bits = part(parts.len()).bits;
            let each =
                (0..parts.len() as u32).map(|at| compute(move |[packed]| packed >> (at * bits)));
            let outputs = scopes.outputs(to)?;
            let inputs = vec![scopes.input(from, ty)?];
            return Ok(Some(Parts {
                op: Op::ComputeEach(each.collect(), flow(bits)),
                outputs,
                inputs,
            }));
        }
        [to, from] => Parts {
            op: Op::Move,
            outputs: scopes.outputs(to)?,
            inputs: vec![scopes.input(from, ty)?],
        },
        _ => return Err(scopes.malformed("the instruction takes 2 operands")),
    };
    Ok(Some(parts).filter(|parts| parts.outputs.len() == 1))
}
