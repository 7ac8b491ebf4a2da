//! Floating-point arithmetic.

use super::formula::{Formula, Modifiers, compute};
use crate::code::Compute;
use crate::float::{Format, Rounding};
use crate::types::Type;

/// How an instruction's modifiers affect its operands and its result.
#[derive(Clone, Copy)]
pub(super) struct Mode {
    pub(super) format: Format,
    pub(super) rounding: Rounding,
    pub(super) flushes: bool,
    /// Clamps the result to `0..=1`.
    pub(super) saturates: bool,
    /// Clamps the result to `0..`.
    pub(super) is_relu: bool,
}

impl Mode {
    pub(super) fn plain(format: Format) -> Self {
        let rounding = Rounding::NearestEven;
        Self { format, rounding, flushes: false, saturates: false, is_relu: false }
    }

    #[inline]
    pub(super) fn read(self, bits: u64) -> f64 {
        self.format.widen(self.flush(bits))
    }

    #[inline]
    pub(super) fn flush(self, bits: u64) -> u64 {
        if self.flushes { self.format.flush(bits) } else { bits }
    }

    #[inline]
    pub(super) fn finish(self, bits: u64) -> u64 {
        if !self.saturates && !self.is_relu {
            return self.flush(bits);
        }
        match self.read(bits) {
            x if x.is_nan() && self.is_relu => self.format.nan(),
            x if x.is_nan() || x <= 0.0 => 0,
            x if x > 1.0 && self.saturates => self.format.narrow(1.0, self.rounding),
            _ => bits,
        }
    }
}

pub(super) fn decode(opcode: &str, modifiers: &mut Modifiers<'_>, ty: Type) -> Option<Formula> {
    let format = ty.format().filter(|&format| ty.bits >= 16 && format != Format::TF32)?;
    let mut mode = Mode { flushes: modifiers.has("ftz"), ..Mode::plain(format) };
    match opcode {
        "abs" | "neg" | "copysign" => return Some(sign(opcode, ty, mode)),
        "min" | "max" => return Some(extremum(opcode == "max", modifiers, ty, mode)),
        "testp" => return test(modifiers, ty, format),
        _ if modifiers.has("approx") => return approximation(opcode, ty, mode),
        _ => {}
    }
    match modifiers.rounding("") {
        Some(rounding) => mode.rounding = rounding,
        None if matches!(opcode, "add" | "sub" | "mul") || modifiers.has("full") => {}
        None => return None,
    }
    (mode.saturates, mode.is_relu) = (modifiers.has("sat"), modifiers.has("relu"));
    let Mode { rounding, flushes, saturates, is_relu, .. } = mode;
    if rounding == Rounding::NearestEven
        && !(saturates || is_relu)
        && let Some(formula) = native(opcode, ty, flushes)
    {
        return Some(formula);
    }
    type Exact = fn(Format, [f64; 3], Rounding) -> u64;
    let (operands, exact): (usize, Exact) = match opcode {
        "add" => (2, |format, [a, b, _], rounding| format.multiply_add(a, 1.0, b, rounding)),
        "sub" => (2, |format, [a, b, _], rounding| format.multiply_add(b, -1.0, a, rounding)),
        "mul" => (2, |format, [a, b, _], rounding| format.multiply(a, b, rounding)),
        "fma" | "mad" => (3, |format, [a, b, c], rounding| format.multiply_add(a, b, c, rounding)),
        "div" => (2, |format, [a, b, _], rounding| format.divide(a, b, rounding)),
        "rcp" => (1, |format, [a, ..], rounding| format.divide(1.0, a, rounding)),
        "sqrt" => (1, |format, [a, ..], rounding| format.square_root(a, rounding)),
        _ => return None,
    };
    let one =
        move |all: [u64; 3]| mode.finish(exact(format, all.map(|it| mode.read(it)), rounding));
    Some(Formula::of(&[ty; 3][..operands], compute(move |all| ty.map(all, one))))
}

/// Returns a formula that uses the host's own `f32` or `f64` arithmetic, if the host has the
/// operation.
fn native(opcode: &str, ty: Type, flushes: bool) -> Option<Formula> {
    macro_rules! operations {
        ($read:ident, $write:ident) => {
            match opcode {
                "add" => Formula::new([ty; 2], move |[a, b]| $write($read(a) + $read(b))),
                "sub" => Formula::new([ty; 2], move |[a, b]| $write($read(a) - $read(b))),
                "mul" => Formula::new([ty; 2], move |[a, b]| $write($read(a) * $read(b))),
                "div" => Formula::new([ty; 2], move |[a, b]| $write($read(a) / $read(b))),
                "sqrt" => Formula::new([ty], move |[a]| $write($read(a).sqrt())),
                "fma" => {
                    let fma =
                        move |[a, b, c]: [u64; 3]| $write($read(a).mul_add($read(b), $read(c)));
                    Formula::of(&[ty; 3], with_fma(fma))
                }
                _ => return None,
            }
        };
    }
    let single = |bits| f32::from_bits(bits as u32);
    let double = f64::from_bits;
    let of_single = |x: f32| u64::from(if x.is_nan() { 0x7fff_ffff } else { x.to_bits() });
    let of_double = f64::to_bits;
    let flushed = move |bits| single(Format::F32.flush(bits));
    let of_flushed = move |x| Format::F32.flush(of_single(x));
    Some(match (ty.format()?, flushes) {
        (Format::F32, false) => operations!(single, of_single),
        (Format::F32, true) => operations!(flushed, of_flushed),
        (Format::F64, false) => operations!(double, of_double),
        _ => return None,
    })
}

