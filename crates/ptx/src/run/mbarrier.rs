//! Executing the operations on `mbarrier` objects.

use super::access::Elements;
use super::fault::Result;
use super::locate::AccessKind;
use super::phases::BarrierObject;
use super::registers::Value;
use super::turn::{Scratch, Turn};
use crate::code::{Access, Mbarrier, Operand, Register, Strength};
use crate::lanes::{Mask, WARP, first, lanes};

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
        let spaces = self.locate(access, inputs[0], AccessKind::Update, mask, indices)?;
        if spaces.shared != mask {
            return Err(
                self.fault(first(mask & !spaces.shared), "an `mbarrier` must be in shared memory")
            );
        }
        // An initialization counts as a write, so a use that no barrier orders after it is a race.
        let objects = Elements::new(access, indices, 0);
        if let Mbarrier::Initialize = step {
            self.store_shared(
                &Access { strength: Strength::Plain, ..*access },
                mask,
                objects,
                &[0; WARP],
            )?;
        } else {
            self.note_reads(access, mask, objects)?;
        }
        for lane in lanes(mask) {
            let number = |index| {
                inputs.get(index).map_or(0, |&it| i64::from(self.value(it, lane).bits as u32))
            };
            let index = indices[lane];
            let bits = self.step(index, step, [number(1), number(2)]).map_err(|what| {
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
        index: u64,
        step: Mbarrier,
        [number, bytes]: [i64; 2],
    ) -> std::result::Result<u64, String> {
        let (barriers, races) = (&mut self.shared.barriers, &mut self.shared.races);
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
                races.acquire(self.warp.index, &object.completed);
                return Ok(1);
            }
            (Mbarrier::Test, _) => {
                self.polls = self.polls.saturating_add(1);
                return Ok(0);
            }
            (Mbarrier::Arrive { drops }, Some(object)) => (object, number, drops, bytes),
            (Mbarrier::Complete, Some(object)) => (object, 0, false, -number),
        };
        let state = object.state();
        races.release(self.warp.index, &mut object.arrived);
        object.update(arrivals, drops, bytes).map(|()| state)
    }
}
