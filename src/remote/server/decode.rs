//! Checking a client's work, and queueing it.

use half::{bf16, f16};

use super::config::RegisteredKernel;
use super::error::{CommandError, CommandResult, bad_request};
use super::memory::MemoryTable;
use crate::backend::{
    Arg, BinaryOp, Distribution, ElementType, Gemm, LaunchConfig, MatMulShape, MatrixLayout,
    Region, Scalar, Work,
};
use crate::error::{Error, catch_panic};
use crate::kernel::List;
use crate::remote::wire::{MAX_OPERANDS, Opcode, Operand, Value};
use crate::remote::{element, wire};
use crate::stream::Stream;

pub(super) fn submit(
    work: wire::Work,
    stream: &Stream,
    memory: &MemoryTable,
    kernels: &[RegisteredKernel],
) -> CommandResult<()> {
    let Ok(opcode) = Opcode::try_from(work.opcode) else {
        return bad_request!("there is no opcode {}", work.opcode);
    };
    let list = operands(work.operands, memory)?;
    if opcode == Opcode::Launch {
        return launch(&list, &work.numbers, stream, kernels);
    }
    let Some(work) = built_in(opcode, &list.args, &work.numbers) else {
        return bad_request!("the operands do not suit {opcode:?}");
    };
    work.check().map_err(|error| CommandError::BadRequest(error.to_string()))?;
    // SAFETY: `operands` has checked the regions and listed their uses, `check` has checked that
    // the operands agree, and only this connection uses the allocations.
    unsafe { stream.submit(&work, &list.uses) }?;
    Ok(())
}

fn built_in(opcode: Opcode, args: &[Arg], numbers: &[u64]) -> Option<Work<'static>> {
    use Arg::{Read, Scalar, Write};

    Some(match (opcode, args, numbers) {
        (Opcode::Fill, &[Write(to), Scalar(value)], []) => Work::Fill { to, value },
        (Opcode::Copy, &[Write(to), Read(from)], []) => Work::Copy { to, from },
        (_, &[Write(to), Scalar(first), Scalar(second)], &[seed, position]) => {
            Work::Random { to, seed, position, distribution: distribution(opcode, first, second)? }
        }
        (_, &[Write(to), Scalar(first), Scalar(second), Write(generator)], []) => {
            Work::RandomFrom { to, generator, distribution: distribution(opcode, first, second)? }
        }
        (Opcode::Add, &[Write(to), Read(left), Read(right)], []) => {
            Work::Binary { op: BinaryOp::Add, to, left, right }
        }
        (Opcode::Multiply, &[Write(to), Read(left), Read(right)], []) => {
            Work::Binary { op: BinaryOp::Multiply, to, left, right }
        }
        (Opcode::Scale, &[Write(to), Read(from), Scalar(factor)], []) => {
            Work::Scale { to, from, factor }
        }
        (Opcode::Sum, &[Write(to), Read(from)], []) => Work::Sum { to, from },
        (Opcode::Gemm, &[Write(to), Read(left), Read(right)], numbers) => {
            Work::Gemm { to, left, right, gemm: gemm(numbers)? }
        }
        _ => return None,
    })
}

fn gemm(numbers: &[u64]) -> Option<Gemm> {
    let (&[rows, inner, columns, alpha, beta, batch], layouts) = numbers.split_first_chunk()?;
    let (&[to, left, right], []) = layouts.as_chunks() else { return None };
    // Back ends are promised that no count is zero.
    let count = |number: u64| usize::try_from(number).ok().filter(|&count| count > 0);
    let layout = |[is_transposed, leading, stride]: [u64; 3]| {
        (is_transposed <= 1).then_some(MatrixLayout {
            is_transposed: is_transposed == 1,
            leading: count(leading)?,
            stride: stride.try_into().ok()?,
        })
    };
    Some(Gemm {
        shape: MatMulShape { rows: count(rows)?, inner: count(inner)?, columns: count(columns)? },
        alpha: f64::from_bits(alpha),
        beta: f64::from_bits(beta),
        batch: count(batch)?,
        to: layout(to).filter(|layout| !layout.is_transposed)?,
        left: layout(left)?,
        right: layout(right)?,
    })
}

