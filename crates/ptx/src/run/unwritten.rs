//! Following the values that were read from unwritten shared memory.
//!
//! Correct kernels make such reads and discard the value, as in the last tile of a block-wide scan.
//! So a read is reported only once its value affects global memory, an address or a branch.

use super::fault::{Cause, Fault, Result, Unwritten, bytes};
use super::turn::Turn;
use crate::code::{Control, Flow, Instruction, Op, Operand};
use crate::lanes::{Mask, lanes};

impl Turn<'_> {
    /// Checks the inputs of `instruction` for unwritten values, and propagates those values to its
    /// outputs. This runs before the instruction. `path` is the path's lanes, and `mask` is the
    /// lanes that pass the guard.
    #[cold]
    pub(super) fn track_unwritten(
        &mut self,
        instruction: &Instruction,
        path: Mask,
        mask: Mask,
    ) -> Result<()> {
        let Instruction { op, guard, inputs, outputs, .. } = instruction;
        self.require_written(guard.as_slice(), path, "decides a branch")?;
        match op {
            Op::Load(_) | Op::Store(_) => {
                self.require_written(&inputs[..1], mask, "is an address")?
            }
            Op::Atomic(..) => {
                self.require_written(inputs, mask, "goes into an atomic operation")?
            }
            Op::Copy { .. } | Op::BulkCopy { .. } => {
                self.require_written(inputs, mask, "is an address")?
            }
            Op::Mbarrier(..) => self.require_written(inputs, mask, "goes into an `mbarrier`")?,
            // These operations pass unwritten values on by themselves, element by element.
            Op::Tensor(tensor) => {
                return self.require_written(
                    &inputs[..tensor.address_inputs()],
                    mask,
                    "is an address",
                );
            }
            Op::Control(Control::Collective(_)) => {
                return self.require_written(&inputs[..1], mask, "is a warp's mask");
            }
            Op::Control(_) => return self.require_written(inputs, mask, "decides a branch"),
            _ => {}
        }
        for lane in lanes(mask) {
            let read = match op {
                Op::Compute(_, flow) => self.derive_unwritten(*flow, inputs, lane),
                Op::Move | Op::ComputeEach(..) => self.derive_unwritten(Flow::Opaque, inputs, lane),
                _ => None,
            };
            for &output in outputs {
                let register = self.register(output);
                self.warp.registers.set_unwritten(register, lane, read);
            }
        }
        Ok(())
    }

    fn derive_unwritten(&self, flow: Flow, inputs: &[Operand], lane: usize) -> Option<Unwritten> {
        let of = |index: usize| self.value(inputs[index], lane);
        let has = |bits| [of(0), of(1)].iter().any(|it| it.unwritten.is_none() && it.bits == bits);
        match flow {
            Flow::Select => of(2).unwritten.or(of(usize::from(of(2).bits & 1 == 0)).unwritten),
            // One operand decides the result, as in `i < n && s[i] > 0`.
            Flow::And if has(0) => None,
            Flow::Or if has(1) => None,
            _ => (0..inputs.len()).find_map(|index| of(index).unwritten),
        }
    }

    /// Returns a fault if an operand derives from unwritten memory in any lane of `mask`. `effect`
    /// says, for the message, how the value is used.
    pub(super) fn require_written(
        &self,
        operands: &[Operand],
        mask: Mask,
        effect: &str,
    ) -> Result<()> {
        let values =
            lanes(mask).flat_map(|lane| operands.iter().map(move |&it| self.value(it, lane)));
        let read = values.filter_map(|value| value.unwritten).next();
        read.map_or(Ok(()), |read| Err(self.unwritten_fault(read, effect)))
    }

    #[cold]
    pub(super) fn unwritten_fault(&self, read: Unwritten, effect: &str) -> Box<Fault> {
        let message = format!(
            "read of {} at {}, which no thread has written; the value {effect} at {}",
            bytes(read.bytes.into()),
            self.shared.describe_index(self.launch, read.index.into()),
            self.launch.describe(self.at),
        );
        Fault::new(Cause::Unwritten, read.thread.into(), read.at as usize, message)
    }
}
