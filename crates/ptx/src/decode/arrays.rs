//! Telling a function's local arrays apart.
//!
//! NVIDIA's compiler puts all of them into one variable, the *depot*, and keeps the depot's address in
//! `%SPL` and `%SP`. It takes the address of each array as `add.u64 d, %SPL, offset`, and reaches an
//! element by further additions to `d`. So those offsets are the boundaries between the arrays.

use std::collections::BTreeSet;

use crate::syntax::tree::{Instruction, Number, Operand, Statement};

/// The start of the name of a depot.
pub(super) const DEPOT: &str = "__local_depot";

/// Returns the offset of each array in the function's depot.
pub(super) fn offsets(statements: &[Statement<'_>]) -> BTreeSet<u64> {
    let offset = |statement: &Statement<'_>| match statement {
        Statement::Instruction(instruction) => offset_taken_by(instruction),
        _ => None,
    };
    statements.iter().filter_map(offset).collect()
}

/// If `instruction` takes the address of an array in the depot, returns that array's offset.
pub(super) fn offset_taken_by(instruction: &Instruction<'_>) -> Option<u64> {
    match (instruction.opcode, &instruction.modifiers[..], &instruction.operands[..]) {
        (
            "add",
            ["u64"],
            &[_, Operand::Name("%SP" | "%SPL", 0), Operand::Number(Number::Integer(offset))],
        ) => Some(offset),
        _ => None,
    }
}
