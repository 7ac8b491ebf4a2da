//! What a queue can be asked to do.

use std::borrow::Cow;

use super::{
    Arg, BinaryOp, Copy2d, CopyRange, Distribution, Function, Gemm, LaunchConfig, Opaque, Region,
};
use crate::element::Scalar;

/// One piece of work. A region named `to` is written, and overlaps no other. A region may be
/// empty unless its variant says otherwise, since empty work is ordered like any other.
///
/// Answer [`Error::Unsupported`](crate::Error::Unsupported) to the variants that you do not know.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Work<'a> {
    /// Sets every element. The target may be pinned host memory, and never holds structures.
    #[non_exhaustive]
    Fill {
        /// The elements.
        to: Region,
        /// Their value, which has their type.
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
        /// Its shape, which is within the function's limits.
        config: LaunchConfig,
        /// Its arguments.
        args: Cow<'a, [Arg]>,
    },
    /// Sets every element to a random value, by the mapping that `docs/random.md` gives.
    #[non_exhaustive]
    Random {
        /// The elements.
        to: Region,
        /// The key of Philox4x32-10.
        seed: u64,
        /// The block that the first elements come from.
        position: u64,
        /// What is drawn.
        distribution: Distribution,
    },
    /// Like [`Random`](Self::Random), from a seed and a position in the device's memory.
    #[non_exhaustive]
    RandomFrom {
        /// The elements.
        to: Region,
        /// Three `u64`s: the seed, the position, which is moved past the blocks that are used, and
        /// a zero, which the back end may change meanwhile.
        generator: Region,
        /// What is drawn.
        distribution: Distribution,
    },
    /// Combines numbers pair by pair. All three regions have one type and length.
    #[non_exhaustive]
    Binary {
        /// How they are combined.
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
    /// Adds up numbers, into partial sums that the crate then adds.
    #[non_exhaustive]
    Sum {
        /// At least one partial sum, all of which are written. For floats each is an `f64`. For
        /// integers each is two `i64`s, `low` and `high`, which stand for `low + high * 2³²`.
        to: Region,
        /// The numbers, which the back end shares among the partial sums as it likes.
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
        /// Their dimensions, layouts and factors.
        gemm: Gemm,
    },
    /// Copies rows. If the queue answers that it does not support this, the crate queues a copy for
    /// each row.
    #[non_exhaustive]
    Copy2d {
        /// The target, which may be host memory.
        to: Region,
        /// The source, of the same type. It may be host memory too.
        from: Region,
        /// At least one element, and within both regions.
        shape: Copy2d,
    },
    /// Like [`Copy2d`](Self::Copy2d), for ranges of any lengths.
    #[non_exhaustive]
    CopyRanges {
        /// The target.
        to: Region,
        /// The source, of the same type.
        from: Region,
        /// From 1 to 128 ranges within both regions, whose targets lie apart.
        ranges: Cow<'a, [CopyRange]>,
    },
    /// What another library queued during a capture. Only the back end that captured it sees this.
    #[non_exhaustive]
    Foreign {
        /// The result of [`SharedQueue::record`](super::SharedQueue::record).
        captured: Opaque,
        /// The memory of this crate that it is declared to use.
        regions: Vec<Region>,
    },
}

impl Work<'_> {
    /// A copy that borrows nothing, for a queue that runs it later.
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

    /// Replaces a launch's argument at `index`, a fill's value or target, or a factor. A region keeps
    /// the access that it had, whichever access `value` names.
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

    /// The kernel's name, or a word for what is done.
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
