//! The barrier objects in shared memory, on which `cuda::barrier` and `cuda::pipeline` are built.

use super::formula::{Modifiers, compute};
use super::memory::{ORDERINGS, SCOPES, locate};
use super::scope::Scopes;
use crate::code::{Access, Flow, Mbarrier, Op, Operand, Parts, Scope, Strength};
use crate::refusal::Result;
use crate::syntax::tree;
use crate::types::{Space, Type};

/// Returns `None` for an instruction that the interpreter does not support.
pub(super) fn decode<'a>(
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    const NAMES: [&str; 9] = [
        "init",
        "inval",
        "arrive",
        "arrive_drop",
        "expect_tx",
        "complete_tx",
        "test_wait",
        "try_wait",
        "pending_count",
    ];
    let Some(name) = modifiers.one_of(&NAMES) else { return Ok(None) };
    modifiers.one_of(&SCOPES);
    modifiers.one_of(&ORDERINGS);
    modifiers.has("b64");
    let space = modifiers.parse(Space::parse_in_cluster).unwrap_or(Space::Generic);
    let has_result =
        matches!(name, "arrive" | "arrive_drop" | "test_wait" | "try_wait" | "pending_count");
    let (outputs, address, numbers) = match operands {
        [tree::Operand::Name(to, 0), address, numbers @ ..] if has_result => {
            (vec![scopes.register(to)?], address, numbers)
        }
        [address, numbers @ ..] if !has_result => (Vec::new(), address, numbers),
        _ => return Ok(None),
    };
    if name == "pending_count" {
        // The result of an arrival has that count in its upper half.
        let op = Op::Compute(compute(|[state]| state >> 32), Flow::Opaque);
        return Ok(Some(Parts { op, outputs, inputs: vec![scopes.input(address, Type::U64)?] }));
    }
    let numbers =
        numbers.iter().map(|it| scopes.input(it, Type::U64)).collect::<Result<Vec<_>>>()?;
    let (zero, one) = (Operand::number(0), Operand::number(1));
    let arrive = Mbarrier::Arrive { drops: name == "arrive_drop" };
    let (step, numbers) = match (name, &numbers[..]) {
        ("init", &[count]) => (Mbarrier::Initialize, [count, zero]),
        ("inval", []) => (Mbarrier::Invalidate, [zero, zero]),
        ("arrive" | "arrive_drop", []) => (arrive, [one, zero]),
        ("arrive" | "arrive_drop", &[bytes]) if modifiers.has("expect_tx") => {
            (arrive, [one, bytes])
        }
        ("arrive" | "arrive_drop", &[count]) => {
            modifiers.has("noComplete");
            (arrive, [count, zero])
        }
        ("expect_tx", &[bytes]) => (arrive, [zero, bytes]),
        ("complete_tx", &[bytes]) => (Mbarrier::Complete, [bytes, zero]),
        // The last operand of `try_wait` only says how long the thread may be suspended.
        ("test_wait", &[phase]) | ("try_wait", &[phase] | &[phase, _]) => {
            modifiers.has("parity");
            (Mbarrier::Test, [phase, zero])
        }
        _ => return Ok(None),
    };
    let (access, address) = object(space, address, scopes)?;
    Ok(Some(Parts {
        op: Op::Mbarrier(access, step),
        outputs,
        inputs: vec![address, numbers[0], numbers[1]],
    }))
}

/// Decodes `cp.async.mbarrier.arrive`, which arrives once the thread's copies have finished. Without
/// `.noinc` it first adds an arrival to wait for, so the count stays the same.
pub(super) fn after_copies<'a>(
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    let ([address], true) = (operands, modifiers.has("arrive")) else { return Ok(None) };
    modifiers.has("b64");
    let arrivals = Operand::number(modifiers.has("noinc").into());
    let space = modifiers.parse(Space::parse).unwrap_or(Space::Generic);
    let (access, address) = object(space, address, scopes)?;
    let op = Op::Mbarrier(access, Mbarrier::ArriveAfterCopies);
    Ok(Some(Parts { op, outputs: Vec::new(), inputs: vec![address, arrivals, Operand::number(0)] }))
}

/// Returns the access to a barrier object, and the base of its address.
pub(super) fn object<'a>(
    space: Space,
    address: &tree::Operand<'a>,
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<(Access, Operand)> {
    let mut access =
        Access { strength: Strength::Atomic(Scope::Block), ..Access::plain(space, Type::U64, 1) };
    let base = locate(address, &mut access, scopes)?;
    Ok((access, base))
}