/// Like `compute`, but uses the processor's fused multiply-add instruction if there is one. Without
/// that instruction, each lane makes a function call.
fn with_fma(f: impl Fn([u64; 3]) -> u64 + Send + Sync + 'static) -> Compute {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("fma") {
        use crate::lanes::{Lanes, Mask, for_lanes};

        #[target_feature(enable = "fma")]
        fn run(f: &impl Fn([u64; 3]) -> u64, mask: Mask, from: [&Lanes; 4], to: &mut Lanes) {
            for_lanes(mask, |lane| to[lane] = f([from[0][lane], from[1][lane], from[2][lane]]));
        }
        // SAFETY: the processor has the feature.
        return Box::new(move |mask, from, to| unsafe { run(&f, mask, from, to) });
    }
    compute(f)
}

fn sign(opcode: &str, ty: Type, mode: Mode) -> Formula {
    let sign = mode.format.sign();
    if opcode == "copysign" {
        return Formula::new([ty; 2], move |[from, to]| from & sign | to & !sign);
    }
    let (kept, flipped) = if opcode == "abs" { (!sign, 0) } else { (u64::MAX, sign) };
    Formula::new([ty], move |all| ty.map(all, |[a]| mode.flush(a) & kept ^ flipped))
}

fn extremum(is_max: bool, modifiers: &mut Modifiers<'_>, ty: Type, mode: Mode) -> Formula {
    let keeps_nan = modifiers.has("NaN");
    let format = mode.format;
    let sign = if modifiers.has("xorsign") && modifiers.has("abs") { format.sign() } else { 0 };
    let one = move |[a, b]: [u64; 2]| {
        let picked = pick(is_max, keeps_nan, format, mode.flush(a) & !sign, mode.flush(b) & !sign);
        picked.map_or(format.nan(), |picked| picked | (a ^ b) & sign)
    };
    Formula::new([ty; 2], move |all| ty.map(all, one))
}

/// Returns the greater or the lesser of `a` and `b`, with -0 below +0. `None` stands for NaN.
pub(super) fn pick(is_max: bool, keeps_nan: bool, format: Format, a: u64, b: u64) -> Option<u64> {
    let x = format.widen(a);
    let y = format.widen(b);
    match (x.is_nan(), y.is_nan()) {
        (false, false) => Some(if x.total_cmp(&y).is_gt() == is_max { a } else { b }),
        (true, false) if !keeps_nan => Some(b),
        (false, true) if !keeps_nan => Some(a),
        _ => None,
    }
}

fn test(modifiers: &mut Modifiers<'_>, ty: Type, format: Format) -> Option<Formula> {
    let holds: fn(f64, bool) -> bool = modifiers.parse(|name| {
        Some(match name {
            "finite" => |x: f64, _| x.is_finite(),
            "infinite" => |x: f64, _| x.is_infinite(),
            "number" => |x: f64, _| !x.is_nan(),
            "notanumber" => |x: f64, _| x.is_nan(),
            // PTX counts the zeros as normal.
            "normal" => |x: f64, is_subnormal: bool| x.is_finite() && !is_subnormal,
            "subnormal" => |_, is_subnormal| is_subnormal,
            _ => return None,
        })
    })?;
    Some(Formula::new([ty], move |[a]| holds(format.widen(a), format.is_subnormal(a)).into()))
}

/// Decodes an `.approx` instruction. The result is computed in `f64` and rounded to the nearest,
/// which is within the error that PTX allows.
fn approximation(opcode: &str, ty: Type, mode: Mode) -> Option<Formula> {
    let result = move |x| mode.finish(mode.format.narrow(x, mode.rounding));
    let f: fn(f64) -> f64 = match opcode {
        "rcp" => f64::recip,
        "sqrt" => f64::sqrt,
        "rsqrt" => |x| x.sqrt().recip(),
        "sin" => f64::sin,
        "cos" => f64::cos,
        "lg2" => f64::log2,
        "ex2" => f64::exp2,
        "tanh" => f64::tanh,
        "div" if mode.format == Format::F32 => {
            return Some(Formula::new([ty; 2], move |[a, b]| match (mode.read(a), mode.read(b)) {
                // A GPU multiplies by the reciprocal of `b`, which underflows to zero here.
                (a, b) if b.abs() > 2f64.powi(126) => result(a * 0f64.copysign(b)),
                (a, b) => result(a / b),
            }));
        }
        _ => return None,
    };
    // `rcp.approx.ftz.f64` and `rsqrt.approx.ftz.f64` use only the upper 32 bits of the operand and
    // of the result.
    let is_coarse = mode.format == Format::F64 && mode.flushes;
    let kept = if is_coarse { u64::MAX << 32 } else { u64::MAX };
    Some(Formula::new([ty], move |all| ty.map(all, |[a]| result(f(mode.read(a & kept))) & kept)))
}
