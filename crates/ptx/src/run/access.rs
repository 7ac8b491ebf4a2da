//! Loads and stores.

use std::sync::atomic::{Ordering::SeqCst, fence};

use super::fault::Result;
use super::locate::Spaces;
use super::place::{Memory, Place};
use super::races::{Action, Harm};
use super::registers::Value;
use super::suspects::{Effect, Reason};
use super::turn::{Scratch, Turn};
use super::{global, words};
use crate::code::{Access, Operand, Ordering, Register, Scope};
use crate::lanes::{Lanes, Mask, WARP, for_lanes, for_runs, lanes, select};
use crate::regions::Origin;
use crate::types::{Space, Type};

/// The most elements in a vector.
const MOST_ELEMENTS: usize = 8;

/// One element of a vector, in each lane.
#[derive(Clone, Copy)]
pub(super) struct Elements<'a> {
    addresses: &'a Lanes,
    pub(super) offset: u64,
    pub(super) size: usize,
    /// The size of the whole vector.
    whole: u64,
}

impl<'a> Elements<'a> {
    pub(super) fn new(access: &Access, addresses: &'a Lanes, index: usize) -> Self {
        let size = access.element.bytes();
        Self { addresses, offset: (index * size) as u64, size, whole: access.bytes() }
    }

    #[inline]
    pub(super) fn at(self, lane: usize) -> u64 {
        self.addresses[lane] + self.offset
    }

    pub(super) fn place(self, memory: Memory, lane: usize) -> Place {
        Place { memory, address: self.at(lane), bytes: self.size as u64 }
    }
}

