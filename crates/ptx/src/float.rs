//! Floating-point arithmetic in any format and rounding mode.
//!
//! Rust has only round-to-nearest, and no formats below `f32`. Here each operand is an `f64`, which
//! holds a value of any format exactly. The result is computed in integers, and rounded once.

use std::cmp::Ordering;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub(crate) fn to_integer(self, x: f64) -> f64 {
        match self {
            Self::NearestEven => x.round_ties_even(),
            Self::NearestAway => x.round(),
            Self::Zero => x.trunc(),
            Self::Down => x.floor(),
            Self::Up => x.ceil(),
        }
    }
}

/// The widths of a format's fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    exponent: u8,
    fraction: u8,
}

impl Format {
    /// This format has no infinity, and one NaN of each sign.
    pub(crate) const E4M3: Self = Self { exponent: 4, fraction: 3 };
    pub(crate) const E5M2: Self = Self { exponent: 5, fraction: 2 };
    pub(crate) const F16: Self = Self { exponent: 5, fraction: 10 };
    pub(crate) const BF16: Self = Self { exponent: 8, fraction: 7 };
    pub(crate) const TF32: Self = Self { exponent: 8, fraction: 10 };
    pub(crate) const F32: Self = Self { exponent: 8, fraction: 23 };
    pub(crate) const F64: Self = Self { exponent: 11, fraction: 52 };

    pub(crate) fn sign(self) -> u64 {
        1 << (self.exponent + self.fraction)
    }

    /// The NaN that a GPU's arithmetic gives.
    pub(crate) fn nan(self) -> u64 {
        self.sign() - 1
    }

    /// The largest finite value.
    pub(crate) fn largest(self) -> u64 {
        self.nan() - if self == Self::E4M3 { 1 } else { 1 << self.fraction }
    }

    fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    pub(crate) fn is_subnormal(self, bits: u64) -> bool {
        (1..1 << self.fraction).contains(&(bits & self.nan()))
    }

    /// Turns a subnormal into the zero of its sign.
    pub(crate) fn flush(self, bits: u64) -> u64 {
        if self.is_subnormal(bits) { bits & self.sign() } else { bits }
    }

    #[inline]
    pub(crate) fn widen(self, bits: u64) -> f64 {
        match self {
            Self::F64 => f64::from_bits(bits),
            Self::F32 => f32::from_bits(bits as u32).into(),
            _ => {
                let Exact { is_negative, significand, exponent } = self.unpack(bits);
                let magnitude = match bits & self.nan() {
                    finite if finite <= self.largest() => {
                        significand as u32 as f64 * f64::from_bits(((exponent + 1023) as u64) << 52)
                    }
                    next if next == self.largest() + 1 && self != Self::E4M3 => f64::INFINITY,
                    _ => f64::NAN,
                };
                if is_negative { -magnitude } else { magnitude }
            }
        }
    }

    #[inline]
    pub(crate) fn narrow(self, x: f64, rounding: Rounding) -> u64 {
        match x {
            _ if self == Self::F64 => x.to_bits(),
            _ if x.is_nan() => self.nan(),
            _ if (self, rounding) == (Self::F32, Rounding::NearestEven) => {
                (x as f32).to_bits().into()
            }
            _ if x.is_infinite() => self.signed(x < 0.0, self.largest() + 1),
            _ => self.round(Exact::of(x), rounding),
        }
    }

    pub(crate) fn of_integer(self, n: i128, rounding: Rounding) -> u64 {
        if let Ok(small) = i32::try_from(n) {
            return self.narrow(small.into(), rounding);
        }
        self.round(
            Exact { is_negative: n < 0, significand: n.unsigned_abs(), exponent: 0 },
            rounding,
        )
    }

    pub(crate) fn multiply(self, a: f64, b: f64, rounding: Rounding) -> u64 {
        if a.is_finite() && b.is_finite() {
            self.round(Exact::product(a, b), rounding)
        } else {
            self.narrow(a * b, rounding)
        }
    }

    pub(crate) fn multiply_add(self, a: f64, b: f64, c: f64, rounding: Rounding) -> u64 {
        if a.is_finite() && b.is_finite() && c.is_finite() {
            self.round(Exact::product(a, b).add(Exact::of(c), rounding), rounding)
        } else {
            self.narrow(a.mul_add(b, c), rounding)
        }
    }

    pub(crate) fn divide(self, a: f64, b: f64, rounding: Rounding) -> u64 {
        if !a.is_finite() || !b.is_finite() || b == 0.0 {
            return self.narrow(a / b, rounding);
        }
        let a = Exact::of(a).normalized();
        let b = Exact::of(b);
        let is_inexact = !a.significand.is_multiple_of(b.significand);
        let quotient = Exact {
            is_negative: a.is_negative != b.is_negative,
            significand: (a.significand / b.significand) | u128::from(is_inexact),
            exponent: a.exponent - b.exponent,
        };
        self.round(quotient, rounding)
    }

