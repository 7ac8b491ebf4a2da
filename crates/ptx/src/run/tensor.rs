//! Executing the instructions of tensor cores: moving matrices between registers, memory and the arithmetic.
//!
//! In this file a matrix is a list of its elements by rows, and all 32 lanes are active.

use super::fault::Result;
use super::product::multiply;
use super::races::Order;
use super::registers::Value;
use super::turn::{Scratch, Turn};
use crate::code::{Instruction, Operand, Register};
use crate::lanes::{Mask, WARP, lanes};
use crate::tensor::{Fragment, Rows, Strided, Tensor};

const TILE: &Fragment = &Fragment::TILE;
/// The number of elements in a row of a tile, and of rows in a tile.
const SIDE: usize = TILE.rows;

impl Turn<'_> {
    pub(super) fn tensor(
        &mut self,
        tensor: &Tensor,
        Instruction { inputs, outputs, .. }: &Instruction,
        scratch: &mut Scratch,
    ) -> Result<()> {
        // PTX does not say which lane accesses which element of a matrix, so an instruction that accesses
        // memory counts as a `__syncwarp` on both sides.
        let note = if tensor.accesses_memory() { Order::synchronize_lanes } else { Order::meet };
        note(self.order, self.warp.index, Mask::MAX);
        match tensor {
            Tensor::Product(product) => {
                let (a, rest) = inputs.split_at(product.a.registers);
                let (b, c) = rest.split_at(product.b.registers);
                let [a, b, c] = [(&product.a, a), (&product.b, b), (&product.c, c)]
                    .map(|(fragment, registers)| self.gather(fragment, registers));
                self.scatter(&product.d, outputs, &multiply(product, [&a, &b, &c]));
            }
            Tensor::Transpose => {
                self.scatter(TILE, outputs, &transpose(&self.gather(TILE, inputs)))
            }
            Tensor::Load(strided) => self.load_strided(strided, inputs, outputs, scratch)?,
            Tensor::Store(strided) => self.store_strided(strided, inputs, scratch)?,
            Tensor::LoadTiles(rows) => self.load_tiles(rows, inputs[0], outputs, scratch)?,
            Tensor::StoreTiles(rows) => self.store_tiles(rows, inputs, scratch)?,
        }
        note(self.order, self.warp.index, Mask::MAX);
        Ok(())
    }

    /// Returns the matrix that the lanes hold in `registers`.
    fn gather(&self, fragment: &Fragment, registers: &[Operand]) -> Vec<Value> {
        let mut matrix = vec![Value::default(); fragment.rows * fragment.columns];
        let per_register = fragment.per_register();
        for slot in 0..fragment.per_lane() {
            let position = fragment.positions(slot);
            let register = registers[slot / per_register];
            for lane in 0..WARP {
                let (row, column) = position(lane);
                matrix[row * fragment.columns + column] =
                    unpack(self.value(register, lane), fragment, slot % per_register);
            }
        }
        matrix
    }

    /// Deals a matrix out to the lanes' `registers`.
    fn scatter(&mut self, fragment: &Fragment, registers: &[Register], matrix: &[Value]) {
        let per_register = fragment.per_register();
        for (index, &register) in registers.iter().enumerate() {
            let slots = index * per_register..(index + 1) * per_register;
            let positions = Vec::from_iter(slots.map(|slot| fragment.positions(slot)));
            for lane in 0..WARP {
                let elements = positions.iter().map(|position| {
                    let (row, column) = position(lane);
                    &matrix[row * fragment.columns + column]
                });
                self.set(register, lane, pack(elements, fragment));
            }
        }
    }

    /// Puts the address of each lane's element number `slot` into a register. Returns where each of those
    /// elements is in the matrix.
    fn aim(
        &mut self,
        strided: &Strided,
        inputs: &[Operand],
        slot: usize,
        to: Register,
    ) -> [usize; WARP] {
        let position = strided.fragment.positions(slot);
        std::array::from_fn(|lane| {
            let (row, column) = position(lane);
            let (line, within) = if strided.is_by_rows { (row, column) } else { (column, row) };
            let stride = u64::from(self.value(inputs[1], lane).bits as u32);
            let offset = (line as u64 * stride + within as u64) * strided.access.bytes();
            let start = self.value(inputs[0], lane);
            self.set(to, lane, Value { bits: start.bits.wrapping_add(offset), ..start });
            row * strided.fragment.columns + column
        })
    }

    fn load_strided(
        &mut self,
        strided: &Strided,
        inputs: &[Operand],
        outputs: &[Register],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let fragment = &strided.fragment;
        let mut matrix = vec![Value::default(); fragment.rows * fragment.columns];
        for slot in 0..fragment.per_lane() {
            let [address, element] = self.spare(Mask::MAX);
            let places = self.aim(strided, inputs, slot, address);
            self.load(&strided.access, Operand::Register(address), &[element], Mask::MAX, scratch)?;
            for (lane, place) in places.into_iter().enumerate() {
                matrix[place] = self.value(Operand::Register(element), lane);
            }
        }
        self.scatter(fragment, outputs, &matrix);
        Ok(())
    }

    fn store_strided(
        &mut self,
        strided: &Strided,
        inputs: &[Operand],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let matrix = self.gather(&strided.fragment, &inputs[2..]);
        let spare @ [address, element] = self.spare(Mask::MAX);
        for slot in 0..strided.fragment.per_lane() {
            for (lane, place) in self.aim(strided, inputs, slot, address).into_iter().enumerate() {
                self.set(element, lane, matrix[place]);
            }
            self.store(&strided.access, &spare.map(Operand::Register), Mask::MAX, scratch)?;
        }
        Ok(())
    }

    fn load_tiles(
        &mut self,
        rows: &Rows,
        address: Operand,
        outputs: &[Register],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let mask = lanes_with_rows(outputs.len());
        let parts = &self.spare::<SIDE>(mask)[..rows.access.count];
        self.load(&rows.access, address, parts, mask, scratch)?;
        let per_part = SIDE / parts.len();
        let element = |at: usize| {
            let part = self.value(Operand::Register(parts[at % SIDE / per_part]), at / SIDE);
            unpack(part, TILE, at % per_part)
        };
        let tiles = Vec::from_iter((0..outputs.len() * SIDE * SIDE).map(element));
        for (tile, &output) in tiles.chunks(SIDE * SIDE).zip(outputs) {
            let transposed = rows.is_transposed.then(|| transpose(tile));
            self.scatter(TILE, &[output], transposed.as_deref().unwrap_or(tile));
        }
        Ok(())
    }

    fn store_tiles(
        &mut self,
        rows: &Rows,
        inputs: &[Operand],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let tile = |register| {
            let tile = self.gather(TILE, register);
            if rows.is_transposed { transpose(&tile) } else { tile }
        };
        let tiles = Vec::from_iter(inputs[1..].chunks(1).flat_map(tile));
        let mask = lanes_with_rows(inputs.len() - 1);
        let parts = &self.spare::<SIDE>(mask)[..rows.access.count];
        for (lane, row) in lanes(mask).zip(tiles.chunks(SIDE)) {
            for (&part, elements) in parts.iter().zip(row.chunks(SIDE / parts.len())) {
                self.set(part, lane, pack(elements.iter(), TILE));
            }
        }
        let operands =
            inputs[..1].iter().copied().chain(parts.iter().copied().map(Operand::Register));
        self.store(&rows.access, &Vec::from_iter(operands), mask, scratch)
    }
}

/// Returns the lanes that give the addresses of the rows of this many tiles.
fn lanes_with_rows(tiles: usize) -> Mask {
    Mask::MAX >> (WARP - SIDE * tiles)
}

fn transpose(tile: &[Value]) -> Vec<Value> {
    (0..tile.len()).map(|at| tile[at % SIDE * SIDE + at / SIDE]).collect()
}

/// Returns element number `index` of a register.
#[inline]
fn unpack(register: Value, fragment: &Fragment, index: usize) -> Value {
    let ty = fragment.element;
    Value { bits: ty.truncate(register.bits >> (index as u32 * ty.bits)), ..register }
}

/// Returns the register that has these elements, with the first in its lowest bits.
#[inline]
fn pack<'a>(elements: impl Iterator<Item = &'a Value>, fragment: &Fragment) -> Value {
    let ty = fragment.element;
    (0..).zip(elements).fold(Value::default(), |register, (index, element)| Value {
        bits: register.bits | ty.truncate(element.bits) << (index * ty.bits),
        suspect: register.suspect.or(element.suspect),
        ..register
    })
}
