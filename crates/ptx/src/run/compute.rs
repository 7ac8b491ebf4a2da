//! Instructions that touch only registers.

use super::turn::{Scratch, Turn};
use crate::code::{Compute, Flow, Operand, Register};
use crate::lanes::{Lanes, Mask, for_lanes, lanes};
use crate::regions::Origin;

/// If `and` on a pointer gives less than this, the result is treated as an offset, such as the
/// pointer's misalignment, and not as a pointer.
const MIN_POINTER: u64 = 1 << 20;

impl Turn<'_> {
    #[inline]
    pub(super) fn copy(&mut self, from: Operand, to: Register, mask: Mask, scratch: &mut Lanes) {
        let register = self.register(to);
        if let Operand::Constant(bits, origin) = from {
            let values = &mut self.warp.registers.values[register];
            for_lanes(mask, |lane| values[lane] = bits);
            return self.set_origin(to, mask, origin);
        }
        self.read(from, scratch);
        let values = &mut self.warp.registers.values[register];
        for_lanes(mask, |lane| values[lane] = scratch[lane]);
        self.derive_origin(Flow::From(0), &[from], to, mask);
    }

    #[inline]
    pub(super) fn compute(
        &mut self,
        compute: &Compute,
        inputs: &[Operand],
        output: Register,
        mask: Mask,
        scratch: &mut Scratch,
    ) {
        // Input registers are read in place. Other operands, and a register that is also the
        // output, are copied to scratch space first.
        for (&input, scratch) in inputs.iter().zip(&mut *scratch) {
            if !matches!(input, Operand::Register(register) if register != output) {
                self.read(input, scratch);
            }
        }
        let registers = &mut self.warp.registers.values[self.frame.registers..];
        let (before, rest) = registers.split_at_mut(output as usize);
        let (result, after) = rest.split_first_mut().expect("the frame has the register");
        let operand = |index: usize| match inputs.get(index) {
            Some(&Operand::Register(it)) if it < output => &before[it as usize],
            Some(&Operand::Register(it)) if it > output => &after[(it - output - 1) as usize],
            _ => &scratch[index],
        };
        compute(mask, [operand(0), operand(1), operand(2), operand(3)], result);
    }

    pub(super) fn compute_each(
        &mut self,
        computes: &[Compute],
        inputs: &[Operand],
        outputs: &[Register],
        mask: Mask,
        scratch: &mut Scratch,
    ) {
        inputs.iter().zip(&mut *scratch).for_each(|(&input, scratch)| self.read(input, scratch));
        for (compute, &output) in computes.iter().zip(outputs) {
            let register = self.register(output);
            compute(mask, scratch.each_ref(), &mut self.warp.registers.values[register]);
            self.set_origin(output, mask, Origin::NONE);
        }
    }

    #[inline(always)]
    pub(super) fn set_origin(&mut self, output: Register, mask: Mask, origin: Origin) {
        let register = self.register(output);
        self.warp.registers.origins[register].set(mask, self.warp.live, origin);
    }

    /// Derives the origin of `output` from the origins of `inputs`. `output` must already have its
    /// new value.
    #[inline(always)]
    pub(super) fn derive_origin(
        &mut self,
        flow: Flow,
        inputs: &[Operand],
        output: Register,
        mask: Mask,
    ) {
        let of = |index: usize| self.common_origin(inputs[index]);
        let common = match flow {
            Flow::Opaque | Flow::Either => Some(Origin::NONE),
            Flow::From(index) => of(index),
            Flow::Sum | Flow::Or => of(0).zip(of(1)).map(|(a, b)| a.plus(b)),
            Flow::Difference => of(0).zip(of(1)).map(|(a, b)| a.minus(b)),
            Flow::Negation => of(0).map(|a| Origin::NONE.minus(a)),
            Flow::And => of(0).filter(|&a| a == Origin::NONE && of(1) == Some(a)),
            Flow::Select => of(0).filter(|&a| of(1) == Some(a)),
        };
        match common {
            Some(origin) => self.set_origin(output, mask, origin),
            None => self.derive_each_origin(flow, inputs, output, mask),
        }
    }

    fn derive_each_origin(&mut self, flow: Flow, inputs: &[Operand], output: Register, mask: Mask) {
        let register = self.register(output);
        for lane in lanes(mask) {
            let of = |index: usize| self.origin(inputs[index], lane);
            let origin = match flow {
                Flow::Opaque | Flow::Either => Origin::NONE,
                Flow::From(index) => of(index),
                Flow::And if self.warp.registers.values[register][lane] < MIN_POINTER => {
                    Origin::NONE
                }
                Flow::Sum | Flow::Or | Flow::And => of(0).plus(of(1)),
                Flow::Difference => of(0).minus(of(1)),
                Flow::Negation => Origin::NONE.minus(of(0)),
                Flow::Select => of(usize::from(self.value(inputs[2], lane).bits & 1 == 0)),
            };
            self.warp.registers.origins[register].set_one(lane, origin);
        }
    }
}
