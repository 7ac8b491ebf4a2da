//! What a function does with the values that it gets from memory. The race detection needs to know that
//! before the function does it.

use crate::code::{Control, Instruction, Op, Register, Routine, Slot};
use crate::types::Space;

/// Marks the loads whose values the function tests, and the atomic operations whose results it uses.
/// `registers` is the number of the function's registers.
pub(super) fn mark(code: &mut [Instruction], registers: Register, routine: &Routine) {
    let mut is_read = vec![false; registers as usize];
    let mut writers = vec![Vec::new(); registers as usize];
    let mut tested = Vec::from_iter(in_slots(&routine.results));
    for (at, instruction) in code.iter().enumerate() {
        inputs(instruction).for_each(|register| is_read[register as usize] = true);
        instruction.outputs.iter().for_each(|&register| writers[register as usize].push(at));
        tested.extend(instruction.guard.and_then(|guard| guard.register()));
        // A value that goes to a call or to local memory is not followed, and may be tested later.
        match &instruction.op {
            Op::Control(Control::Call { arguments, .. }) => tested.extend(in_slots(arguments)),
            Op::Control(Control::Table(_) | Control::Barrier(_)) => {
                tested.extend(inputs(instruction))
            }
            Op::Store(access) if matches!(access.space, Space::Local | Space::Generic) => {
                tested.extend(instruction.inputs[1..].iter().filter_map(|it| it.register()));
            }
            _ => {}
        }
    }
    tested.iter().for_each(|&register| is_read[register as usize] = true);

    while let Some(register) = tested.pop() {
        for at in std::mem::take(&mut writers[register as usize]) {
            match &mut code[at].op {
                Op::Load(access) => access.is_tested = true,
                _ => tested.extend(inputs(&code[at])),
            }
        }
    }
    for Instruction { op, outputs, .. } in code {
        if let Op::Atomic(access, _) = op {
            // PTX asks for a fence here, but the reduction by the last block in CUDA's own guide has none.
            access.ordering.acquires |= outputs.iter().any(|&register| is_read[register as usize]);
        }
    }
}

fn inputs(instruction: &Instruction) -> impl Iterator<Item = Register> {
    instruction.inputs.iter().filter_map(|operand| operand.register())
}

fn in_slots(slots: &[Slot]) -> impl Iterator<Item = Register> {
    slots
        .iter()
        .filter_map(|slot| if let Slot::Register(register) = *slot { Some(register) } else { None })
}