fn distribution(opcode: Opcode, first: Scalar, second: Scalar) -> Option<Distribution> {
    match opcode {
        Opcode::Uniform => Some(Distribution::Uniform { low: first, high: second }),
        Opcode::Normal => Some(Distribution::Normal { mean: first, std: second }),
        Opcode::Integers => Some(Distribution::Integers { low: first, high: second }),
        _ => None,
    }
}

fn launch(
    list: &List<'_>,
    numbers: &[u64],
    stream: &Stream,
    kernels: &[RegisteredKernel],
) -> CommandResult<()> {
    let numbers: Result<Vec<_>, _> = numbers.iter().map(|&number| u32::try_from(number)).collect();
    let Some((index, config)) = numbers.ok().as_deref().and_then(launch_config) else {
        return bad_request!("a launch's shape is malformed");
    };
    let Some(RegisteredKernel { kernel, check }) = kernels.get(index as usize) else {
        return bad_request!("there is no kernel {index}");
    };
    kernel.check(config, &list.args)?;
    catch_panic(|| check(config, &list.args))
        .unwrap_or_else(Err)
        .map_err(|reason| Error::Arguments { kernel: kernel.name().to_owned(), reason })?;
    // SAFETY: the caller of `ServerBuilder::kernel` guarantees that a launch accepted by `check` is
    // sound, `operands` has checked the regions, and only this connection uses the allocations.
    unsafe { kernel.launch_list(stream, config, list) }?;
    Ok(())
}

/// Decodes the numbers of a launch into the kernel's index and the launch's shape.
fn launch_config(numbers: &[u32]) -> Option<(u32, LaunchConfig)> {
    let (&[index, x, y, z, width, height, depth, shared], rest) = numbers.split_first_chunk()?;
    let mut config = LaunchConfig::new([x, y, z], [width, height, depth]).shared_bytes(shared);
    let &[cooperative @ (0 | 1), x, y, z] = rest else { return None };
    config.cooperative = cooperative == 1;
    config.cluster = Some([x, y, z]).filter(|size| *size != [0; 3]);
    Some((index, config))
}

fn operands(operands: Vec<Operand>, memory: &MemoryTable) -> CommandResult<List<'_>> {
    if operands.len() > MAX_OPERANDS {
        return bad_request!("{} operands are more than {MAX_OPERANDS}", operands.len());
    }
    let mut list = List::default();
    for operand in operands {
        let mut resolve = |region, writes| {
            let (region, used) = memory.resolve(&region, writes)?;
            let clashes = |arg: &Arg| match arg {
                Arg::Write(other) => overlap(&region, other),
                Arg::Read(other) => writes && overlap(&region, other),
                Arg::Scalar(_) | Arg::Bytes(_) | Arg::Null => false,
                Arg::Reads(_) | Arg::Writes(_) => unreachable!("no operand declares memory"),
            };
            if list.args.iter().any(clashes) {
                return bad_request!("a region that is written overlaps another");
            }
            list.uses.push(used);
            Ok(region)
        };
        let arg = match operand.value {
            Some(Value::Scalar(value)) => Arg::Scalar(scalar(value)?),
            Some(Value::Bytes(bytes)) => Arg::Bytes(bytes.into()),
            Some(Value::Read(region)) => Arg::Read(resolve(region, false)?),
            Some(Value::Write(region)) => Arg::Write(resolve(region, true)?),
            Some(Value::Null(())) => Arg::Null,
            None => return bad_request!("an operand is empty"),
        };
        list.args.push(arg);
    }
    Ok(list)
}

fn overlap(a: &Region, b: &Region) -> bool {
    let end = |region: &Region| region.address + region.byte_len() as u64;
    a.address.max(b.address) < end(a).min(end(b))
}

fn scalar(wire::Scalar { element: code, bits }: wire::Scalar) -> CommandResult<Scalar> {
    let element = element::from_code(code).map_err(CommandError::BadRequest)?;
    if element.is_structure() {
        return bad_request!("a scalar cannot be a {element}");
    }
    let width = if element == ElementType::Bool { 1 } else { 8 * element.size() as u32 };
    if bits.checked_shr(width).is_some_and(|excess| excess != 0) {
        return bad_request!("{bits:#x} is not a value of {element}");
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
        ElementType::Structure { .. } => unreachable!("a structure was rejected above"),
    })
}
