//! One device's access to the memory of another.

use std::collections::BTreeSet;

use crate::code::*;
use crate::device::require_device;
use crate::world::{Handle, World};

/// The access that the program has asked for. Copies work without it, as they do on a GPU, whose
/// driver then copies through the host.
#[derive(Default)]
pub struct Peers {
    /// Each pair has a context, and another context whose memory the first may access.
    contexts: BTreeSet<(Handle, Handle)>,
    /// Each pair has a device, and a pool of another device that the first may access.
    pub pools: BTreeSet<(i32, Handle)>,
}

impl Peers {
    pub fn forget_context(&mut self, context: Handle) {
        self.contexts.retain(|&(reader, owner)| reader != context && owner != context);
    }
}

impl World {
    /// Returns the current context and `peer`, which must be on another device.
    fn context_pair(&mut self, peer: Handle) -> Result<(Handle, Handle)> {
        let context = self.current()?;
        require(self.device_of(context)? != self.device_of(peer)?, INVALID_VALUE)?;
        Ok((context, peer))
    }
}

export! {
    fn cuDeviceCanAccessPeer(world, out: *mut i32, device: i32, peer: i32) {
        require_device(device).and(require_device(peer))?;
        *out = (world.machine.has_peers && device != peer).into();
    }

    fn cuCtxEnablePeerAccess(world, peer: Handle, flags: u32) {
        let pair = world.context_pair(peer)?;
        require(flags == 0, INVALID_VALUE)?;
        require(world.machine.has_peers, PEER_ACCESS_UNSUPPORTED)?;
        world.note_stall();
        require(world.peers.contexts.insert(pair), PEER_ACCESS_ALREADY_ENABLED)?;
    }

    fn cuCtxDisablePeerAccess(world, peer: Handle) {
        let pair = world.context_pair(peer)?;
        require(world.peers.contexts.remove(&pair), PEER_ACCESS_NOT_ENABLED)?;
    }
}
