//! The instructions of tensor cores, through Ampere and Ada.

use super::formula::Modifiers;
use super::memory::locate;
use super::scope::Scopes;
use crate::code::{Access, Op, Operand, Parts, Register};
use crate::float::{Format, Rounding};
use crate::refusal::Result;
use crate::syntax::tree;
use crate::tensor::{Fragment, Product, Rows, Strided, Tensor};
use crate::types::{Space, Type, TypeClass};

const F16: Type = Type::new(TypeClass::Float(Format::F16), 16);
const F32: Type = Type::new(TypeClass::Float(Format::F32), 32);
const F64: Type = Type::new(TypeClass::Float(Format::F64), 64);

/// The sizes of a product: A is `m` by `k`, and B is `k` by `n`.
#[derive(Clone, Copy)]
struct Shape {
    m: usize,
    n: usize,
    k: usize,
}

impl Shape {
    fn parse(name: &str) -> Option<Self> {
        let (m, rest) = name.strip_prefix('m')?.split_once('n')?;
        let (n, k) = rest.split_once('k')?;
        let size = |text: &str| text.parse::<u8>().ok().map(usize::from);
        Some(Self { m: size(m)?, n: size(n)?, k: size(k)? })
    }

    /// Whether `mma` has this shape for factors of this type. Volta's `m8n8k4` of `f16` is left out, since
    /// it is four separate products.
    fn suits_mma(self, factor: Type) -> bool {
        let tile = if factor == F64 { 4 } else { 128 / factor.bits as usize };
        match (self.m, self.n) {
            (16, 8) => self.k == tile || self.k == 2 * tile || (factor, self.k) == (F64, 16),
            (8, 8) => self.k == tile && (factor.is_integer() || factor == F64),
            _ => false,
        }
    }

    /// Whether `wmma` has this shape for factors of this type.
    fn suits_wmma(self, factor: Type) -> bool {
        match (self.m, self.n, self.k) {
            (16, 16, 16) | (32, 8, 16) | (8, 32, 16) => {
                factor.bits == if factor.is_integer() { 8 } else { 16 }
            }
            (16, 16, 8) => factor.format() == Some(Format::TF32),
            (8, 8, 4) => factor == F64,
            _ => false,
        }
    }

    fn is_of_wmma(self) -> bool {
        matches!((self.m, self.n, self.k), (16, 16, 8 | 16) | (32, 8, 16) | (8, 32, 16) | (8, 8, 4))
    }
}

/// Returns the types in which products of this type can be summed.
fn accumulators(factor: Type) -> &'static [Type] {
    match factor.kind {
        TypeClass::Signed | TypeClass::Unsigned if matches!(factor.bits, 4 | 8) => &[Type::S32],
        TypeClass::Float(Format::F16 | Format::E4M3 | Format::E5M2) => &[F16, F32],
        TypeClass::Float(Format::BF16 | Format::TF32) => &[F32],
        TypeClass::Float(Format::F64) => &[F64],
        _ => &[],
    }
}

/// Describes a factor of `wmma`, which has 8 registers for `f16` whatever its shape.
fn wmma_factor(element: Type, rows: usize, columns: usize) -> Fragment {
    let mut fragment = Fragment::factor(element, rows, columns);
    if element == F16 {
        fragment.registers = 8;
    }
    fragment
}

/// Returns `None` for an instruction that the interpreter does not support.
pub(super) fn decode<'a>(
    opcode: &str,
    modifiers: &mut Modifiers<'_>,
    operands: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Option<Parts>> {
    modifiers.has("sync");
    modifiers.has("aligned");
    let tensor = match opcode {
        "mma" => product(false, modifiers),
        "wmma" if modifiers.has("mma") => product(true, modifiers),
        "wmma" => strided(modifiers),
        _ => tiles(opcode, modifiers),
    };
    let Some(mut tensor) = tensor else { return Ok(None) };
    let (outputs, inputs) = match (&mut tensor, operands) {
        (Tensor::Product(product), [d, a, b, c]) => {
            let mut inputs = Vec::new();
            for (operand, fragment) in [(a, product.a), (b, product.b), (c, product.c)] {
                inputs.extend(read(operand, fragment, 1, scopes)?);
            }
            (written(d, product.d.registers, scopes)?, inputs)
        }
        (Tensor::Load(matrix), [to, address, stride @ ..]) if stride.len() < 2 => (
            written(to, matrix.fragment.registers, scopes)?,
            place(matrix, address, stride, scopes)?,
        ),
        (Tensor::Store(matrix), [address, from, stride @ ..]) if stride.len() < 2 => {
            let place = place(matrix, address, stride, scopes)?;
            (Vec::new(), [place, read(from, matrix.fragment, 1, scopes)?].concat())
        }
        (Tensor::LoadTiles(rows), [to, address]) => {
            let Some(count) = modifiers.count("x", &[1, 2, 4]) else { return Ok(None) };
            (written(to, count, scopes)?, vec![locate(address, &mut rows.access, scopes)?])
        }
        (Tensor::StoreTiles(rows), [address, from]) => {
            let Some(count) = modifiers.count("x", &[1, 2, 4]) else { return Ok(None) };
            let address = vec![locate(address, &mut rows.access, scopes)?];
            (Vec::new(), [address, read(from, Fragment::TILE, count, scopes)?].concat())
        }
        (Tensor::Transpose, [to, from]) => {
            (written(to, 1, scopes)?, read(from, Fragment::TILE, 1, scopes)?)
        }
        _ => return Err(scopes.malformed("the instruction has the wrong number of operands")),
    };
    Ok(Some(Parts { op: Op::Tensor(Box::new(tensor)), outputs, inputs }))
}

