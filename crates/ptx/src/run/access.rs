//! Loads, stores and atomics.

use std::sync::atomic::{Ordering, fence};

use super::fault::{Cause, Fault, Result, Unwritten};
use super::locate::{AccessKind, Spaces};
use super::races::{Accessor, Conflict};
use super::registers::Value;
use super::turn::{Scratch, Turn};
use super::{global, words};
use crate::code::{Access, Instruction, Operand, Operands, Register, Strength, Update};
use crate::lanes::{Lanes, Mask, WARP, for_lanes, lanes};
use crate::regions::Origin;
use crate::types::{Space, Type};

/// One element of a vector, in each lane.
#[derive(Clone, Copy)]
pub(super) struct Elements<'a> {
    addresses: &'a Lanes,
    pub(super) offset: u64,
    pub(super) size: usize,
}

impl<'a> Elements<'a> {
    pub(super) fn new(access: &Access, addresses: &'a Lanes, index: usize) -> Self {
        let size = access.element.bytes();
        Self { addresses, offset: (index * size) as u64, size }
    }

    #[inline]
    pub(super) fn at(self, lane: usize) -> u64 {
        self.addresses[lane] + self.offset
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
        if let (&[output], Some((bits, origin))) = (outputs, self.parameter(access, base)) {
            self.copy(Operand::Constant(bits, origin), output, mask, addresses);
            return Ok(());
        }
        let spaces = self.locate(access, base, AccessKind::Read, mask, addresses)?;
        for (index, &output) in outputs.iter().enumerate() {
            self.set_origin(output, mask, Origin::NONE);
            let register = self.register(output);
            let elements = Elements::new(access, addresses, index);
            self.load_elements(access, spaces, elements, register)?;
            if access.element.is_signed() {
                let values = &mut self.warp.registers.values[register];
                for_lanes(mask, |lane| values[lane] = access.element.extend(values[lane]));
            }
            self.recognize_pointers(access.element, register, spaces.global | spaces.shared);
        }
        if matches!(access.strength, Strength::Volatile | Strength::Atomic) {
            self.polls = self.polls.saturating_add(1);
            self.after_strong_read();
        }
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
        Value { bits: words::extract(word, at, size), origin, unwritten: None }
    }

    #[inline]
    fn load_elements(
        &mut self,
        access: &Access,
        spaces: Spaces,
        elements: Elements<'_>,
        register: usize,
    ) -> Result<()> {
        let Elements { addresses, offset, size } = elements;
        if spaces.global != 0 {
            let values = &mut self.warp.registers.values[register];
            // SAFETY: `locate` has checked the addresses of these lanes.
            unsafe { global::load(spaces.global, addresses, offset, size, values) };
        }
        if spaces.shared != 0 {
            let unwritten = self.note_reads(access, spaces.shared, elements)?;
            let values = &mut self.warp.registers.values[register];
            for_lanes(spaces.shared, |lane| {
                values[lane] = self.shared.load(elements.at(lane), size)
            });
            for lane in lanes(if self.shared.has_unwritten() { spaces.shared } else { unwritten }) {
                let read = self.unwritten_at(lane, elements, unwritten);
                self.warp.registers.set_unwritten(register, lane, read);
            }
        }
        for lane in lanes(spaces.local) {
            self.warp.registers.set(
                register,
                lane,
                self.warp.local.load(lane, elements.at(lane), size),
            );
        }
        for lane in lanes(spaces.parameter) {
            self.warp.registers.set(register, lane, self.parameter_at(elements.at(lane), size));
        }
        Ok(())
    }

    /// Infers the origins of loaded pointers from their values, because global and shared memory do
    /// not store origins.
    #[inline]
    fn recognize_pointers(&mut self, ty: Type, register: usize, mask: Mask) {
        if ty.bits == 64 && ty.is_integer() {
            let global = self.launch.global();
            let registers = &mut self.warp.registers;
            for lane in lanes(mask) {
                let origin = global.origin_of(registers.values[register][lane]);
                registers.origins[register].set_one(lane, origin);
            }
        }
    }

