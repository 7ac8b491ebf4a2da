//! Letting one GPU read another's memory.

use std::ptr::null_mut;

use super::Gpu;
use crate::backend::nvidia::api::AccessDescription;
use crate::backend::nvidia::driver::cu;
use crate::error::Result;
use crate::util::offload::stalling;

const ALREADY_ENABLED: u32 = 704;
/// `CU_MEM_LOCATION_TYPE_DEVICE`.
const DEVICE: u32 = 1;
/// `CU_MEM_ACCESS_FLAGS_PROT_READWRITE`. Memory pools refuse read-only access.
const READ_WRITE: u32 = 3;

impl Gpu {
    /// Returns whether this GPU can access the memory of `peer`, and enables that access on the
    /// first call. The driver is asked once for each peer. If it refuses for any reason, copies go
    /// through host memory.
    pub(super) fn has_peer(&self, peer: &Self) -> bool {
        let mut peers = self.peers.lock();
        if let Some(&(_, is_enabled)) = peers.iter().find(|(known, _)| *known == peer.context) {
            return is_enabled;
        }
        let is_enabled = stalling(|| self.enable_access(peer)).unwrap_or_else(|error| {
            tracing::debug!(%error, "no peer access");
            false
        });
        peers.push((peer.context, is_enabled));
        is_enabled
    }

    fn enable_access(&self, peer: &Self) -> Result<bool> {
        let _entered = self.context.enter()?;
        let mut is_possible = 0;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDeviceCanAccessPeer(&mut is_possible, self.device, peer.device)) }?;
        if is_possible == 0 {
            return Ok(false);
        }
        // SAFETY: both contexts are live.
        match unsafe { cu!(cuCtxEnablePeerAccess(peer.context.raw(), 0)) } {
            Err(error) if error.code() != Some(ALREADY_ENABLED) => return Err(error),
            _ => {}
        }
        // `cuCtxEnablePeerAccess` does not cover stream-ordered memory, whose pool has its own
        // access list.
        if peer.allocator.has_pool() {
            let access = AccessDescription { kind: DEVICE, device: self.device, flags: READ_WRITE };
            let mut pool = null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { cu!(cuDeviceGetMemPool(&mut pool, peer.device)) }?;
            // SAFETY: the pool is live, and the pointer is to one description.
            unsafe { cu!(cuMemPoolSetAccess(pool, &access, 1)) }?;
        }
        Ok(true)
    }
}
