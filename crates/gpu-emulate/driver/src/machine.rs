//! The kind of machine that is emulated.

use std::env;
use std::ffi::c_char;

use crate::export::text;
use crate::nvrtc::real;
use crate::world::Locked;

/// The newest release of CUDA whose functions this library has symbols for.
const NEWEST_RELEASE: usize = 13_050;

/// A release of CUDA is written as the driver reports it, so 12040 is CUDA 12.4.
#[derive(Clone, Copy)]
pub struct Machine {
    driver: Option<usize>,
    toolkit: Option<usize>,
    /// The compute capability. 90 stands for 9.0.
    pub architecture: usize,
    /// The bytes of each device, and of pinned memory.
    pub memory: usize,
    /// Whether the streams and the faults are those of AMD's runtime.
    pub is_amd: bool,
    pub has_pools: bool,
    pub has_peers: bool,
    /// Whether copies between devices succeed although only their first page arrives, as may happen
    /// with an IOMMU.
    pub corrupts_peer_copies: bool,
    pub is_cooperative: bool,
    /// Whether a launch of a real cubin succeeds without running, for tests of the calls around it.
    pub skips_cubins: bool,
    /// A compile, and the driver's reading of a module, take at least this many milliseconds.
    pub compile_millis: u64,
}

impl Default for Machine {
    /// Applies `GPU_EMULATE_MACHINE`, which has settings such as `architecture=80` between commas.
    fn default() -> Self {
        let mut machine = Self {
            driver: None,
            toolkit: None,
            architecture: 90,
            memory: 4 << 30,
            has_pools: true,
            has_peers: true,
            corrupts_peer_copies: false,
            is_cooperative: true,
            is_amd: false,
            skips_cubins: false,
            compile_millis: 0,
        };
        for setting in env::var("GPU_EMULATE_MACHINE").unwrap_or_default().split_terminator(',') {
            let (name, value) = setting.split_once('=').expect("a setting has a name and a value");
            machine.set(name, value.parse().expect("a setting's value is a number"));
        }
        machine
    }
}

impl Machine {
    fn set(&mut self, name: &str, value: usize) {
        match name {
            "driver" => self.driver = Some(value),
            "toolkit" => self.toolkit = Some(value),
            "architecture" => self.architecture = value,
            "memory" => self.memory = value,
            "amd" => self.is_amd = value != 0,
            "pools" => self.has_pools = value != 0,
            "peers" => self.has_peers = value != 0,
            "iommu" => self.corrupts_peer_copies = value != 0,
            "cooperative" => self.is_cooperative = value != 0,
            "skip cubins" => self.skips_cubins = value != 0,
            "compile time" => self.compile_millis = value as u64,
            other => panic!("there is no setting {other}"),
        }
    }

    pub fn driver(self) -> usize {
        self.driver.unwrap_or(NEWEST_RELEASE)
    }

    /// The release of NVRTC and cuBLAS. Unless a test has chosen one, it is that of the NVRTC which
    /// does the compiling, so that a program picks headers which fit.
    pub fn toolkit(self) -> usize {
        self.toolkit.or(self.driver).or_else(real::release).unwrap_or(NEWEST_RELEASE)
    }

    /// Whether machine code for `architecture` runs here. Code for an older minor version does,
    /// unless either GPU is a Tegra.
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
    let all =
        [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121];
    let is_known = |it: &usize| toolkit >= 13_000 || ![103, 110].contains(it);
    all.into_iter().filter(|it| (oldest..=newest).contains(it) && is_known(it)).collect()
}

/// The newest version of PTX that a release knows. 84 stands for 8.4.
pub fn ptx_version(release: usize) -> usize {
    let (major, minor) = (release / 1000, release % 1000 / 10);
    (major - 4) * 10 + minor - usize::from(major == 12 && minor > 5)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn standInSet(name: *const c_char, value: usize) {
    Locked::new().machine.set(&text(name), value);
}