    #[inline]
    pub(super) fn store(
        &mut self,
        access: &Access,
        inputs: &[Operand],
        mask: Mask,
        [addresses, values, ..]: &mut Scratch,
    ) -> Result<()> {
        let spaces = self.locate(access, inputs[0], AccessKind::Write, mask, addresses)?;
        let has_unwritten = self.warp.registers.has_unwritten();
        if has_unwritten {
            self.require_written(&inputs[1..], spaces.global, "is stored to global memory")?;
        }
        if access.strength != Strength::Plain {
            self.before_strong_write();
        }
        for (index, &input) in inputs[1..].iter().enumerate() {
            let elements @ Elements { offset, size, .. } = Elements::new(access, addresses, index);
            self.read(input, values);
            // SAFETY: `locate` has checked the addresses of these lanes, for a write.
            unsafe { global::store(spaces.global, addresses, offset, size, values) };
            if spaces.shared != 0 {
                self.store_shared(access, spaces.shared, elements, values)?;
            }
            if has_unwritten || self.shared.has_unwritten() {
                for lane in lanes(spaces.shared) {
                    self.shared.set_unwritten(
                        elements.at(lane),
                        size,
                        self.value(input, lane).unwritten,
                    );
                }
            }
            for lane in lanes(spaces.local) {
                self.warp.local.store(lane, elements.at(lane), size, self.value(input, lane));
            }
        }
        Ok(())
    }

    pub(super) fn store_shared(
        &mut self,
        access: &Access,
        mask: Mask,
        elements: Elements<'_>,
        values: &Lanes,
    ) -> Result<()> {
        let by = self.accessor(access);
        for lane in lanes(mask) {
            let index = elements.at(lane);
            let size = elements.size;
            let is_same = self.shared.store(index, size, values[lane]);
            let noted = self.shared.races.write(by, index, size, is_same);
            noted.map_err(|other| self.race(AccessKind::Write, lane, elements, &other))?;
        }
        Ok(())
    }

    pub(super) fn atomic(
        &mut self,
        access: &Access,
        update: &Update,
        Instruction { inputs, outputs, .. }: &Instruction,
        mask: Mask,
        [addresses, values, swaps, olds]: &mut Scratch,
    ) -> Result<()> {
        let spaces = self.locate(access, inputs[0], AccessKind::Update, mask, addresses)?;
        self.before_strong_write();
        self.after_strong_read();
        self.read(inputs[inputs.len() - 1], swaps);
        let by = self.accessor(access);
        let mut changes = false;
        for index in 0..access.count {
            let elements @ Elements { size, .. } = Elements::new(access, addresses, index);
            self.read(inputs[1 + index], values);
            let new = |lane: usize, old, is_global| {
                let operands = Operands { old, value: values[lane], swap: swaps[lane], is_global };
                words::extract((update.apply)(access.element, operands), 0, size)
            };
            for lane in lanes(spaces.global) {
                // SAFETY: `locate` has checked the address of this lane, for a write.
                olds[lane] =
                    unsafe { global::update(elements.at(lane), size, |old| new(lane, old, true)) };
                changes = changes || new(lane, olds[lane], true) != olds[lane];
            }
            let output = outputs.get(index).map(|&output| self.register(output));
            for lane in lanes(spaces.shared) {
                let unwritten = self.note_reads(access, 1 << lane, elements)?;
                let at = elements.at(lane);
                let read = self.unwritten_at(lane, elements, unwritten);
                let noted = self.shared.races.write(by, at, size, false);
                noted.map_err(|other| self.race(AccessKind::Update, lane, elements, &other))?;
                olds[lane] = self.shared.load(at, size);
                changes |= !self.shared.store(at, size, new(lane, olds[lane], false));
                if read.is_some() {
                    self.shared.set_unwritten(at, size, read.filter(|_| update.reads));
                    output
                        .into_iter()
                        .for_each(|it| self.warp.registers.set_unwritten(it, lane, read));
                }
            }
            if let Some(register) = output {
                self.set_origin(outputs[index], mask, Origin::NONE);
                let values = &mut self.warp.registers.values[register];
                for_lanes(mask, |lane| values[lane] = olds[lane]);
                self.recognize_pointers(access.element, register, mask);
            }
        }
        self.polls = self.polls.saturating_add(u32::from(!changes));
        Ok(())
    }

