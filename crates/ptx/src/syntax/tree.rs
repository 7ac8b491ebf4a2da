//! PTX as it is written.

use crate::float::{Format, Rounding};
use crate::types::{Space, Type};

#[derive(Default)]
pub(crate) struct Unit<'a> {
    /// The version of PTX, such as `8.4`.
    pub(crate) version: &'a str,
    /// The target architecture, such as `sm_90`.
    pub(crate) target: &'a str,
    pub(crate) variables: Vec<Variable<'a>>,
    pub(crate) functions: Vec<Function<'a>>,
    /// The number and the path of each source file.
    pub(crate) files: Vec<(u32, &'a str)>,
}

#[derive(Clone)]
pub(crate) struct Variable<'a> {
    pub(crate) line: u32,
    pub(crate) name: &'a str,
    pub(crate) space: Space,
    pub(crate) ty: Type,
    pub(crate) align: u64,
    /// The size in bytes, which is 0 for an array of unknown length.
    pub(crate) bytes: u64,
    /// The 8 of `%r<8>`, which declares `%r0` to `%r7`.
    pub(crate) count: Option<u64>,
    pub(crate) is_extern: bool,
    /// The index and the bits of each element that is initialized to a nonzero number.
    pub(crate) numbers: Vec<(u64, u64)>,
    pub(crate) pointers: Vec<Pointer<'a>>,
}

/// An element that is initialized to an address, or to one byte of an address.
#[derive(Clone)]
pub(crate) struct Pointer<'a> {
    pub(crate) index: u64,
    pub(crate) symbol: &'a str,
    pub(crate) offset: u64,
    pub(crate) mask: u64,
}

pub(crate) struct Function<'a> {
    pub(crate) line: u32,
    pub(crate) name: &'a str,
    pub(crate) is_entry: bool,
    pub(crate) results: Vec<Variable<'a>>,
    pub(crate) parameters: Vec<Variable<'a>>,
    /// Directives such as `.maxntid 256, 1, 1`.
    pub(crate) directives: Vec<(&'a str, Vec<u32>)>,
    /// `None` for a declaration.
    pub(crate) body: Option<Vec<Statement<'a>>>,
}

pub(crate) enum Statement<'a> {
    Open,
    Close,
    Variable(Box<Variable<'a>>),
    Label {
        line: u32,
        name: &'a str,
    },
    /// A list of labels, for `brx.idx`.
    Targets {
        name: &'a str,
        labels: Vec<&'a str>,
    },
    Location {
        at: Position,
        inlined_at: Option<Position>,
    },
    Instruction(Instruction<'a>),
}

/// A file's number, a line and a column.
pub(crate) type Position = [u32; 3];

pub(crate) struct Instruction<'a> {
    pub(crate) line: u32,
    pub(crate) guard: Option<Operand<'a>>,
    pub(crate) opcode: &'a str,
    pub(crate) modifiers: Vec<&'a str>,
    pub(crate) operands: Vec<Operand<'a>>,
}

pub(crate) enum Operand<'a> {
    Number(Number),
    /// A name, plus an offset.
    Name(&'a str, u64),
    /// `%tid.x`
    Component(&'a str, &'a str),
    /// `!p`
    Not(&'a str),
    /// `-a`, which only `vmad` takes.
    Negated(Box<Operand<'a>>),
    /// `a|b`
    Both(&'a str, &'a str),
    /// `[a]`. Only texture instructions have several operands in the brackets.
    Address(Vec<Operand<'a>>),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `(a, b)`, in a call.
    List(Vec<Operand<'a>>),
}

#[derive(Clone, Copy)]
pub(crate) enum Number {
    Integer(u64),
    Single(u32),
    Double(f64),
}

impl Number {
    /// Returns the number's bits as an operand of type `ty`.
    pub(crate) fn bits(self, ty: Type) -> u64 {
        let rounding = Rounding::NearestEven;
        match (self, ty.format()) {
            (Self::Integer(n), Some(format @ (Format::F32 | Format::F64))) => {
                format.of_integer((n as i64).into(), rounding)
            }
            (Self::Integer(bits), _) => bits,
            (Self::Single(bits), None | Some(Format::F32)) => bits.into(),
            (Self::Single(bits), Some(format)) => {
                format.narrow(f32::from_bits(bits).into(), rounding)
            }
            (Self::Double(x), Some(format)) => format.narrow(x, rounding),
            (Self::Double(x), None) if ty.bits == 32 => Format::F32.narrow(x, rounding),
            (Self::Double(x), None) => x.to_bits(),
        }
    }
}
