//! Atomic operations.

use super::access::Elements;
use super::fault::Result;
use super::place::Memory;
use super::races::Action;
use super::suspects::{Effect, Reason};
use super::turn::{Scratch, Turn};
use super::{global, words};
use crate::code::{Access, Instruction, Operands, Update};
use crate::lanes::{Mask, for_lanes, lanes};
use crate::regions::Origin;

impl Turn<'_> {
    pub(super) fn atomic(
        &mut self,
        access: &Access,
        update: &Update,
        Instruction { inputs, outputs, .. }: &Instruction,
        mask: Mask,
        [addresses, values, swaps, olds]: &mut Scratch,
    ) -> Result<()> {
        let action = if update.is_idempotent { Action::IdempotentUpdate } else { Action::Update };
        let spaces = self.locate(access, inputs[0], action, mask, addresses)?;
        self.release(access.strength.scope(), access.ordering, mask);
        self.read(inputs[inputs.len() - 1], swaps);
        let mut changes = false;
        // Each element of a vector is an atomic operation of its own.
        let single = &Access { count: 1, ..*access };
        for index in 0..access.count {
            let addresses = &addresses.map(|it| it.wrapping_add(index as u64 * single.bytes()));
            let elements @ Elements { size, .. } = Elements::new(single, addresses, 0);
            self.read(inputs[1 + index], values);
            let new = |lane: usize, old, is_global| {
                let operands = Operands { old, value: values[lane], swap: swaps[lane], is_global };
                words::extract((update.apply)(access.element, operands), 0, size)
            };
            let output = outputs.get(index).map(|&output| self.register(output));

            self.update_unwritten_global(update, spaces.unwritten, elements)?;
            self.record((Memory::Global, spaces.global), (action, single), addresses, |mask| {
                for lane in lanes(mask) {
                    // SAFETY: `locate` has checked the address of this lane, for a write.
                    olds[lane] = unsafe {
                        global::update(addresses[lane], size, |old| new(lane, old, true))
                    };
                    changes = changes || new(lane, olds[lane], true) != olds[lane];
                }
                0
            });
            self.raise_hazards(Memory::Global, (action, single), addresses)?;

            self.record((Memory::Shared, spaces.shared), (action, single), addresses, |_| 0);
            self.raise_hazards(Memory::Shared, (action, single), addresses)?;
            for lane in lanes(spaces.shared) {
                self.update_shared_suspect(update, lane, elements, output);
                olds[lane] = self.shared.load(addresses[lane], size);
                changes |= !self.shared.store(addresses[lane], size, new(lane, olds[lane], false));
            }

            if let Some(register) = output {
                self.set_origin(outputs[index], mask, Origin::NONE);
                let values = &mut self.warp.registers.values[register];
                for_lanes(mask, |lane| values[lane] = olds[lane]);
                self.recognize_pointers(access.element, register, mask);
            }
        }
        self.acquire(access.strength.scope(), access.ordering, mask);
        self.polls = self.polls.saturating_add(u32::from(!changes));
        Ok(())
    }

    /// Reports the lanes of `mask` whose new value would come from unwritten global memory, and notes that
    /// their elements are now written.
    fn update_unwritten_global(
        &mut self,
        update: &Update,
        mask: Mask,
        elements: Elements<'_>,
    ) -> Result<()> {
        for lane in lanes(mask) {
            let place = elements.place(Memory::Global, lane);
            if update.reads && self.unwritten_in_global(1 << lane, elements) != 0 {
                let suspect = self.suspect(lane, Reason::Unwritten(place));
                self.rely_on_value(suspect, Effect::Atomic)?;
            }
            let region = self.launch.global().holding(place.address);
            if let Some(written) = region.and_then(|region| region.written.as_ref()) {
                written.set(place.addresses(), true);
            }
        }
        Ok(())
    }

    /// If a lane's old value in shared memory is suspect, makes its result and the new value suspect too.
    fn update_shared_suspect(
        &mut self,
        update: &Update,
        lane: usize,
        elements: Elements<'_>,
        output: Option<usize>,
    ) {
        let place = elements.place(Memory::Shared, lane);
        let suspect = if self.shared.written.has_any(place.address, place.bytes) {
            self.shared
                .has_suspects()
                .then(|| self.shared.suspect(place.address, elements.size))
                .flatten()
        } else {
            self.suspect(lane, Reason::Unwritten(place))
        };
        self.shared.written.set(place.addresses(), true);
        if suspect.is_some() {
            self.shared.set_suspect(place.address, elements.size, suspect.filter(|_| update.reads));
            output.into_iter().for_each(|it| self.warp.registers.set_suspect(it, lane, suspect));
        }
    }
}
