//! Asynchronous copies. The interpreter moves their bytes at once, and `in_flight` keeps those bytes out
//! of use until the wait.

use super::fault::Result;
use super::in_flight::{Side, Wait};
use super::place::{Memory, Place};
use super::races::Action;
use super::registers::Value;
use super::turn::{Scratch, Turn};
use crate::code::{Access, CopyQueue, Mbarrier, Operand, Register};
use crate::lanes::{Mask, lanes, select};

/// A copy moves at most this many 4-byte words at a time.
const WORDS: usize = 4;

impl Turn<'_> {
    /// Executes `cp.async`.
    pub(super) fn copy_to_shared(
        &mut self,
        [to, from]: [&Access; 2],
        inputs: &[Operand],
        mask: Mask,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let count = |this: &Self, lane| u64::from(this.value(inputs[2], lane).bits as u32);
        let whole = select(mask, |lane| count(self, lane) >= from.bytes());
        let words = self.spare::<WORDS>(mask);
        self.load(from, inputs[1], &words[..from.count], whole, scratch)?;
        for lane in lanes(mask & !whole) {
            let mut padded = [Value::default(); WORDS];
            for offset in 0..count(self, lane) {
                let source = self.value(inputs[1], lane);
                let byte = self.load_one(source, from.offset.wrapping_add(offset), 1, lane)?;
                let word = &mut padded[offset as usize / 4];
                word.bits |= byte.bits << (offset % 4 * 8);
                word.suspect = word.suspect.or(byte.suspect);
            }
            words.into_iter().zip(padded).for_each(|(word, value)| self.set(word, lane, value));
        }
        self.store_words(to, inputs[0], words, mask, scratch)?;

        let targets = &mut scratch[0];
        self.locate(to, inputs[0], Action::Write, mask, targets)?;
        for lane in lanes(mask) {
            let place = Place { memory: Memory::Shared, address: targets[lane], bytes: to.bytes() };
            let wait = self.wait_for_next_group(CopyQueue::Plain, lane);
            self.start_flight(lane, (Side::Target, place), wait);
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
            let words = self.spare::<WORDS>(1 << lane);
            self.load(&from, inputs[1], &words, 1 << lane, scratch)?;
            self.store_words(&to, inputs[0], words, 1 << lane, scratch)?;
        }

        let mut place = |this: &mut Self, access, base, action| {
            let spaces = this.locate(access, base, action, 1 << lane, &mut scratch[0])?;
            let memory = if spaces.shared != 0 { Memory::Shared } else { Memory::Global };
            Result::Ok(Place { memory, address: scratch[0][lane], bytes })
        };
        let wait = match barrier {
            Some(barrier) => {
                let object = place(self, barrier, inputs[3], Action::Read)?;
                Wait::Barrier(self.next_phase(object.address))
            }
            None => self.wait_for_next_group(CopyQueue::Bulk, lane),
        };
        if bytes > 0 {
            let target = place(self, to, inputs[0], Action::Write)?;
            let source = place(self, from, inputs[1], Action::Read)?;
            self.start_flight(lane, (Side::Target, target), wait);
            self.start_flight(lane, (Side::Source, source), wait);
        }
        barrier.map_or(Ok(()), |barrier| {
            let inputs = [inputs[3], inputs[2]];
            self.mbarrier(barrier, Mbarrier::Complete, &inputs, &[], 1 << lane, scratch)
        })
    }

    fn store_words(
        &mut self,
        to: &Access,
        base: Operand,
        words: [Register; WORDS],
        mask: Mask,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let [a, b, c, d] = words.map(Operand::Register);
        self.store(to, &[base, a, b, c, d][..=to.count], mask, scratch)
    }
}
