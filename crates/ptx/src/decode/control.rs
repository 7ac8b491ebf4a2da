//! Branches, calls, barriers and warp-level operations.

use super::formula::Modifiers;
use super::globals::Symbol;
use super::scope::{Binding, Scopes};
use crate::code::{
    Barrier, BarrierKind, Collective, Control, Op, Operand, Parts, Reduction, Shuffle, Slot,
    function_address,
};
use crate::refusal::Result;
use crate::syntax::tree;
use crate::types::Type;

/// Returns `None` for an instruction that the interpreter does not support.
pub(super) fn decode<'a>(
    opcode: &str,
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    let control = |control| Parts::bare(Op::Control(control));
    if let "bra" | "brx" | "call" | "ret" = opcode {
        // `.uni` only promises that the lanes do not diverge, so it is accepted and ignored.
        modifiers.has("uni");
    }
    Ok(Some(match (opcode, operands) {
        ("bra", [tree::Operand::Name(label, 0)]) => control(Control::Branch(scopes.label(label)?)),
        ("brx", [index, tree::Operand::Name(list, 0)]) if modifiers.has("idx") => {
            let inputs = vec![scopes.input(index, Type::U32)?];
            Parts { inputs, ..control(Control::Table(scopes.take_targets(list)?)) }
        }
        ("call", _) => call(operands, scopes)?,
        ("ret", []) => control(Control::Return),
        ("exit", []) => control(Control::Exit),
        ("trap" | "brkpt", []) => control(Control::Trap),
        ("nanosleep", [_]) if modifiers.has("u32") => Parts::bare(Op::Sleep),
        // A launch never starts before the previous launch has ended, so there is nothing to do.
        ("griddepcontrol", []) if modifiers.one_of(&["wait", "launch_dependents"]).is_some() => {
            Parts::bare(Op::Nothing)
        }
        ("activemask", [to @ tree::Operand::Name(..)]) if modifiers.has("b32") => {
            Parts { outputs: scopes.outputs(to)?, ..Parts::bare(Op::ActiveMask) }
        }
        ("bar" | "barrier", _) if !modifiers.0.contains(&"warp") => {
            return barrier(opcode == "bar", modifiers, operands, scopes);
        }
        ("bra" | "ret" | "exit" | "trap", _) => {
            return Err(scopes.malformed("the instruction has the wrong operands"));
        }
        _ => return collective(opcode, modifiers, operands, scopes),
    }))
}

/// Decodes `call (results), function, (arguments), prototype;`. Only `function` is required.
fn call<'a>(operands: &[tree::Operand<'a>], scopes: &mut Scopes<'a, '_, '_>) -> Result<Parts> {
    let (results, operands) = match operands {
        [tree::Operand::List(results), rest @ ..] => (&results[..], rest),
        _ => (&[][..], operands),
    };
    let (name, arguments) = match operands {
        [tree::Operand::Name(name, 0), tree::Operand::List(arguments), ..] => {
            (name, &arguments[..])
        }
        [tree::Operand::Name(name, 0), ..] => (name, &[][..]),
        _ => return Err(scopes.malformed("a call must name a function")),
    };
    let target = match scopes.find(name) {
        Some(Binding::Symbol(Symbol::Function(index))) => {
            scopes.needs.functions.push(index);
            Operand::number(function_address(index))
        }
        _ => {
            scopes.needs.calls_pointers = true;
            Operand::Register(scopes.register(name)?)
        }
    };
    let mut slots = |operands: &[tree::Operand<'a>], is_read: bool| {
        let slot = |operand: &tree::Operand<'a>| match *operand {
            tree::Operand::Name(name, 0) => scopes.slot(name),
            tree::Operand::Number(number) if is_read => Ok(Slot::Constant(number.bits(Type::U64))),
            _ => Err(scopes.malformed("a call takes parameters, registers and numbers")),
        };
        operands.iter().map(slot).collect::<Result<_>>()
    };
    let control =
        Control::Call { arguments: slots(arguments, true)?, results: slots(results, false)? };
    Ok(Parts { inputs: vec![target], ..Parts::bare(Op::Control(control)) })
}