    /// Loads `size` bytes that are `offset` after a generic pointer, on behalf of `lane`.
    pub(super) fn load_one(
        &mut self,
        pointer: Value,
        offset: u64,
        size: usize,
        lane: usize,
    ) -> Result<u64> {
        let element = Type { bits: 8 * size as u32, ..Type::U64 };
        let access = Access { offset, ..Access::plain(Space::Generic, element, 1) };
        let base = Operand::Constant(pointer.bits, pointer.origin);
        let mut addresses = [0; WARP];
        let spaces = self.locate(&access, base, AccessKind::Read, 1 << lane, &mut addresses)?;
        let [spare] = self.spare(1 << lane).map(|spare| self.register(spare));
        self.load_elements(&access, spaces, Elements::new(&access, &addresses, 0), spare)?;
        let Value { bits, unwritten, .. } = self.warp.registers.get(spare, lane);
        unwritten.map_or(Ok(bits), |read| Err(self.unwritten_fault(read, "is printed")))
    }

    #[inline]
    fn accessor(&self, access: &Access) -> Accessor {
        let is_atomic = match access.strength {
            Strength::Plain => false,
            // A `volatile` access counts as atomic only in a kernel that has flags or locks.
            // Elsewhere, `volatile` is no substitute for a barrier.
            Strength::Volatile => self.launch.kernel.signals,
            Strength::Speculative | Strength::Atomic => true,
        };
        Accessor { warp: self.warp.index, at: self.at as u32, is_atomic }
    }

    /// Checks reads of shared memory for races, and returns the lanes that read unwritten bytes.
    #[inline]
    pub(super) fn note_reads(
        &mut self,
        access: &Access,
        mask: Mask,
        elements: Elements<'_>,
    ) -> Result<Mask> {
        let by = self.accessor(access);
        let noted = self.shared.races.read(by, mask, |lane| elements.at(lane), elements.size);
        noted.map_err(|(lane, other)| self.race(AccessKind::Read, lane, elements, &other))
    }

    /// Returns the read of unwritten memory that a lane's element derives from, if any. For the
    /// lanes in `unwritten`, that is the current instruction's read.
    fn unwritten_at(
        &self,
        lane: usize,
        elements: Elements<'_>,
        unwritten: Mask,
    ) -> Option<Unwritten> {
        let index = elements.at(lane);
        let size = elements.size;
        if unwritten & 1 << lane == 0 {
            return self.shared.has_unwritten().then(|| self.shared.unwritten(index, size))?;
        }
        let thread = self.thread(lane) as u16;
        Some(Unwritten { at: self.at as u32, index: index as u32, thread, bytes: size as u8 })
    }

    #[cold]
    fn race(
        &self,
        touch: AccessKind,
        lane: usize,
        elements: Elements<'_>,
        other: &Conflict,
    ) -> Box<Fault> {
        let message = format!(
            "race on shared memory: {} at {}, which warp {} {} at {}, with no barrier in between",
            touch.describe(elements.size as u64),
            self.shared.describe_index(self.launch, elements.at(lane)),
            other.warp,
            other.verb,
            self.launch.describe(other.at),
        );
        self.fault_of(Cause::Race, lane, message)
    }

    fn before_strong_write(&mut self) {
        if self.launch.kernel.signals {
            fence(Ordering::SeqCst);
            self.shared.races.send_signal(self.warp.index);
        }
    }

    fn after_strong_read(&mut self) {
        if self.launch.kernel.signals {
            fence(Ordering::SeqCst);
            self.shared.races.receive_signals(self.warp.index);
        }
    }
}
