//! What kind of machine this is. Tests set it before their first call.

use std::ffi::c_char;

use crate::control::{text, violation};
use crate::world::Locked;

#[derive(Clone, Copy)]
pub struct Machine {
    /// Versions are written as the driver's is: 12040 is CUDA 12.4.
    pub driver: usize,
    /// That of NVRTC and cuBLAS, unless it is the driver's.
    toolkit: Option<usize>,
    /// The compute capability, of which 9.0 is 90.
    pub architecture: usize,
    pub has_pools: bool,
    pub has_peers: bool,
    /// As with an IOMMU: copies between devices succeed, but only their first page arrives.
    pub corrupts_peer_copies: bool,
    pub is_cooperative: bool,
    /// A compile, and the driver's reading of a module, take at least this many milliseconds.
    pub compile_millis: u64,
    /// The bytes of each device, and of pinned memory.
    pub memory: usize,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            driver: 13_000,
            toolkit: None,
            architecture: 90,
            has_pools: true,
            has_peers: true,
            corrupts_peer_copies: false,
            is_cooperative: true,
            compile_millis: 0,
            memory: 4 << 30,
        }
    }
}

impl Machine {
    pub fn toolkit(self) -> usize {
        self.toolkit.unwrap_or(self.driver)
    }

    /// Whether machine code runs here. That of an older minor architecture does, unless either is a Tegra.
    pub fn runs(self, architecture: usize) -> bool {
        let is_tegra = |it| [53, 62, 72, 87, 101, 110].contains(&it);
        let is_older =
            architecture / 10 == self.architecture / 10 && architecture < self.architecture;
        architecture == self.architecture
            || (is_older && !is_tegra(architecture) && !is_tegra(self.architecture))
    }
}

/// The architectures that a toolkit has code for.
pub fn architectures(toolkit: usize) -> Vec<usize> {
    let (oldest, newest) = match toolkit {
        ..12_080 => (50, 90),
        12_080..13_000 => (50, 120),
        _ => (75, 121),
    };
    let all = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120, 121];
    all.into_iter().filter(|known| (oldest..=newest).contains(known)).collect()
}

/// The newest PTX that a release knows, of which 8.4 is 84.
pub fn ptx_version(release: usize) -> usize {
    let (major, minor) = (release / 1000, release % 1000 / 10);
    (major - 4) * 10 + minor - usize::from(major == 12 && minor > 5)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn standInSet(name: *const c_char, value: usize) {
    let machine = &mut Locked::new().machine;
    match &*text(name) {
        "driver" => machine.driver = value,
        "toolkit" => machine.toolkit = Some(value),
        "architecture" => machine.architecture = value,
        "pools" => machine.has_pools = value != 0,
        "peers" => machine.has_peers = value != 0,
        "iommu" => machine.corrupts_peer_copies = value != 0,
        "cooperative" => machine.is_cooperative = value != 0,
        "compile time" => machine.compile_millis = value as u64,
        "memory" => machine.memory = value,
        other => violation(format!("there is no setting {other}")),
    }
}
