//! Asynchronous copies, which the interpreter makes at once.

use super::access::Elements;
use super::fault::Result;
use super::locate::AccessKind;
use super::turn::{Scratch, Turn};
use crate::code::{Access, Mbarrier, Operand};
use crate::lanes::{Mask, WARP, lanes};

impl Turn<'_> {
    /// Executes `cp.async`.
    pub(super) fn copy_to_shared(
        &mut self,
        to: &Access,
        from: &Access,
        inputs: &[Operand],
        mask: Mask,
    ) -> Result<()> {
        let mut targets = [0; WARP];
        let mut sources = [0; WARP];
        self.locate(to, inputs[0], AccessKind::Write, mask, &mut targets)?;
        let mut bytes = [[0; 16]; WARP];
        for lane in lanes(mask) {
            let count = u64::from(self.value(inputs[2], lane).bits as u32).min(to.bytes());
            if count == from.bytes() {
                self.locate(from, inputs[1], AccessKind::Read, 1 << lane, &mut sources)?;
            }
            let source = self.value(inputs[1], lane);
            for (offset, byte) in (0..count).zip(&mut bytes[lane]) {
                *byte = self.load_one(source, from.offset.wrapping_add(offset), 1, lane)? as u8;
            }
        }
        for index in 0..to.count {
            let elements @ Elements { size, .. } = Elements::new(to, &targets, index);
            let values = bytes.map(|it| (u128::from_le_bytes(it) >> (8 * elements.offset)) as u64);
            self.store_shared(to, mask, elements, &values)?;
            lanes(mask).for_each(|lane| self.shared.set_unwritten(elements.at(lane), size, None));
        }
        Ok(())
    }

    /// Executes `cp.async.bulk` for one lane.
    pub(super) fn copy_bulk(
        &mut self,
        [to, from]: [&Access; 2],
        barrier: Option<&Access>,
        inputs: &[Operand],
        lane: usize,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let bytes = u64::from(self.value(inputs[2], lane).bits as u32);
        if !bytes.is_multiple_of(to.bytes()) {
            return Err(self.fault(
                lane,
                format!("a bulk copy of {bytes} bytes, which is not a multiple of 16"),
            ));
        }
        for offset in (0..bytes).step_by(to.bytes() as usize) {
            let [to, from] =
                [to, from].map(|it| Access { offset: it.offset.wrapping_add(offset), ..*it });
            let words = self.spare::<4>(1 << lane);
            self.load(&from, inputs[1], &words, 1 << lane, scratch)?;
            let [a, b, c, d] = words.map(Operand::Register);
            self.store(&to, &[inputs[0], a, b, c, d], 1 << lane, scratch)?;
        }
        barrier.map_or(Ok(()), |barrier| {
            let inputs = [inputs[3], inputs[2]];
            self.mbarrier(barrier, Mbarrier::Complete, &inputs, &[], 1 << lane, scratch)
        })
    }
}
