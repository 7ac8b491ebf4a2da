//! Comparisons and selections.

use std::cmp::Ordering;

use super::arithmetic::Mode;
use super::formula::{Formula, Modifiers, compute};
use crate::code::Flow;
use crate::float::Rounding;
use crate::types::{Type, TypeClass};

/// The outcomes for which a comparison holds.
#[derive(Clone, Copy)]
struct Relation {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Relation {
    fn parse(name: &str) -> Option<Self> {
        let ordered = name.strip_suffix('u');
        let [less, equal, greater] = match ordered.unwrap_or(name) {
            "eq" => [false, true, false],
            "ne" => [true, false, true],
            "lt" | "lo" => [true, false, false],
            "le" | "ls" => [true, true, false],
            "gt" | "hi" => [false, false, true],
            "ge" | "hs" => [false, true, true],
            "num" => [true; 3],
            "nan" => [false; 3],
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered: ordered.is_some() || name == "nan" })
    }

    fn holds(self, order: Option<Ordering>) -> bool {
        match order {
            Some(Ordering::Less) => self.less,
            Some(Ordering::Equal) => self.equal,
            Some(Ordering::Greater) => self.greater,
            None => self.unordered,
        }
    }

    /// Compares two integers without branching, so that the loop over lanes vectorizes.
    #[inline]
    fn of_integers<T: Ord>(self, a: T, b: T) -> bool {
        (self.less & (a < b)) | (self.equal & (a == b)) | (self.greater & (a > b))
    }
}

/// A comparison of numbers of one type, which is then combined with a predicate.
#[derive(Clone, Copy)]
struct Comparison {
    relation: Relation,
    ty: Type,
    flushes: bool,
    combine: Option<fn(bool, bool) -> bool>,
}

impl Comparison {
    fn parse(modifiers: &mut Modifiers<'_>, ty: Type) -> Option<Self> {
        let combine = modifiers.parse(|name| -> Option<fn(bool, bool) -> bool> {
            match name {
                "and" => Some(|a, b| a & b),
                "or" => Some(|a, b| a | b),
                "xor" => Some(|a, b| a ^ b),
                _ => None,
            }
        });
        let relation = modifiers.parse(Relation::parse)?;
        let flushes = modifiers.has("ftz");
        Some(Self { relation, ty, flushes, combine })
    }

    fn operands(self) -> Vec<Type> {
        [self.ty; 2].into_iter().chain(self.combine.map(|_| Type::PREDICATE)).collect()
    }

    /// Compares `a` and `b` after shifting both right by `shift` bits, and combines the outcome
    /// with the predicate `c`.
    fn test(self, [a, b, c]: [u64; 3], shift: u32, is_negated: bool) -> bool {
        let a = a >> shift;
        let b = b >> shift;
        let order = match self.ty.format() {
            Some(format) => {
                let mode = Mode { flushes: self.flushes, ..Mode::plain(format) };
                mode.read(a).partial_cmp(&mode.read(b))
            }
            None => Some(self.ty.integer(a).cmp(&self.ty.integer(b))),
        };
        let holds = self.relation.holds(order) != is_negated;
        self.combine.map_or(holds, |combine| combine(holds, c & 1 != 0))
    }
}

pub(super) fn decode(opcode: &str, modifiers: &mut Modifiers<'_>, ty: Type) -> Option<Formula> {
    match opcode {
        "setp" => Some(set_predicates(Comparison::parse(modifiers, ty)?)),
        "set" => {
            let from = modifiers.ty()?;
            Some(set(Comparison::parse(modifiers, from)?, ty))
        }
        "selp" => {
            let select = |[a, b, c]: [u64; 3]| if c & 1 != 0 { a } else { b };
            Some(Formula::new([ty, ty, Type::PREDICATE], select).flow(Flow::Select))
        }
        "slct" => {
            let by = modifiers.ty()?;
            let flushes = modifiers.has("ftz");
            let sign =
                Comparison { relation: Relation::parse("ge")?, ty: by, flushes, combine: None };
            let select =
                move |[a, b, c]: [u64; 3]| if sign.test([c, 0, 0], 0, false) { a } else { b };
            Some(Formula::new([ty, ty, by], select))
        }
        _ => None,
    }
}

fn set_predicates(comparison: Comparison) -> Formula {
    let Comparison { relation, ty, combine, .. } = comparison;
    // Flipping the sign bit makes unsigned numbers compare as signed ones.
    let flip = u64::from(!ty.is_signed()) << (ty.bits - 1);
    let first = match (ty.is_integer() && combine.is_none() && !ty.is_pair, ty.bits) {
        (true, 32) => {
            compute(move |[a, b]| relation.of_integers((a ^ flip) as i32, (b ^ flip) as i32).into())
        }
        (true, 64) => {
            compute(move |[a, b]| relation.of_integers((a ^ flip) as i64, (b ^ flip) as i64).into())
        }
        _ => compute(move |all| comparison.test(all, 0, false).into()),
    };
    let mut formula = Formula::of(&comparison.operands(), first);
    // For a packed pair, the second result compares the upper halves. Otherwise it uses the negated
    // comparison.
    let shift = if ty.is_pair { ty.bits } else { 0 };
    formula.results.push(compute(move |all| comparison.test(all, shift, !ty.is_pair).into()));
    formula
}

fn set(comparison: Comparison, to: Type) -> Formula {
    let truth = to.format().map_or(u64::MAX, |format| format.narrow(1.0, Rounding::NearestEven));
    let result = move |all| {
        let at = |shift| if comparison.test(all, shift, false) { truth } else { 0 };
        let half = Type::new(TypeClass::Bits, 16);
        if comparison.ty.is_pair { half.truncate(at(0)) | at(16) << 16 } else { at(0) }
    };
    Formula::of(&comparison.operands(), compute(result))
}
