//! Turning work into steps and messages.

use prost::Message;

use super::heap;
use super::stream::{Span, Step, Transfer};
use crate::backend::{Arg, BinaryOp, Distribution, Gemm, MatMulShape, Region, Scalar, Work};
use crate::error::{Error, Result};
use crate::remote::wire::{MAX_OPERANDS, Opcode, Operand, Value};
use crate::remote::{element, wire};

/// The largest encoded work, in bytes: twice CUDA's limit on a kernel's parameters.
const MAX_WORK: usize = 64 << 10;

/// A kernel that the server offers, by its index in [`wire::Welcome::kernels`].
pub(super) struct Offered(pub(super) usize);

/// Converts `work` to a step. Returns `None` for an empty fill or copy of host memory.
pub(super) fn step(work: &Work<'_>) -> Result<Option<Step>> {
    let (host, transfer) = match *work {
        Work::Fill { to, value, .. } if to.on_host => (to, Transfer::Fill(value)),
        Work::Copy { to, from, .. } => match (to.on_host, from.on_host) {
            (true, true) => (to, Transfer::CopyFrom(from.address)),
            (true, false) => (to, Transfer::Download(from.address)),
            (false, true) => (from, Transfer::Upload(to.address)),
            (false, false) => return message(work).map(Some),
        },
        _ => return message(work).map(Some),
    };
    let span = Span { address: host.address, len: host.byte_len() };
    Ok((span.len > 0).then_some(Step::Transfer(span, transfer)))
}

fn message(work: &Work<'_>) -> Result<Step> {
    use Arg::{Read, Scalar, Write};

    let work = match *work {
        Work::Fill { to, value, .. } => encode(Opcode::Fill, &[Write(to), Scalar(value)], &[]),
        Work::Copy { to, from, .. } => encode(Opcode::Copy, &[Write(to), Read(from)], &[]),
        Work::Launch { ref function, config, ref args, .. } => {
            let &Offered(index) = function.handle().expect("this device loaded the function");
            if args.len() > MAX_OPERANDS {
                let reason = format!("the server takes at most {MAX_OPERANDS}, not {}", args.len());
                return Err(Error::Invalid { what: "number of arguments", reason });
            }
            let options = [config.shared_bytes, config.cooperative.into()];
            let cluster = config.cluster.unwrap_or_default();
            let shape = [&config.grid[..], &config.block, &options, &cluster].concat();
            let numbers = [index as u64].into_iter().chain(shape.into_iter().map(u64::from));
            encode(Opcode::Launch, args, &numbers.collect::<Vec<_>>())
        }
        Work::Random { to, seed, position, distribution, .. } => {
            let (opcode, first, second) = random(distribution);
            encode(opcode, &[Write(to), Scalar(first), Scalar(second)], &[seed, position])
        }
        Work::RandomFrom { to, generator, distribution, .. } => {
            let (opcode, first, second) = random(distribution);
            encode(opcode, &[Write(to), Scalar(first), Scalar(second), Write(generator)], &[])
        }
        Work::Binary { op, to, left, right, .. } => {
            let opcode = match op {
                BinaryOp::Add => Opcode::Add,
                BinaryOp::Multiply => Opcode::Multiply,
            };
            encode(opcode, &[Write(to), Read(left), Read(right)], &[])
        }
        Work::Scale { to, from, factor, .. } => {
            encode(Opcode::Scale, &[Write(to), Read(from), Scalar(factor)], &[])
        }
        Work::Sum { to, from, .. } => encode(Opcode::Sum, &[Write(to), Read(from)], &[]),
        Work::Gemm { to, left, right, gemm, .. } => {
            encode(Opcode::Gemm, &[Write(to), Read(left), Read(right)], &gemm_numbers(&gemm))
        }
        Work::Copy2d { .. } | Work::CopyRanges { .. } | Work::Foreign { .. } => {
            Err(Error::unsupported(work.name()))
        }
    }?;
    if work.encoded_len() > MAX_WORK {
        let reason = format!("the encoded arguments take more than {MAX_WORK} bytes");
        return Err(Error::Invalid { what: "arguments", reason });
    }
    Ok(Step::Work(work))
}

fn gemm_numbers(gemm: &Gemm) -> Vec<u64> {
    let MatMulShape { rows, inner, columns } = gemm.shape;
    let mut numbers = vec![rows as u64, inner as u64, columns as u64];
    numbers.extend([gemm.alpha.to_bits(), gemm.beta.to_bits(), gemm.batch as u64]);
    for layout in [gemm.to, gemm.left, gemm.right] {
        numbers.extend([layout.is_transposed.into(), layout.leading as u64, layout.stride as u64]);
    }
    numbers
}

fn random(distribution: Distribution) -> (Opcode, Scalar, Scalar) {
    match distribution {
        Distribution::Uniform { low, high, .. } => (Opcode::Uniform, low, high),
        Distribution::Normal { mean, std, .. } => (Opcode::Normal, mean, std),
        Distribution::Integers { low, high, .. } => (Opcode::Integers, low, high),
    }
}

fn encode(opcode: Opcode, operands: &[Arg], numbers: &[u64]) -> Result<wire::Work> {
    let operands = operands.iter().map(operand).collect::<Result<_>>()?;
    Ok(wire::Work { opcode: opcode.into(), operands, numbers: numbers.to_vec() })
}

fn operand(arg: &Arg) -> Result<Operand> {
    let value = match arg {
        Arg::Scalar(value) => Value::Scalar(scalar(value)),
        Arg::Bytes(bytes) => Value::Bytes(bytes.to_vec()),
        Arg::Read(read) => Value::Read(region(read)?),
        Arg::Write(written) => Value::Write(region(written)?),
        Arg::Null => Value::Null(()),
        Arg::Reads(_) | Arg::Writes(_) => {
            return Err(Error::unsupported("`Reads` and `Writes` arguments"));
        }
    };
    Ok(Operand { value: Some(value) })
}

fn scalar(value: &Scalar) -> wire::Scalar {
    let mut bits = [0; 8];
    bits[..value.bytes().len()].copy_from_slice(value.bytes());
    wire::Scalar { element: element::code(value.element()), bits: u64::from_le_bytes(bits) }
}

fn region(region: &Region) -> Result<wire::Region> {
    if region.on_host {
        return Err(Error::unsupported("pinned memory in anything but fills and copies"));
    }
    let (memory, offset) = heap::locate(region.address);
    let len = region.len as u64;
    let element = element::code(region.element);
    Ok(wire::Region { memory, offset, len, element })
}
