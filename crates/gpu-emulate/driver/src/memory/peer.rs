//! One device's access to the memory of another.

use std::collections::BTreeSet;

use super::heap::Kind;
use crate::code::*;
use crate::device::require_device;
use crate::world::{Handle, World};

/// What access is granted to. A pool has a list of its own, apart from its device's context.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Device(i32),
    Pool(Handle),
}

/// The pairs of a device and of what that device may access.
#[derive(Default)]
pub struct Peers(BTreeSet<(i32, Owner)>);

impl Peers {
    pub fn reaches(&self, reader: i32, memory: Kind) -> bool {
        let Some(device) = memory.device().filter(|&device| device != reader) else { return true };
        let owner = match memory {
            Kind::Pooled { pool, .. } => Owner::Pool(pool),
            _ => Owner::Device(device),
        };
        self.0.contains(&(reader, owner))
    }

    /// Returns whether that changed anything.
    pub fn set(&mut self, reader: i32, owner: Owner, is_allowed: bool) -> bool {
        if is_allowed { self.0.insert((reader, owner)) } else { self.0.remove(&(reader, owner)) }
    }

    /// Ends the access from and to the context of a device.
    pub fn forget_context(&mut self, device: i32) {
        self.0.retain(|&(reader, owner)| match owner {
            Owner::Device(owner) => reader != device && owner != device,
            Owner::Pool(_) => true,
        });
    }
}

impl World {
    /// Returns the device of the current context, and the different device of `peer`.
    fn device_pair(&mut self, peer: Handle) -> Result<(i32, Owner)> {
        let context = self.current()?;
        let (reader, owner) = (self.device_of(context)?, self.device_of(peer)?);
        require(reader != owner, INVALID_VALUE).map(|()| (reader, Owner::Device(owner)))
    }
}

export! {
    fn cuDeviceCanAccessPeer(world, out: *mut i32, device: i32, peer: i32) {
        require_device(device).and(require_device(peer))?;
        *out = (world.machine.has_peers && device != peer).into();
    }

    fn cuCtxEnablePeerAccess(world, peer: Handle, flags: u32) {
        let (reader, owner) = world.device_pair(peer)?;
        require(flags == 0, INVALID_VALUE)?;
        require(world.machine.has_peers, PEER_ACCESS_UNSUPPORTED)?;
        world.note_stall();
        require(world.peers.set(reader, owner, true), PEER_ACCESS_ALREADY_ENABLED)?;
    }

    fn cuCtxDisablePeerAccess(world, peer: Handle) {
        let (reader, owner) = world.device_pair(peer)?;
        require(world.peers.set(reader, owner, false), PEER_ACCESS_NOT_ENABLED)?;
    }
}
