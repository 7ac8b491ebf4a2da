//! Executing the operations on `mbarrier` objects.

use super::fault::Result;
use super::phases::BarrierObject;
use super::place::Memory;
use super::races::Action;
use super::registers::Value;
use super::turn::{Scratch, Turn};
use crate::code::{Access, Mbarrier, Operand, Register, Strength};
use crate::lanes::{Mask, first, lanes};

impl Turn<'_> {
    pub(super) fn mbarrier(
        &mut self,
        access: &Access,
        step: Mbarrier,
        inputs: &[Operand],
        outputs: &[Register],
        mask: Mask,
        [indices, ..]: &mut Scratch,
    ) -> Result<()> {
        let spaces = self.locate(access, inputs[0], Action::Update, mask, indices)?;
        if spaces.shared != mask {
            return Err(
                self.fault(first(mask & !spaces.shared), "an `mbarrier` must be in shared memory")
            );
        }
        // An initialization counts as a write, so a use that no barrier orders after it is a race.
        let (action, strength) = match step {
            Mbarrier::Initialize => (Action::Write, Strength::Plain),
            _ => (Action::Read, access.strength),
        };
        let access = &Access { strength, ..*access };
        // Several threads may initialize one object, which is like storing one same value.
        let is_same = if action == Action::Write { mask } else { 0 };
        self.record((Memory::Shared, mask), (action, access), indices, |_| is_same);
        self.raise_hazards(Memory::Shared, (action, access), indices)?;
        if let Mbarrier::ArriveAfterCopies = step {
            self.hand_copies_to_barriers(mask, indices);
        }
        for lane in lanes(mask) {
            let number = |index| {
                inputs.get(index).map_or(0, |&it| i64::from(self.value(it, lane).bits as u32))
            };
            let index = indices[lane];
            let bits = self.step(lane, index, step, [number(1), number(2)]).map_err(|what| {
                let place = self.shared.describe_index(self.launch, index);
                self.fault(lane, format!("the `mbarrier` at {place} {what}"))
            })?;
            outputs
                .iter()
                .for_each(|&output| self.set(output, lane, Value { bits, ..Value::default() }));
        }
        Ok(())
    }

    /// Executes the operation for one lane, and returns its result.
    fn step(
        &mut self,
        lane: usize,
        index: u64,
        step: Mbarrier,
        [number, bytes]: [i64; 2],
    ) -> std::result::Result<u64, String> {
        let barriers = &mut self.shared.barriers;
        let (object, arrivals, drops, bytes) = match (step, barriers.get_mut(&index)) {
            (Mbarrier::Initialize, _) => {
                barriers.insert(index, BarrierObject::new(number)?);
                return Ok(0);
            }
            (_, None) => return Err("has not been initialized".to_owned()),
            (Mbarrier::Invalidate, _) => {
                barriers.remove(&index);
                return Ok(0);
            }
            (Mbarrier::Test, Some(object)) if object.has_completed(number as u64) => {
                self.order.pass(&object.completed, self.warp.index, 1 << lane);
                let phases = object.phases;
                if std::mem::replace(&mut object.awaited, phases) < phases {
                    self.land_at_barrier(index, phases);
                }
                return Ok(1);
            }
            (Mbarrier::Test, _) => {
                self.polls = self.polls.saturating_add(1);
                return Ok(0);
            }
            (Mbarrier::Arrive { drops }, Some(object)) => (object, number, drops, bytes),
            (Mbarrier::ArriveAfterCopies, Some(object)) => (object, number, false, 0),
            (Mbarrier::Complete, Some(object)) => (object, 0, false, -number),
        };
        let state = object.state();
        self.order.arrive_at(&mut object.arrived, self.warp.index, 1 << lane);
        object.update(arrivals, drops, bytes).map(|()| state)
    }
}
