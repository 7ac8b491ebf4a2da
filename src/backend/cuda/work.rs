//! Queueing one piece of work on a CUDA stream.

use cudarc::driver::sys::CUstream;

use super::Gpu;
use super::builtins::BLOCK;
use super::driver::cu;
use super::module::Entry;
use crate::backend::builtin::partial_sums;
use crate::backend::recipe::{Recipe, per_block};
use crate::backend::{Arg, BinaryOp, ElementType, LaunchConfig, Region, Scalar, Work};
use crate::error::{Error, Result};

/// # Safety
///
/// That of [`Queue::submit`](crate::backend::Queue::submit), with `stream` live and its context
/// entered.
pub(super) unsafe fn submit(gpu: &Gpu, stream: CUstream, work: &Work<'_>) -> Result<()> {
    let builtins = &gpu.builtins;
    // SAFETY: the caller's promise, and each use below passes its kernel's parameters.
    let launch =
        |name: &str, config, args: &[u64]| unsafe { builtins.launch(stream, name, config, args) };
    let packs = |to: &Region| builtins.striding(to.byte_len().div_ceil(16));
    let fill = |to: &Region, value: &Scalar| {
        let pattern = std::array::from_fn(|index| value.bytes()[index % value.bytes().len()]);
        launch("fill", packs(to), &[to.address, to.byte_len() as u64, u64::from_le_bytes(pattern)])
    };
    let elementwise = |op, to: &Region, left: &Region, right: u64, repeated: u64| {
        let multiplies = match op {
            BinaryOp::Add => 0,
            BinaryOp::Multiply => 1,
        };
        let args = [to.address, left.address, right, to.len as u64, multiplies, repeated];
        launch(&format!("elementwise_{}", signless(to.element)), packs(to), &args)
    };
    match work {
        Work::Fill { to, value } => fill(to, value),
        // SAFETY: the caller's promise.
        Work::Copy { to, from } => unsafe { copy(gpu, stream, to, from) },
        Work::Launch { function, config, args } => {
            let entry = function.handle::<Entry>();
            let entry = entry.ok_or_else(|| Error::unsupported("another device's kernel"))?;
            // SAFETY: the caller's promise.
            unsafe { entry.launch(stream, *config, args.iter().map(Arg::bytes)) }
        }
        Work::Random { to, seed, position, distribution } => {
            let (kind, parameters) = parameters(Recipe::new(distribution, to.element)?);
            let args = [&[to.address, to.len as u64, *seed, *position][..], &parameters].concat();
            let config = builtins.striding(to.len.div_ceil(per_block(to.element)));
            launch(&format!("{kind}_{}", signless(to.element)), config, &args)
        }
        Work::Binary { op, to, left, right } => elementwise(*op, to, left, right.address, 0),
        Work::Scale { to, from, factor } => {
            elementwise(BinaryOp::Multiply, to, from, 0, factor.word())
        }
        Work::Sum { to, from } => {
            let config = LaunchConfig::for_len(partial_sums(from.len) * BLOCK);
            launch(
                &format!("sum_{}", from.element),
                config,
                &[to.address, from.address, from.len as u64],
            )
        }
        Work::MatMul { to, shape, .. } if to.len == 0 || shape.inner == 0 => {
            fill(to, &Scalar::new(0u8))
        }
        // SAFETY: the caller's promise, and no dimension is zero.
        Work::MatMul { to, left, right, shape } => unsafe {
            gpu.blas.multiply(stream, [to, left, right], *shape)
        },
    }
}

/// # Safety
///
/// That of [`submit`].
unsafe fn copy(gpu: &Gpu, stream: CUstream, to: &Region, from: &Region) -> Result<()> {
    let (bytes, target, source) = (to.byte_len(), to.address, from.address);
    match (from.on_host, to.on_host) {
        _ if bytes == 0 => Ok(()),
        // SAFETY: the caller's promise.
        (false, false) => unsafe { cu!(cuMemcpyDtoDAsync_v2(target, source, bytes, stream)) },
        // SAFETY: the caller's promise. The host side is pinned, so the call does not block.
        (true, false) => unsafe {
            cu!(cuMemcpyHtoDAsync_v2(target, from.pointer(), bytes, stream))
        },
        // SAFETY: as above.
        (false, true) => unsafe { cu!(cuMemcpyDtoHAsync_v2(to.pointer(), source, bytes, stream)) },
        // The driver would copy this at once, on our thread, after waiting for the stream.
        // SAFETY: the caller's promise, and these are the kernel's parameters.
        (true, true) => unsafe {
            let config = gpu.builtins.striding(bytes.div_ceil(16));
            gpu.builtins.launch(stream, "copy", config, &[target, source, bytes as u64])
        },
    }
}

/// The family of kernels that follows `recipe`, and their last parameters.
fn parameters(recipe: Recipe) -> (&'static str, Vec<u64>) {
    match recipe {
        Recipe::Uniform { offset, span, scale, top } => {
            ("uniform", [offset, span, scale, top].map(f64::to_bits).into())
        }
        Recipe::Normal { mean, std, limit } => {
            ("normal", [mean, std, limit].map(f64::to_bits).into())
        }
        Recipe::Integers { low, range, threshold } => ("integers", vec![low, range, threshold]),
    }
}

/// Where arithmetic wraps, a signed type shares the kernel of the unsigned one.
fn signless(element: ElementType) -> ElementType {
    match element {
        ElementType::I8 => ElementType::U8,
        ElementType::I16 => ElementType::U16,
        ElementType::I32 => ElementType::U32,
        ElementType::I64 => ElementType::U64,
        other => other,
    }
}