fn barrier<'a>(
    is_aligned: bool,
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    modifiers.has("cta");
    let is_aligned = modifiers.has("aligned") || is_aligned;
    let kind = match (modifiers.one_of(&["sync", "arrive", "red"]), modifiers.ty()) {
        (Some("sync"), None) => BarrierKind::Sync,
        (Some("arrive"), None) => BarrierKind::Arrive,
        (Some("red"), Some(_)) if modifiers.has("popc") => BarrierKind::Count,
        (Some("red"), Some(_)) if modifiers.has("and") => BarrierKind::All,
        (Some("red"), Some(_)) if modifiers.has("or") => BarrierKind::Any,
        _ => return Ok(None),
    };
    let (outputs, numbers, predicate) = match (kind, operands) {
        (BarrierKind::Sync | BarrierKind::Arrive, _) => (Vec::new(), operands, Operand::number(0)),
        (_, [to, numbers @ .., predicate]) => {
            (scopes.outputs(to)?, numbers, scopes.input(predicate, Type::PREDICATE)?)
        }
        _ => return Err(scopes.malformed("the barrier lacks operands")),
    };
    let (number, threads) = match numbers {
        [number] => (number, Operand::number(0)),
        [number, threads] => (number, scopes.input(threads, Type::U32)?),
        _ => return Err(scopes.malformed("a barrier takes a number, and may take a count")),
    };
    let inputs = vec![scopes.input(number, Type::U32)?, threads, predicate];
    Ok(Some(Parts {
        op: Op::Control(Control::Barrier(Barrier { kind, is_aligned })),
        outputs,
        inputs,
    }))
}

fn collective<'a>(
    opcode: &str,
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    let Some((collective, count)) = parse_collective(opcode, modifiers) else { return Ok(None) };
    let (outputs, operands) = match operands {
        [to, rest @ ..] if collective != Collective::Sync => (scopes.outputs(to)?, rest),
        _ => (Vec::new(), operands),
    };
    if operands.len() != count + 1 || outputs.len() > 2 {
        return Err(scopes.malformed("the instruction has the wrong number of operands"));
    }
    let inputs = operands.iter().map(|operand| scopes.input(operand, Type::U32));
    let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
    // The mask is the last operand in PTX, but the first input of a decoded instruction.
    inputs.rotate_right(1);
    Ok(Some(Parts { op: Op::Control(Control::Collective(collective)), outputs, inputs }))
}

/// Returns the operation, and the number of its input operands besides the mask.
fn parse_collective(opcode: &str, modifiers: &mut Modifiers<'_>) -> Option<(Collective, usize)> {
    modifiers.one_of(&["sync"])?;
    let ty = modifiers.ty();
    let integer = ty.filter(|ty| ty.is_integer());
    modifiers
        .parse(|mode| {
            let reduce = |reduction| Some((Collective::Reduce(reduction, integer?), 1));
            match (opcode, mode) {
                ("bar", "warp") => Some((Collective::Sync, 0)),
                ("shfl", "up") => Some((Collective::Shuffle(Shuffle::Up), 3)),
                ("shfl", "down") => Some((Collective::Shuffle(Shuffle::Down), 3)),
                ("shfl", "bfly") => Some((Collective::Shuffle(Shuffle::Butterfly), 3)),
                ("shfl", "idx") => Some((Collective::Shuffle(Shuffle::Index), 3)),
                ("vote", "all") => Some((Collective::All, 1)),
                ("vote", "any") => Some((Collective::Any, 1)),
                ("vote", "uni") => Some((Collective::Uniform, 1)),
                ("vote", "ballot") => Some((Collective::Ballot, 1)),
                ("match", "any") => Some((Collective::MatchAny(integer?), 1)),
                ("match", "all") => Some((Collective::MatchAll(integer?), 1)),
                ("redux", "add") => reduce(Reduction::Add),
                ("redux", "min") => reduce(Reduction::Min),
                ("redux", "max") => reduce(Reduction::Max),
                ("redux", "and") => reduce(Reduction::And),
                ("redux", "or") => reduce(Reduction::Or),
                ("redux", "xor") => reduce(Reduction::Xor),
                _ => None,
            }
        })
        .or((opcode == "elect").then_some((Collective::Elect, 0)))
}