fn product(is_wmma: bool, modifiers: &mut Modifiers<'_>) -> Option<Tensor> {
    let shape @ Shape { m, n, k } = modifiers.parse(Shape::parse)?;
    // The layouts of `wmma.mma` only repeat those of its loads, which have already arranged the elements.
    let layouts = [modifiers.one_of(&["row", "col"])?, modifiers.one_of(&["row", "col"])?];
    let [d, a, b, c] = match Vec::from_iter(std::iter::from_fn(|| modifiers.packed_type()))[..] {
        [d, c] if is_wmma => [d, F16, F16, c],
        [d, a, b, c] => [d, a, b, c],
        _ => return None,
    };
    let has_shape = |factor| {
        if is_wmma {
            shape.suits_wmma(factor)
        } else {
            layouts == ["row", "col"] && shape.suits_mma(factor)
        }
    };
    let suits =
        |factor| [c, d].iter().all(|it| accumulators(factor).contains(it)) && has_shape(factor);
    if a.bits != b.bits || !suits(a) || !suits(b) {
        return None;
    }
    let factor = if is_wmma { wmma_factor } else { Fragment::factor };
    let rounding = if d == F64 { modifiers.rounding("") } else { None };
    Some(Tensor::Product(Product {
        a: factor(a, m, k),
        b: factor(b, n, k),
        c: Fragment::accumulator(c, m, n),
        d: Fragment::accumulator(d, m, n),
        rounding: rounding.unwrap_or(Rounding::NearestEven),
        saturates: d.is_integer() && modifiers.has("satfinite"),
    }))
}

fn strided(modifiers: &mut Modifiers<'_>) -> Option<Tensor> {
    let is_load = modifiers.one_of(&["load", "store"])? == "load";
    let matrix = modifiers.one_of(if is_load { &["a", "b", "c"] } else { &["d"] })?;
    let shape @ Shape { m, n, k } =
        modifiers.parse(Shape::parse).filter(|shape| shape.is_of_wmma())?;
    let is_row_major = modifiers.one_of(&["row", "col"])? == "row";
    let space = modifiers.parse(Space::parse).unwrap_or(Space::Generic);
    let element = modifiers.packed_type()?;
    let fragment = match matrix {
        "a" if shape.suits_wmma(element) => wmma_factor(element, m, k),
        "b" if shape.suits_wmma(element) => wmma_factor(element, n, k),
        "c" | "d" if [F16, F32, F64, Type::S32].contains(&element) => {
            Fragment::accumulator(element, m, n)
        }
        _ => return None,
    };
    let access = Access::plain(space, element, 1);
    let matrix = Strided { fragment, access, is_by_rows: is_row_major != (matrix == "b") };
    Some(if is_load { Tensor::Load(matrix) } else { Tensor::Store(matrix) })
}

fn tiles(opcode: &str, modifiers: &mut Modifiers<'_>) -> Option<Tensor> {
    modifiers.one_of(&["m8n8"])?;
    modifiers.one_of(&["b16"])?;
    let is_transposed = modifiers.has("trans");
    if opcode == "movmatrix" {
        return is_transposed.then_some(Tensor::Transpose);
    }
    let space = modifiers.parse(Space::parse).unwrap_or(Space::Generic);
    // A transposition separates the halves of a word, of which only one may have been written.
    let access = if is_transposed {
        Access::plain(space, Fragment::TILE.element, 8)
    } else {
        Access::plain(space, Type::U32, 4)
    };
    let rows = Rows { access, is_transposed };
    Some(if opcode == "ldmatrix" { Tensor::LoadTiles(rows) } else { Tensor::StoreTiles(rows) })
}

/// Returns the address and the stride of a matrix. Without a stride, the matrix has no gaps.
fn place<'a>(
    matrix: &mut Strided,
    address: &tree::Operand<'a>,
    stride: &[tree::Operand<'a>],
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Vec<Operand>> {
    let Fragment { rows, columns, .. } = matrix.fragment;
    let stride = match stride.first() {
        Some(stride) => scopes.input(stride, Type::U32)?,
        None => Operand::number(if matrix.is_by_rows { columns } else { rows } as u64),
    };
    Ok(vec![locate(address, &mut matrix.access, scopes)?, stride])
}

/// Returns the registers of `count` fragments.
fn read<'a>(
    operand: &tree::Operand<'a>,
    fragment: Fragment,
    count: usize,
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Vec<Operand>> {
    let is_plain = fragment.element == F32 || fragment.element == F64;
    let inputs = scopes.inputs(operand, if is_plain { fragment.element } else { Type::U32 })?;
    counted(inputs, count * fragment.registers, scopes)
}

fn written<'a>(
    operand: &tree::Operand<'a>,
    count: usize,
    scopes: &mut Scopes<'a, '_, '_>,
) -> Result<Vec<Register>> {
    counted(scopes.outputs(operand)?, count, scopes)
}

fn counted<T>(registers: Vec<T>, count: usize, scopes: &Scopes<'_, '_, '_>) -> Result<Vec<T>> {
    if registers.len() != count {
        return Err(scopes.malformed(format!(
            "a fragment has {} registers, but needs {count}",
            registers.len()
        )));
    }
    Ok(registers)
}
