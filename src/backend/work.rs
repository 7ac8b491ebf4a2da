//! What a queue can be asked to do.

use std::borrow::Cow;

use super::{
    Arg, BinaryOp, Copy2d, CopyRange, Distribution, Function, Gemm, LaunchConfig, Opaque, Region,
};
use crate::element::Scalar;

/// One piece of work. A region named `to` is written, and overlaps no other region of the work. A
/// region may be empty unless its variant says otherwise, because empty work is ordered like any
/// other work.
///
/// A back end should return [`Error::Unsupported`](crate::Error::Unsupported) for any variant that
/// it does not know.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Work<'a> {
    /// Sets every element. The target may be pinned host memory, and never holds structures.
    #[non_exhaustive]
    Fill {
        /// The elements.
        to: Region,
        /// The value to store, which has the same type as the elements.
        value: Scalar,
    },
    /// Copies elements. Either side, or both, may be host memory.
    #[non_exhaustive]
    Copy {
        /// The target.
        to: Region,
        /// The source, of the same type and length.
        from: Region,
    },
    /// Runs a kernel.
    #[non_exhaustive]
    Launch {
        /// The kernel, as this device loaded it.
        function: Cow<'a, Function>,
        /// The shape of the launch, which is within the function's limits.
        config: LaunchConfig,
        /// The kernel's arguments.
        args: Cow<'a, [Arg]>,
    },
    /// Sets every element to a random value, by the mapping that `docs/random.md` gives.
    #[non_exhaustive]
    Random {
        /// The elements.
        to: Region,
        /// The key of Philox4x32-10.
        seed: u64,
        /// The index of the Philox block that the first elements come from.
        position: u64,
        /// The distribution of the values.
        distribution: Distribution,
    },
    /// Like [`Random`](Self::Random), but reads the seed and the position from device memory.
    #[non_exhaustive]
    RandomFrom {
        /// The elements.
        to: Region,
        /// Three `u64`s: the seed, the position, and a scratch word. The work advances the position
        /// past the blocks that it uses. The scratch word is zero before and after the work, and
        /// the back end may change it in between.
        generator: Region,
        /// The distribution of the values.
        distribution: Distribution,
    },
    /// Combines numbers elementwise. All three regions have the same type and length.
    #[non_exhaustive]
    Binary {
        /// The operation.
        op: BinaryOp,
        /// The results.
        to: Region,
        /// The left operands.
        left: Region,
        /// The right operands.
        right: Region,
    },
    /// Multiplies numbers by one factor. Integers wrap.
    #[non_exhaustive]
    Scale {
        /// The results.
        to: Region,
        /// The operands, of the same type and length.
        from: Region,
        /// The factor, of the same type.
        factor: Scalar,
    },
    /// Reduces numbers to partial sums, which the crate then adds up.
    #[non_exhaustive]
    Sum {
        /// One or more partial sums, all of which are written. For floats, each partial sum is an
        /// `f64`. For integers, each is two `i64`s, `low` and `high`, which represent
        /// `low + high * 2³²`.
        to: Region,
        /// The numbers. The back end may divide them among the partial sums in any way.
        from: Region,
    },
    /// Multiplies a batch of matrices of one float type, which lie within their regions.
    #[non_exhaustive]
    Gemm {
        /// The products. The elements between them are left as they are.
        to: Region,
        /// The left matrices.
        left: Region,
        /// The right matrices.
        right: Region,
        /// The dimensions, layouts and factors of the matrices.
        gemm: Gemm,
    },
    /// Copies strided rows. If the queue returns `Error::Unsupported` for this work, the crate
    /// queues one plain copy for each row.
    #[non_exhaustive]
    Copy2d {
        /// The target, which may be host memory.
        to: Region,
        /// The source, of the same type. It may be host memory too.
        from: Region,
        /// The shape of the copy, which covers at least one element and fits within both regions.
        shape: Copy2d,
    },
    /// Like [`Copy2d`](Self::Copy2d), for ranges of any lengths.
    #[non_exhaustive]
    CopyRanges {
        /// The target.
        to: Region,
        /// The source, of the same type.
        from: Region,
        /// From 1 to 128 ranges, which lie within both regions and do not overlap in the target.
        ranges: Cow<'a, [CopyRange]>,
    },
    /// The work that another library queued during a capture. Only the back end that captured the
    /// work receives this variant.
    #[non_exhaustive]
    Foreign {
        /// The result of [`SharedQueue::record`](super::SharedQueue::record).
        captured: Opaque,
        /// The regions of this crate's memory that the work is declared to use.
        regions: Vec<Region>,
    },
}

