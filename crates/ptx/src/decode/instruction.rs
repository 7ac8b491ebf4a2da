//! Decoding one instruction.

use super::formula::{Formula, Modifiers, compute};
use super::scope::Scopes;
use super::{
    arithmetic, arrays, bits, compare, control, convert, copies, integer, mbarrier, memory, tensor,
    video,
};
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
        "ld" | "ldu" | "st" | "atom" | "red" | "fence" | "membar" | "prefetch" | "prefetchu" => {
            memory::decode(opcode, modifiers, operands, scopes)
        }
        "createpolicy" => memory::policy(modifiers, operands, scopes),
        "cp" => copies::decode(modifiers, operands, scopes),
        "mbarrier" => mbarrier::decode(modifiers, operands, scopes),
        "mma" | "wmma" | "ldmatrix" | "stmatrix" | "movmatrix" => {
            tensor::decode(opcode, modifiers, operands, scopes)
        }
        "vadd" | "vsub" | "vabsdiff" | "vmin" | "vmax" | "vshl" | "vshr" | "vmad" | "vset" => {
            video::decode(opcode, modifiers, operands, scopes)
        }
        _ => match formula(opcode, &mut Modifiers(modifiers.0.clone())) {
            Some(formula) => {
                modifiers.0.clear();
                bind(formula, operands, scopes).map(Some)
            }
            None => control::decode(opcode, modifiers, operands, scopes),
        },
    };
    match parts {
        Ok(Some(mut parts)) if modifiers.0.is_empty() => {
            // The offset carries the array's origin, which the sum then inherits.
            if let Some(offset) = arrays::offset_taken_by(text)
                && let Some(&origin) = scopes.depot.get(&offset)
            {
                parts.inputs[1] = Operand::Constant(offset, origin);
            }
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
        "cvt" if modifiers.has("pack") => convert::pack(modifiers),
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
    let [to, from] = operands else {
        return Err(scopes.malformed("the instruction takes 2 operands"));
    };
    let parts = match (scopes.width(to), scopes.width(from)) {
        (Some(count @ (2 | 4)), Some(same)) if same == count && modifiers.vector() == count => {
            let each = (0..count).map(|at| compute(move |all: [u64; 4]| all[at]));
            let op = Op::ComputeEach(each.collect(), Flow::Opaque);
            return Ok(Some(Parts {
                op,
                outputs: scopes.outputs(to)?,
                inputs: scopes.inputs(from, ty)?,
            }));
        }
        (_, Some(count)) if fits(count) => {
            let part = part(count);
            let pack = compute(move |all: [u64; 4]| {
                (0..count).map(|at| part.truncate(all[at]) << (at as u32 * part.bits)).sum()
            });
            let outputs = scopes.outputs(to)?;
            let inputs = scopes.inputs(from, part)?;
            Parts { op: Op::Compute(pack, flow(part.bits)), outputs, inputs }
        }
        (Some(count), _) if fits(count) => {
            let bits = part(count).bits;
            let each = (0..count as u32).map(|at| compute(move |[packed]| packed >> (at * bits)));
            let outputs = scopes.outputs(to)?;
            let inputs = vec![scopes.input(from, ty)?];
            return Ok(Some(Parts {
                op: Op::ComputeEach(each.collect(), flow(bits)),
                outputs,
                inputs,
            }));
        }
        _ => Parts {
            op: Op::Move,
            outputs: scopes.outputs(to)?,
            inputs: vec![scopes.input(from, ty)?],
        },
    };
    Ok(Some(parts).filter(|parts| parts.outputs.len() == 1))
}
