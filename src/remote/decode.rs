//! Checking a client's work, and queueing it.

use half::{bf16, f16};

use super::memory::Table;
use super::offer::Offered;
use super::visit::{Refusal, breach};
use crate::backend::remote::wire::{self, Kind, Operand, Value};
use crate::backend::remote::work::ELEMENTS;
use crate::backend::{
    Arg, BinaryOp, Distribution, ElementType, LaunchConfig, MatMulShape, Region, Scalar, Work,
};
use crate::error::{Error, catch_panic};
use crate::kernel::List;
use crate::stream::Stream;

/// As many as a launch can have.
const MAX_OPERANDS: usize = 16;

pub(super) fn submit(
    work: wire::Work,
    stream: &Stream,
    memory: &Table,
    kernels: &[Offered],
) -> Result<(), Refusal> {
    let Ok(kind) = Kind::try_from(work.kind) else {
        return breach!("there is no kind of work {}", work.kind);
    };
    let list = operands(work.operands, memory)?;
    if kind == Kind::Launch {
        return launch(&list, &work.numbers, stream, kernels);
    }
    let Some(work) = built_in(kind, &list.args, &work.numbers) else {
        return breach!("the operands do not suit {kind:?}");
    };
    work.check().map_err(|error| Refusal::Breach(error.to_string()))?;
    // SAFETY: `operands` has checked the regions and listed their uses, `check` that they agree,
    // and only this visit has its allocations.
    unsafe { stream.submit(&work, &list.uses) }?;
    Ok(())
}

fn built_in(kind: Kind, args: &[Arg], numbers: &[u64]) -> Option<Work<'static>> {
    use Arg::{Read, Scalar, Write};

    Some(match (kind, args, numbers) {
        (Kind::Fill, &[Write(to), Scalar(value)], []) => Work::Fill { to, value },
        (Kind::Copy, &[Write(to), Read(from)], []) => Work::Copy { to, from },
        (Kind::Uniform, &[Write(to), Scalar(low), Scalar(high)], &[seed, position]) => {
            Work::Random { to, seed, position, distribution: Distribution::Uniform { low, high } }
        }
        (Kind::Normal, &[Write(to), Scalar(mean), Scalar(std)], &[seed, position]) => {
            Work::Random { to, seed, position, distribution: Distribution::Normal { mean, std } }
        }
        (Kind::Integers, &[Write(to), Scalar(low), Scalar(high)], &[seed, position]) => {
            Work::Random { to, seed, position, distribution: Distribution::Integers { low, high } }
        }
        (Kind::Add, &[Write(to), Read(left), Read(right)], []) => {
            Work::Binary { op: BinaryOp::Add, to, left, right }
        }
        (Kind::Multiply, &[Write(to), Read(left), Read(right)], []) => {
            Work::Binary { op: BinaryOp::Multiply, to, left, right }
        }
        (Kind::Scale, &[Write(to), Read(from), Scalar(factor)], []) => {
            Work::Scale { to, from, factor }
        }
        (Kind::Sum, &[Write(to), Read(from)], []) => Work::Sum { to, from },
        (Kind::MatMul, &[Write(to), Read(left), Read(right)], &[rows, inner, columns]) => {
            let [rows, inner, columns] = [rows, inner, columns].map(usize::try_from);
            let shape =
                MatMulShape { rows: rows.ok()?, inner: inner.ok()?, columns: columns.ok()? };
            Work::MatMul { to, left, right, shape }
        }
        _ => return None,
    })
}

fn launch(
    list: &List<'_>,
    numbers: &[u64],
    stream: &Stream,
    kernels: &[Offered],
) -> Result<(), Refusal> {
    let numbers: Result<Vec<_>, _> = numbers.iter().map(|&number| u32::try_from(number)).collect();
    let Ok(&[index, x, y, z, width, height, depth, shared]) = numbers.as_deref() else {
        return breach!("a launch's shape is malformed");
    };
    let Some(Offered { kernel, check }) = kernels.get(index as usize) else {
        return breach!("there is no kernel {index}");
    };
    let config = LaunchConfig::new([x, y, z], [width, height, depth]).shared_bytes(shared);
    kernel.check(config, &list.args)?;
    catch_panic(|| check(config, &list.args))
        .unwrap_or_else(Err)
        .map_err(|reason| Error::Arguments { kernel: kernel.name().to_owned(), reason })?;
    // SAFETY: the promise made for `check`; `operands` has checked the regions, and only this
    // visit has its allocations.
    unsafe { kernel.launch_list(stream, config, list) }?;
    Ok(())
}

fn operands(operands: Vec<Operand>, memory: &Table) -> Result<List<'_>, Refusal> {
    if operands.len() > MAX_OPERANDS {
        return breach!("{} operands are more than {MAX_OPERANDS}", operands.len());
    }
    let mut list = List::default();
    for operand in operands {
        let mut resolve = |region, writes| {
            let (region, used) = memory.resolve(&region, writes)?;
            let clashes = |arg: &Arg| match arg {
                Arg::Write(other) => overlap(&region, other),
                Arg::Read(other) => writes && overlap(&region, other),
                Arg::Scalar(_) | Arg::Bytes(_) => false,
            };
            if list.args.iter().any(clashes) {
                return breach!("a region that is written overlaps another");
            }
            list.uses.push(used);
            Ok(region)
        };
        let arg = match operand.value {
            Some(Value::Scalar(value)) => Arg::Scalar(scalar(value)?),
            Some(Value::Bytes(bytes)) => Arg::Bytes(bytes.into()),
            Some(Value::Read(region)) => Arg::Read(resolve(region, false)?),
            Some(Value::Write(region)) => Arg::Write(resolve(region, true)?),
            None => return breach!("an operand is empty"),
        };
        list.args.push(arg);
    }
    Ok(list)
}

fn overlap(a: &Region, b: &Region) -> bool {
    let end = |region: &Region| region.address + region.byte_len() as u64;
    a.address.max(b.address) < end(a).min(end(b))
}

pub(super) fn element(code: u32) -> Result<ElementType, Refusal> {
    match ELEMENTS.get(code as usize) {
        Some(&element) => Ok(element),
        None => breach!("there is no element type {code}; the smallest take a whole byte"),
    }
}

fn scalar(wire::Scalar { element: code, bits }: wire::Scalar) -> Result<Scalar, Refusal> {
    let element = element(code)?;
    let width = if element == ElementType::Bool { 1 } else { 8 * element.size() as u32 };
    if bits.checked_shr(width).is_some_and(|excess| excess != 0) {
        return breach!("{bits:#x} is not a value of {element}");
    }
    Ok(match element {
        ElementType::Bool => Scalar::new(bits == 1),
        ElementType::I8 => Scalar::new(bits as i8),
        ElementType::U8 => Scalar::new(bits as u8),
        ElementType::I16 => Scalar::new(bits as i16),
        ElementType::U16 => Scalar::new(bits as u16),
        ElementType::I32 => Scalar::new(bits as i32),
        ElementType::U32 => Scalar::new(bits as u32),
        ElementType::I64 => Scalar::new(bits as i64),
        ElementType::U64 => Scalar::new(bits),
        ElementType::F16 => Scalar::new(f16::from_bits(bits as u16)),
        ElementType::Bf16 => Scalar::new(bf16::from_bits(bits as u16)),
        ElementType::F32 => Scalar::new(f32::from_bits(bits as u32)),
        ElementType::F64 => Scalar::new(f64::from_bits(bits)),
    })
}
