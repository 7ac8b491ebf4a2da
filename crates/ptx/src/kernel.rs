//! A kernel: an entry point, linked with all the functions that it may call.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::code::{Body, Entry, Routine, SharedVariable};
use super::module::Module;
use super::refusal::{Refusal, Result};

/// The most static shared memory that a kernel may have, as on a GPU.
const MAX_SHARED: u64 = 48 << 10;
/// The limit on static shared memory for an architecture-specific target, such as `sm_90a`.
const MAX_SPECIFIC_SHARED: u64 = 227 << 10;

/// An entry point that is ready to launch. It keeps its module alive.
pub struct Kernel {
    /// The kernel's parameters and directives.
    pub entry: Entry,
    /// The number of interpreter registers in the kernel's own code. This is not the number that a
    /// GPU's compiler would allocate.
    pub registers: u32,
    /// The bytes of local memory for each thread, excluding the functions that the kernel calls.
    pub local_bytes: u32,
    /// The bytes of static shared memory that the kernel uses.
    pub shared_bytes: u32,
    pub(crate) module: Arc<Module>,
    pub(crate) function: usize,
    /// The byte range of each of the module's shared variables in a block's shared memory. Dynamic
    /// shared memory follows them all.
    pub(crate) shared: Vec<Range<usize>>,
    /// A bit for each check that has warned of this kernel.
    pub(crate) warned: AtomicU32,
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("entry", &self.entry).finish_non_exhaustive()
    }
}

impl Kernel {
    /// Returns `None` if the module has no entry point with this symbol.
    pub fn find(module: &Arc<Module>, symbol: &str) -> Option<Result<Self>> {
        let &(function, line) = module.decoded.entries.get(symbol)?;
        Some(Self::link(module, function, line))
    }

    fn link(module: &Arc<Module>, function: usize, line: u32) -> Result<Self> {
        let routines = reachable(module, function)?;
        let needs = || routines.iter().map(|routine| &routine.needs);

        let used = BTreeSet::from_iter(needs().flat_map(|needs| &needs.shared).copied());
        let mut shared = vec![0..0; used.last().map_or(0, |last| last + 1)];
        let mut kept = 0;
        let mut declared = 0u64;
        let most = if module.target.ends_with('a') { MAX_SPECIFIC_SHARED } else { MAX_SHARED };
        for index in used {
            let SharedVariable { bytes, align, .. } = module.decoded.shared[index];
            if index != SharedVariable::RESERVED {
                declared = declared.next_multiple_of(align).saturating_add(bytes);
            }
            if declared > most {
                let message = format!("the kernel has over {most} bytes of static shared memory");
                return Err(Refusal::malformed(line, message));
            }
            shared[index] = kept..kept + bytes as usize;
            kept = shared[index].end.next_multiple_of(16);
        }
        Ok(Self {
            entry: routines[0].entry.clone().unwrap_or_default(),
            registers: routines[0].registers as u32,
            local_bytes: routines[0].frame_bytes as u32,
            shared_bytes: declared as u32,
            module: Arc::clone(module),
            function,
            shared,
            warned: AtomicU32::new(0),
        })
    }

    pub(crate) fn routine(&self) -> &Routine {
        match &self.module.decoded.functions[self.function].body {
            Body::Code(routine) => routine,
            _ => unreachable!("the kernel was linked"),
        }
    }
}

/// Returns the routines that a call of `function` may run, starting with the function's own
/// routine.
fn reachable(module: &Module, function: usize) -> Result<Vec<&Routine>> {
    let mut pending = vec![function];
    let mut seen = BTreeSet::new();
    let mut routines = Vec::new();
    let mut pointed_to = &module.decoded.pointed_to[..];
    while let Some(function) = pending.pop() {
        match &module.decoded.functions[function].body {
            Body::Refused(refusal) => return Err(refusal.clone()),
            Body::Code(routine) if seen.insert(function) => {
                pending.extend(&routine.needs.functions);
                if routine.needs.calls_pointers {
                    pending.extend(std::mem::take(&mut pointed_to));
                }
                routines.push(routine);
            }
            _ => {}
        }
    }
    Ok(routines)
}
