//! Reading the kernels and variables of an image, which is PTX, a cubin or a fat binary.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::Arc;

use gpu_futures_ptx as ptx;

use super::{cubin, fatbin};
use crate::code::*;
use crate::device::MOST_THREADS;
use crate::machine::{Machine, ptx_version};
use crate::report::report_once;

/// This starts the PTX that our NVRTC gives for a cubin. The architecture and the release follow.
pub const CUBIN_MARK: &str = "// gpu-emulate cubin: ";

pub const HOW_TO_GET_PTX: &str = "gpu-emulate runs only PTX. Get that from `nvcc -ptx`, or from \
    NVRTC with `-arch=compute_80`, or add it to a fat binary with `-gencode arch=compute_80,code=compute_80`";

/// Why an image does not load.
pub struct Failure {
    pub code: Code,
    pub why: String,
}

pub fn fail<T>(code: Code, why: impl Into<String>) -> std::result::Result<T, Failure> {
    Err(Failure { code, why: why.into() })
}

pub struct Image {
    pub kernels: Vec<Kernel>,
    pub variables: Variables,
}

pub enum Variables {
    Ptx(Arc<ptx::Module>),
    /// A cubin's variables start as zeros, since none of its code can run.
    Cubin(BTreeMap<String, Vec<u8>>),
}

impl Variables {
    /// Returns the address and the size of a variable.
    pub fn find(&mut self, name: &str) -> Option<(usize, usize)> {
        match self {
            Self::Ptx(module) => {
                module.variable(name).map(|it| (it.start as usize, (it.end - it.start) as usize))
            }
            Self::Cubin(all) => all.get_mut(name).map(|it| (it.as_mut_ptr() as usize, it.len())),
        }
    }
}

pub struct Kernel {
    pub symbol: CString,
    pub resources: Resources,
    pub body: Body,
}

pub enum Body {
    Ptx(ptx::Kernel, Arc<ptx::Module>),
    /// The PTX has an instruction that the interpreter lacks.
    Refused(ptx::Refusal),
    Cubin {
        parameters: Vec<Range<usize>>,
    },
}

/// What a kernel was compiled for, and what it needs.
pub struct Resources {
    pub architecture: u32,
    pub most_threads: u32,
    pub registers: u32,
    pub shared: u32,
    pub local: u32,
    pub cluster: Option<[u32; 3]>,
    pub needs_cluster: bool,
}

impl Resources {
    /// Returns typical resources for a kernel of which only the architecture is known.
    pub fn typical(architecture: usize) -> Self {
        Self {
            architecture: architecture as u32,
            most_threads: MOST_THREADS,
            registers: 32,
            shared: 0,
            local: 0,
            cluster: None,
            needs_cluster: false,
        }
    }

    fn of(kernel: &ptx::Kernel, architecture: usize) -> Self {
        let (entry, typical) = (&kernel.entry, Self::typical(architecture));
        Self {
            most_threads: entry.most_threads.unwrap_or(MOST_THREADS).min(MOST_THREADS),
            registers: entry.most_registers.unwrap_or(typical.registers),
            shared: kernel.shared_bytes,
            local: kernel.local_bytes,
            cluster: entry.required_cluster,
            needs_cluster: entry.needs_cluster,
            ..typical
        }
    }
}

impl Kernel {
    pub fn name(&self) -> Cow<'_, str> {
        self.symbol.to_string_lossy()
    }

    /// Returns the bytes of each parameter. Fails, and says why, for a kernel that was refused.
    pub fn parameters(&self) -> Result<&[Range<usize>]> {
        match &self.body {
            Body::Ptx(kernel, _) => Ok(&kernel.entry.parameters),
            Body::Cubin { parameters } => Ok(parameters),
            Body::Refused(refusal) => {
                report_once(format!(
                    "kernel `{}` cannot run: the emulator does not support {refusal}",
                    self.name()
                ));
                Err(NOT_SUPPORTED)
            }
        }
    }
}

