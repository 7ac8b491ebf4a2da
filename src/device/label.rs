//! Labels work with a name, and with the key under which its duration is learned.

use std::mem::discriminant;

use crate::backend::Work;
use crate::completion::{CostKey, Label};

/// Returns the label of `work`. A kernel's arguments are not part of the key, because there is no
/// way to tell which of them, if any, affect its duration.
#[inline]
pub(crate) fn label(work: &Work<'_>) -> Label {
    let verb = work.verb();
    let kind = match work {
        Work::Launch { function, config, .. } => {
            // Numbers are hashed much faster than arrays.
            let [gx, gy, gz] = config.grid;
            let [bx, by, bz] = config.block;
            let kind = CostKey::of((function.unique_id(), gx, gy, gz, bx, by, bz));
            return Label { name: function.shared_name(), kind };
        }
        Work::Fill { to, .. } => CostKey::sized(verb, to.byte_len()),
        Work::Copy { to, .. } => CostKey::sized((verb, to.on_host), to.byte_len()),
        Work::Random { to, distribution, .. } | Work::RandomFrom { to, distribution, .. } => {
            CostKey::sized((verb, to.element, discriminant(distribution)), to.len)
        }
        Work::Binary { left: from, .. } | Work::Scale { from, .. } | Work::Sum { from, .. } => {
            CostKey::sized((verb, from.element), from.len)
        }
        Work::Gemm { to, gemm, .. } => {
            CostKey::of((verb, to.element, gemm.shape, gemm.batch, gemm.left, gemm.right))
        }
        // These variants are submitted with a label that the caller builds, so no size is needed
        // here.
        Work::Copy2d { .. } | Work::CopyRanges { .. } | Work::Foreign { .. } => CostKey::of(verb),
    };
    Label::new(verb, kind)
}
