//! Questions about an address.

use super::heap::{Block, Kind};
use crate::code::*;
use crate::export::{array, store};
use crate::report::unsupported;
use crate::world::World;

const HOST: u32 = 1;
const DEVICE: u32 = 2;
/// The value `CU_DEVICE_INVALID`.
const NO_ORDINAL: i32 = -2;

impl World {
    /// Returns the block that holds `address`, unless that block has been freed.
    fn live_block(&self, address: usize) -> Option<Block> {
        self.heap.find(address).filter(|block| !block.is_freed()).cloned()
    }

    /// Writes a `CUpointer_attribute`. Memory that CUDA does not know gets each attribute's default.
    unsafe fn write_attribute(&mut self, address: usize, attribute: u32, out: *mut u8) -> Result {
        let block = self.live_block(address);
        let word = |of: &dyn Fn(&Block) -> usize| *out.cast() = block.as_ref().map_or(0, of);
        let number = |of: &dyn Fn(&Block) -> u32| *out.cast() = block.as_ref().map_or(0, of);
        // NVIDIA documents a flag as a boolean, so the caller may have room for only one byte.
        let flag = |of: &dyn Fn(&Block) -> bool| *out.cast() = block.as_ref().is_some_and(of);
        match attribute {
            1 => word(&|it| if matches!(it.kind, Kind::Pooled { .. }) { 0 } else { it.context }),
            2 => number(&|it| if it.kind.is_pinned() { HOST } else { DEVICE }), // MEMORY_TYPE
            3 => word(&|_| address),                                            // DEVICE_POINTER
            4 => word(&|it| if it.kind.device().is_none() { address } else { 0 }), // HOST_POINTER
            11 => word(&|it| it.start),                                         // RANGE_START_ADDR
            7 => word(&|it| it.number),                                         // BUFFER_ID
            8 => flag(&|it| it.kind == Kind::Managed),                          // IS_MANAGED
            9 => {
                let device = block
                    .as_ref()
                    .map(|it| it.kind.device().map_or_else(|| self.device_of(it.context), Ok));
                *out.cast() = device.transpose()?.unwrap_or(NO_ORDINAL);
            }
            12 => word(&|it| it.size), // RANGE_SIZE
            13 => flag(&|_| true),     // MAPPED
            17 => word(&|it| if let Kind::Pooled { pool, .. } = it.kind { pool } else { 0 }),
            _ => return Err(unsupported(format!("attribute {attribute}"))),
        }
        Ok(())
    }
}

export! {
    fn cuPointerGetAttribute(world, out: *mut u8, attribute: u32, address: usize) {
        world.live_block(address).ok_or(INVALID_VALUE)?;
        world.write_attribute(address, attribute, out)?;
    }

    fn cuPointerGetAttributes(
        world,
        count: u32,
        attributes: *const u32,
        outs: *const *mut u8,
        address: usize,
    ) {
        let count = count as usize;
        for (&attribute, &out) in array(attributes, count).iter().zip(array(outs, count)) {
            world.write_attribute(address, attribute, out)?;
        }
    }

    fn cuMemGetAddressRange_v2(world, start: *mut usize, size: *mut usize, address: usize) {
        world.current()?;
        let block = world.live_block(address).ok_or(NOT_FOUND)?;
        store(start.as_mut(), block.start);
        store(size.as_mut(), block.size);
    }

    fn cuMemHostGetDevicePointer_v2(world, out: *mut usize, address: usize, flags: u32) {
        world.current()?;
        require(flags == 0 && world.heap.is_on_host(address), INVALID_VALUE)?;
        *out = address;
    }

    fn cuMemHostGetFlags(world, out: *mut u32, address: usize) {
        match world.heap.kind(address) {
            Some(Kind::Pinned { flags } | Kind::Registered { flags }) => *out = flags,
            _ => return Err(INVALID_VALUE),
        }
    }
}