/// Returns all of an image of which the driver is given only the start.
pub unsafe fn bytes_at<'a>(start: *const u8) -> Result<&'a [u8]> {
    require(!start.is_null(), INVALID_VALUE)?;
    // Nothing is read past the first difference, since a text may end there.
    let starts_with =
        |magic: &[u8]| magic.iter().zip(0..).all(|(&byte, at)| *start.add(at) == byte);
    let prefix = |len| std::slice::from_raw_parts(start, len);
    if starts_with(cubin::MAGIC) {
        Ok(prefix(cubin::len(prefix(cubin::HEADER)).ok_or(INVALID_IMAGE)?))
    } else if starts_with(fatbin::MAGIC) {
        Ok(prefix(fatbin::len(prefix(fatbin::HEADER)).ok_or(INVALID_IMAGE)?))
    } else if starts_with(fatbin::WRAPPER_MAGIC) {
        bytes_at(start.add(8).cast::<*const u8>().read_unaligned())
    } else {
        Ok(CStr::from_ptr(start.cast()).to_bytes())
    }
}

/// Reads a little-endian number of `len` bytes.
pub fn number(bytes: &[u8], at: usize, len: usize) -> Option<usize> {
    let bytes = bytes.get(at..)?.get(..len)?;
    Some(bytes.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte)))
}

pub fn read(bytes: &[u8], machine: Machine) -> std::result::Result<Image, Failure> {
    if bytes.starts_with(cubin::MAGIC) {
        cubin::read(bytes, machine)
    } else if bytes.starts_with(fatbin::MAGIC) {
        fatbin::read(bytes, machine)
    } else {
        read_ptx(bytes, machine)
    }
}

fn read_ptx(bytes: &[u8], machine: Machine) -> std::result::Result<Image, Failure> {
    let text = CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes);
    let module = ptx::Module::load(text).or_else(|it| fail(INVALID_PTX, it.to_string()))?;
    let module = Arc::new(module);
    let architecture = check_target(&module.target, machine);
    let architecture = match made_as_cubin(text) {
        Some((architecture, release)) => {
            cubin::check(architecture, release, machine).map(|()| architecture)?
        }
        None => check_version(&module.version, machine).and(architecture)?,
    };
    let kernel = |name: &str| {
        let (resources, body) = match ptx::Kernel::find(&module, name)? {
            Ok(kernel) => {
                (Resources::of(&kernel, architecture), Body::Ptx(kernel, Arc::clone(&module)))
            }
            Err(refusal) if refusal.reason == ptx::Reason::Unsupported => {
                (Resources::typical(architecture), Body::Refused(refusal))
            }
            Err(refusal) => return Some(fail(INVALID_PTX, refusal.to_string())),
        };
        Some(Ok(Kernel { symbol: CString::new(name).ok()?, resources, body }))
    };
    let kernels = module.entries().filter_map(kernel).collect::<std::result::Result<_, _>>()?;
    Ok(Image { kernels, variables: Variables::Ptx(module) })
}

/// Returns the architecture and the release, if our NVRTC gave this PTX for a cubin.
fn made_as_cubin(ptx: &[u8]) -> Option<(usize, usize)> {
    let line = ptx.strip_prefix(CUBIN_MARK.as_bytes())?.split(|&byte| byte == b'\n').next()?;
    let (architecture, release) = str::from_utf8(line).ok()?.split_once(' ')?;
    architecture.parse().ok().zip(release.parse().ok())
}

fn check_version(version: &str, machine: Machine) -> std::result::Result<(), Failure> {
    let newest = ptx_version(machine.driver());
    let (major, minor) = (newest / 10, newest % 10);
    let numbers = Vec::from_iter(version.split('.').map(|part| part.parse().unwrap_or(usize::MAX)));
    if numbers[..] <= [major, minor][..] {
        return Ok(());
    }
    fail(
        UNSUPPORTED_PTX_VERSION,
        format!("the PTX has version {version}, and the driver knows up to {major}.{minor}"),
    )
}

/// Returns the number of a target such as `sm_90a`, if that target runs here.
fn check_target(target: &str, machine: Machine) -> std::result::Result<usize, Failure> {
    let Ok(architecture) = target.trim_matches(|c: char| !c.is_ascii_digit()).parse() else {
        return fail(INVALID_PTX, format!("the PTX has the unknown target {target}"));
    };
    let code = match target.chars().last() {
        _ if architecture > machine.architecture => INVALID_PTX,
        Some('a') if architecture != machine.architecture => NO_BINARY_FOR_GPU,
        Some('f') if !machine.runs(architecture) => NO_BINARY_FOR_GPU,
        _ => return Ok(architecture),
    };
    let device = machine.architecture;
    fail(
        code,
        format!(
            "the PTX is for {target}, and the device is sm_{device}. Pass `--arch sm_{architecture}` to gpu-emulate"
        ),
    )
}
