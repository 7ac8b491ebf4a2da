//! The input (`Modifiers`) and the output (`Formula`) of the arithmetic decoders.

use crate::code::{Compute, Flow};
use crate::float::Rounding;
use crate::lanes::for_lanes;
use crate::types::Type;

/// The modifiers of an instruction that no decoder has consumed yet. An instruction with a leftover
/// modifier is refused, so no modifier is ignored by accident.
pub(super) struct Modifiers<'a>(pub(super) Vec<&'a str>);

impl<'a> Modifiers<'a> {
    /// Takes the first modifier that `parse` accepts.
    pub(super) fn parse<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (at, value) = self.0.iter().enumerate().find_map(|(at, it)| Some((at, parse(it)?)))?;
        self.0.remove(at);
        Some(value)
    }

    pub(super) fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.parse(|name| names.contains(&name).then_some(name))
    }

    pub(super) fn has(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    pub(super) fn ty(&mut self) -> Option<Type> {
        self.parse(|name| Type::parse(name).filter(|ty| ty.bits <= 64))
    }

    /// Takes a modifier such as `.v4`, and returns the number of elements. That is 1 without one.
    pub(super) fn vector(&mut self) -> usize {
        self.count("v", &[2, 4, 8]).unwrap_or(1)
    }

    /// Takes a modifier that is `prefix` followed by one of `counts`.
    pub(super) fn count(&mut self, prefix: &str, counts: &[usize]) -> Option<usize> {
        self.parse(|name| name.strip_prefix(prefix)?.parse().ok().filter(|it| counts.contains(it)))
    }

    /// Like [`ty`](Self::ty), but also takes the integers of 2 and 4 bits that a few instructions have.
    pub(super) fn packed_type(&mut self) -> Option<Type> {
        self.parse(|name| match name {
            "u2" => Some(Type { bits: 2, ..Type::U32 }),
            "s2" => Some(Type { bits: 2, ..Type::S32 }),
            "u4" => Some(Type { bits: 4, ..Type::U32 }),
            "s4" => Some(Type { bits: 4, ..Type::S32 }),
            _ => Type::parse(name).filter(|ty| ty.bits <= 64 && !ty.is_pair),
        })
    }

    /// Takes a rounding modifier, such as `.rn`, that is followed by `suffix`.
    pub(super) fn rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.parse(|name| match name.strip_suffix(suffix)? {
            "rn" => Some(Rounding::NearestEven),
            "rna" => Some(Rounding::NearestAway),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }
}

/// An instruction whose results are functions of its operands.
pub(super) struct Formula {
    /// The type of each input operand in the PTX text, which excludes the carry flag.
    pub(super) operands: Vec<Type>,
    /// One function for each result. An instruction may omit any result but the first.
    pub(super) results: Vec<Compute>,
    pub(super) flow: Flow,
    /// Whether the carry flag is the last operand.
    pub(super) reads_carry: bool,
    /// Whether the carry flag is the last result.
    pub(super) writes_carry: bool,
}

impl Formula {
    /// `f` gives the result for one lane. It must not panic, whatever bits it is given.
    pub(super) fn new<const N: usize>(
        operands: [Type; N],
        f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Self {
        Self::of(&operands, compute(f))
    }

    pub(super) fn of(operands: &[Type], result: Compute) -> Self {
        let operands = operands.to_vec();
        let results = vec![result];
        Self { operands, results, flow: Flow::Opaque, reads_carry: false, writes_carry: false }
    }

    pub(super) fn flow(self, flow: Flow) -> Self {
        Self { flow, ..self }
    }
}

pub(super) fn compute<const N: usize>(
    f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Compute {
    Box::new(move |mask, operands, result| {
        for_lanes(mask, |lane| {
            let mut values = [0; N];
            for index in 0..N {
                values[index] = operands[index][lane];
            }
            result[lane] = f(values);
        });
    })
}