impl Turn<'_> {
    #[inline]
    pub(super) fn load(
        &mut self,
        access: &Access,
        base: Operand,
        outputs: &[Register],
        mask: Mask,
        [addresses, ..]: &mut Scratch,
    ) -> Result<()> {
        match (outputs, self.parameter(access, base)) {
            (&[output], Some((bits, origin))) => {
                self.copy(Operand::Constant(bits, origin), output, mask, addresses);
                Ok(())
            }
            _ => self.load_located(access, base, outputs, mask, addresses),
        }
    }

    #[inline(never)]
    fn load_located(
        &mut self,
        access: &Access,
        base: Operand,
        outputs: &[Register],
        mask: Mask,
        addresses: &mut Lanes,
    ) -> Result<()> {
        let spaces = self.locate(access, base, Action::Read, mask, addresses)?;
        for (index, &output) in outputs.iter().enumerate() {
            self.set_origin(output, mask, Origin::NONE);
            let register = self.register(output);
            self.load_elements(spaces, Elements::new(access, addresses, index), register);
            if access.element.is_signed() {
                let values = &mut self.warp.registers.values[register];
                for_lanes(mask, |lane| values[lane] = access.element.extend(values[lane]));
            }
            self.recognize_pointers(access.element, register, spaces.global | spaces.shared);
        }
        let scope = access.strength.scope();
        for (memory, mask) in [(Memory::Global, spaces.writable), (Memory::Shared, spaces.shared)] {
            if mask != 0 {
                self.record((memory, mask), (Action::Read, access), addresses, |_| 0);
                self.suspect_unordered(memory, access, addresses, outputs);
                self.raise_hazards(memory, (Action::Read, access), addresses)?;
            }
        }
        self.polls = self.polls.saturating_add(scope.is_some().into());
        self.acquire(scope, access.ordering, mask);
        Ok(())
    }

    /// The fast path for loading a kernel parameter by name, which gives the same value in all
    /// lanes. Returns `None` for any other load, and for one that is out of bounds or misaligned.
    #[inline]
    fn parameter(&self, access: &Access, base: Operand) -> Option<(u64, Origin)> {
        let (Space::Parameter, Operand::Constant(base, _)) = (access.space, base) else {
            return None;
        };
        let at = base.wrapping_add(access.offset);
        let size = access.element.bytes();
        let is_valid = at.checked_add(size as u64)? <= self.launch.parameter_bytes
            && at & (size as u64 - 1) == 0;
        let Value { bits, origin, .. } = is_valid.then(|| self.parameter_at(at, size))?;
        Some((if access.element.is_signed() { access.element.extend(bits) } else { bits }, origin))
    }

    #[inline]
    fn parameter_at(&self, at: u64, size: usize) -> Value {
        let (word, origin) = self.launch.parameters[at as usize / 8];
        let origin = if size == 8 { origin } else { Origin::NONE };
        Value { bits: words::extract(word, at, size), origin, suspect: None }
    }

    #[inline]
    fn load_elements(&mut self, spaces: Spaces, elements: Elements<'_>, register: usize) {
        let Elements { addresses, offset, size, .. } = elements;
        if spaces.global != 0 {
            let values = &mut self.warp.registers.values[register];
            // SAFETY: `locate` has checked the addresses of these lanes.
            unsafe { global::load(spaces.global, addresses, offset, size, values) };
            let unwritten = self.unwritten_in_global(spaces.unwritten, elements);
            self.suspect_unwritten(Memory::Global, unwritten, elements, register);
        }
        if spaces.shared != 0 {
            let (values, shared) = (&mut self.warp.registers.values[register], &*self.shared);
            let unwritten = select(spaces.shared, |lane| {
                values[lane] = shared.load(elements.at(lane), size);
                !shared.written.has_any(elements.at(lane), size as u64)
            });
            for lane in lanes(if shared.has_suspects() { spaces.shared } else { 0 }) {
                self.warp.registers.set_suspect(
                    register,
                    lane,
                    shared.suspect(elements.at(lane), size),
                );
            }
            self.suspect_unwritten(Memory::Shared, unwritten, elements, register);
        }
        if spaces.local != 0 {
            let unwritten = select(spaces.local, |lane| {
                self.warp.registers.set(
                    register,
                    lane,
                    self.warp.local.load(lane, elements.at(lane), size),
                );
                !self.warp.local.is_written(lane, elements.at(lane), size)
            });
            self.suspect_unwritten(Memory::Local, unwritten, elements, register);
        }
        for lane in lanes(spaces.parameter) {
            self.warp.registers.set(register, lane, self.parameter_at(elements.at(lane), size));
        }
    }

    /// Returns the lanes of `mask` whose element has no written byte.
    #[inline]
    pub(super) fn unwritten_in_global(&self, mask: Mask, elements: Elements<'_>) -> Mask {
        select(mask, |lane| !self.has_written_byte(lane, elements.place(Memory::Global, lane)))
    }

    /// One written byte makes an element count as written, since a kernel may load a whole word of small
    /// values and use only some of them.
    fn has_written_byte(&self, lane: usize, Place { memory, address, bytes }: Place) -> bool {
        match memory {
            Memory::Global => {
                let written =
                    self.launch.global().holding(address).and_then(|it| it.written.as_ref());
                written.is_none_or(|written| written.has_any(address, bytes))
            }
            Memory::Shared => self.shared.written.has_any(address, bytes),
            Memory::Local => {
                (address..address + bytes).any(|byte| self.warp.local.is_written(lane, byte, 1))
            }
        }
    }

    #[inline]
    fn suspect_unwritten(
        &mut self,
        memory: Memory,
        mask: Mask,
        elements: Elements<'_>,
        register: usize,
    ) {
        for lane in lanes(mask) {
            let whole = Place { memory, address: elements.addresses[lane], bytes: elements.whole };
            let reason = if self.has_written_byte(lane, whole) {
                Reason::UnwrittenPart
            } else {
                Reason::Unwritten
            };
            let suspect = self.suspect(lane, reason(elements.place(memory, lane)));
            self.warp.registers.set_suspect(register, lane, suspect);
        }
    }

    /// Takes the hazards of a load whose harm depends on how the values are used, and makes those values
    /// suspect.
    #[inline]
    fn suspect_unordered(
        &mut self,
        memory: Memory,
        access: &Access,
        addresses: &Lanes,
        outputs: &[Register],
    ) {
        while let Some(index) = self.hazards.iter().position(|(_, it)| it.harm != Harm::Always) {
            let (lane, hazard) = self.hazards.remove(index);
            let place = Place { memory, address: addresses[lane], bytes: access.bytes() };
            let Some(suspect) = self.suspect(lane, Reason::Unordered(place, hazard)) else {
                continue;
            };
            for &output in outputs {
                let register = self.register(output);
                self.warp.registers.set_suspect(register, lane, Some(suspect));
            }
        }
    }

    /// Takes and reports the hazards of the access that has just been recorded.
    #[inline]
    pub(super) fn raise_hazards(
        &mut self,
        memory: Memory,
        (action, access): (Action, &Access),
        addresses: &Lanes,
    ) -> Result<()> {
        if self.hazards.is_empty() {
            return Ok(());
        }
        std::mem::take(&mut self.hazards).into_iter().try_for_each(|(lane, hazard)| {
            let place = Place { memory, address: addresses[lane], bytes: access.bytes() };
            let later = (self.thread(lane), action);
            self.raise(hazard.check, lane, || self.describe_hazard(hazard, later, place))
        })
    }

    /// Infers the origins of loaded pointers from their values, because global and shared memory do
    /// not store origins.
    #[inline]
    pub(super) fn recognize_pointers(&mut self, ty: Type, register: usize, mask: Mask) {
        if ty.bits == 64 && ty.is_integer() {
            let global = self.launch.global();
            let registers = &mut self.warp.registers;
            for lane in lanes(mask) {
                let origin = global.origin_of(registers.values[register][lane]);
                registers.origins[register].set_one(lane, origin);
            }
        }
    }

    #[inline(never)]
    pub(super) fn store(
        &mut self,
        access: &Access,
        inputs: &[Operand],
        mask: Mask,
        [addresses, first, ..]: &mut Scratch,
    ) -> Result<()> {
        let (base, inputs) = (inputs[0], &inputs[1..]);
        let spaces = self.locate(access, base, Action::Write, mask, addresses)?;
        self.rely_on(inputs, spaces.global, Effect::GlobalStore)?;
        self.release(access.strength.scope(), access.ordering, mask);

        let mut vector;
        let values = match inputs {
            [_] => std::slice::from_mut(first),
            _ => {
                vector = [[0; WARP]; MOST_ELEMENTS];
                &mut vector[..inputs.len()]
            }
        };
        inputs.iter().zip(&mut *values).for_each(|(&input, values)| self.read(input, values));
        let elements = || (0..).map(|index| Elements::new(access, addresses, index)).zip(&*values);

        if spaces.global != 0 {
            let store = |mask| {
                elements().fold(mask, |same, (Elements { offset, size, .. }, values)| {
                    // SAFETY: `locate` has checked the addresses of these lanes, for a write.
                    same & unsafe { global::store(mask, addresses, offset, size, values) }
                })
            };
            self.record((Memory::Global, spaces.global), (Action::Write, access), addresses, store);
            self.raise_hazards(Memory::Global, (Action::Write, access), addresses)?;
        }
        if spaces.shared != 0 {
            let same = elements().fold(spaces.shared, |same, (it, values)| {
                same & select(spaces.shared, |lane| {
                    self.shared.store(it.at(lane), it.size, values[lane])
                })
            });
            for_runs(spaces.shared, addresses, access.bytes(), |run| {
                self.shared.written.set(run, true)
            });
            self.record(
                (Memory::Shared, spaces.shared),
                (Action::Write, access),
                addresses,
                |_| same,
            );
            self.raise_hazards(Memory::Shared, (Action::Write, access), addresses)?;
        }
        for ((elements, _), &input) in elements().zip(inputs) {
            let changed =
                if self.shared.has_suspects() { Mask::MAX } else { self.suspect_lanes(&[input]) };
            for lane in lanes(spaces.shared & changed) {
                self.shared.set_suspect(
                    elements.at(lane),
                    elements.size,
                    self.value(input, lane).suspect,
                );
            }
            for lane in lanes(spaces.local) {
                self.warp.local.store(
                    lane,
                    elements.at(lane),
                    elements.size,
                    self.value(input, lane),
                );
            }
        }
        Ok(())
    }

    /// Loads `size` bytes that are `offset` after a generic pointer, on behalf of `lane`.
    pub(super) fn load_one(
        &mut self,
        pointer: Value,
        offset: u64,
        size: usize,
        lane: usize,
    ) -> Result<Value> {
        let element = Type { bits: 8 * size as u32, ..Type::U64 };
        let access = Access { offset, ..Access::plain(Space::Generic, element, 1) };
        let base = Operand::Constant(pointer.bits, pointer.origin);
        let spare = self.spare::<1>(1 << lane);
        self.load(&access, base, &spare, 1 << lane, &mut Scratch::default())?;
        Ok(self.value(Operand::Register(spare[0]), lane))
    }

    /// Does what must come before a write of this scope. A weak write has none.
    #[inline]
    pub(super) fn release(&mut self, scope: Option<Scope>, ordering: Ordering, mask: Mask) {
        if let Some(scope) = scope.filter(|_| ordering.releases) {
            // The blocks that this one synchronizes with may run on other threads of the host.
            fence(SeqCst);
            self.order.release(self.warp.index, mask, scope);
        }
    }

    /// Does what must come after a read of this scope. A weak read has none.
    #[inline]
    pub(super) fn acquire(&mut self, scope: Option<Scope>, ordering: Ordering, mask: Mask) {
        if let Some(scope) = scope.filter(|_| ordering.acquires) {
            fence(SeqCst);
            self.order.acquire(self.warp.index, mask, scope);
        }
    }
}