impl Work<'_> {
    /// Returns a copy that borrows nothing, for a queue that runs the work later.
    pub fn to_static(&self) -> Work<'static> {
        match *self {
            Self::Fill { to, value } => Work::Fill { to, value },
            Self::Copy { to, from } => Work::Copy { to, from },
            Self::Launch { ref function, config, ref args } => Work::Launch {
                function: Cow::Owned(function.as_ref().clone()),
                config,
                args: Cow::Owned(args.to_vec()),
            },
            Self::Random { to, seed, position, distribution } => {
                Work::Random { to, seed, position, distribution }
            }
            Self::RandomFrom { to, generator, distribution } => {
                Work::RandomFrom { to, generator, distribution }
            }
            Self::Binary { op, to, left, right } => Work::Binary { op, to, left, right },
            Self::Scale { to, from, factor } => Work::Scale { to, from, factor },
            Self::Sum { to, from } => Work::Sum { to, from },
            Self::Gemm { to, left, right, gemm } => Work::Gemm { to, left, right, gemm },
            Self::Copy2d { to, from, shape } => Work::Copy2d { to, from, shape },
            Self::CopyRanges { to, from, ref ranges } => {
                Work::CopyRanges { to, from, ranges: Cow::Owned(ranges.to_vec()) }
            }
            Self::Foreign { ref captured, ref regions } => {
                Work::Foreign { captured: captured.clone(), regions: regions.clone() }
            }
        }
    }

    /// Calls `visit` with each region that the work uses.
    pub(crate) fn for_regions(&mut self, mut visit: impl FnMut(&mut Region)) {
        match self {
            Self::Fill { to, .. } | Self::Random { to, .. } => visit(to),
            Self::Copy { to, from }
            | Self::RandomFrom { to, generator: from, .. }
            | Self::Scale { to, from, .. }
            | Self::Sum { to, from }
            | Self::Copy2d { to, from, .. }
            | Self::CopyRanges { to, from, .. } => [to, from].into_iter().for_each(visit),
            Self::Binary { to, left, right, .. } | Self::Gemm { to, left, right, .. } => {
                [to, left, right].into_iter().for_each(visit)
            }
            Self::Launch { args, .. } => {
                args.to_mut().iter_mut().flat_map(Arg::regions_mut).for_each(visit);
            }
            Self::Foreign { regions, .. } => regions.iter_mut().for_each(visit),
        }
    }

    /// Replaces a launch's argument at `index`, a fill's value or target, or the factor of a
    /// `Scale`. A launch's region argument stays a read or a write, whether `value` is `Arg::Read`
    /// or `Arg::Write`.
    pub(crate) fn set_argument(&mut self, index: usize, value: &Arg) {
        match (self, value) {
            (Self::Launch { args, .. }, _) => match (&mut args.to_mut()[index], value) {
                (Arg::Read(old) | Arg::Write(old), Arg::Read(new) | Arg::Write(new)) => *old = *new,
                (old, _) => *old = value.clone(),
            },
            (Self::Fill { value: old, .. } | Self::Scale { factor: old, .. }, Arg::Scalar(new)) => {
                *old = *new;
            }
            (Self::Fill { to, .. }, Arg::Write(new)) => *to = *new,
            _ => unreachable!("no other work takes a parameter"),
        }
    }

    /// Returns the kernel's name for a launch, and otherwise the name of the operation, such as
    /// `fill`.
    pub fn name(&self) -> &str {
        if let Self::Launch { function, .. } = self { function.name() } else { self.verb() }
    }

    pub(crate) fn verb(&self) -> &'static str {
        match self {
            Self::Fill { .. } => "fill",
            Self::Copy { to, from } => match (from.on_host, to.on_host) {
                (true, false) => "upload",
                (false, true) => "download",
                _ => "copy",
            },
            Self::Launch { .. } => "launch",
            Self::Random { .. } | Self::RandomFrom { .. } => "random",
            Self::Binary { op: BinaryOp::Add, .. } => "add",
            Self::Binary { op: BinaryOp::Multiply, .. } => "multiply",
            Self::Scale { .. } => "scale",
            Self::Sum { .. } => "sum",
            Self::Gemm { .. } => "matmul",
            Self::Copy2d { .. } => "copy_2d",
            Self::CopyRanges { .. } => "copy_ranges",
            Self::Foreign { .. } => "foreign call",
        }
    }
}
