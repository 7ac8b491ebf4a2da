//! Loads, stores, atomics and fences.

use super::arithmetic::{Mode, pick};
use super::formula::Modifiers;
use super::scope::Scopes;
use crate::code::{Access, Op, Operand, Operands, Ordering, Parts, Scope, Strength, Update};
use crate::float::{Format, Rounding};
use crate::refusal::Result;
use crate::syntax::tree;
use crate::types::{Space, Type, TypeClass};

pub(super) const SCOPES: [&str; 5] = ["cta", "cluster", "gpu", "gl", "sys"];
pub(super) const ORDERINGS: [&str; 5] = ["relaxed", "acquire", "release", "acq_rel", "sc"];

/// Returns `None` for an instruction that the interpreter does not support.
pub(super) fn decode<'a>(
    opcode: &str,
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    let scope = if modifiers.one_of(&SCOPES) == Some("cta") { Scope::Block } else { Scope::Device };
    let ordering = modifiers.one_of(&ORDERINGS);
    let is_fence = matches!(opcode, "fence" | "membar");
    if is_fence && is_for_other_units(modifiers) {
        return Ok(Some(Parts::bare(Op::Nothing)));
    }
    let operands = without_cache_hints(modifiers, operands);
    let space = modifiers.parse(Space::parse).unwrap_or(Space::Generic);
    let strength = match opcode {
        _ if is_fence => {
            let ordering = parse_ordering(ordering.unwrap_or("acq_rel"));
            return Ok(Some(Parts::bare(Op::Fence(scope, ordering))));
        }
        "prefetch" | "prefetchu" => return Ok(Some(Parts::bare(Op::Nothing))),
        "atom" | "red" => Strength::Atomic(scope),
        _ if ordering.is_some() => Strength::Atomic(scope),
        _ if modifiers.has("volatile") => Strength::Volatile,
        _ => Strength::Plain,
    };
    let ordering = ordering.map_or(Ordering::RELAXED, parse_ordering);
    let count = modifiers.vector();
    let Some(element) = modifiers.ty().filter(|ty| ty.kind != TypeClass::Predicate) else {
        return Ok(None);
    };
    let update = match opcode {
        "atom" | "red" => update(modifiers, element),
        _ => None,
    };
    let (to, address, values) = match (opcode, operands) {
        ("atom" | "red", _) if update.is_none() => return Ok(None),
        ("ld" | "ldu", [to, address]) => (Some(to), address, &[][..]),
        ("atom", [to, address, values @ ..]) => (Some(to), address, values),
        ("st" | "red", [address, values @ ..]) => (None, address, values),
        _ => return Err(scopes.malformed("the instruction has the wrong number of operands")),
    };
    let mut access = Access { strength, ordering, ..Access::plain(space, element, count) };
    let mut inputs = vec![locate(address, &mut access, scopes)?];
    for value in values {
        inputs.extend(scopes.inputs(value, element)?);
    }
    let outputs = to.map(|to| scopes.outputs(to)).transpose()?.unwrap_or_default();
    let (op, stored) = match update {
        Some((name, update)) => (Op::Atomic(access, update), count + usize::from(name == "cas")),
        None if opcode == "st" => (Op::Store(access), count),
        None => (Op::Load(access), 0),
    };
    if inputs.len() != 1 + stored || (to.is_some() && outputs.len() != count) {
        return Err(scopes.malformed("the instruction has the wrong number of values"));
    }
    Ok(Some(Parts { op, outputs, inputs }))
}

fn parse_ordering(name: &str) -> Ordering {
    Ordering {
        acquires: matches!(name, "acquire" | "acq_rel" | "sc"),
        releases: matches!(name, "release" | "acq_rel" | "sc"),
    }
}

/// Whether a fence orders a thread against the units that make asynchronous copies, or against other
/// blocks' use of an `mbarrier`. The interpreter does not check that a kernel has such fences.
fn is_for_other_units(modifiers: &mut Modifiers<'_>) -> bool {
    if modifiers.one_of(&["async", "alias"]).is_some() {
        modifiers.has("proxy");
        modifiers.parse(Space::parse_in_cluster);
        return true;
    }
    modifiers.has("mbarrier_init")
}

/// Decodes `createpolicy`. A policy changes no result, so all policies are 0.
pub(super) fn policy<'a>(
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    let known = ["fractional", "range", "cvt", "global", "b64"];
    modifiers.0.retain(|name| !known.contains(name) && !is_cache_hint(name));
    let [tree::Operand::Name(to, 0), ..] = operands else { return Ok(None) };
    Ok(Some(Parts {
        op: Op::Move,
        outputs: vec![scopes.register(to)?],
        inputs: vec![Operand::number(0)],
    }))
}

