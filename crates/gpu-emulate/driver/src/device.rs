//! Starting the driver, and the devices with their attributes.

use std::{env, mem};

use crate::code::*;
use crate::exit::shut_down;
use crate::export::write_text;
use crate::machine::Machine;
use crate::world::World;

pub const DEVICES: i32 = 2;
/// There are few multiprocessors, since programs size their grids by this number, and blocks run one
/// after another.
pub const MULTIPROCESSORS: u32 = 3;
pub const MOST_THREADS: u32 = 1024;
pub const MOST_RESIDENT_THREADS: u32 = 2048;
pub const MOST_RESIDENT_BLOCKS: u32 = 32;
pub const MOST_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MOST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
pub const DEFAULT_SHARED: u32 = 48 << 10;
pub const MOST_SHARED: u32 = 227 << 10;
/// The driver keeps this much shared memory for itself in each block.
pub const RESERVED_SHARED: u32 = 1 << 10;
pub const HIGHEST_PRIORITY: i32 = -5;

/// Returns how many devices `CUDA_VISIBLE_DEVICES` leaves. As in CUDA, its list ends at the first
/// entry that names no device.
fn count() -> i32 {
    let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else { return DEVICES };
    let is_device = |entry: &&str| entry.trim().parse().is_ok_and(|it| (0..DEVICES).contains(&it));
    DEVICES.min(list.split(',').take_while(is_device).count() as i32)
}

pub fn require_device(device: i32) -> Result {
    require((0..count()).contains(&device), INVALID_DEVICE)
}

/// Returns a `CUdevice_attribute`, whose name is in the comment unless a constant gives it.
fn attribute(machine: Machine, device: i32, attribute: u32) -> Result<u32> {
    let architecture = machine.architecture as u32;
    Ok(match attribute {
        1 => MOST_THREADS,
        2..=4 => MOST_BLOCK[attribute as usize - 2],
        5..=7 => MOST_GRID[attribute as usize - 5],
        8 => DEFAULT_SHARED,
        9 => 64 << 10,         // TOTAL_CONSTANT_MEMORY
        10 => 32,              // WARP_SIZE
        11 => i32::MAX as u32, // MAX_PITCH
        12 | 82 => 64 << 10,   // MAX_REGISTERS_PER_BLOCK, MAX_REGISTERS_PER_MULTIPROCESSOR
        13 | 36 => 1_000_000,  // CLOCK_RATE, MEMORY_CLOCK_RATE
        14 | 51 => 512,        // TEXTURE_ALIGNMENT, TEXTURE_PITCH_ALIGNMENT
        15 | 31 => 1,          // GPU_OVERLAP, CONCURRENT_KERNELS
        16 => MULTIPROCESSORS,
        19 | 41 => 1,            // CAN_MAP_HOST_MEMORY, UNIFIED_ADDRESSING
        33 => 1 + device as u32, // PCI_BUS_ID
        37 => 256,               // GLOBAL_MEMORY_BUS_WIDTH
        38 => 4 << 20,           // L2_CACHE_SIZE
        39 => MOST_RESIDENT_THREADS,
        40 => 2,                 // ASYNC_ENGINE_COUNT
        75 => architecture / 10, // COMPUTE_CAPABILITY_MAJOR
        76 => architecture % 10, // COMPUTE_CAPABILITY_MINOR
        78..=80 => 1,            // STREAM_PRIORITIES_SUPPORTED, and both L1 caches
        81 => MOST_SHARED + RESERVED_SHARED,
        83 | 89 => 1, // MANAGED_MEMORY, CONCURRENT_MANAGED_ACCESS
        87 => 2,      // SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO
        91 | 99 => 1, // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, HOST_REGISTER_SUPPORTED
        95 => machine.is_cooperative.into(),
        97 => MOST_SHARED,
        106 => MOST_RESIDENT_BLOCKS,
        111 => RESERVED_SHARED,
        115 => machine.has_pools.into(),
        120 => (architecture >= 90).into(), // CLUSTER_LAUNCH
        123 | 125 => 1,                     // CAN_USE_STREAM_WAIT_VALUE_NOR, IPC_EVENT_SUPPORTED
        // The others are features that this device lacks, and the limits of those features.
        17..200 => 0,
        _ => return Err(INVALID_VALUE),
    })
}

impl World {
    pub fn start(&mut self) -> Result {
        require(self.is_started || count() > 0, NO_DEVICE)?;
        if !mem::replace(&mut self.is_started, true) {
            unsafe { libc::atexit(shut_down) };
        }
        Ok(())
    }
}

export! {
    fn cuInit(world, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        world.start()?;
    }

    fn cuDriverGetVersion(world, out: *mut i32) {
        *out = world.machine.driver() as i32;
    }

    fn cuDeviceGetCount(_, out: *mut i32) {
        *out = count();
    }

    fn cuDeviceGet(_, out: *mut i32, ordinal: i32) {
        require_device(ordinal)?;
        *out = ordinal;
    }

    fn cuDeviceGetName(_, out: *mut u8, size: i32, device: i32) {
        require_device(device)?;
        require(size > 0, INVALID_VALUE)?;
        write_text("gpu-emulate", out, size as usize);
    }

    fn cuDeviceGetUuid | cuDeviceGetUuid_v2(_, out: *mut [u8; 16], device: i32) {
        require_device(device)?;
        *out = *b"gpu-emulate\0\0\0\0\0";
        (*out)[15] = device as u8;
    }

    fn cuDeviceGetPCIBusId(_, out: *mut u8, size: i32, device: i32) {
        require_device(device)?;
        require(size > 0, INVALID_VALUE)?;
        write_text(&format!("0000:{:02x}:00.0", 1 + device), out, size as usize);
    }

    fn cuDeviceTotalMem_v2(world, out: *mut usize, device: i32) {
        require_device(device)?;
        *out = world.machine.memory;
    }

    fn cuDeviceComputeCapability(world, major: *mut u32, minor: *mut u32, device: i32) {
        require_device(device)?;
        let architecture = world.machine.architecture as u32;
        (*major, *minor) = (architecture / 10, architecture % 10);
    }

    fn cuDeviceGetAttribute(world, out: *mut u32, which: u32, device: i32) {
        require_device(device)?;
        *out = attribute(world.machine, device, which)?;
    }

    // The real functions also succeed and do nothing unless a profiler is attached.
    fn cuProfilerStart | cuProfilerStop(world) {
        world.current()?;
    }
}
