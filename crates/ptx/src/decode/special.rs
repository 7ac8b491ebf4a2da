//! The names of special registers.

use crate::code::{Operand, SharedVariable, Special};

/// Resolves a special register that has an axis, such as `%tid.x`.
pub(super) fn along(name: &str, axis: &str) -> Option<Operand> {
    let register = match name {
        "%tid" => Special::Thread,
        "%ntid" => Special::BlockSize,
        "%ctaid" => Special::Block,
        "%nctaid" => Special::GridSize,
        "%clusterid" => Special::Cluster,
        "%nclusterid" => Special::Clusters,
        "%cluster_ctaid" => Special::BlockInCluster,
        "%cluster_nctaid" => Special::ClusterSize,
        _ => return None,
    };
    Some(Operand::Special(register(["x", "y", "z"].iter().position(|it| *it == axis)?)))
}

pub(super) fn named(name: &str) -> Option<Operand> {
    let number = |value| Some(Operand::number(value));
    let reserved = SharedVariable::address(SharedVariable::RESERVED);
    Some(Operand::Special(match name {
        "%laneid" => Special::Lane,
        "%warpid" => Special::Warp,
        "%lanemask_lt" => Special::LaneMask([true, false, false]),
        "%lanemask_le" => Special::LaneMask([true, true, false]),
        "%lanemask_eq" => Special::LaneMask([false, true, false]),
        "%lanemask_ge" => Special::LaneMask([false, true, true]),
        "%lanemask_gt" => Special::LaneMask([false, false, true]),
        "%cluster_ctarank" => Special::RankInCluster,
        "%cluster_nctarank" => Special::BlocksInCluster,
        "%is_explicit_cluster" => Special::HasClusters,
        "%dynamic_smem_size" => Special::DynamicShared,
        "%total_smem_size" => Special::TotalShared,
        "%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo" => Special::Clock(0),
        "%clock_hi" | "%globaltimer_hi" => Special::Clock(32),
        // The driver passes the address of the grid's barrier in these two registers, for
        // `cooperative_groups::this_grid`.
        "%envreg1" => Special::GridBarrier(32),
        "%envreg2" => Special::GridBarrier(0),
        "WARP_SZ" => return number(32),
        "%nwarpid" => return number(64),
        "%smid" => return number(0),
        "%nsmid" => return number(1),
        "%reserved_smem_offset_1" => return number(reserved),
        _ => return None,
    }))
}