/// Takes the modifiers that only concern caches. Returns the operands without the policy of
/// `.L2::cache_hint`, which is the last.
pub(super) fn without_cache_hints<'o, T>(
    modifiers: &mut Modifiers<'_>,
    operands: &'o [T],
) -> &'o [T] {
    let hinted = usize::from(modifiers.has("L2::cache_hint"));
    modifiers.0.retain(|name| !is_cache_hint(name));
    &operands[..operands.len().saturating_sub(hinted)]
}

fn is_cache_hint(name: &str) -> bool {
    const OPERATORS: [&str; 11] =
        ["weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1", "L2"];
    OPERATORS.contains(&name) || name.starts_with("L1::") || name.starts_with("L2::")
}

/// Returns the base of `[base+offset]`, and puts the rest into `access`.
pub(super) fn locate<'a>(
    address: &tree::Operand<'a>,
    access: &mut Access,
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Operand> {
    let inner = if let tree::Operand::Address(inner) = address { &inner[..] } else { &[] };
    let (base, own) = match *inner {
        [tree::Operand::Name(name, offset)] => {
            access.offset = offset;
            (scopes.value(name, 0)?, scopes.space_of(name))
        }
        [ref base @ (tree::Operand::Number(_) | tree::Operand::Component(..))] => {
            (scopes.input(base, Type::U64)?, None)
        }
        _ => return Err(scopes.malformed("expected an address, such as `[%rd1+4]`")),
    };
    access.space = match (access.space, own) {
        (Space::Register, _) => return Err(scopes.malformed("a register has no address")),
        (Space::Generic | Space::Parameter, Some(own)) => own,
        // The parameters of a function are in its frame.
        (Space::Parameter, None) if !scopes.is_entry => Space::Local,
        (space, _) => space,
    };
    Ok(base)
}

/// Returns the name and the operation of an atomic instruction.
fn update<'a>(modifiers: &mut Modifiers<'a>, ty: Type) -> Option<(&'a str, Update)> {
    const NAMES: [&str; 10] =
        ["add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"];
    let name = modifiers.one_of(&NAMES)?;
    modifiers.has("noftz");
    let apply: fn(Type, Operands) -> u64 = match (name, ty.format()) {
        ("exch", _) => |_, it| it.value,
        ("cas", _) => |ty, it| if ty.truncate(it.old ^ it.value) == 0 { it.swap } else { it.old },
        ("add", Some(_)) => add_floats,
        ("min", Some(_)) => |ty, it| pick_floats(false, ty, it),
        ("max", Some(_)) => |ty, it| pick_floats(true, ty, it),
        (_, Some(_)) => return None,
        _ if ty.is_pair => return None,
        ("add", _) => |_, it| it.old.wrapping_add(it.value),
        ("min", _) => |ty, it| ty.integer(it.old).min(ty.integer(it.value)) as u64,
        ("max", _) => |ty, it| ty.integer(it.old).max(ty.integer(it.value)) as u64,
        ("and", _) => |_, it| it.old & it.value,
        ("or", _) => |_, it| it.old | it.value,
        ("xor", _) => |_, it| it.old ^ it.value,
        ("inc", _) => |ty, it| if it.old >= ty.truncate(it.value) { 0 } else { it.old + 1 },
        _ => |ty, it| {
            if it.old == 0 || it.old > ty.truncate(it.value) { it.value } else { it.old - 1 }
        },
    };
    let is_idempotent = matches!(name, "min" | "max" | "and" | "or" | "exch" | "cas");
    Some((name, Update { apply, reads: name != "exch", is_idempotent }))
}

fn add_floats(ty: Type, operands: Operands) -> u64 {
    let format = ty.format().unwrap_or(Format::F32);
    // As on a GPU, an `f32` atomic add flushes subnormals in global memory, but not in shared
    // memory.
    let mode = Mode { flushes: format == Format::F32 && operands.is_global, ..Mode::plain(format) };
    ty.map([operands.old, operands.value], |[a, b]| {
        mode.finish(format.multiply_add(mode.read(a), 1.0, mode.read(b), Rounding::NearestEven))
    })
}

fn pick_floats(is_max: bool, ty: Type, operands: Operands) -> u64 {
    let format = ty.format().unwrap_or(Format::F32);
    ty.map([operands.old, operands.value], |[a, b]| {
        pick(is_max, false, format, a, b).unwrap_or(format.nan())
    })
}
