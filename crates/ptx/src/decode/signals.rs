//! Recognizing the idioms by which warps share memory correctly without a barrier.

use crate::code::{Access, Control, Instruction, Needs, Op, Strength};
use crate::types::Space;

/// How many instructions an idiom may span.
const REACH: usize = 96;

/// Marks the loads that an atomic operation confirms, and records polling loops and the smallest
/// shared access in `needs`. `start` is the index that `code[0]` will have.
pub(super) fn inspect(code: &mut [Instruction], start: usize, needs: &mut Needs) {
    for at in 0..code.len() {
        let (before, rest) = code.split_at_mut(at);
        let Some((instruction, after)) = rest.split_first_mut() else { break };
        let is_confirmed = is_confirmed(instruction, after);
        let access: &Access = match &mut instruction.op {
            Op::Load(access) if is_confirmed => {
                access.strength = Strength::Speculative;
                access
            }
            Op::Load(access) | Op::Store(access) | Op::Atomic(access, _) => access,
            Op::Copy { to, .. } | Op::Mbarrier(to, _) => to,
            Op::BulkCopy { to, from, .. } => {
                if to.space == Space::Shared {
                    to
                } else {
                    from
                }
            }
            Op::Tensor(tensor) => match tensor.access() {
                Some(access) => access,
                None => continue,
            },
            Op::Control(Control::Branch(target)) => {
                needs.signals |= before.get(*target - start..).is_some_and(is_polling);
                continue;
            }
            _ => continue,
        };
        if matches!(access.space, Space::Shared | Space::Generic) {
            let bytes = access.element.bytes();
            needs.smallest_access = Some(needs.smallest_access.map_or(bytes, |it| it.min(bytes)));
        }
    }
}

/// Whether `load` is the read of `*p` in
/// `old = *p; do { .. } while (atomicCAS(p, old, new) != old)` or in `if (x > *p) atomicMax(p, x)`.
/// A stale value is harmless in those idioms.
fn is_confirmed(load: &Instruction, after: &[Instruction]) -> bool {
    let Op::Load(loaded) = &load.op else { return false };
    let is_barrier = |it: &Instruction| matches!(it.op, Op::Control(Control::Barrier(_)));
    let mut near = after.iter().take(REACH).take_while(|it| !is_barrier(it));
    loaded.strength != Strength::Atomic
        && matches!(loaded.space, Space::Shared | Space::Generic)
        && near.any(|atomic| {
            let Op::Atomic(access, _) = &atomic.op else { return false };
            // A loop around `cas` may compute the address again.
            let is_cas = atomic.inputs.len() > 1 + access.count;
            is_cas || (atomic.inputs[0] == load.inputs[0] && access.offset == loaded.offset)
        })
}

/// Whether a loop waits for another thread, as `while (!*flag);` does.
fn is_polling(body: &[Instruction]) -> bool {
    let watches = |it: &Instruction| match &it.op {
        Op::Load(access) => access.strength != Strength::Plain,
        op => matches!(op, Op::Atomic(..)) && !it.outputs.is_empty(),
    };
    let works = |it: &Instruction| matches!(it.op, Op::Store(_) | Op::Control(Control::Barrier(_)));
    // A loop that changes the address register is iterating over an array, not polling.
    let moves = |address: &Instruction| {
        let register = address.inputs[0].register();
        register.is_some_and(|register| body.iter().any(|it| it.outputs.contains(&register)))
    };
    body.len() <= REACH
        && !body.iter().any(works)
        && body.iter().any(|it| watches(it) && !moves(it))
}
