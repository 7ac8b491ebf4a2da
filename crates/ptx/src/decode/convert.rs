//! Conversions between types, and between state spaces.

use super::arithmetic::Mode;
use super::formula::{Formula, Modifiers};
use crate::code::Flow;
use crate::float::{Format, Rounding};
use crate::types::{Space, Type};

pub(super) fn cvt(modifiers: &mut Modifiers<'_>) -> Option<Formula> {
    let to = modifiers.ty()?;
    let from = modifiers.ty()?;
    let saturates = modifiers.has("sat");
    let flushes = modifiers.has("ftz");
    // Only `f32` is ever flushed.
    let mode = |format| Mode { flushes: flushes && format == Format::F32, ..Mode::plain(format) };
    match (to.format(), from.format()) {
        (Some(target), Some(source)) if source != Format::TF32 => between_floats(
            modifiers,
            (to, Mode { saturates, ..mode(target) }),
            (from, mode(source)),
        ),
        _ if to.is_pair || from.is_pair => None,
        (None, None) if saturates => {
            Some(Formula::new([from], move |[a]| to.saturate(from.integer(a))))
        }
        (None, None) => {
            let flow = if to.bits.min(from.bits) == 64 { Flow::From(0) } else { Flow::Opaque };
            Some(Formula::new([from], move |[a]| to.extend(from.extend(a))).flow(flow))
        }
        (Some(format), None) if to.bits >= 16 && format != Format::TF32 => {
            let mode = Mode { saturates, ..mode(format) };
            let rounding = modifiers.rounding("")?;
            Some(Formula::new([from], move |[a]| {
                mode.finish(format.of_integer(from.integer(a), rounding))
            }))
        }
        (None, Some(format)) if format != Format::TF32 => {
            let mode = mode(format);
            let rounding = modifiers.rounding("i")?;
            let nan =
                if from.bits == 64 || to.bits == 64 { to.extend(1 << (to.bits - 1)) } else { 0 };
            Some(Formula::new([from], move |[a]| match mode.read(a) {
                x if x.is_nan() => nan,
                x => to.saturate(rounding.to_integer(x) as i128),
            }))
        }
        _ => None,
    }
}

fn between_floats(
    modifiers: &mut Modifiers<'_>,
    (to, mut target): (Type, Mode),
    (from, source): (Type, Mode),
) -> Option<Formula> {
    let format = target.format;
    let whole = modifiers.rounding("i");
    let rounding = modifiers.rounding("").unwrap_or(Rounding::NearestEven);
    let is_finite = modifiers.has("satfinite");
    let limit = if is_finite { format.widen(format.largest()) } else { f64::INFINITY };
    // A `tf32` is stored as the `f32` of the same value.
    let shift = if format == Format::TF32 { 13 } else { 0 };
    target.is_relu = modifiers.has("relu");
    let convert = move |bits| {
        let x = source.read(bits).clamp(-limit, limit);
        let x = whole.map_or(x, |whole| whole.to_integer(x));
        to.truncate(target.finish(format.narrow(x, rounding)) << shift)
    };
    let pair = move |high, low| convert(high) << to.bits | convert(low);
    Some(match (to.is_pair, from.is_pair) {
        _ if to.bits == 8 && !is_finite => return None,
        (false, false) => Formula::new([from], move |[a]| convert(a)),
        (true, false) => Formula::new([from; 2], move |[high, low]| pair(high, low)),
        (true, true) => Formula::new([from], move |[a]| pair(a >> from.bits, a)),
        (false, true) => return None,
    })
}

/// Decodes `cvt.pack`, which saturates two integers and shifts them in below the bits of a third.
pub(super) fn pack(modifiers: &mut Modifiers<'_>) -> Option<Formula> {
    let to = modifiers.packed_type().filter(|ty| ty.is_integer() && ty.bits <= 16)?;
    modifiers.one_of(&["sat"])?;
    modifiers.one_of(&["s32"])?;
    let narrow = move |value| to.truncate(to.saturate(Type::S32.integer(value)));
    let pair = move |high, low| narrow(high) << to.bits | narrow(low);
    if to.bits == 16 {
        return Some(Formula::new([Type::S32; 2], move |[a, b]| pair(a, b)));
    }
    modifiers.one_of(&["b32"])?;
    Some(Formula::new([Type::S32; 3], move |[a, b, c]| c << (2 * to.bits) | pair(a, b)))
}

pub(super) fn cvta(modifiers: &mut Modifiers<'_>) -> Option<Formula> {
    let space = modifiers.parse(Space::parse)?;
    let ty = modifiers.ty().filter(|ty| ty.bits == 64)?;
    let window = if modifiers.has("to") { space.window().wrapping_neg() } else { space.window() };
    Some(Formula::new([ty], move |[address]| address.wrapping_add(window)).flow(Flow::From(0)))
}

pub(super) fn isspacep(modifiers: &mut Modifiers<'_>) -> Option<Formula> {
    // Constant memory cannot be told from global memory by its address.
    let space =
        modifiers.parse(Space::parse_in_cluster).filter(|&space| space != Space::Constant)?;
    Some(Formula::new([Type::U64], move |[address]| (Space::of(address) == space).into()))
}
