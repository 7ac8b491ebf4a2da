//! Control-flow analysis of one function: the scheduling order, and register reuse. In this file,
//! `start` is the index that `code[0]` will have in the module's code.

use crate::code::{Control, Instruction, Op, Operand, Register, Routine, Slot};

fn successors(code: &[Instruction], start: usize, at: usize) -> Vec<usize> {
    let (targets, goes_on) = match &code[at].op {
        Op::Control(Control::Branch(target)) => (std::slice::from_ref(target), false),
        Op::Control(Control::Table(targets)) => (&targets[..], false),
        Op::Control(Control::Return | Control::Exit | Control::Trap) => (&[][..], false),
        _ => (&[][..], true),
    };
    let next = (goes_on || code[at].guard.is_some()).then_some(at + 1);
    targets.iter().map(|target| target - start).chain(next).collect()
}

/// Marks the basic blocks, and ranks them in reverse postorder.
///
/// The point where two branches join then ranks after both branches, wherever the compiler has put
/// them. So the lanes that arrive first wait for the others, and the warp reconverges.
pub(super) fn order(code: &mut [Instruction], start: usize) {
    for at in 0..code.len() {
        let next = successors(code, start, at);
        if next != [at + 1] {
            next.into_iter().for_each(|target| code[target].starts_block = true);
        }
    }
    // The successor that is visited first ranks last. A loop's exit should rank last, and it comes
    // later in the text, so later successors are visited first.
    let pending = |code: &[Instruction], at| {
        let mut next = successors(code, start, at);
        next.sort_by_key(|&next| match code[next].op {
            Op::Control(Control::Branch(target)) if code[next].guard.is_none() => target - start,
            _ => next,
        });
        next
    };
    let mut stack = vec![(0, pending(code, 0))];
    let mut seen = vec![false; code.len()];
    let mut rank = code.len() as u32;
    seen[0] = true;
    while let Some((at, next)) = stack.last_mut() {
        match next.pop() {
            Some(next) if std::mem::replace(&mut seen[next], true) => {}
            Some(next) => stack.push((next, pending(code, next))),
            None => {
                rank -= 1;
                code[*at].rank = rank;
                stack.pop();
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Life {
    Unseen,
    /// The register is written before it is read, and is dead after instruction `last` of the same
    /// basic block.
    Brief {
        block: usize,
        last: usize,
    },
    Long,
}

/// Renumbers the registers so that short-lived registers reuse numbers, and returns the new
/// register count.
///
/// This saves memory: compilers use a new register for each value, and each register takes 384
/// bytes in a warp.
pub(super) fn share_registers(
    code: &mut [Instruction],
    count: Register,
    routine: &mut Routine,
) -> usize {
    let mut lives = lives(code, count);
    for slot in slots(code, routine) {
        lives[*slot as usize] = Life::Long;
    }
    let mut numbers = vec![None; lives.len()];
    let mut free = Vec::new();
    let mut total = 0;
    let mut fresh = || {
        total += 1;
        total - 1
    };
    for (number, life) in numbers.iter_mut().zip(&lives) {
        *number = matches!(life, Life::Long).then(&mut fresh);
    }
    slots(code, routine).for_each(|slot| *slot = numbers[*slot as usize].unwrap_or(0));
    for (at, instruction) in code.iter_mut().enumerate() {
        let mut dead = Vec::new();
        let operands = instruction.inputs.iter_mut().chain(&mut instruction.guard);
        let read = operands.filter_map(|operand| match operand {
            Operand::Register(register) | Operand::Offset(register, _) | Operand::Not(register) => {
                Some(register)
            }
            _ => None,
        });
        for register in read.chain(&mut instruction.outputs) {
            let old = *register as usize;
            *register = *numbers[old].get_or_insert_with(|| free.pop().unwrap_or_else(&mut fresh));
            if matches!(lives[old], Life::Brief { last, .. } if last == at) {
                lives[old] = Life::Unseen;
                dead.push(*register);
            }
        }
        free.append(&mut dead);
    }
    total as usize
}

fn lives(code: &[Instruction], count: Register) -> Vec<Life> {
    let mut lives = vec![Life::Unseen; count as usize];
    let mut current = 0;
    for (at, instruction) in code.iter().enumerate() {
        current += usize::from(instruction.starts_block);
        let read =
            instruction.inputs.iter().chain(&instruction.guard).filter_map(|it| it.register());
        // Under a guard, some lanes keep the old value.
        let written = instruction.outputs.iter().map(|&it| (it, instruction.guard.is_none()));
        for (register, is_set) in read.map(|register| (register, false)).chain(written) {
            let life = &mut lives[register as usize];
            *life = match *life {
                Life::Unseen if is_set => Life::Brief { block: current, last: at },
                Life::Brief { block, .. } if block == current => Life::Brief { block, last: at },
                _ => Life::Long,
            };
        }
    }
    lives
}

/// The registers that pass values to and from calls.
fn slots<'a>(
    code: &'a mut [Instruction],
    routine: &'a mut Routine,
) -> impl Iterator<Item = &'a mut Register> {
    let calls = code.iter_mut().filter_map(|instruction| match &mut instruction.op {
        Op::Control(Control::Call { arguments, results }) => Some([&mut arguments[..], results]),
        _ => None,
    });
    let all =
        calls.chain([[&mut routine.parameters[..], &mut routine.results]]).flatten().flatten();
    all.filter_map(|slot| if let Slot::Register(register) = slot { Some(register) } else { None })
}
