//! Asynchronous copies, and the instructions that wait for them.

use super::formula::Modifiers;
use super::mbarrier;
use super::memory::{locate, without_cache_hints};
use super::scope::Scopes;
use crate::code::{Access, CopyQueue, GroupStep, Op, Operand, Parts, Strength};
use crate::refusal::Result;
use crate::syntax::tree;
use crate::types::{Space, Type};

/// Returns `None` for an instruction that the interpreter does not support.
pub(super) fn decode<'a>(
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    if !modifiers.has("async") {
        return Ok(None);
    }
    let operands = without_cache_hints(modifiers, operands);
    let is_bulk = modifiers.has("bulk");
    if modifiers.has("prefetch") {
        modifiers.has("global");
        Ok(Some(Parts::bare(Op::Nothing)))
    } else if let Some(name) = modifiers.one_of(&["commit_group", "wait_group", "wait_all"]) {
        let step = match (name, operands) {
            ("commit_group", []) => GroupStep::Commit,
            ("wait_all", []) => GroupStep::WaitAll,
            ("wait_group", [tree::Operand::Number(pending)]) => GroupStep::Wait {
                pending: pending.bits(Type::U32),
                only_reads: modifiers.has("read"),
            },
            _ => return Ok(None),
        };
        let queue = if is_bulk { CopyQueue::Bulk } else { CopyQueue::Plain };
        Ok(Some(Parts::bare(Op::CopyGroups(queue, step))))
    } else if modifiers.has("mbarrier") {
        mbarrier::after_copies(modifiers, operands, scopes)
    } else if is_bulk {
        bulk(modifiers, operands, scopes)
    } else {
        to_shared(modifiers, operands, scopes)
    }
}

fn to_shared<'a>(
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    let spaces = [(); 2].map(|()| modifiers.parse(Space::parse));
    let ([target, source, size, rest @ ..], [Some(Space::Shared), Some(Space::Global)]) =
        (operands, spaces)
    else {
        return Ok(None);
    };
    let size = scopes.input(size, Type::U32)?;
    let Operand::Constant(bytes @ (4 | 8 | 16), _) = size else { return Ok(None) };
    let read = match rest {
        [] => size,
        [tree::Operand::Name(name, _)] if scopes.is_predicate(name) => return Ok(None),
        [read @ (tree::Operand::Name(..) | tree::Operand::Number(_))] => {
            scopes.input(read, Type::U32)?
        }
        _ => return Ok(None),
    };
    let [mut to, mut from] = [Space::Shared, Space::Global]
        .map(|space| Access::plain(space, Type::U32, bytes as usize / 4));
    to.strength = Strength::InFlight;
    let inputs = vec![locate(target, &mut to, scopes)?, locate(source, &mut from, scopes)?, read];
    Ok(Some(Parts { op: Op::Copy { to, from }, outputs: Vec::new(), inputs }))
}

fn bulk<'a>(
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    let spaces = [(); 2].map(|()| modifiers.parse(Space::parse_in_cluster));
    let [target, source, size, rest @ ..] = operands else { return Ok(None) };
    let (to, from, barrier) = match (spaces, rest) {
        ([Some(to @ Space::Global), Some(from @ Space::Shared)], [])
            if modifiers.has("bulk_group") =>
        {
            (to, from, None)
        }
        ([Some(to @ Space::Shared), Some(from @ (Space::Global | Space::Shared))], [barrier])
            if modifiers.has("mbarrier::complete_tx::bytes") =>
        {
            (to, from, Some(barrier))
        }
        _ => return Ok(None),
    };
    // The copy is made in pieces of 16 bytes, which is also the alignment that it needs.
    let [mut to, mut from] = [to, from]
        .map(|space| Access { strength: Strength::InFlight, ..Access::plain(space, Type::U32, 4) });
    let mut inputs = vec![
        locate(target, &mut to, scopes)?,
        locate(source, &mut from, scopes)?,
        scopes.input(size, Type::U32)?,
    ];
    let barrier = barrier.map(|it| mbarrier::object(Space::Shared, it, scopes)).transpose()?;
    inputs.extend(barrier.map(|(_, address)| address));
    let op = Op::BulkCopy { to, from, barrier: barrier.map(|(access, _)| access) };
    Ok(Some(Parts { op, outputs: Vec::new(), inputs }))
}