    pub(crate) fn square_root(self, a: f64, rounding: Rounding) -> u64 {
        if !a.is_finite() || a <= 0.0 {
            return self.narrow(a.sqrt(), rounding);
        }
        let Exact { significand, exponent, .. } = Exact::of(a).normalized();
        let square = significand << (exponent & 1);
        let root = square.isqrt();
        let significand = root | u128::from(root * root != square);
        self.round(Exact { is_negative: false, significand, exponent: exponent >> 1 }, rounding)
    }

    fn signed(self, is_negative: bool, magnitude: u64) -> u64 {
        magnitude | if is_negative { self.sign() } else { 0 }
    }

    fn unpack(self, bits: u64) -> Exact {
        let field = (bits & self.nan()) >> self.fraction;
        let fraction = bits & ((1 << self.fraction) - 1);
        Exact {
            is_negative: bits & self.sign() != 0,
            significand: (fraction | u64::from(field > 0) << self.fraction).into(),
            exponent: field.max(1) as i32 - self.bias() - i32::from(self.fraction),
        }
    }

    fn round(self, x: Exact, rounding: Rounding) -> u64 {
        if x.significand == 0 {
            return self.signed(x.is_negative, 0);
        }
        let Exact { is_negative, significand, exponent } = x.normalized();
        let leading = (exponent + Exact::TOP as i32).max(1 - self.bias());
        let dropped = (leading - i32::from(self.fraction) - exponent).min(127);
        let kept = significand >> dropped;
        let rest = significand & ((1 << dropped) - 1);
        let is_outward = rounding == if is_negative { Rounding::Down } else { Rounding::Up };
        let rounds_up = match (rounding, rest.cmp(&(1 << (dropped - 1)))) {
            (Rounding::NearestEven, Ordering::Equal) => kept & 1 == 1,
            (Rounding::NearestEven | Rounding::NearestAway, half) => half.is_ge(),
            _ => is_outward && rest != 0,
        };
        // `field` is one too low on purpose: adding `kept` adds its leading bit to the exponent. A
        // carry out of rounding increments the exponent in the same way.
        let field = (leading + self.bias() - 1) as u128;
        let magnitude = (field << self.fraction) + kept + u128::from(rounds_up);
        let is_nearest = matches!(rounding, Rounding::NearestEven | Rounding::NearestAway);
        let limit = self.largest() + u64::from(is_nearest || is_outward);
        self.signed(is_negative, magnitude.min(limit.into()) as u64)
    }
}

/// The number `significand × 2^exponent`. If an operation discards nonzero bits, it sets the
/// significand's lowest bit (the sticky bit), which is far below the bits that rounding keeps.
/// Rounding needs to know nothing more about the discarded bits.
#[derive(Clone, Copy)]
struct Exact {
    is_negative: bool,
    significand: u128,
    exponent: i32,
}

impl Exact {
    /// The position of a normalized significand's leading bit. It leaves room for a carry.
    const TOP: u32 = 125;

    fn of(finite: f64) -> Self {
        Format::F64.unpack(finite.to_bits())
    }

    fn product(a: f64, b: f64) -> Self {
        let a = Self::of(a);
        let b = Self::of(b);
        Self {
            is_negative: a.is_negative != b.is_negative,
            significand: a.significand * b.significand,
            exponent: a.exponent + b.exponent,
        }
    }

    fn normalized(self) -> Self {
        let excess =
            self.significand.checked_ilog2().unwrap_or(Self::TOP) as i32 - Self::TOP as i32;
        self.with_exponent(self.exponent + excess)
    }

    fn with_exponent(self, exponent: i32) -> Self {
        let significand = match u32::try_from(exponent - self.exponent) {
            Ok(shift) => {
                let is_inexact = self.significand.trailing_zeros() < shift;
                self.significand.checked_shr(shift).unwrap_or(0) | u128::from(is_inexact)
            }
            Err(_) => self.significand << (self.exponent - exponent),
        };
        Self { significand, exponent, ..self }
    }

    fn add(self, other: Self, rounding: Rounding) -> Self {
        let (a, b) = match (self.significand, other.significand) {
            (1.., 0) => return self,
            (0, 1..) => return other,
            (0, 0) => (self, other),
            _ => {
                let a = self.normalized();
                let b = other.normalized();
                let exponent = a.exponent.max(b.exponent);
                (a.with_exponent(exponent), b.with_exponent(exponent))
            }
        };
        if a.is_negative == b.is_negative {
            return Self { significand: a.significand + b.significand, ..a };
        }
        let is_negative = match a.significand.cmp(&b.significand) {
            Ordering::Greater => a.is_negative,
            Ordering::Less => b.is_negative,
            Ordering::Equal => rounding == Rounding::Down,
        };
        Self { is_negative, significand: a.significand.abs_diff(b.significand), ..a }
    }
}
